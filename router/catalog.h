// The models that nodes have described. A router has no model file: all it knows of one is here. Entries never change
// and last as long as the catalog, so any thread may hold them.
#pragma once

#include "common/array.h"
#include "engine/text/chat.h"
#include "proto/node.pb-c.h"
#include "router/fault.h"

typedef struct Catalog Catalog;

// One set of weights under one name.
typedef struct {
    const char *name;
    uint8_t fingerprint[32];
    const Tokenizer *tokenizer;
    const ChatFormat *format; // NULL when the file has no chat template of this family; `format_error` says why
    const char *format_error;
    float temperature, top_p; // the file's recommendation
    int top_k;
    int64_t first_seen_s;
} ServedModel;

// A model that can be asked for.
typedef struct {
    const ServedModel *model;
    int context;   // the longest that one of its nodes has
    bool is_ready; // else its nodes are all down or draining
} Offer;

typedef ARRAY(Offer) OfferList;
typedef ARRAY(ProtobufCBinaryData) DigestList;

// The offer of that name. Where there is only one, any name will do.
bool offers_choose(const OfferList *offers, const char *name, Offer *chosen, Fault *fault);

Catalog *catalog_create(void);
void catalog_destroy(Catalog *catalog);

// Appends the digests of the vocabularies that a node need not send again.
void catalog_list_vocabularies(Catalog *catalog, DigestList *digests);

// Finds the model that a node describes, or adds it, which is slow.
const ServedModel *catalog_adopt(Catalog *catalog, const Node__Description *description, Error *error);
