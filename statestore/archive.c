#include "statestore/archive.h"

#include "common/array.h"

#include <errno.h>
#include <search.h>
#include <stdio.h>
#include <unistd.h>

#define MAGIC "baton-export 1\n"

static const Key no_scope;

enum { ENTRY_PIECE = 1, ENTRY_MANIFEST, ENTRY_END };

// Followed by `size` bytes. A piece's name is its digest; a manifest's is a hash of its bytes.
typedef struct {
    Key name;
    uint32_t kind, size;
} Entry;

typedef struct {
    Digest digest;
    off_t offset;
    size_t size;
} Place;

struct Archive {
    FILE *file;
    char *path, *draft_path;
    void *places; // a tsearch() tree
    ARRAY(Store__Manifest *) manifests;
};

static const Place *find_place(const Archive *archive, const Digest *digest) {
    const Place *const *node = tfind(digest, &archive->places, key_order);
    return node ? *node : NULL;
}

static void add_place(Archive *archive, Place place) {
    if (!find_place(archive, &place.digest) &&
        !tsearch(memory_copy(&place, 1, sizeof place), &archive->places, key_order))
        abort();
}

static bool fail(const Archive *archive, const char *action, Error *error) {
    return error_set(error, ERROR_SYSTEM, "cannot %s %s: %s", action, archive->path, strerror(errno));
}

static bool write_entry(Archive *archive, Entry entry, const void *bytes, Error *error) {
    return (fwrite(&entry, sizeof entry, 1, archive->file) == 1 &&
            fwrite(bytes, 1, entry.size, archive->file) == entry.size) ||
           fail(archive, "write", error);
}

Archive *archive_create(const char *path, Error *error) {
    Archive *archive = memory_alloc(1, sizeof *archive);
    *archive = (Archive){.path = string_copy(path), .draft_path = string_format("%s.XXXXXX", path)};
    int file = mkstemp(archive->draft_path); // for its owner alone, like the store
    if (file >= 0 && (archive->file = fdopen(file, "wb")) && fputs(MAGIC, archive->file) >= 0)
        return archive;
    fail(archive, "write", error);
    archive_close(archive);
    return NULL;
}

bool archive_add(Archive *archive, const Store__Manifest *manifest, PieceSource *source, void *context, Error *error) {
    for (int i = 0; i < manifest_pieces(manifest); i++) {
        const Digest *digest = manifest_digest(manifest, i);
        if (find_place(archive, digest))
            continue;
        size_t size = 0;
        void *encoded = checked_piece(source, context, digest, &size, error);
        bool ok = encoded && write_entry(archive, (Entry){*digest, ENTRY_PIECE, (uint32_t)size}, encoded, error);
        free(encoded);
        if (!ok)
            return false;
        add_place(archive, (Place){*digest});
    }
    uint8_t *bytes = memory_alloc(store__manifest__get_packed_size(manifest), 1);
    size_t size = store__manifest__pack(manifest, bytes);
    bool ok = write_entry(archive, (Entry){key_content(&no_scope, bytes, size), ENTRY_MANIFEST, (uint32_t)size}, bytes,
                          error);
    free(bytes);
    return ok;
}

bool archive_finish(Archive *archive, Error *error) {
    return write_entry(archive, (Entry){.kind = ENTRY_END}, "", error) &&
           ((fflush(archive->file) == 0 && !ferror(archive->file) && fsync(fileno(archive->file)) == 0 &&
             rename(archive->draft_path, archive->path) == 0) ||
            fail(archive, "write", error));
}

static bool read_manifest(Archive *archive, const Entry *entry) {
    uint8_t *bytes = memory_zeroed(entry->size, 1);
    bool ok = fread(bytes, 1, entry->size, archive->file) == entry->size;
    Key hash = key_content(&no_scope, bytes, entry->size);
    Store__Manifest *manifest =
        ok && key_equal(&hash, &entry->name) ? store__manifest__unpack(NULL, entry->size, bytes) : NULL;
    free(bytes);
    if (manifest)
        array_push(&archive->manifests, manifest);
    return manifest && manifest_check(manifest, &(Error){0});
}

static bool read_index(Archive *archive, Error *error) {
    char magic[sizeof MAGIC] = {0};
    if (fread(magic, 1, strlen(MAGIC), archive->file) != strlen(MAGIC) || strcmp(magic, MAGIC) != 0)
        return error_set(error, ERROR_INVALID, "%s is not a file of `baton cache export`, or is of a newer release",
                         archive->path);
    Entry entry;
    for (bool ok = true; ok && fread(&entry, sizeof entry, 1, archive->file) == 1 && entry.size <= RPC_MAX_PAYLOAD;) {
        if (entry.kind == ENTRY_END)
            return true;
        if (entry.kind == ENTRY_PIECE) {
            add_place(archive, (Place){entry.name, ftello(archive->file), entry.size});
            if (fseeko(archive->file, entry.size, SEEK_CUR) != 0)
                return fail(archive, "seek in", error);
        } else {
            ok = entry.kind == ENTRY_MANIFEST && read_manifest(archive, &entry);
        }
    }
    return error_set(error, ERROR_CORRUPT, "%s is %s", archive->path, feof(archive->file) ? "cut short" : "damaged");
}

Archive *archive_open(const char *path, Error *error) {
    Archive *archive = memory_alloc(1, sizeof *archive);
    *archive = (Archive){.path = string_copy(path), .file = fopen(path, "rbe")};
    if (archive->file ? read_index(archive, error) : fail(archive, "read", error))
        return archive;
    archive_close(archive);
    return NULL;
}

size_t archive_count(const Archive *archive) {
    return archive->manifests.count;
}

Store__Manifest *archive_manifest(Archive *archive, size_t index) {
    return archive->manifests.items[index];
}

void *archive_piece(void *context, const Digest *digest, size_t *size, Error *error) {
    Archive *archive = context;
    const Place *place = find_place(archive, digest);
    *size = place ? place->size : 0;
    void *encoded = memory_alloc(*size, 1);
    if (place && pread(fileno(archive->file), encoded, *size, place->offset) == (ssize_t)*size)
        return encoded;
    free(encoded);
    error_set(error, ERROR_CORRUPT, "%s lacks a piece", archive->path);
    return NULL;
}

void archive_close(Archive *archive) {
    if (!archive)
        return;
    if (archive->file)
        fclose(archive->file);
    if (archive->file && archive->draft_path)
        unlink(archive->draft_path);
    for (size_t i = 0; i < archive->manifests.count; i++)
        message_free(archive->manifests.items[i]);
    array_free(&archive->manifests);
    tdestroy(archive->places, free);
    free(archive->draft_path);
    free(archive->path);
    free(archive);
}
