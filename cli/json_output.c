#include "cli/json_output.h"

#include <stdio.h>

void json_add_text(json_object *object, const char *name, const char *text) {
    json_object_object_add(object, name, json_object_new_string(text));
}

void json_add_count(json_object *object, const char *name, uint64_t count) {
    json_object_object_add(object, name, json_object_new_uint64(count));
}

void json_add_real(json_object *object, const char *name, double value) {
    json_object_object_add(object, name, json_object_new_double(value));
}

const char *json_pretty(json_object *value) {
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE);
}

void json_print(json_object *value) {
    puts(json_pretty(value));
    json_object_put(value);
}

void json_print_item(json_object *item, size_t index) {
    printf("%s\n%s", index ? "," : "[", json_object_to_json_string_ext(item, JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(item);
}

void json_end_items(size_t count) {
    puts(count ? "\n]" : "[]");
}
