// The vocabulary of a seeded model: the bytes, then pairs and triples of printable ASCII. The special tokens stand as
// far from the end as the real ones do, so at full size they have the real ids.
#include "engine/model/storage.h"

#include <stdio.h>

enum { BYTE_TOKENS = 256, PRINTABLE = 94, ADDED_TOKENS = 276, EOS_OFFSET = 2, SPELLING_BYTES = 24 };

static const char *const added[ADDED_TOKENS] = {
    [0] = "<|endoftext|>",     [1] = "<|im_start|>",  [EOS_OFFSET] = "<|im_end|>",
    [14] = "<tool_call>",      [15] = "</tool_call>", [22] = "<tool_response>",
    [23] = "</tool_response>", [24] = "<think>",      [25] = "</think>",
};

// Written for Baton. It renders as the Qwen3.6 template does, but for the wording of the two passages about tools.
static const char chat_template[] =
    "{%- macro text_of(m) %}\n"
    "  {%- if m.content is string %}{{- m.content }}\n"
    "  {%- elif m.content %}\n"
    "    {%- for part in m.content %}\n"
    "      {%- if part.text is not defined %}{{- raise_exception('This model reads text only.') }}{%-"
    " endif %}\n"
    "      {{- part.text }}\n"
    "    {%- endfor %}\n"
    "  {%- endif %}\n"
    "{%- endmacro %}\n"
    "{%- set seen = namespace(query=-1) %}\n"
    "{%- for m in messages %}\n"
    "  {%- set body = text_of(m) | trim %}\n"
    "  {%- if m.role == 'user' and not (body.startswith('<tool_response>') and body.endswith('</tool_"
    "response>')) %}\n"
    "    {%- set seen.query = loop.index0 %}\n"
    "  {%- endif %}\n"
    "{%- endfor %}\n"
    "{%- if seen.query < 0 %}{{- raise_exception('A conversation needs a user message.') }}{%- endif %}\n"
    "{%- set has_system = messages[0].role == 'system' %}\n"
    "{%- if tools or has_system %}\n"
    "  {%- set brief = (text_of(messages[0]) | trim) if has_system else '' %}\n"
    "  {{- '<|im_start|>system\\n' }}\n"
    "  {%- if tools %}\n"
    "    {{- \"# Toolbox\\n\\nCallable here:\\n\\n<tools>\" }}\n"
    "    {%- for entry in tools %}{{- '\\n' + (entry | tojson) }}{%- endfor %}\n"
    "    {{- '\\n</tools>' }}\n"
    "    {{- '\\n\\nWrite calls like so:\\n\\n<tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</par"
    "ameter>\\n</function>\\n</tool_call>\\n\\n<IMPORTANT>\\nStop after the last call.\\n</IMPORTANT>' }}\n"
    "    {%- if brief %}{{- '\\n\\n' }}{%- endif %}\n"
    "  {%- endif %}\n"
    "  {{- brief + '<|im_end|>\\n' }}\n"
    "{%- endif %}\n"
    "{%- for m in messages %}\n"
    "  {%- set body = text_of(m) | trim %}\n"
    "  {%- if m.role == 'user' %}\n"
    "    {{- '<|im_start|>user\\n' + body + '<|im_end|>\\n' }}\n"
    "  {%- elif m.role == 'tool' %}\n"
    "    {%- if loop.first or messages[loop.index0 - 1].role != 'tool' %}{{- '<|im_start|>user' }}{%-"
    " endif %}\n"
    "    {{- '\\n<tool_response>\\n' + body + '\\n</tool_response>' }}\n"
    "    {%- if loop.last or messages[loop.index0 + 1].role != 'tool' %}{{- '<|im_end|>\\n' }}{%- endif %}\n"
    "  {%- elif m.role == 'assistant' %}\n"
    "    {%- set thought = m.reasoning_content if m.reasoning_content is string else '' %}\n"
    "    {%- if m.reasoning_content is not string and '</think>' in body %}\n"
    "      {%- set halves = body.split('</think>') %}\n"
    "      {%- set thought = halves[0].split('<think>')[-1] %}\n"
    "      {%- set body = halves[-1].lstrip('\\n') %}\n"
    "    {%- endif %}\n"
    "    {{- '<|im_start|>assistant\\n' }}\n"
    "    {%- if preserve_thinking is true or loop.index0 > seen.query %}\n"
    "      {{- '<think>\\n' + (thought | trim) + '\\n</think>\\n\\n' }}\n"
    "    {%- endif %}\n"
    "    {{- body }}\n"
    "    {%- for item in m.tool_calls or [] %}\n"
    "      {%- set f = item.function if item.function is defined else item %}\n"
    "      {%- if not loop.first %}{{- '\\n' }}{%- elif body %}{{- '\\n\\n' }}{%- endif %}\n"
    "      {{- '<tool_call>\\n<function=' + f.name + '>\\n' }}\n"
    "      {%- for key, value in (f.arguments or {}) | items %}\n"
    "        {{- '<parameter=' + key + '>\\n' + (value if value is string else (value | tojson)) + '\\n"
    "</parameter>\\n' }}\n"
    "      {%- endfor %}\n"
    "      {{- '</function>\\n</tool_call>' }}\n"
    "    {%- endfor %}\n"
    "    {{- '<|im_end|>\\n' }}\n"
    "  {%- elif m.role != 'system' or not loop.first %}\n"
    "    {{- raise_exception('Roles are user, assistant, tool and one leading system.') }}\n"
    "  {%- endif %}\n"
    "{%- endfor %}\n"
    "{%- if add_generation_prompt %}\n"
    "  {{- '<|im_start|>assistant\\n<think>\\n' }}\n"
    "  {%- if enable_thinking is false %}{{- '\\n</think>\\n\\n' }}{%- endif %}\n"
    "{%- endif %}";

