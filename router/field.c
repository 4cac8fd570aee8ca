#include "router/field.h"

#include "router/limits.h"

#include <math.h>
#include <stdio.h>

static void write_path(const Field *field, Buffer *path) {
    if (!field->parent)
        return;
    write_path(field->parent, path);
    if (field->key)
        buffer_printf(path, "%s%s", path->size ? "." : "", field->key);
    else
        buffer_printf(path, "[%d]", field->index);
}

bool field_fail(Field field, const char *format, ...) {
    if (field.fault->kind)
        return false;
    Buffer text = {0};
    write_path(&field, &text);
    snprintf(field.fault->field, sizeof field.fault->field, "%s", buffer_string(&text));
    buffer_truncate(&text, 0);
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    fault_set(field.fault, FAULT_INVALID, "'%s' %s", field.fault->field, buffer_string(&text));
    buffer_free(&text);
    return false;
}

Field field_parse_body(Text text, Fault *fault) {
    Error error;
    json_object *body = json_parse_object(text, &error);
    if (!body)
        fault_set(fault, FAULT_INVALID, "The request body is not usable JSON: %s", error.message);
    return (Field){.value = body, .fault = fault};
}

static bool has_type(Field field, json_type type, const char *description) {
    return field.value && (field_is(field, type) || field_fail(field, "must be %s", description));
}

json_object *field_object(Field field) {
    return has_type(field, json_type_object, "an object") ? field.value : NULL;
}

Field field_get(const Field *object, const char *key) {
    json_object *value = field_object(*object) ? json_object_object_get(object->value, key) : NULL;
    return (Field){.value = value, .fault = object->fault, .parent = object, .key = key};
}

Field field_need(const Field *object, const char *key) {
    Field field = field_get(object, key);
    if (!field.value)
        field_fail(field, "is required");
    return field;
}

Field field_either(const Field *object, const char *key, const char *other_key) {
    Field field = field_get(object, key);
    return field.value ? field : field_get(object, other_key);
}

int field_count(Field array, int limit) {
    size_t count = has_type(array, json_type_array, "an array") ? json_object_array_length(array.value) : 0;
    if (count <= (size_t)limit)
        return (int)count;
    field_fail(array, "has %zu items, and the limit is %d", count, limit);
    return 0;
}

Field field_at(const Field *array, int index) {
    Field field = {json_object_array_get_idx(array->value, (size_t)index), array->fault, array, NULL, index};
    if (!field.value)
        field_fail(field, "must not be null");
    return field;
}

Text field_text(Field field) {
    if (!has_type(field, json_type_string, "a string"))
        return (Text){0};
    return (Text){json_object_get_string(field.value), (size_t)json_object_get_string_len(field.value)};
}

const char *field_name(Field field, const char *absent) {
    Text text = field_text(field);
    if (!text.bytes)
        return absent;
    if (text.length <= MAX_NAME_BYTES && strlen(text.bytes) == text.length)
        return text.bytes;
    field_fail(field, "must be at most %d bytes long, and have no NUL", MAX_NAME_BYTES);
    return absent;
}

int field_choice(Field field, const char *choices, int absent) {
    Text text = field_text(field);
    if (!text.bytes)
        return absent;
    const char *choice = choices;
    for (int index = 0;; index++) {
        size_t length = strcspn(choice, "|");
        if (length == text.length && memcmp(choice, text.bytes, length) == 0)
            return index;
        if (!choice[length])
            break;
        choice += length + 1;
    }
    field_fail(field, "must be one of %s, not '%.64s'", choices, text.bytes);
    return absent;
}

bool field_bool(Field field, bool absent) {
    return has_type(field, json_type_boolean, "true or false") ? json_object_get_boolean(field.value) : absent;
}

int64_t field_integer(Field field, int64_t min, int64_t max, int64_t absent) {
    if (!field.value)
        return absent;
    // Some languages write every number with a fraction.
    bool whole = field_is(field, json_type_int) ||
                 (field_is(field, json_type_double) && fmod(json_object_get_double(field.value), 1) == 0);
    int64_t value = whole ? json_object_get_int64(field.value) : 0;
    if (whole && value >= min && value <= max)
        return value;
    field_fail(field, "must be an integer from %lld to %lld", (long long)min, (long long)max);
    return absent;
}

double field_number(Field field, double min, double max, double absent) {
    if (!field.value)
        return absent;
    bool is_number = field_is(field, json_type_int) || field_is(field, json_type_double);
    double value = is_number ? json_object_get_double(field.value) : NAN;
    if (value >= min && value <= max)
        return value;
    field_fail(field, "must be a number from %g to %g", min, max);
    return absent;
}
