#include "engine/text/text.h"

#include <utf8proc.h>

size_t text_find(Text text, Text needle) {
    const char *found = text.length ? memmem(text.bytes, text.length, needle.bytes, needle.length) : NULL;
    return found ? (size_t)(found - text.bytes) : text.length;
}

bool text_contains(Text text, Text needle) {
    return text_find(text, needle) < text.length;
}

Text text_after_last(Text text, Text needle) {
    for (size_t at; (at = text_find(text, needle)) < text.length;)
        text = text_from(text, at + needle.length);
    return text;
}

Text text_skip(Text text, const char *set) {
    while (text.length && text.bytes[0] && strchr(set, text.bytes[0]))
        text = text_from(text, 1);
    return text;
}

Text text_skip_end(Text text, const char *set) {
    while (text.length && text.bytes[text.length - 1] && strchr(set, text.bytes[text.length - 1]))
        text.length--;
    return text;
}

// The length of the whitespace character that the text starts with, or 0.
static size_t space_length(Text text) {
    int32_t code;
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)text.bytes, (utf8proc_ssize_t)text.length, &code);
    if (length <= 0)
        return 0;
    const utf8proc_property_t *property = utf8proc_get_property(code);
    bool is_space = property->category == UTF8PROC_CATEGORY_ZS || property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
                    property->bidi_class == UTF8PROC_BIDI_CLASS_B || property->bidi_class == UTF8PROC_BIDI_CLASS_S;
    return is_space ? (size_t)length : 0;
}

Text text_trim(Text text) {
    for (size_t length; (length = space_length(text));)
        text = text_from(text, length);
    while (text.length) {
        size_t last = text.length - 1;
        while (last && (text.bytes[last] & 0xc0) == 0x80)
            last--;
        if (space_length(text_from(text, last)) != text.length - last)
            break;
        text.length = last;
    }
    return text;
}
