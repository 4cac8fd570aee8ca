#include "common/files.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/memory.h"

enum { OPEN_FOLDERS = 16 };

bool files_make_folders(const char *path, mode_t mode, Error *error) {
    char *prefix = string_format("%s/", path);
    bool ok = true;
    for (char *slash = prefix; ok && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(prefix, mode) != 0 && errno != EEXIST)
            ok = error_set(error, ERROR_SYSTEM, "cannot create the folder %s: %s", prefix, strerror(errno));
        *slash = '/';
    }
    free(prefix);
    return ok;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *position) {
    (void)status, (void)type, (void)position;
    return remove(path);
}

void files_remove_tree(const char *path) {
    nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

bool files_replace(const char *path, const void *bytes, size_t size, mode_t mode, Error *error) {
    char *draft = string_format("%s.%d.new", path, getpid());
    int file = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    errno = file < 0 ? errno : ENOSPC; // a short write sets none
    bool ok = file >= 0 && write(file, bytes, size) == (ssize_t)size && fsync(file) == 0 && rename(draft, path) == 0;
    if (!ok) {
        error_set(error, ERROR_SYSTEM, "cannot write %s: %s", path, strerror(errno));
        unlink(draft);
    }
    if (file >= 0)
        close(file);
    free(draft);
    return ok;
}

char *files_cache_path(const char *name) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache)
        return string_format("%s/%s", cache, name);
    return string_format("%s/.cache/%s", home && *home ? home : ".", name);
}

void files_raise_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}
