// A file is the length of its header in 8 bytes, the header, and the data. The header is a JSON object that gives each
// tensor's dtype, shape and data_offsets.
#include "engine/model/safetensors.h"

#include "common/array.h"
#include "engine/model/file.h"
#include "engine/text/json.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE SINGLE_FILE ".index.json"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 32 << 20, MAX_SHARDS = 4096 };

typedef struct {
    json_object *description;
    const uint8_t *data;
    size_t size;
    bool is_taken;
} Record;

struct Safetensors {
    ARRAY(Mapping) shards;
    ARRAY(Record) records;
    json_object *places; // each name's place among the records
};

// Negative unless it is a whole number that is not.
static int64_t natural_at(json_object *array, size_t index) {
    json_object *item = json_item(array, index);
    return json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
}

static bool add_record(Safetensors *files, const char *name, json_object *description, const uint8_t *data, size_t room,
                       Error *error) {
    json_object *offsets = json_member(description, "data_offsets");
    int64_t begin = natural_at(offsets, 0), end = natural_at(offsets, 1);
    if (begin < 0 || end < begin)
        return error_set(error, ERROR_CORRUPT, "the header is damaged: tensor %s has no valid data_offsets", name);
    if ((uint64_t)end > room)
        return error_set(error, ERROR_CORRUPT,
                         "the file is cut short: it ends before tensor %s does; download it again", name);
    if (safetensors_has(files, name))
        return error_set(error, ERROR_INVALID, "tensor %s is in another shard too", name);
    json_object_object_add(files->places, name, json_object_new_int64((int64_t)files->records.count));
    array_push(&files->records, (Record){json_object_get(description), data + begin, (size_t)(end - begin)});
    return true;
}

static bool add_records(Safetensors *files, json_object *header, const uint8_t *data, size_t room, Error *error) {
    // MLX changes norms and convolutions when it saves, under the same names.
    if (text_is(json_string(json_member(json_member(header, "__metadata__"), "format")), "mlx"))
        return error_set(error, ERROR_INVALID, "it was converted for MLX; use the original model, or a GGUF of it");
    json_object_object_foreach(header, name, description) {
        if (strcmp(name, "__metadata__") != 0 && !add_record(files, name, description, data, room, error))
            return false;
    }
    return true;
}

static bool read_shard(Safetensors *files, const Mapping *shard, Error *error) {
    uint64_t length = 0;
    memcpy(&length, shard->bytes, shard->size < LENGTH_BYTES ? shard->size : LENGTH_BYTES);
    if (length > MAX_HEADER_BYTES)
        return error_set(error, ERROR_INVALID, "this is not a safetensors file, or its header is over %d MiB",
                         MAX_HEADER_BYTES >> 20);
    size_t data_offset = LENGTH_BYTES + length;
    if (data_offset > shard->size)
        return error_set(error, ERROR_CORRUPT, "the file is cut short: it ends inside its header; download it again");
    char *text = string_format("%.*s", (int)length, length ? (const char *)shard->bytes + LENGTH_BYTES : "");
    json_object *header = file_parse_json(text, error);
    bool is_read = header && add_records(files, header, shard->bytes + data_offset, shard->size - data_offset, error);
    json_object_put(header);
    free(text);
    return is_read;
}

static bool add_shard(Safetensors *files, const char *folder, const char *name, Error *error) {
    if (!*name || strchr(name, '/'))
        return error_set(error, ERROR_INVALID, INDEX_FILE " names \"%s\", which is not a file of this folder", name);
    if (files->shards.count == MAX_SHARDS)
        return error_set(error, ERROR_LIMIT, INDEX_FILE " names more than %d shards", MAX_SHARDS);
    char *path = string_format("%s/%s", folder, name);
    Mapping shard;
    bool is_added = mapping_open(&shard, path, error) && read_shard(files, &shard, error);
    array_push(&files->shards, shard);
    free(path);
    return is_added || error_wrap(error, "%s", name);
}

