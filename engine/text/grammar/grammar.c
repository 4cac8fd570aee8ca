// The shape of a whole reply: content, calls, or one and then the other.
#include "engine/text/grammar/compiler.h"
#include "engine/text/grammar/pattern.h"

typedef struct {
    Label rule;
    Text name;
} Function;
typedef ARRAY(Function) Functions;

static bool compile_functions(Compiler *compiler, json_object *tools, Functions *functions) {
    for (size_t i = 0; i < json_item_count(tools); i++) {
        json_object *function = json_member(json_object_array_get_idx(tools, i), "function");
        json_object *parameters = json_member(function, "parameters");
        Text name = json_string(json_member(function, "name"));
        if (!name.length || !call_can_name(name))
            return error_set(compiler->error, ERROR_INVALID, "tool %zu has a name that a call cannot hold", i);
        bool is_strict = json_object_get_boolean(json_member(function, "strict"));
        Label rule = parameters ? compile_root(compiler, parameters, FORM_ARGUMENTS, !is_strict) : LABEL_RETURN;
        if (compiler->error->status)
            return error_wrap(compiler->error, "tool %s", name.bytes);
        array_push(functions, (Function){rule, name});
    }
    return true;
}

// A rule for one call or more.
static Label join_calls(Grammar *grammar, const Functions *functions, bool is_parallel) {
    Label end = program_range(grammar, SYMBOL_CALL_END, SYMBOL_CALL_END, LABEL_RETURN), call = LABEL_FAIL;
    end = program_literal(grammar, TEXT("</function>\n"), end);
    for (size_t i = 0; i < functions->count; i++) {
        Label body = program_literal(grammar, TEXT(">\n"), program_call(grammar, functions->items[i].rule, end));
        call = program_either(grammar, call, program_literal(grammar, functions->items[i].name, body));
    }
    call = program_range(grammar, SYMBOL_CALL, SYMBOL_CALL, program_literal(grammar, TEXT("\n<function="), call));
    Label another = program_literal(grammar, TEXT("\n"), call);
    return program_call(grammar, call,
                        program_repeat(grammar, another, 0, is_parallel ? UNBOUNDED : 0, RUN_NONE, LABEL_RETURN));
}

static bool check_live(const Grammar *grammar, Label content, const Functions *functions, Error *error) {
    if (grammar->is_full)
        return error_set(error, ERROR_LIMIT, "the schema is too large to enforce");
    if (!grammar->steps.items[content].is_live)
        return error_set(error, ERROR_INVALID, "no JSON value satisfies the schema");
    for (size_t i = 0; i < functions->count; i++)
        if (!grammar->steps.items[functions->items[i].rule].is_live)
            return error_set(error, ERROR_INVALID, "tool %s: no object satisfies the schema",
                             functions->items[i].name.bytes);
    return grammar->steps.items[grammar->start].is_live ||
           error_set(error, ERROR_INVALID, "a tool call is required, but there is no tool");
}

Grammar *grammar_compile(json_object *constraint, Error *error) {
    Grammar *grammar = program_new();
    Compiler compiler;
    compiler_init(&compiler, grammar, error);
    json_object *schema = json_member(constraint, "schema");
    Label content = schema ? compile_root(&compiler, schema, FORM_JSON, false) : LABEL_RETURN;
    Functions functions = {0};
    bool ok = !error->status && compile_functions(&compiler, json_member(constraint, "tools"), &functions);
    if (ok) {
        grammar->has_calls = functions.count > 0;
        grammar->start = join_calls(grammar, &functions, !json_is_false(json_member(constraint, "parallel")));
        if (!json_object_get_boolean(json_member(constraint, "required"))) {
            grammar->start = program_either(grammar, grammar->start, content);
            if (!schema)
                grammar->start =
                    program_repeat(grammar, compiler.characters[RUN_RAW], 0, UNBOUNDED, RUN_RAW, grammar->start);
        }
        grammar->start_after_reasoning = program_call(grammar, pattern_rule(grammar, "\\n{0,2}"), grammar->start);
        program_find_live(grammar);
        ok = check_live(grammar, content, &functions, error);
    }
    array_free(&functions);
    if (ok)
        return grammar;
    grammar_free(grammar);
    return NULL;
}
