// Reads a Model's vocabulary from tokenizer.json and tokenizer_config.json, with the token types that a GGUF would
// have.
#include "common/memory.h"
#include "engine/model/file.h"
#include "engine/model/folder.h"
#include "engine/text/json.h"

#include <json-c/json_pointer.h>

#define TOKENIZER_FILE "tokenizer.json"
#define SETTINGS_FILE "tokenizer_config.json"
#define TEMPLATE_FILE "chat_template.jinja"
#define SPLIT_PATTERN(letter, mark)                                                                                    \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" letter "+|\\p{N}| ?[^\\s\\p{L}" mark                         \
    "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

// The texts point into the JSON until keep() copies them.
typedef struct {
    Model *model;
    json_object *tokenizer, *settings;
    Text *tokens;
    int32_t *types;
} Reading;

static bool keep(Model *model, Text *texts, size_t count, Error *error) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += texts[i].length;
    char *bytes = model_allocate(model, size, error);
    for (size_t i = 0; bytes && i < count; bytes += texts[i++].length)
        texts[i].bytes = texts[i].length ? memcpy(bytes, texts[i].bytes, texts[i].length) : "";
    return bytes != NULL;
}

// The family's folders name the class Qwen2Tokenizer, so transformers saves them again with that older pattern, which
// lacks marks. The weights were trained with the family's, which is the one that Baton uses.
static bool check_kind(json_object *tokenizer, Error *error) {
    Text pattern = json_string(json_at(tokenizer, "/pre_tokenizer/pretokenizers/0/pattern/Regex"));
    return (text_is(json_string(json_at(tokenizer, "/model/type")), "BPE") &&
            (text_is(pattern, SPLIT_PATTERN("[\\p{L}\\p{M}]", "\\p{M}")) ||
             text_is(pattern, SPLIT_PATTERN("\\p{L}", "")))) ||
           error_set(error, ERROR_INVALID, TOKENIZER_FILE " is not BPE with the family's way to split text");
}

static bool set_token(Reading *reading, int64_t id, Text text, TokenType type, Error *error) {
    int size = reading->model->shape.vocabulary_size;
    if (id < 0 || id >= size || !text.length)
        return error_set(error, ERROR_INVALID, "the tokenizer's token %lld is empty, or outside the vocab_size of %d",
                         (long long)id, size);
    reading->tokens[id] = text;
    reading->types[id] = type;
    return true;
}

static int64_t id_of(json_object *value) {
    return json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : -1;
}

// Some, such as <|fim_prefix|>, are not marked special, and yet no client's text may spell them.
static bool set_added_token(Reading *reading, int64_t id, json_object *token, Error *error) {
    Text text = json_string(json_member(token, "content"));
    bool is_control = json_object_get_boolean(json_member(token, "special")) ||
                      (text_starts_with(text, TEXT("<|")) && text_ends_with(text, TEXT("|>")));
    return set_token(reading, id, text, is_control ? TOKEN_CONTROL : TOKEN_USER_DEFINED, error);
}

static bool read_tokens(Reading *reading, Error *error) {
    Model *model = reading->model;
    size_t count = (size_t)model->shape.vocabulary_size;
    model->vocabulary.token_count = (int)count;
    model->vocabulary.tokens = reading->tokens = model_allocate(model, count * sizeof(Text), error);
    model->vocabulary.token_types = reading->types = model_allocate(model, count * sizeof(int32_t), error);
    bool ok = reading->tokens && reading->types;
    for (size_t id = 0; ok && id < count; id++)
        reading->types[id] = TOKEN_UNUSED;
    struct lh_entry *entry = json_first_member(json_at(reading->tokenizer, "/model/vocab"));
    for (; ok && entry; entry = entry->next)
        ok = set_token(reading, id_of(lh_entry_v(entry)), text_of_string(lh_entry_k(entry)), TOKEN_NORMAL, error);
    json_object *added = json_member(reading->tokenizer, "added_tokens");
    for (size_t i = 0; ok && i < json_item_count(added); i++) {
        json_object *token = json_object_array_get_idx(added, i);
        ok = set_added_token(reading, id_of(json_member(token, "id")), token, error);
    }
    entry = json_first_member(json_member(reading->settings, "added_tokens_decoder"));
    for (; ok && entry; entry = entry->next)
        ok = set_added_token(reading, strtoll(lh_entry_k(entry), NULL, 10), lh_entry_v(entry), error);
    return ok && keep(model, reading->tokens, count, error);
}

