#include "engine/text/grammar/compiler.h"
#include "engine/text/grammar/pattern.h"
#include "engine/text/grammar/range.h"

#include <math.h>

enum { MAX_DEPTH = 500, MAX_TARGETS = 4096, MAX_EFFORT = 1 << 21, MAX_HOPS = 8 };

#define HEX "[0-9a-fA-F]"
#define DATE                                                                                                           \
    "([12]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"                  \
    "|([12]\\d(0[48]|[2468][048]|[13579][26])|2000)-02-29)"
#define TIME "([01]\\d|2[0-3]):[0-5]\\d:[0-5]\\d(\\.\\d{1,6})?(Z|[+-]([01]\\d|2[0-3]):[0-5]\\d)"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HOST "([a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?\\.){1,4}[a-z]{2,20}"
#define URI_PART "([\\w.~!$&'()*+,;=:@/?-]|%" HEX HEX "){0,300}"

// Each is the common part of its format.
static const char *const formats[][2] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(\\d{1,6}[YMWD]|(\\d{1,6}D)?T(\\d{1,6}H(\\d{1,2}M)?|\\d{1,6}M(\\d{1,2}S)?|\\d{1,6}S))$"},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
    {"email", "^[\\w+-]{1,20}(\\.[\\w+-]{1,20}){0,2}@" HOST "$"},
    {"hostname", "^" HOST "$"},
    {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
    {"ipv6", "^" HEX "{1,4}(:" HEX "{1,4}){7}$"},
    {"uri", "^[a-z]{2,10}://(localhost|" HOST ")(:[1-9]\\d{0,3})?(/" URI_PART "(#" URI_PART ")?)?$"},
};

static const char *const enforced[] = {"$ref",
                                       "allOf",
                                       "anyOf",
                                       "oneOf",
                                       "const",
                                       "enum",
                                       "minLength",
                                       "maxLength",
                                       "pattern",
                                       "minimum",
                                       "maximum",
                                       "items",
                                       "minItems",
                                       "maxItems",
                                       "properties",
                                       "required",
                                       "prefixItems",
                                       "additionalItems",
                                       "exclusiveMinimum",
                                       "exclusiveMaximum",
                                       "additionalProperties",
                                       "propertyNames"};

// Any other keyword is an annotation, by the standard.
static const char *const unenforced[] = {"not",
                                         "if",
                                         "contains",
                                         "multipleOf",
                                         "minProperties",
                                         "maxProperties",
                                         "dependencies",
                                         "dependentRequired",
                                         "dependentSchemas",
                                         "patternProperties",
                                         "unevaluatedItems",
                                         "unevaluatedProperties",
                                         "$dynamicRef",
                                         "$recursiveRef"};

Label compiler_refuse(Compiler *compiler, const char *keyword, const char *why) {
    if (!compiler->error->status)
        error_set(compiler->error, ERROR_INVALID, "the schema's keyword \"%s\" %s", keyword, why);
    return LABEL_FAIL;
}

static bool has(json_object *schema, const char *keyword) {
    return json_object_object_get_ex(schema, keyword, NULL);
}

static bool is_number(json_object *value) {
    return json_type_of(value) & (JSON_INTEGER | JSON_FRACTION) && !isnan(json_object_get_double(value));
}

int32_t compiler_count(Compiler *compiler, json_object *schema, const char *keyword, int32_t absent) {
    json_object *value = json_member(schema, keyword);
    if (value && (!is_number(value) || json_object_get_double(value) < 0))
        compiler_refuse(compiler, keyword, "is not a count");
    else if (value)
        return (int32_t)fmin(json_object_get_double(value), UNBOUNDED);
    return absent;
}

const char *schema_other_keyword(json_object *schema, const char *except) {
    for (size_t i = 0; i < COUNT_OF(enforced); i++)
        if (has(schema, enforced[i]) && strcmp(enforced[i], except) != 0)
            return enforced[i];
    return NULL;
}

Label compile_constant(Compiler *compiler, json_object *value, Form form) {
    Buffer text = {0};
    if (form == FORM_PARAMETER && json_type_of(value) == JSON_STRING)
        text_append(&text, json_string(value));
    else
        json_spell(&text, value);
    Label rule = program_literal(compiler->grammar, text_of_buffer(&text), LABEL_RETURN);
    if (form == FORM_PARAMETER && json_type_of(value) & (JSON_NULL | JSON_BOOLEAN))
        rule = program_either(compiler->grammar, rule,
                              program_literal(compiler->grammar, json_python_word(value), LABEL_RETURN));
    else if (form == FORM_JSON && !json_classify(text_of_buffer(&text)))
        rule = LABEL_FAIL; // json-c lets NaN in
    buffer_free(&text);
    return rule;
}