static bool add_indexed_shards(Safetensors *files, const char *folder, Error *error) {
    if (!file_exists(folder, INDEX_FILE))
        return error_set(error, ERROR_NOT_FOUND, "the folder has neither " SINGLE_FILE " nor " INDEX_FILE);
    json_object *index = file_read_json(folder, INDEX_FILE, false, error), *seen = json_object_new_object();
    struct lh_entry *entry = json_first_member(json_member(index, "weight_map"));
    bool is_added = index && (entry || error_set(error, ERROR_INVALID, INDEX_FILE " has no weight_map"));
    for (; is_added && entry; entry = entry->next) {
        const char *name = json_string(lh_entry_v(entry)).bytes;
        is_added = json_object_object_get_ex(seen, name, NULL) || add_shard(files, folder, name, error);
        json_object_object_add(seen, name, NULL);
    }
    json_object_put(seen);
    json_object_put(index);
    return is_added;
}

Safetensors *safetensors_open(const char *folder, Error *error) {
    Safetensors *files = memory_zeroed(1, sizeof *files);
    files->places = json_object_new_object();
    if (file_exists(folder, SINGLE_FILE) ? add_shard(files, folder, SINGLE_FILE, error)
                                         : add_indexed_shards(files, folder, error))
        return files;
    safetensors_close(files);
    return NULL;
}

void safetensors_close(Safetensors *files) {
    if (!files)
        return;
    for (size_t i = 0; i < files->shards.count; i++)
        mapping_close(&files->shards.items[i]);
    for (size_t i = 0; i < files->records.count; i++)
        json_object_put(files->records.items[i].description);
    array_free(&files->shards);
    array_free(&files->records);
    json_object_put(files->places);
    free(files);
}

bool safetensors_has(const Safetensors *files, const char *name) {
    return json_member(files->places, name) != NULL;
}

static bool read_type(json_object *dtype, TensorType *type) {
    Text name = json_string(dtype);
    *type = text_is(name, "BF16") ? TYPE_BF16 : text_is(name, "F16") ? TYPE_F16 : TYPE_F32;
    return *type != TYPE_F32 || text_is(name, "F32");
}

static bool has_sizes(json_object *shape, const int *sizes, size_t count) {
    for (size_t theirs = 0, ours = 0;; theirs++, ours++) {
        while (natural_at(shape, theirs) == 1)
            theirs++;
        while (ours < count && sizes[ours] == 1)
            ours++;
        if (ours == count || natural_at(shape, theirs) != sizes[ours])
            return ours == count && theirs == json_item_count(shape);
    }
}

bool safetensors_take(Safetensors *files, const char *name, int experts, int rows, int columns, StoredTensor *tensor,
                      Error *error) {
    if (!safetensors_has(files, name))
        return error_set(error, ERROR_INVALID, "tensor %s is missing", name);
    Record *record = &files->records.items[json_object_get_int(json_member(files->places, name))];
    json_object *dtype = json_member(record->description, "dtype"), *shape = json_member(record->description, "shape");
    if (!read_type(dtype, &tensor->type))
        return error_set(error, ERROR_INVALID,
                         "tensor %s has type %s, and Baton reads safetensors of BF16, F16 and F32", name,
                         json_object_to_json_string(dtype));
    if (!has_sizes(shape, (int[]){experts, rows, columns}, 3))
        return error_set(error, ERROR_INVALID, "tensor %s is %.80s, but the model's shape needs %d x %d x %d", name,
                         json_object_to_json_string(shape), experts, rows, columns);
    if (record->size != quant_bytes(tensor->type, (size_t)experts * (size_t)rows * (size_t)columns))
        return error_set(error, ERROR_CORRUPT, "a header is damaged: the bytes of tensor %s do not fit its shape",
                         name);
    tensor->data = record->data;
    record->is_taken = true;
    return true;
}

const char *safetensors_untaken(const Safetensors *files, const char *prefix) {
    json_object_object_foreach(files->places, name, place) {
        if (!files->records.items[json_object_get_int(place)].is_taken && strncmp(name, prefix, strlen(prefix)) == 0)
            return name;
    }
    return NULL;
}
