#include "engine/text/template.h"

#include "engine/text/unicode.h"

// Appends the string literal whose quote is at `at`, and returns the offset after it.
static size_t read_literal(Text source, size_t at, Buffer *literal) {
    char quote = source.bytes[at++];
    for (; at < source.length && source.bytes[at] != quote; at++) {
        char byte = source.bytes[at];
        if (byte == '\\' && at + 1 < source.length) {
            byte = source.bytes[++at];
            byte = (char)(byte == 'n' ? '\n' : byte == 't' ? '\t' : byte == 'r' ? '\r' : byte);
        } else if (byte == '\r') {
            continue; // Jinja reads CR LF as LF
        }
        buffer_append_byte(literal, byte);
    }
    return at + 1;
}

static void keep_first(Buffer *passage, Text text) {
    if (!passage->size)
        text_append(passage, text);
}

static void keep_passage(ChatVariant *variant, Text literal) {
    if (text_ends_with(literal, TEXT("<tools>")))
        keep_first(&variant->tools_opening, text_after_last(literal, TEXT("<|im_start|>system\n")));
    else if (text_ends_with(literal, TEXT("</IMPORTANT>")) && text_contains(literal, TEXT("<function=")))
        keep_first(&variant->tools_closing, text_after_last(literal, TEXT("\n</tools>")));
    else if (text_starts_with(literal, TEXT("Reasoning effort is set to low")))
        keep_first(&variant->effort_low, literal);
    else if (text_starts_with(literal, TEXT("Reasoning effort is set to xhigh")))
        keep_first(&variant->effort_high, literal);
}

// Keeps the passages among the literals, and puts the template's code in `code`: no comments, no spaces, one kind of
// quote.
static void scan(ChatVariant *variant, Text source, Buffer *code) {
    Buffer literal = {0};
    bool in_code = false;
    for (size_t at = 0; at < source.length;) {
        Text rest = text_from(source, at);
        if (!in_code) {
            in_code = text_starts_with(rest, TEXT("{{")) || text_starts_with(rest, TEXT("{%"));
            at += text_starts_with(rest, TEXT("{#")) ? text_find(rest, TEXT("#}")) + 2 : 1;
        } else if (rest.bytes[0] == '\'' || rest.bytes[0] == '"') {
            buffer_truncate(&literal, 0);
            at = read_literal(source, at, &literal);
            keep_passage(variant, text_of_buffer(&literal));
            text_append(code, TEXT("'"));
            text_append(code, text_of_buffer(&literal));
            text_append(code, TEXT("'"));
        } else {
            in_code = !text_starts_with(rest, TEXT("}}")) && !text_starts_with(rest, TEXT("%}"));
            text_append(code, text_skip(text_before(rest, 1), ASCII_SPACE));
            at++;
        }
    }
    buffer_free(&literal);
}

bool chat_variant_read(ChatVariant *variant, Text source, Error *error) {
    *variant = (ChatVariant){0};
    if (!source.length)
        return error_set(error, ERROR_INVALID, "the model file has no chat template");
    Buffer buffer = {0};
    Text checked = source;
    bool is_text = unicode_normalize(&checked, &buffer);
    buffer_truncate(&buffer, 0);
    scan(variant, source, &buffer);
    Text code = text_of_buffer(&buffer);
    bool is_family = text_contains(code, TEXT("<|im_start|>")) && text_contains(code, TEXT("<function="));
    variant->thinks_by_default = !text_contains(code, TEXT("enable_thinkingisdefinedandenable_thinkingistrue"));
    variant->can_preserve = text_contains(code, TEXT("preserve_thinking"));
    variant->preserves_by_default = text_contains(code, TEXT("preserve_thinkingisundefinedor"));
    variant->cuts_reasoning = text_contains(code, TEXT("split('</think>')"));
    variant->has_python_scalars = text_contains(code, TEXT("elseargs_value|string"));
    variant->omits_empty_system = variant->effort_high.size || text_contains(code, TEXT("ifmerged_system"));
    buffer_free(&buffer);
    if (!is_text || !is_family)
        return error_set(error, ERROR_INVALID, "the model's chat template is not of the Qwen3.5 family");
    return true;
}

void chat_variant_free(ChatVariant *variant) {
    buffer_free(&variant->tools_opening);
    buffer_free(&variant->tools_closing);
    buffer_free(&variant->effort_low);
    buffer_free(&variant->effort_high);
}
