#include "router/json.h"

#include "router/limits.h"

#include <json-c/json_visit.h>
#include <math.h>
#include <utf8proc.h>

// Counts before parsing, since the tree can be hundreds of times the size of its text.
static bool check_size(Text text, Error *error) {
    if (text.length <= 2 * MAX_JSON_CONTAINERS)
        return true;
    size_t containers = 0, values = 0;
    bool quoted = false;
    for (size_t i = 0; i < text.length; i++) {
        char byte = text.bytes[i];
        if (byte == '\\')
            i++;
        else if (byte == '"')
            quoted = !quoted;
        else if (!quoted && byte == '\'') // json-c takes such keys, in which a quote would throw this count off
            return error_set(error, ERROR_INVALID, "a single quote at byte %zu", i);
        else if (!quoted)
            containers += byte == '{' || byte == '[', values += byte == ',';
    }
    if (containers > MAX_JSON_CONTAINERS || values > MAX_JSON_VALUES)
        return error_set(error, ERROR_LIMIT, "it has more than the %d objects and arrays, or %d values, allowed",
                         MAX_JSON_CONTAINERS, MAX_JSON_VALUES);
    return true;
}

// json-c takes NaN and Infinity even in strict mode.
static int refuse_infinite(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                           void *context) {
    (void)flags, (void)parent, (void)key, (void)index, (void)context;
    bool finite = !json_object_is_type(value, json_type_double) || isfinite(json_object_get_double(value));
    return finite ? JSON_C_VISIT_RETURN_CONTINUE : JSON_C_VISIT_RETURN_ERROR;
}

static bool check_parsed(json_object *value, json_tokener *tokener, size_t length, Error *error) {
    enum json_tokener_error status = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    if (status == json_tokener_continue)
        return error_set(error, ERROR_INVALID, length ? "it ends too early" : "it is empty");
    if (status == json_tokener_error_depth)
        return error_set(error, ERROR_LIMIT, "its nesting is deeper than the %d levels allowed", MAX_JSON_DEPTH);
    if (status != json_tokener_success)
        return error_set(error, ERROR_INVALID, "%s at byte %zu", json_tokener_error_desc(status), end);
    if (end < length)
        return error_set(error, ERROR_INVALID, "more follows its end, at byte %zu", end);
    if (!json_object_is_type(value, json_type_object))
        return error_set(error, ERROR_INVALID, "it is not an object");
    if (json_c_visit(value, 0, refuse_infinite, NULL) < 0)
        return error_set(error, ERROR_INVALID, "it has a number that is not finite");
    return true;
}

json_object *json_parse_object(Text text, Error *error) {
    if (text_starts_with(text, TEXT("\xEF\xBB\xBF")))
        text = text_from(text, 3);
    if (!check_size(text, error))
        return NULL;
    json_tokener *tokener = json_tokener_new_ex(MAX_JSON_DEPTH);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
    json_object *value = json_tokener_parse_ex(tokener, text.length ? text.bytes : "", (int)text.length);
    if (!check_parsed(value, tokener, text.length, error)) {
        json_object_put(value);
        value = NULL;
    }
    json_tokener_free(tokener);
    return value;
}

// How many bytes at the start of the text can stand in a JSON string, or in JSON itself, as they are.
static size_t plain_length(const uint8_t *bytes, size_t length, bool is_json) {
    size_t done = 0;
    while (done < length && bytes[done] >= ' ' && (is_json || (bytes[done] != '"' && bytes[done] != '\\'))) {
        int32_t character = 0;
        ssize_t size = bytes[done] < 0x80 ? 1 : utf8proc_iterate(bytes + done, (ssize_t)(length - done), &character);
        // Some readers of event streams take these three for line ends.
        if (size < 0 || character == 0x85 || character == 0x2028 || character == 0x2029)
            break;
        done += (size_t)size;
    }
    return done;
}

static void write_escaped(Buffer *out, Text text, bool is_json) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    for (size_t done = 0; done < text.length;) {
        size_t plain = plain_length(bytes + done, text.length - done, is_json);
        buffer_append(out, bytes + done, plain);
        done += plain;
        if (done == text.length)
            break;
        int32_t character;
        ssize_t size = utf8proc_iterate(bytes + done, (ssize_t)(text.length - done), &character);
        if (character == '"' || character == '\\' || character == '\n')
            buffer_append(out, (char[]){'\\', character == '\n' ? 'n' : (char)character}, 2);
        else
            buffer_printf(out, "\\u%04x", size < 0 ? 0xFFFD : character);
        done += size < 0 ? 1 : (size_t)size;
    }
}

static void write_text(Buffer *out, Text text) {
    buffer_append_byte(out, '"');
    write_escaped(out, text, false);
    buffer_append_byte(out, '"');
}

static void write_argument(Buffer *out, char kind, va_list *arguments) {
    if (kind == 's') {
        const char *string = va_arg(*arguments, const char *);
        string ? write_text(out, text_of_string(string)) : buffer_append_string(out, "null");
    } else if (kind == 't') {
        write_text(out, va_arg(*arguments, Text));
    } else if (kind == 'r') {
        buffer_append_string(out, va_arg(*arguments, const char *));
    } else if (kind == 'd') {
        buffer_printf(out, "%d", va_arg(*arguments, int));
    } else if (kind == 'l') {
        buffer_printf(out, "%lld", (long long)va_arg(*arguments, int64_t));
    } else if (kind == 'f') {
        double number = va_arg(*arguments, double);
        isfinite(number) ? buffer_printf(out, "%.9g", number) : buffer_append_string(out, "null");
    } else if (kind == 'b') {
        buffer_append_string(out, va_arg(*arguments, int) ? "true" : "false");
    } else {
        int flags = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE;
        write_escaped(out, text_of_string(json_object_to_json_string_ext(va_arg(*arguments, json_object *), flags)),
                      true);
    }
}

void json_write(Buffer *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    while (*format) {
        size_t length = strcspn(format, "%");
        char *copy = buffer_extend(out, length);
        for (size_t i = 0; i < length; i++)
            copy[i] = format[i] == '\'' ? '"' : format[i];
        format += length;
        if (*format) {
            write_argument(out, format[1], &arguments);
            format += 2;
        }
    }
    va_end(arguments);
}

void json_separate(Buffer *out) {
    if (!strchr("[{", out->data[out->size - 1]))
        buffer_append_byte(out, ',');
}
