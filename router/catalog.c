#include "router/catalog.h"

#include "common/buffer.h"
#include "common/clock.h"

#include <pthread.h>

typedef struct {
    ProtobufCBinaryData digest;
    Tokenizer *tokenizer;
    ChatFormat *format;
    Error format_error;
} Language;

struct Catalog {
    pthread_mutex_t adopting; // held while a tokenizer is built, so that eight nodes do not cause eight
    pthread_mutex_t listing;  // held only briefly, since the loop takes it
    ARRAY(Language *) languages;
    ARRAY(ServedModel *) models;
};

bool offers_choose(const OfferList *offers, const char *name, Offer *chosen, Fault *fault) {
    if (!offers->count)
        return fault_set(fault, FAULT_UNAVAILABLE, "No node is ready yet; `baton status` says why");
    for (size_t i = 0; i < offers->count; i++) {
        *chosen = offers->items[i];
        if (offers->count == 1 || strcmp(chosen->model->name, name) == 0)
            return true;
    }
    Buffer names = {0};
    for (size_t i = 0; i < offers->count; i++)
        buffer_printf(&names, "%s%s", i ? ", " : "", offers->items[i].model->name);
    fault_set(fault, FAULT_MODEL, "The model '%.256s' does not exist. This fleet serves: %s", name, names.data);
    buffer_free(&names);
    return false;
}

Catalog *catalog_create(void) {
    Catalog catalog = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
    return memory_copy(&catalog, 1, sizeof catalog);
}

void catalog_destroy(Catalog *catalog) {
    for (size_t i = 0; i < catalog->models.count; i++) {
        free((char *)catalog->models.items[i]->name);
        free(catalog->models.items[i]);
    }
    for (size_t i = 0; i < catalog->languages.count; i++) {
        Language *language = catalog->languages.items[i];
        if (language->format)
            chat_format_close(language->format);
        tokenizer_close(language->tokenizer);
        free(language->digest.data);
        free(language);
    }
    array_free(&catalog->models);
    array_free(&catalog->languages);
    free(catalog);
}

void catalog_list_vocabularies(Catalog *catalog, DigestList *digests) {
    pthread_mutex_lock(&catalog->listing);
    for (size_t i = 0; i < catalog->languages.count; i++)
        array_push(digests, catalog->languages.items[i]->digest);
    pthread_mutex_unlock(&catalog->listing);
}

static Text as_text(ProtobufCBinaryData bytes) {
    return (Text){bytes.data ? (const char *)bytes.data : "", bytes.len};
}

static Text *as_texts(const ProtobufCBinaryData *items, size_t count) {
    Text *texts = memory_alloc(count, sizeof *texts);
    for (size_t i = 0; i < count; i++)
        texts[i] = as_text(items[i]);
    return texts;
}

static Tokenizer *open_tokenizer(const Node__Vocabulary *sent, Error *error) {
    if (!sent || sent->n_token_types != sent->n_tokens) {
        error_set(error, ERROR_CORRUPT, "its vocabulary is missing or incomplete");
        return NULL;
    }
    Text *tokens = as_texts(sent->tokens, sent->n_tokens), *merges = as_texts(sent->merges, sent->n_merges);
    Vocabulary vocabulary = {.token_count = (int)sent->n_tokens,
                             .tokens = tokens,
                             .token_types = sent->token_types,
                             .merge_count = (int)sent->n_merges,
                             .merges = merges,
                             .eos_token = sent->eos_token};
    Tokenizer *tokenizer = tokenizer_open(&vocabulary, error);
    free(tokens);
    free(merges);
    return tokenizer;
}

static const Language *adopt_language(Catalog *catalog, const Node__Description *description, Error *error) {
    ProtobufCBinaryData digest = description->vocabulary_digest;
    for (size_t i = 0; i < catalog->languages.count; i++) {
        const Language *known = catalog->languages.items[i];
        if (known->digest.len == digest.len && memcmp(known->digest.data, digest.data, digest.len) == 0)
            return known;
    }
    Tokenizer *tokenizer = open_tokenizer(description->vocabulary, error);
    if (!tokenizer)
        return NULL;
    Language *language = memory_zeroed(1, sizeof *language);
    language->digest = (ProtobufCBinaryData){digest.len, memory_copy(digest.data, digest.len, 1)};
    language->tokenizer = tokenizer;
    language->format =
        chat_format_open(tokenizer, as_text(description->vocabulary->chat_template), &language->format_error);
    pthread_mutex_lock(&catalog->listing);
    array_push(&catalog->languages, language);
    pthread_mutex_unlock(&catalog->listing);
    return language;
}

static const ServedModel *adopt_model(Catalog *catalog, const Node__Description *description,
                                      const Language *language) {
    for (size_t i = 0; i < catalog->models.count; i++) {
        const ServedModel *known = catalog->models.items[i];
        if (known->tokenizer == language->tokenizer && strcmp(known->name, description->model) == 0 &&
            memcmp(known->fingerprint, description->fingerprint.data, sizeof known->fingerprint) == 0)
            return known;
    }
    ServedModel *model = memory_alloc(1, sizeof *model);
    *model = (ServedModel){.name = string_copy(description->model),
                           .tokenizer = language->tokenizer,
                           .format = language->format,
                           .format_error = language->format_error.message,
                           .temperature = description->sampling->temperature,
                           .top_p = description->sampling->top_p,
                           .top_k = description->sampling->top_k,
                           .first_seen_s = clock_wall_ms() / 1000};
    memcpy(model->fingerprint, description->fingerprint.data, sizeof model->fingerprint);
    array_push(&catalog->models, model);
    return model;
}

const ServedModel *catalog_adopt(Catalog *catalog, const Node__Description *description, Error *error) {
    if (description->fingerprint.len != sizeof((ServedModel){0}).fingerprint || !description->vocabulary_digest.len ||
        (int32_t)description->slots < 1 || (int32_t)description->context < 2 || !description->epoch) {
        error_set(error, ERROR_CORRUPT, "its description is not valid");
        return NULL;
    }
    pthread_mutex_lock(&catalog->adopting);
    const Language *language = adopt_language(catalog, description, error);
    const ServedModel *model = language ? adopt_model(catalog, description, language) : NULL;
    pthread_mutex_unlock(&catalog->adopting);
    return model;
}
