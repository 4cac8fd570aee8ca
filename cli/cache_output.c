#include "cli/cache.h"
#include "common/clock.h"

#include <unistd.h>

const char *cache_store_name(const Cache *cache, const Member *member) {
    return cache->settings->directory ? cache->settings->directory : member->url.text;
}

KeyText cache_key_text(ProtobufCBinaryData key, int digits) {
    KeyText result = {"?"};
    if (field_key(key))
        key_format(field_key(key), result.text)[digits] = 0;
    return result;
}

const char *cache_tenant_text(const char *tenant) {
    return *tenant ? tenant : "-";
}

void json_add_text(json_object *object, const char *name, const char *text) {
    json_object_object_add(object, name, json_object_new_string(text));
}

void json_add_count(json_object *object, const char *name, uint64_t count) {
    json_object_object_add(object, name, json_object_new_uint64(count));
}

void json_print(json_object *value) {
    puts(json_object_to_json_string_ext(value, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(value);
}

void json_print_item(json_object *item, size_t index) {
    printf("%s\n%s", index ? "," : "[", json_object_to_json_string_ext(item, JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(item);
}

void json_end_items(size_t count) {
    puts(count ? "\n]" : "[]");
}

void cache_progress(const char *what, uint64_t done, uint64_t total) {
    enum { QUIET_MS = 1000, TERMINAL_MS = 200, LOG_MS = 5000 };
    static int64_t next_ms;
    static bool has_shown;
    bool is_terminal = isatty(STDERR_FILENO), is_last = done >= total;
    if (!next_ms)
        next_ms = clock_now_ms() + QUIET_MS;
    if (is_last ? !has_shown : clock_now_ms() < next_ms)
        return;
    fprintf(stderr, "%s: %llu of %llu%c", what, (unsigned long long)done, (unsigned long long)total,
            is_terminal && !is_last ? '\r' : '\n');
    has_shown = !is_last;
    next_ms = clock_now_ms() + (is_terminal ? TERMINAL_MS : LOG_MS);
}
