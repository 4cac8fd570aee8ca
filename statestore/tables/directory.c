#include "statestore/tables/directory.h"

#include "common/files.h"
#include "common/memory.h"
#include "statestore/tables/responses.h"
#include "statestore/tables/schema.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define FORMAT_LINE "baton-store 1"

enum { RESERVE_SHARE = 16, MAX_RESERVE_BYTES = 256 << 20 };

static bool fail(Error *error, const char *action, const char *path) {
    return error_set(error, ERROR_SYSTEM, "cannot %s %s: %s", action, path, strerror(errno));
}

static bool write_format(const char *path, Error *error) {
    char *file = string_format("%s/FORMAT", path);
    bool ok = files_replace(file, FORMAT_LINE "\n", strlen(FORMAT_LINE "\n"), 0600, error);
    free(file);
    return ok;
}

static bool check_format(int folder, const char *path, DirectoryAccess access, Error *error) {
    int file = openat(folder, "FORMAT", O_RDONLY | O_CLOEXEC);
    if (file < 0 && errno == ENOENT) {
        if (access == DIRECTORY_CREATE && faccessat(folder, "checkpoints.mdb", F_OK, 0) != 0)
            return write_format(path, error);
        return error_set(error, ERROR_INVALID, "%s is not a store's directory: it has no FORMAT file", path);
    }
    char text[64] = {0};
    bool ok = (file >= 0 && read(file, text, sizeof text - 1) >= 0) || fail(error, "read FORMAT in", path);
    close(file);
    text[strcspn(text, "\r\n")] = 0;
    return ok && (strcmp(text, FORMAT_LINE) == 0 ||
                  error_set(error, ERROR_INVALID,
                            "%s has the format \"%s\", and this release knows only \"" FORMAT_LINE
                            "\": use a newer one, or another directory",
                            path, text));
}

bool directory_open(Directory *directory, const char *path, DirectoryAccess access, Error *error) {
    *directory = (Directory){.descriptor = -1};
    if (access == DIRECTORY_CREATE && !files_make_folders(path, 0700, error))
        return false;
    int folder = directory->descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return fail(error, "open the directory", path);
    bool read_only = access == DIRECTORY_READ;
    if (!read_only && flock(folder, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK
                   ? fail(error, "lock", path)
                   : error_set(error, ERROR_UNAVAILABLE,
                               "%s is in use by another process: stop it, or reach it by its URL", path);
    if (!check_format(folder, path, access, error))
        return false;
    static const char *const tables[] = CHECKPOINT_TABLE_NAMES;
    char *checkpoints = string_format("%s/checkpoints.mdb", path), *responses = string_format("%s/responses.mdb", path);
    bool ok = (directory->checkpoints = database_open(checkpoints, tables, read_only, error)) &&
              (directory->responses = responses_open(responses, read_only, error)) &&
              (read_only || fsync(folder) == 0 || fail(error, "write in", path));
    free(checkpoints);
    free(responses);
    return ok;
}

void directory_close(Directory *directory) {
    database_close(directory->checkpoints);
    database_close(directory->responses);
    if (directory->descriptor >= 0)
        close(directory->descriptor);
}

uint64_t directory_room(const Directory *directory) {
    struct statvfs disk = {0};
    fstatvfs(directory->descriptor, &disk);
    uint64_t available = disk.f_bavail * disk.f_frsize, share = disk.f_blocks * disk.f_frsize / RESERVE_SHARE;
    uint64_t reserve = share < MAX_RESERVE_BYTES ? share : MAX_RESERVE_BYTES;
    return (available > reserve ? available - reserve : 0) + database_file_bytes(directory->checkpoints);
}