// The values of "const" or "enum".
static size_t constant_count(json_object *schema) {
    return has(schema, "const") ? 1 : json_item_count(json_member(schema, "enum"));
}

static json_object *constant_at(json_object *schema, size_t index) {
    return has(schema, "const") ? json_member(schema, "const")
                                : json_object_array_get_idx(json_member(schema, "enum"), index);
}

static Label compile_constants(Compiler *compiler, json_object *schema, unsigned types, Form form) {
    if (form == FORM_ARGUMENTS)
        return compiler_refuse(compiler, "enum", "or \"const\" cannot stand for all of a tool's parameters");
    Label rule = LABEL_FAIL;
    for (size_t i = 0; i < constant_count(schema) && !compiler->grammar->is_full; i++)
        if (json_type_of(constant_at(schema, i)) & types)
            rule = program_either(compiler->grammar, rule, compile_constant(compiler, constant_at(schema, i), form));
    return rule;
}

static Text format_pattern(Text format) {
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (text_equals(format, text_of_string(formats[i][0])))
            return text_of_string(formats[i][1]);
    return (Text){0};
}

// Beside a pattern, a format only gives it a name: Zod writes both.
static Label compile_string(Compiler *compiler, json_object *schema, Form form) {
    RunKind run = form == FORM_JSON ? RUN_JSON : RUN_RAW;
    PatternUse use = {run, compiler->characters[run], compiler_count(compiler, schema, "minLength", 0),
                      compiler_count(compiler, schema, "maxLength", UNBOUNDED)};
    Grammar *grammar = compiler->grammar;
    Text quote = form == FORM_JSON ? TEXT("\"") : TEXT("");
    Label end = program_literal(grammar, quote, LABEL_RETURN), rule;
    bool is_format = !has(schema, "pattern");
    if (is_format && !has(schema, "format"))
        return program_literal(grammar, quote,
                               program_repeat(grammar, use.any_character, use.least, use.most, run, end));
    const char *keyword = is_format ? "format" : "pattern";
    Text pattern = json_string(json_member(schema, keyword));
    if (is_format && !(pattern = format_pattern(pattern)).bytes)
        return compiler_refuse(compiler, keyword,
                               "is enforced only for date, time, date-time, duration, uuid, email, hostname, ipv4, "
                               "ipv6 and uri");
    Error fault;
    if (!pattern_compile(grammar, pattern, use, &rule, &fault))
        return compiler_refuse(compiler, keyword, fault.message);
    return program_literal(grammar, quote, program_call(grammar, rule, end));
}

// `sign` is 1 for the upper bound, and -1 for the lower.
static Bound read_bound(Compiler *compiler, json_object *schema, const char *const keywords[2], int sign) {
    Bound bound = {(long double)sign * INFINITY, false};
    for (int is_exclusive = 0; is_exclusive < 2; is_exclusive++) {
        json_object *limit = json_member(schema, keywords[is_exclusive]);
        long double value = json_object_get_double(limit);
        if (json_type_of(limit) == JSON_INTEGER)
            value = value < 0 ? (long double)json_object_get_int64(limit) : (long double)json_object_get_uint64(limit);
        if (is_exclusive && json_type_of(limit) == JSON_BOOLEAN) // as in draft 4
            bound.is_exclusive = json_object_get_boolean(limit);
        else if (limit && !is_number(limit))
            compiler_refuse(compiler, keywords[is_exclusive], "is not a number");
        else if (limit && sign * value <= sign * bound.value)
            bound = (Bound){value, is_exclusive};
    }
    return bound;
}

static Label compile_number(Compiler *compiler, json_object *schema, bool has_fraction) {
    Bound low = read_bound(compiler, schema, (const char *[]){"minimum", "exclusiveMinimum"}, -1);
    Bound high = read_bound(compiler, schema, (const char *[]){"maximum", "exclusiveMaximum"}, 1);
    if (low.value == -INFINITY && high.value == INFINITY)
        return has_fraction ? compiler->number : compiler->integer;
    return range_rule(compiler->grammar, low, high, has_fraction);
}

static Label compile_types(Compiler *compiler, json_object *schema, unsigned types, Form form) {
    Grammar *grammar = compiler->grammar;
    bool is_parameter = form == FORM_PARAMETER;
    Label rules[] = {
        types & JSON_NULL ? compile_constant(compiler, NULL, form) : LABEL_FAIL,
        types & JSON_BOOLEAN ? pattern_rule(grammar, is_parameter ? "[tT]rue|[fF]alse" : "true|false") : LABEL_FAIL,
        types & JSON_INTEGER ? compile_number(compiler, schema, types & JSON_FRACTION) : LABEL_FAIL,
        types & JSON_STRING ? compile_string(compiler, schema, form) : LABEL_FAIL,
        types & JSON_ARRAY ? compile_array(compiler, schema) : LABEL_FAIL,
        types & JSON_OBJECT ? compile_object(compiler, schema, is_parameter ? FORM_JSON : form) : LABEL_FAIL,
    };
    Label rule = LABEL_FAIL;
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        rule = program_either(grammar, rule, rules[i]);
    return rule;
}

