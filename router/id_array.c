#include "router/id_array.h"

#include "common/memory.h"
#include "engine/text/json.h"
#include "proto/seal.h"
#include "router/json.h"
#include "router/limits.h"

enum { MAX_DIGITS = 9 };

static inline bool take_mark(Text *text, char mark) {
    while (text->length &&
           (*text->bytes == ' ' || *text->bytes == '\n' || *text->bytes == '\r' || *text->bytes == '\t'))
        *text = text_from(*text, 1);
    return text_take(text, (Text){&mark, 1});
}

static bool take_id(Text *text, TokenList *ids) {
    if (take_mark(text, '0')) {
        token_list_add(ids, 0);
        return true;
    }
    size_t digits = 0;
    int32_t id = 0;
    while (digits < text->length && digits < MAX_DIGITS && (uint8_t)(text->bytes[digits] - '0') < 10)
        id = 10 * id + (text->bytes[digits++] - '0');
    *text = text_from(*text, digits);
    token_list_add(ids, id);
    return digits > 0 && ids->count <= MAX_JSON_VALUES;
}

static bool take_ids(Text *text, TokenList *ids) {
    if (!take_mark(text, '['))
        return false;
    while (take_id(text, ids))
        if (!take_mark(text, ','))
            return take_mark(text, ']');
    return false;
}

// What was found may lie in an inner object, or be a key that comes again. So the rest is parsed with a number in its
// place that no client can know, which must then be the member's value.
static json_object *parse_around(Text before, Text after, const char *key) {
    int64_t stand_in = (int64_t)(seal_random() >> 1);
    Buffer text = {0};
    text_append(&text, before);
    buffer_printf(&text, "%" PRId64 " ", stand_in);
    text_append(&text, after);
    json_object *body = json_parse_object(text_of_buffer(&text), &(Error){0});
    buffer_free(&text);
    if (json_object_get_int64(json_member(body, key)) == stand_in)
        return body;
    json_object_put(body);
    return NULL;
}

static void free_ids(json_object *array, void *ids) {
    (void)array;
    token_list_free(ids);
    free(ids);
}

json_object *id_array_parse(Text text, const char *key) {
    char *quoted = string_format("\"%s\"", key);
    Text rest = text_from(text, text_find(text, text_of_string(quoted)));
    bool is_member = text_take(&rest, text_of_string(quoted)) && take_mark(&rest, ':');
    free(quoted);
    Text before = text_before(text, text.length - rest.length);
    TokenList ids = {0};
    json_object *body = is_member && take_ids(&rest, &ids) ? parse_around(before, rest, key) : NULL;
    if (!body) {
        token_list_free(&ids);
        return NULL;
    }
    json_object *array = json_object_new_array();
    json_object_set_userdata(array, memory_copy(&ids, 1, sizeof ids), free_ids);
    json_object_object_add(body, key, array);
    return body;
}

const TokenList *id_array_tokens(json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_get_userdata(array) : NULL;
}