static Text spell_byte(int token, char *out) {
    int code = token + (token < PRINTABLE ? '!' : token < PRINTABLE + 12 ? 67 : 68);
    if (code < 0x80) {
        out[0] = (char)code;
        return (Text){out, 1};
    }
    out[0] = (char)(0xc0 | code >> 6);
    out[1] = (char)(0x80 | (code & 0x3f));
    return (Text){out, 2};
}

// Writes the token that merge number `index` makes, and after it the merge.
static Text spell_merge(int index, Text *tokens, char *out) {
    int head_index = index / PRINTABLE;
    Text head = tokens[head_index < PRINTABLE ? head_index : BYTE_TOKENS + head_index - PRINTABLE];
    char *merge = out + head.length + 1;
    memcpy(out, head.bytes, head.length);
    memcpy(merge, head.bytes, head.length);
    merge[head.length] = ' ';
    out[head.length] = merge[head.length + 1] = (char)('!' + index % PRINTABLE);
    tokens[BYTE_TOKENS + index] = (Text){out, head.length + 1};
    return (Text){merge, head.length + 2};
}

bool model_seed_vocabulary(Model *model, Error *error) {
    int count = model->shape.vocabulary_size, ordinary = count - ADDED_TOKENS;
    if (ordinary < BYTE_TOKENS)
        return error_set(error, ERROR_INVALID, "the vocabulary needs at least %d tokens", BYTE_TOKENS + ADDED_TOKENS);
    Text *tokens = model_allocate(model, (size_t)count * sizeof *tokens, error);
    Text *merges = model_allocate(model, (size_t)count * sizeof *merges, error);
    int32_t *types = model_allocate(model, (size_t)count * sizeof *types, error);
    char *spelling = model_allocate(model, (size_t)count * SPELLING_BYTES, error);
    if (!tokens || !merges || !types || !spelling)
        return false;
    for (int token = 0; token < count; token++, spelling += SPELLING_BYTES) {
        const char *special = token < ordinary ? NULL : added[token - ordinary];
        types[token] = TOKEN_NORMAL;
        if (token < BYTE_TOKENS) {
            tokens[token] = spell_byte(token, spelling);
        } else if (token < ordinary) {
            merges[token - BYTE_TOKENS] = spell_merge(token - BYTE_TOKENS, tokens, spelling);
        } else if (special) {
            tokens[token] = (Text){special, strlen(special)};
            types[token] = special[1] == '|' ? TOKEN_CONTROL : TOKEN_USER_DEFINED;
        } else {
            tokens[token] = (Text){spelling, (size_t)snprintf(spelling, SPELLING_BYTES, "[PAD%d]", token)};
            types[token] = TOKEN_UNUSED;
        }
    }
    model->vocabulary = (Vocabulary){
        .token_count = count,
        .tokens = tokens,
        .token_types = types,
        .merge_count = ordinary - BYTE_TOKENS,
        .merges = merges,
        .chat_template = {chat_template, sizeof chat_template - 1},
        .eos_token = ordinary + EOS_OFFSET,
    };
    return true;
}