static Label compile_reference(Compiler *compiler, json_object *reference, unsigned types, Form form) {
    json_object *target = schema_follow(compiler->root, json_string(reference));
    if (!target)
        return compiler_refuse(compiler, "$ref", "does not lead to a part of the same schema");
    size_t index = 0;
    for (; index < compiler->compiled.count; index++) {
        Compiled known = compiler->compiled.items[index];
        if (known.schema == target && known.types == types && known.form == form)
            return known.rule;
    }
    if (index == MAX_TARGETS)
        return compiler_refuse(compiler, "$ref", "has over 4096 targets");
    Label promise = program_promise(compiler->grammar);
    array_push(&compiler->compiled, (Compiled){target, types, form, promise});
    Label rule = compile_value(compiler, target, types, form);
    program_keep_promise(compiler->grammar, promise, rule);
    return compiler->compiled.items[index].rule = rule;
}

static json_object *resolve(const Compiler *compiler, json_object *schema) {
    for (int hop = 0; hop < MAX_HOPS && has(schema, "$ref"); hop++)
        schema = schema_follow(compiler->root, json_string(json_member(schema, "$ref")));
    return schema;
}

static unsigned possible_types(json_object *schema) {
    unsigned types = has(schema, "type") ? schema_named_types(json_member(schema, "type")) : JSON_ANY;
    return json_object_get_boolean(json_member(schema, "nullable")) ? types | JSON_NULL : types;
}

static bool have_other_constants(Compiler *compiler, json_object *a, json_object *b) {
    for (size_t i = 0; i < constant_count(a); i++)
        for (size_t j = 0; j < constant_count(b); j++)
            if (++compiler->effort > MAX_EFFORT || json_object_equal(constant_at(a, i), constant_at(b, j)))
                return false;
    return constant_count(a) && constant_count(b);
}

// Whether nothing that is written for `a` is valid under `b`, as far as types, constants and a tag property show.
static bool excludes(Compiler *compiler, json_object *a, json_object *b) {
    unsigned shared = possible_types(a) & possible_types(b);
    json_object *properties = json_member(a, "properties");
    if (!shared || have_other_constants(compiler, a, b))
        return true;
    for (struct lh_entry *entry = json_first_member(properties); entry && shared == JSON_OBJECT; entry = entry->next) {
        json_object *theirs = json_member(json_member(b, "properties"), lh_entry_k(entry));
        if (++compiler->effort > MAX_EFFORT)
            break;
        if ((theirs ? have_other_constants(compiler, resolve(compiler, lh_entry_v(entry)), resolve(compiler, theirs))
                    : json_is_false(json_member(b, "additionalProperties"))) &&
            schema_always_has(a, lh_entry_k(entry)))
            return true;
    }
    return false;
}

static bool are_exclusive(Compiler *compiler, json_object *branches) {
    for (size_t i = 0; i < json_item_count(branches); i++)
        for (size_t j = 0; j < json_item_count(branches); j++)
            if (i != j && ((compiler->effort += 8) > MAX_EFFORT ||
                           !excludes(compiler, resolve(compiler, json_object_array_get_idx(branches, i)),
                                     resolve(compiler, json_object_array_get_idx(branches, j)))))
                return false;
    return true;
}

static Label compile_union(Compiler *compiler, json_object *schema, const char *keyword, unsigned types, Form form) {
    json_object *branches = json_member(schema, keyword);
    if (strcmp(keyword, "allOf") == 0 && json_item_count(branches) != 1)
        return compiler_refuse(compiler, keyword, "is enforced only with a single schema");
    if (strcmp(keyword, "oneOf") == 0 && !compiler->is_lenient && !are_exclusive(compiler, branches))
        return compiler_refuse(compiler, keyword,
                               "is enforced only when its schemas differ in type or in a constant; use \"anyOf\"");
    Label rule = LABEL_FAIL;
    for (size_t i = 0; i < json_item_count(branches); i++)
        rule = program_either(compiler->grammar, rule,
                              compile_value(compiler, json_object_array_get_idx(branches, i), types, form));
    return rule;
}

// One of these decides the value alone, but for its type.
static const char *leading_keyword(json_object *schema) {
    static const char *const leading[] = {"$ref", "allOf", "anyOf", "oneOf", "const", "enum"};
    for (size_t i = 0; i < COUNT_OF(leading); i++)
        if (has(schema, leading[i]))
            return leading[i];
    return NULL;
}

