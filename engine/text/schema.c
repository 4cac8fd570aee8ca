#include "engine/text/schema.h"

#include "common/memory.h"

enum { MAX_VISITS = 512 }; // of subschemas for one question, since references may form a cycle

typedef struct {
    json_object *root;
    int visits;
} Walk;

json_object *schema_find_tool(json_object *tools, Text name) {
    for (size_t i = 0; i < json_item_count(tools); i++) {
        json_object *function = json_member(json_object_array_get_idx(tools, i), "function");
        if (text_equals(json_string(json_member(function, "name")), name))
            return function;
    }
    return NULL;
}

// A reference is a JSON pointer in a URI fragment, so its steps have both kinds of escape.
static void unescape_step(Text step, Buffer *out) {
    for (size_t at = 0; at < step.length; at++) {
        char byte = step.bytes[at];
        if (byte == '%' && at + 2 < step.length) {
            byte = (char)strtol((char[]){step.bytes[at + 1], step.bytes[at + 2], 0}, NULL, 16);
            at += 2;
        } else if (byte == '~' && at + 1 < step.length) {
            byte = step.bytes[++at] == '1' ? '/' : '~';
        }
        buffer_append_byte(out, byte);
    }
}

json_object *schema_follow(json_object *root, Text reference) {
    if (!text_equals(reference, TEXT("#")) && !text_starts_with(reference, TEXT("#/")))
        return NULL;
    json_object *schema = root;
    Buffer step = {0};
    for (Text rest = text_from(reference, 1); schema && rest.length;) {
        rest = text_from(rest, 1);
        size_t end = text_find(rest, TEXT("/"));
        buffer_truncate(&step, 0);
        unescape_step(text_before(rest, end), &step);
        const char *key = buffer_string(&step);
        size_t index = strtoul(key, NULL, 10);
        schema = index < json_item_count(schema) ? json_object_array_get_idx(schema, index) : json_member(schema, key);
        rest = text_from(rest, end);
    }
    buffer_free(&step);
    return schema;
}

static unsigned types_of_name(Text name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"string", JSON_STRING},   {"integer", JSON_INTEGER}, {"number", JSON_INTEGER | JSON_FRACTION},
                 {"boolean", JSON_BOOLEAN}, {"null", JSON_NULL},       {"array", JSON_ARRAY},
                 {"object", JSON_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (text_equals(name, text_of_string(names[i].name)))
            return names[i].types;
    return 0;
}

unsigned schema_named_types(json_object *type) {
    unsigned types = types_of_name(json_string(type));
    for (size_t i = 0; i < json_item_count(type); i++)
        types |= types_of_name(json_string(json_object_array_get_idx(type, i)));
    return types;
}

// The types that a schema states itself, or 0.
static unsigned stated_types(json_object *schema) {
    json_object *constant, *choices = json_member(schema, "enum");
    unsigned types = schema_named_types(json_member(schema, "type"));
    if (json_object_object_get_ex(schema, "const", &constant))
        types |= json_type_of(constant);
    for (size_t i = 0; i < json_item_count(choices); i++)
        types |= json_type_of(json_object_array_get_idx(choices, i));
    return types;
}

// Every type that is mentioned for the schema's member `key`, or for the schema itself if that is NULL.
static unsigned mentioned_types(Walk *walk, json_object *schema, const char *key) {
    if (!schema || ++walk->visits > MAX_VISITS)
        return 0;
    unsigned types = key ? 0 : stated_types(schema);
    if (key) {
        json_object *member = json_member(json_member(schema, "properties"), key);
        if (!member && json_type_of(json_member(schema, "additionalProperties")) == JSON_OBJECT)
            member = json_member(schema, "additionalProperties");
        types = mentioned_types(walk, member, NULL);
        types = member && !types ? JSON_ANY : types;
    }
    types |= mentioned_types(walk, schema_follow(walk->root, json_string(json_member(schema, "$ref"))), key);
    static const char *const combiners[] = {"anyOf", "oneOf", "allOf"};
    for (size_t c = 0; c < COUNT_OF(combiners); c++) {
        json_object *branches = json_member(schema, combiners[c]);
        for (size_t i = 0; i < json_item_count(branches) && walk->visits < MAX_VISITS; i++)
            types |= mentioned_types(walk, json_object_array_get_idx(branches, i), key);
    }
    // OpenAPI's way to allow null.
    return types && !key && json_object_get_boolean(json_member(schema, "nullable")) ? types | JSON_NULL : types;
}

unsigned schema_parameter_types(json_object *parameters, const char *key) {
    return mentioned_types(&(Walk){.root = parameters}, parameters, key);
}
