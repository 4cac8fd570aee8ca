#include "cli/download.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "cli/http.h"
#include "common/buffer.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/progress.h"
#include "common/units.h"

enum {
    FRUITLESS_ATTEMPTS = 4, // attempts that bring new bytes do not count
    RETRY_DELAY_MS = 250,
    READ_BYTES = 1 << 20,
};

typedef struct {
    const Download *download;
    int file;
    EVP_MD_CTX *hash; // of the `size` bytes in the file
    int64_t size;
    bool response_begun;
    Progress progress;
} Partial;

static bool disk_error(Error *error) {
    return error_set(error, ERROR_SYSTEM, "cannot write it: %s", strerror(errno));
}

static void start_hash(Partial *partial) {
    bool is_git_blob = strlen(partial->download->digest) == 2 * SHA_DIGEST_LENGTH;
    EVP_DigestInit_ex(partial->hash, is_git_blob ? EVP_sha1() : EVP_sha256(), NULL);
    if (is_git_blob) {
        char header[32];
        int length = snprintf(header, sizeof header, "blob %lld", (long long)partial->download->size);
        EVP_DigestUpdate(partial->hash, header, (size_t)length + 1);
    }
    partial->size = 0;
}

static bool start_over(Partial *partial, Error *error) {
    start_hash(partial);
    return ftruncate(partial->file, 0) == 0 || disk_error(error);
}

static void hash_earlier_bytes(Partial *partial) {
    start_hash(partial);
    char *chunk = memory_alloc(READ_BYTES, 1);
    for (ssize_t size; (size = pread(partial->file, chunk, READ_BYTES, partial->size)) > 0; partial->size += size)
        EVP_DigestUpdate(partial->hash, chunk, (size_t)size);
    free(chunk);
}

static bool digest_matches(Partial *partial) {
    uint8_t digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    EVP_DigestFinal_ex(partial->hash, digest, &size);
    char text[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (unsigned i = 0; i < size; i++)
        snprintf(text + 2 * i, 3, "%02x", digest[i]);
    return strcmp(text, partial->download->digest) == 0;
}

static bool append(void *context, int status, const char *bytes, size_t size, Error *error) {
    Partial *partial = context;
    if (!partial->response_begun && status != 206 && !start_over(partial, error))
        return false;
    partial->response_begun = true;
    if ((int64_t)size > partial->download->size - partial->size)
        return error_set(error, ERROR_CORRUPT, "the server sent more than the size that it had listed");
    while (size) {
        ssize_t written = pwrite(partial->file, bytes, size, partial->size);
        if (written < 0)
            return disk_error(error);
        EVP_DigestUpdate(partial->hash, bytes, (size_t)written);
        bytes += written;
        size -= (size_t)written;
        partial->size += written;
        progress_advance(&partial->progress, written, partial->size);
    }
    return true;
}

static bool fetch_rest(Partial *partial, Error *error) {
    const Download *download = partial->download;
    int64_t furthest = partial->size;
    for (int fruitless = 0; partial->size < download->size;) {
        HttpRequest request = {.url = download->url, .bearer = download->bearer, .first_byte = partial->size};
        partial->response_begun = false;
        bool ok = http_stream(&request, append, partial, error);
        progress_clear(&partial->progress);
        if (ok && partial->size == download->size)
            break;
        if (ok)
            error_set(error, ERROR_UNAVAILABLE, "the server sent less than the size that it had listed");
        fruitless = partial->size > furthest ? 0 : fruitless + 1;
        furthest = partial->size > furthest ? partial->size : furthest;
        if (error->status != ERROR_UNAVAILABLE || fruitless == FRUITLESS_ATTEMPTS)
            return false;
        log_warn("%s; trying again", error->message);
        clock_sleep_ms((int64_t)RETRY_DELAY_MS << fruitless);
    }
    return true;
}

static bool check_room(const Partial *partial, Error *error) {
    struct statvfs disk;
    uint64_t needed = (uint64_t)(partial->download->size - partial->size);
    if (fstatvfs(partial->file, &disk) != 0 || !disk.f_blocks || needed <= disk.f_bavail * disk.f_frsize)
        return true;
    return error_set(error, ERROR_LIMIT, "it needs %s more, and the disk has %s free; set HF_HOME to a larger one",
                     units_size(needed).text, units_size(disk.f_bavail * disk.f_frsize).text);
}

static bool complete(Partial *partial, Error *error) {
    const Download *download = partial->download;
    hash_earlier_bytes(partial);
    if (partial->size > download->size && !start_over(partial, error))
        return false;
    if (!check_room(partial, error))
        return false;
    log_info("downloading %s (%s%s)", download->label, units_size((uint64_t)download->size).text,
             partial->size ? ", resumed" : "");
    partial->progress = progress_start_bytes("downloading", download->size);
    if (!fetch_rest(partial, error))
        return false;
    if (digest_matches(partial))
        return fsync(partial->file) == 0 || disk_error(error);
    return start_over(partial, error) &&
           error_set(error, ERROR_CORRUPT, "its checksum is wrong, so the download was discarded; try again");
}

static bool take_turn(int file, const char *label) {
    if (flock(file, LOCK_EX | LOCK_NB) == 0)
        return true;
    log_info("waiting for another process that is downloading %s", label);
    return flock(file, LOCK_EX) == 0;
}

bool download_file(const Download *download, const char *path, Error *error) {
    if (access(path, F_OK) == 0)
        return true;
    char *draft = string_format("%s.incomplete", path);
    Partial partial = {.download = download, .hash = EVP_MD_CTX_new()};
    partial.file = open(draft, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    bool ok = (partial.file >= 0 && take_turn(partial.file, download->label)) || disk_error(error);
    if (ok && access(path, F_OK) != 0)
        ok = complete(&partial, error) && (rename(draft, path) == 0 || disk_error(error));
    if (partial.file >= 0)
        close(partial.file);
    EVP_MD_CTX_free(partial.hash);
    free(draft);
    return ok || error_wrap(error, "%s", download->label);
}