// Newer files have a pair of strings, which is replaced here by the older form: one string with a space.
static Text merge_at(json_object *merges, size_t index, Buffer *joined) {
    json_object *merge = json_object_array_get_idx(merges, index);
    if (json_item_count(merge) != 2)
        return json_string(merge);
    buffer_truncate(joined, 0);
    text_append(joined, json_string(json_object_array_get_idx(merge, 0)));
    buffer_append_byte(joined, ' ');
    text_append(joined, json_string(json_object_array_get_idx(merge, 1)));
    merge = json_object_new_string_len(joined->data, (int)joined->size);
    json_object_array_put_idx(merges, index, merge);
    return json_string(merge);
}

static bool read_merges(Reading *reading, Error *error) {
    json_object *list = json_at(reading->tokenizer, "/model/merges");
    size_t count = json_item_count(list);
    if (count == 0)
        return error_set(error, ERROR_INVALID, TOKENIZER_FILE " has no merges");
    Text *merges = model_allocate(reading->model, count * sizeof *merges, error);
    Buffer joined = {0};
    for (size_t i = 0; merges && i < count; i++)
        merges[i] = merge_at(list, i, &joined);
    buffer_free(&joined);
    reading->model->vocabulary.merges = merges;
    reading->model->vocabulary.merge_count = (int)count;
    return merges && keep(reading->model, merges, count, error);
}

static bool read_end_token(Reading *reading, Error *error) {
    json_object *token = json_member(reading->settings, "eos_token"), *content = json_member(token, "content");
    Text text = token ? json_string(content ? content : token) : TEXT("<|im_end|>");
    Vocabulary *vocabulary = &reading->model->vocabulary;
    for (int32_t id = 0; text.length && id < vocabulary->token_count; id++) {
        if (text_equals(vocabulary->tokens[id], text)) {
            vocabulary->eos_token = id;
            return true;
        }
    }
    return error_set(error, ERROR_INVALID, "the eos_token of " SETTINGS_FILE " is not in the vocabulary");
}

// The setting is a template, or a list of named ones.
static Text template_in(json_object *setting) {
    for (size_t i = 0; i < json_item_count(setting); i++) {
        json_object *named = json_object_array_get_idx(setting, i);
        if (text_is(json_string(json_member(named, "name")), "default"))
            return json_string(json_member(named, "template"));
    }
    return json_string(setting);
}

static bool read_template(Reading *reading, const char *folder, Error *error) {
    Buffer file = {0};
    if (file_exists(folder, TEMPLATE_FILE) && !file_read_text(folder, TEMPLATE_FILE, &file, error))
        return false;
    Text *template = &reading->model->vocabulary.chat_template;
    *template = file.size ? text_of_buffer(&file) : template_in(json_member(reading->settings, "chat_template"));
    bool is_kept = keep(reading->model, template, 1, error);
    buffer_free(&file);
    return is_kept;
}

bool folder_read_vocabulary(Model *model, const char *folder, Error *error) {
    Reading reading = {model, .settings = file_read_json(folder, SETTINGS_FILE, true, error)};
    reading.tokenizer = reading.settings ? file_read_json(folder, TOKENIZER_FILE, false, error) : NULL;
    bool is_read = reading.tokenizer && check_kind(reading.tokenizer, error) && read_tokens(&reading, error) &&
                   read_merges(&reading, error) && read_end_token(&reading, error) &&
                   read_template(&reading, folder, error);
    json_object_put(reading.tokenizer);
    json_object_put(reading.settings);
    return is_read;
}