static Label compile_led(Compiler *compiler, json_object *schema, const char *keyword, unsigned types, Form form) {
    const char *other = schema_other_keyword(schema, keyword);
    // Older Pydantic writes a literal as both "const" and an "enum" of that one value.
    if (other && strcmp(other, "enum") == 0 && json_item_count(json_member(schema, "enum")) == 1 &&
        json_object_equal(json_member(schema, "const"), json_object_array_get_idx(json_member(schema, "enum"), 0)))
        other = NULL;
    if (other) {
        char *why = string_format("is not enforced beside \"%s\"", keyword);
        compiler_refuse(compiler, other, why);
        free(why);
        return LABEL_FAIL;
    }
    if (keyword[0] == '$')
        return compile_reference(compiler, json_member(schema, keyword), types, form);
    if (text_ends_with(text_of_string(keyword), TEXT("Of")))
        return compile_union(compiler, schema, keyword, types, form);
    return compile_constants(compiler, schema, types, form);
}

static Label compile_schema(Compiler *compiler, json_object *schema, unsigned types, Form form) {
    if (json_type_of(schema) != JSON_OBJECT)
        return compiler_refuse(compiler, "type", "is missing: a schema must be an object, true or false");
    json_object *negated = json_member(schema, "not");
    if (json_type_of(negated) == JSON_OBJECT && !json_first_member(negated)) // how Zod 3 writes "undefined"
        return LABEL_FAIL;
    for (size_t i = 0; i < COUNT_OF(unenforced); i++)
        if (has(schema, unenforced[i]))
            return compiler_refuse(compiler, unenforced[i], "is not enforced");
    if (json_object_get_boolean(json_member(schema, "uniqueItems")))
        return compiler_refuse(compiler, "uniqueItems", "is not enforced");
    if (!possible_types(schema))
        return compiler_refuse(compiler, "type", "names no JSON type");
    types &= possible_types(schema);
    const char *keyword = leading_keyword(schema);
    if (keyword)
        return compile_led(compiler, schema, keyword, types, form);
    if (types == JSON_ANY) // whoever describes an object and forgets its type does not want a number
        types = has(schema, "properties") ? JSON_OBJECT : has(schema, "items") ? JSON_ARRAY : types;
    return compile_types(compiler, schema, types, form);
}

Label compile_value(Compiler *compiler, json_object *schema, unsigned types, Form form) {
    Error *error = compiler->error;
    if (!error->status &&
        (compiler->depth == MAX_DEPTH || ++compiler->effort > MAX_EFFORT || compiler->grammar->is_full))
        error_set(error, ERROR_LIMIT, "the schema is too large or too deeply nested to enforce");
    if (error->status || json_is_false(schema))
        return LABEL_FAIL;
    if (!schema || json_type_of(schema) == JSON_BOOLEAN)
        return types == JSON_ANY && form == FORM_JSON ? compiler->any_value
                                                      : compile_types(compiler, NULL, types, form);
    compiler->depth++;
    Label rule = compile_schema(compiler, schema, types, form);
    compiler->depth--;
    if (!compiler->is_lenient || error->status != ERROR_INVALID)
        return rule;
    *error = (Error){0};
    return compile_value(compiler, NULL, possible_types(schema) ? types & possible_types(schema) : types, form);
}

Label compile_root(Compiler *compiler, json_object *schema, Form form, bool is_lenient) {
    compiler->root = schema;
    compiler->is_lenient = is_lenient;
    Label rule = compile_value(compiler, schema, form == FORM_ARGUMENTS ? JSON_OBJECT : JSON_ANY, form);
    array_free(&compiler->compiled);
    return rule;
}

void compiler_init(Compiler *compiler, Grammar *grammar, Error *error) {
    *error = (Error){0};
    *compiler = (Compiler){.grammar = grammar, .error = error};
    // Nothing but a string can go on for ever, so a model that loses its way still comes to an end.
    compiler->gap = pattern_rule(grammar, "| |\\n[ \\t]{0,64}");
    compiler->tag_name = pattern_rule(grammar, "[\\w.-]{1,64}");
    compiler->integer = pattern_rule(grammar, "-?(0|[1-9]\\d{0,39})");
    compiler->number =
        program_call(grammar, compiler->integer, pattern_rule(grammar, "(\\.\\d{1,30})?([eE][+-]?\\d{1,2})?"));
    compiler->characters[RUN_RAW] = pattern_rule(grammar, "[^]");
    compiler->characters[RUN_JSON] =
        pattern_rule(grammar, "[^\"\\\\\\x00-\\x1f]|\\\\([\"\\\\/bfnrt]|u([0-9a-cefA-CEF]" HEX
                              "|[dD][0-7]|[dD][89abAB]" HEX "{2}\\\\u[dD][c-fC-F])" HEX "{2})");
    compiler->any_value = program_promise(grammar);
    program_keep_promise(grammar, compiler->any_value, compile_types(compiler, NULL, JSON_ANY, FORM_JSON));
}
