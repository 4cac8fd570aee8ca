#include "engine/text/json.h"

#include <json-c/json_pointer.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_DEPTH = 128 };

json_object *json_member(json_object *object, const char *key) {
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

json_object *json_at(json_object *root, const char *pointer) {
    json_object *value = NULL;
    return root && json_pointer_get(root, pointer, &value) == 0 ? value : NULL;
}

const char *json_text_at(json_object *root, const char *pointer) {
    return json_string(json_at(root, pointer)).bytes;
}

json_object *json_item(json_object *array, size_t index) {
    return index < json_item_count(array) ? json_object_array_get_idx(array, index) : NULL;
}

struct lh_entry *json_first_member(json_object *object) {
    return json_object_is_type(object, json_type_object) ? lh_table_head(json_object_get_object(object)) : NULL;
}

bool json_is_false(json_object *boolean) {
    return json_object_is_type(boolean, json_type_boolean) && !json_object_get_boolean(boolean);
}

Text json_python_word(json_object *value) {
    return !value ? TEXT("None") : json_is_false(value) ? TEXT("False") : TEXT("True");
}

size_t json_item_count(json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

Text json_string(json_object *string) {
    if (!json_object_is_type(string, json_type_string))
        return TEXT("");
    return (Text){json_object_get_string(string), (size_t)json_object_get_string_len(string)};
}

JsonType json_type_of(json_object *value) {
    static const JsonType types[] = {
        [json_type_null] = JSON_NULL,     [json_type_boolean] = JSON_BOOLEAN, [json_type_double] = JSON_FRACTION,
        [json_type_int] = JSON_INTEGER,   [json_type_object] = JSON_OBJECT,   [json_type_array] = JSON_ARRAY,
        [json_type_string] = JSON_STRING,
    };
    return types[json_object_get_type(value)];
}

void json_escape(Buffer *out, Text text) {
    static const char named[] = "\"\\\b\f\n\r\t", names[] = "\"\\bfnrt";
    size_t done = 0;
    for (size_t at = 0; at < text.length; at++) {
        uint8_t byte = (uint8_t)text.bytes[at];
        if (byte >= 0x20 && byte != '"' && byte != '\\')
            continue;
        buffer_append(out, text.bytes + done, at - done);
        done = at + 1;
        const char *name = byte ? strchr(named, byte) : NULL;
        if (name)
            buffer_append(out, (char[]){'\\', names[name - named]}, 2);
        else
            buffer_printf(out, "\\u%04x", byte);
    }
    text_append(out, text_from(text, done));
}

static void spell_string(Buffer *out, Text text) {
    text_append(out, TEXT("\""));
    json_escape(out, text);
    text_append(out, TEXT("\""));
}

// Python's repr(): the fewest digits that read back the same, with an exponent only below 1e-4 and from 1e16.
static void spell_double(Buffer *out, double value) {
    if (!isfinite(value)) {
        text_append(out, isnan(value) ? TEXT("NaN") : value > 0 ? TEXT("Infinity") : TEXT("-Infinity"));
        return;
    }
    char digits[32];
    int decimals = -1;
    do
        (void)snprintf(digits, sizeof digits, "%.*e", ++decimals, value);
    while (decimals < 16 && strtod(digits, NULL) != value);
    int exponent = (int)strtol(strchr(digits, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        text_append(out, text_of_string(digits));
    else
        buffer_printf(out, "%.*f", decimals > exponent ? decimals - exponent : 1, value);
}

void json_spell(Buffer *out, json_object *value) {
    JsonType type = json_type_of(value);
    if (type == JSON_OBJECT) {
        text_append(out, TEXT("{"));
        for (struct lh_entry *entry = json_first_member(value); entry; entry = entry->next) {
            spell_string(out, text_of_string(lh_entry_k(entry)));
            text_append(out, TEXT(": "));
            json_spell(out, lh_entry_v(entry));
            text_append(out, entry->next ? TEXT(", ") : TEXT(""));
        }
        text_append(out, TEXT("}"));
    } else if (type == JSON_ARRAY) {
        text_append(out, TEXT("["));
        for (size_t i = 0; i < json_item_count(value); i++) {
            text_append(out, i ? TEXT(", ") : TEXT(""));
            json_spell(out, json_object_array_get_idx(value, i));
        }
        text_append(out, TEXT("]"));
    } else if (type == JSON_STRING) {
        spell_string(out, json_string(value));
    } else if (type == JSON_FRACTION) {
        spell_double(out, json_object_get_double(value));
    } else if (type == JSON_INTEGER && json_object_get_int64(value) < 0) {
        buffer_printf(out, "%" PRId64, json_object_get_int64(value));
    } else if (type == JSON_INTEGER) {
        buffer_printf(out, "%" PRIu64, json_object_get_uint64(value));
    } else {
        text_append(out, !value ? TEXT("null") : json_object_get_boolean(value) ? TEXT("true") : TEXT("false"));
    }
}

// Each take_ function moves *text past what it names and says whether that was there.
static bool take_one_of(Text *text, const char *set) {
    return text->length && !text_skip(text_before(*text, 1), set).length && text_take(text, text_before(*text, 1));
}

static bool take_digits(Text *text) {
    size_t length = text->length;
    *text = text_skip(*text, "0123456789");
    return text->length < length;
}

static bool take_mark(Text *text, Text mark) {
    *text = text_skip(*text, ASCII_SPACE);
    return text_take(text, mark);
}

static JsonType take_number(Text *text) {
    text_take(text, TEXT("-"));
    if (!text_take(text, TEXT("0")) && !take_digits(text))
        return 0;
    size_t after_integer = text->length;
    if (text_take(text, TEXT(".")) && !take_digits(text))
        return 0;
    if (take_one_of(text, "eE")) {
        take_one_of(text, "+-");
        if (!take_digits(text))
            return 0;
    }
    return text->length == after_integer ? JSON_INTEGER : JSON_FRACTION;
}

static bool take_rest_of_string(Text *text) {
    while (!text_take(text, TEXT("\""))) {
        if (!text->length || (uint8_t)text->bytes[0] < 0x20)
            return false;
        if (text_take(text, TEXT("\\u"))) {
            for (int i = 0; i < 4; i++)
                if (!take_one_of(text, "0123456789abcdefABCDEF"))
                    return false;
        } else if (!text_take(text, TEXT("\\"))) {
            *text = text_from(*text, 1);
        } else if (!take_one_of(text, "\"\\/bfnrt")) {
            return false;
        }
    }
    return true;
}

static JsonType take_value(Text *text, int depth) {
    if (take_mark(text, TEXT("\"")))
        return take_rest_of_string(text) ? JSON_STRING : 0;
    if (text_take(text, TEXT("null")))
        return JSON_NULL;
    if (text_take(text, TEXT("true")) || text_take(text, TEXT("false")))
        return JSON_BOOLEAN;
    JsonType type = text_take(text, TEXT("{")) ? JSON_OBJECT : text_take(text, TEXT("[")) ? JSON_ARRAY : 0;
    if (!type)
        return take_number(text);
    Text closer = type == JSON_OBJECT ? TEXT("}") : TEXT("]");
    if (take_mark(text, closer))
        return type;
    do {
        if (type == JSON_OBJECT &&
            !(take_mark(text, TEXT("\"")) && take_rest_of_string(text) && take_mark(text, TEXT(":"))))
            return 0;
        if (depth == MAX_DEPTH || !take_value(text, depth + 1))
            return 0;
    } while (take_mark(text, TEXT(",")));
    return text_take(text, closer) ? type : 0;
}

JsonType json_classify(Text text) {
    JsonType type = take_value(&text, 0);
    return text_skip(text, ASCII_SPACE).length ? 0 : type;
}
