#include "engine/model/file.h"

#include "common/memory.h"
#include "common/text_file.h"

#include <errno.h>
#include <fcntl.h>
#include <json-c/json_tokener.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_TEXT_BYTES = 64 << 20 };

bool mapping_has_at(const Mapping *mapping, size_t offset, const char *text) {
    return mapping->size >= offset + strlen(text) && memcmp(mapping->bytes + offset, text, strlen(text)) == 0;
}

static bool check_downloaded(const Mapping *contents, Error *error) {
    if (contents->size == 0)
        return error_set(error, ERROR_CORRUPT, "the file is empty; download it again");
    if (mapping_has_at(contents, 0, "version https://git-lfs"))
        return error_set(error, ERROR_INVALID, "this is a Git LFS pointer; fetch the file with `git lfs pull`");
    if (mapping_has_at(contents, 0, "<!DOCTYPE") || mapping_has_at(contents, 0, "<!doctype") ||
        mapping_has_at(contents, 0, "<html"))
        return error_set(error, ERROR_INVALID, "this is a web page; download the file itself");
    return true;
}

static bool map_descriptor(Mapping *mapping, int descriptor, Error *error) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode))
        return error_set(error, ERROR_INVALID, "this is not a regular file");
    void *bytes = status.st_size ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0) : NULL;
    if (bytes == MAP_FAILED)
        return error_set(error, ERROR_SYSTEM, "cannot map the file: %s", strerror(errno));
    *mapping = (Mapping){bytes, (size_t)status.st_size};
    return true;
}

bool mapping_open(Mapping *mapping, const char *path, Error *error) {
    *mapping = (Mapping){0};
    // Without O_NONBLOCK a named pipe would hang here.
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return error_set(error, errno == ENOENT ? ERROR_NOT_FOUND : ERROR_SYSTEM, "cannot open it: %s",
                         strerror(errno));
    bool opened = map_descriptor(mapping, descriptor, error) && check_downloaded(mapping, error);
    close(descriptor);
    if (!opened)
        mapping_close(mapping);
    return opened;
}

void mapping_close(Mapping *mapping) {
    if (mapping->bytes)
        munmap((void *)mapping->bytes, mapping->size);
    *mapping = (Mapping){0};
}

void mapping_release(const uint8_t *bytes, size_t size) {
    size_t into_page = (uintptr_t)bytes % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(bytes - into_page), size + into_page, MADV_DONTNEED);
}

bool file_exists(const char *folder, const char *name) {
    char *path = string_format("%s/%s", folder, name);
    bool exists = lstat(path, &(struct stat){0}) == 0; // a broken link must give an error, not a default
    free(path);
    return exists;
}

bool file_read_text(const char *folder, const char *name, Buffer *text, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    Mapping mapping;
    bool is_read = (mapping_open(&mapping, path, error) || error_wrap(error, "%s", name)) &&
                   text_file_read(path, MAX_TEXT_BYTES, text, error);
    mapping_close(&mapping);
    free(path);
    return is_read;
}

json_object *file_parse_json(const char *text, Error *error) {
    enum json_tokener_error failure;
    json_object *root = json_tokener_parse_verbose(text, &failure);
    if (json_object_is_type(root, json_type_object))
        return root;
    error_set(error, ERROR_CORRUPT, "its JSON is damaged or cut short: %s",
              failure == json_tokener_success ? "not an object" : json_tokener_error_desc(failure));
    json_object_put(root);
    return NULL;
}

json_object *file_read_json(const char *folder, const char *name, bool is_optional, Error *error) {
    if (is_optional && !file_exists(folder, name))
        return json_object_new_object();
    Buffer text = {0};
    if (!file_read_text(folder, name, &text, error))
        return NULL;
    json_object *root = file_parse_json(buffer_string(&text), error);
    if (!root)
        error_wrap(error, "%s", name);
    buffer_free(&text);
    return root;
}
