#include "cli/mooncake.h"

#include "common/text_file.h"

#include <json-c/json.h>
#include <math.h>
#include <sys/param.h>

enum { MAX_FILE_BYTES = 1 << 30 };

static bool read_time(json_object *line, double earliest_ms, double *time_ms, Error *error) {
    json_object *value = json_object_object_get(line, "timestamp");
    *time_ms = json_object_get_double(value);
    bool is_number = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    if (!is_number || !isfinite(*time_ms) || *time_ms < 0)
        return error_set(error, ERROR_INVALID, "\"timestamp\" must be a number of milliseconds, 0 or more");
    return *time_ms >= earliest_ms ||
           error_set(error, ERROR_INVALID, "\"timestamp\" is earlier than the one before; sort the trace by it");
}

static bool read_length(json_object *line, const char *name, int least, int *length, Error *error) {
    json_object *value = json_object_object_get(line, name);
    *length = json_object_get_int(value);
    return (json_object_is_type(value, json_type_int) && *length >= least && *length <= MOONCAKE_MAX_TOKENS) ||
           error_set(error, ERROR_INVALID, "\"%s\" must be a whole number from %d to %d", name, least,
                     MOONCAKE_MAX_TOKENS);
}

static bool read_blocks(json_object *line, MooncakeRequest *request, Error *error) {
    json_object *ids = json_object_object_get(line, "hash_ids");
    request->block_count = howmany(request->input_tokens, MOONCAKE_BLOCK_TOKENS);
    if (!json_object_is_type(ids, json_type_array) || json_object_array_length(ids) != (size_t)request->block_count)
        return error_set(error, ERROR_INVALID, "\"hash_ids\" must be an array of %d: an id for each %d input tokens",
                         request->block_count, MOONCAKE_BLOCK_TOKENS);
    request->block_ids = memory_alloc((size_t)request->block_count, sizeof *request->block_ids);
    for (int i = 0; i < request->block_count; i++) {
        json_object *id = json_object_array_get_idx(ids, (size_t)i);
        if (!json_object_is_type(id, json_type_int))
            return error_set(error, ERROR_INVALID, "\"hash_ids\" must hold whole numbers");
        int64_t value = json_object_get_int64(id); // hashes of 64 bits may be written with a sign or without
        request->block_ids[i] = value < 0 ? value : (int64_t)json_object_get_uint64(id);
    }
    return true;
}

static bool read_line(json_tokener *tokener, const char *text, MooncakeTrace *trace, Error *error) {
    double earliest_ms = trace->count ? trace->items[trace->count - 1].arrival_ms : 0;
    json_tokener_reset(tokener);
    json_object *line = json_tokener_parse_ex(tokener, text, -1);
    MooncakeRequest request = {0};
    bool is_read = (json_object_is_type(line, json_type_object) ||
                    error_set(error, ERROR_INVALID, "expected one JSON object, whole on its line")) &&
                   read_time(line, earliest_ms, &request.arrival_ms, error) &&
                   read_length(line, "input_length", 1, &request.input_tokens, error) &&
                   read_length(line, "output_length", 0, &request.output_tokens, error) &&
                   read_blocks(line, &request, error);
    array_push(trace, request);
    json_object_put(line);
    return is_read;
}

bool mooncake_read(const char *path, MooncakeTrace *trace, Error *error) {
    Buffer text = {0};
    if (!text_file_read(path, MAX_FILE_BYTES, &text, error))
        return false;
    json_tokener *tokener = json_tokener_new();
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    bool is_read = true;
    char *rest = text.data;
    for (size_t number = 1; is_read && rest; number++) {
        const char *line = strsep(&rest, "\n");
        if (line[strspn(line, " \t")] && !read_line(tokener, line, trace, error))
            is_read = error_wrap(error, "%s: line %zu", path, number);
    }
    if (is_read && !trace->count)
        is_read = error_set(error, ERROR_INVALID, "%s has no requests", path);
    if (!is_read)
        mooncake_free(trace);
    json_tokener_free(tokener);
    buffer_free(&text);
    return is_read;
}

void mooncake_free(MooncakeTrace *trace) {
    for (size_t i = 0; i < trace->count; i++)
        free(trace->items[i].block_ids);
    array_free(trace);
}
