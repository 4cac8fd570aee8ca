// Arrays and objects, and an object as the parameters of a tool call.
#include "engine/text/grammar/compiler.h"

// Each of these two takes the whitespace after what it names.
static Label mark(Compiler *compiler, Text text, Label next) {
    return program_literal(compiler->grammar, text, program_call(compiler->grammar, compiler->gap, next));
}

static Label value(Compiler *compiler, Label rule, Label next) {
    return program_call(compiler->grammar, rule, program_call(compiler->grammar, compiler->gap, next));
}

Label compile_array(Compiler *compiler, json_object *schema) {
    Grammar *grammar = compiler->grammar;
    bool is_old_tuple = json_type_of(json_member(schema, "items")) == JSON_ARRAY; // as in draft 7
    json_object *prefix = json_member(schema, is_old_tuple ? "items" : "prefixItems");
    Label item =
        compile_value(compiler, json_member(schema, is_old_tuple ? "additionalItems" : "items"), JSON_ANY, FORM_JSON);
    int32_t least = compiler_count(compiler, schema, "minItems", 0);
    int32_t most = compiler_count(compiler, schema, "maxItems", UNBOUNDED);
    // The first item has no comma, so it is written out like those of the prefix.
    int32_t prefix_count = (int32_t)json_item_count(prefix), written = prefix_count ? prefix_count : 1;
    Label end = program_literal(grammar, TEXT("]"), LABEL_RETURN);
    Label rest =
        program_repeat(grammar, mark(compiler, TEXT(","), value(compiler, item, LABEL_RETURN)),
                       least > written ? least - written : 0, most == UNBOUNDED ? most : most - written, RUN_NONE, end);
    for (int32_t i = written - 1; i >= 0; i--) {
        if (prefix_count)
            item = compile_value(compiler, json_object_array_get_idx(prefix, (size_t)i), JSON_ANY, FORM_JSON);
        rest = value(compiler, item, rest);
        rest = program_either(grammar, i ? mark(compiler, TEXT(","), rest) : rest,
                              i >= least && i <= most ? end : LABEL_FAIL);
    }
    return mark(compiler, TEXT("["), rest);
}

static bool lists(json_object *names, const char *name) {
    for (size_t i = 0; i < json_item_count(names); i++)
        if (text_equals(json_string(json_object_array_get_idx(names, i)), text_of_string(name)))
            return true;
    return false;
}

// Pydantic leaves the tag of a union's member out of "required" when it has a default, which is then its one value.
static bool is_tag(json_object *property) {
    return json_member(property, "const") && json_member(property, "default");
}

bool schema_always_has(json_object *schema, const char *key) {
    return is_tag(json_member(json_member(schema, "properties"), key)) || lists(json_member(schema, "required"), key);
}

// `key` is a rule.
static Label parameter(Compiler *compiler, Label key, json_object *schema, Label next) {
    Grammar *grammar = compiler->grammar;
    Text tag = TEXT(VALUE_END_TAG);
    next = program_literal(grammar, text_from(tag, tag.length - 1), program_literal(grammar, TEXT("\n"), next));
    grammar->steps.items[next].ends_value = true;
    next = program_literal(grammar, TEXT("\n"), program_literal(grammar, text_before(tag, tag.length - 1), next));
    next = program_call(grammar, compile_value(compiler, schema, JSON_ANY, FORM_PARAMETER), next);
    return program_literal(grammar, TEXT("<parameter="),
                           program_call(grammar, key, program_literal(grammar, TEXT(">\n"), next)));
}

static Label member(Compiler *compiler, Label key, json_object *schema, Form form, Label next) {
    if (form == FORM_ARGUMENTS)
        return parameter(compiler, key, schema, next);
    next = value(compiler, compile_value(compiler, schema, JSON_ANY, FORM_JSON), next);
    return program_call(compiler->grammar, key, mark(compiler, TEXT(":"), next));
}

static Label comma(Compiler *compiler, Form form, Label next) {
    return form == FORM_ARGUMENTS ? next : mark(compiler, TEXT(","), next);
}

static Label free_members(Compiler *compiler, json_object *schema, Form form, Label end) {
    Grammar *grammar = compiler->grammar;
    json_object *names = json_member(schema, "propertyNames");
    if (form == FORM_ARGUMENTS && schema_other_keyword(names, ""))
        return compiler_refuse(compiler, "propertyNames", "is not enforced for a tool's parameters");
    Label key = form == FORM_JSON ? compile_value(compiler, names, JSON_STRING, FORM_JSON) : compiler->tag_name;
    Label one = member(compiler, key, json_member(schema, "additionalProperties"), form, LABEL_RETURN);
    Label more = program_repeat(grammar, comma(compiler, form, one), 0, UNBOUNDED, RUN_NONE, end);
    return program_either(grammar, program_call(grammar, one, more), end);
}

static Label declared_key(Compiler *compiler, json_object *schema, const char *key, Form form) {
    json_object *names = json_member(schema, "propertyNames");
    if (schema_other_keyword(names, "enum") || (json_member(names, "enum") && !lists(json_member(names, "enum"), key)))
        return compiler_refuse(compiler, "propertyNames", "is not enforced beside named properties");
    if (form == FORM_ARGUMENTS && !call_can_name(text_of_string(key)))
        return compiler_refuse(compiler, "properties", "has a name that a tool call cannot hold");
    json_object *string = json_object_new_string(key);
    Label rule = compile_constant(compiler, string, form == FORM_JSON ? FORM_JSON : FORM_PARAMETER);
    json_object_put(string);
    return rule;
}

// The declared properties, then any others that are required, each with whether it is.
static json_object *list_keys(json_object *schema) {
    json_object *keys = json_object_new_object(), *required = json_member(schema, "required");
    for (struct lh_entry *entry = json_first_member(json_member(schema, "properties")); entry; entry = entry->next)
        json_object_object_add(keys, lh_entry_k(entry), json_object_new_boolean(is_tag(lh_entry_v(entry))));
    for (size_t i = 0; i < json_item_count(required); i++)
        json_object_object_add(keys, json_string(json_object_array_get_idx(required, i)).bytes,
                               json_object_new_boolean(true));
    return keys;
}

Label compile_object(Compiler *compiler, json_object *schema, Form form) {
    Grammar *grammar = compiler->grammar;
    json_object *keys = list_keys(schema), *properties = json_member(schema, "properties");
    json_object *additional = json_member(schema, "additionalProperties");
    // From each property on: `first` if none has been written yet, else `later`.
    Label first = program_literal(grammar, form == FORM_JSON ? TEXT("}") : TEXT(""), LABEL_RETURN), later = first;
    if (!json_first_member(keys) && (!properties || additional))
        first = free_members(compiler, schema, form, first);
    for (struct lh_entry *entry = json_object_get_object(keys)->tail; entry; entry = entry->prev) {
        const char *key = lh_entry_k(entry);
        json_object *property = json_member(properties, key);
        Label written =
            member(compiler, declared_key(compiler, schema, key, form), property ? property : additional, form, later);
        bool is_required = json_object_get_boolean(lh_entry_v(entry));
        first = program_either(grammar, written, is_required ? LABEL_FAIL : first);
        later = program_either(grammar, comma(compiler, form, written), is_required ? LABEL_FAIL : later);
    }
    json_object_put(keys);
    return form == FORM_JSON ? mark(compiler, TEXT("{"), first) : first;
}
