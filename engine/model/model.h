// A model of the family: its shape, its vocabulary, and its tensors as the file has them. Opening checks every shape,
// type and bound, so back ends trust what they find here. A Model is read-only and any thread may use it.
#pragma once

#include "common/error.h"
#include "engine/model/quant.h"
#include "engine/model/vocabulary.h"

enum {
    HEAD_SIZE = 256,     // attention
    ROTARY_SIZE = 64,    // the part of an attention head that rotates
    GDN_HEAD_SIZE = 128, // keys and values
    CONV_WIDTH = 4,
    WIDTH_MULTIPLE = 256, // of the model's width and of every FFN's
    MAX_WIDTH = 8192,
    MAX_EXPERTS = 512,
    MAX_EXPERTS_USED = 16,
    FINGERPRINT_BYTES = 32,
};

// `experts` slabs of `rows` rows of `columns` weights. A vector has one row; an absent tensor has none.
typedef struct {
    const char *name;
    TensorType type;
    int columns, rows, experts;
    const uint8_t *data; // NULL for a seeded matrix that is not in memory: seeded_block() makes its bytes
    uint64_t seed;
    float deviation;
} Tensor;

typedef struct {
    Tensor gate, up, down;
} FeedForward;

typedef struct {
    bool is_attention;
    int mixer_index; // among the layers of its kind
    Tensor mixer_norm, ffn_norm;
    Tensor mixer_output; // ssm_out or attn_output
    struct {
        Tensor qkv, gate, alpha, beta, conv, a, dt_bias, norm;
    } gdn;
    struct {
        Tensor q, k, v, q_norm, k_norm;
    } attention;
    FeedForward shared; // the shared expert, or the whole FFN of a dense model
    FeedForward experts;
    Tensor router, shared_router;
} Layer;

typedef struct {
    int width, vocabulary_size, context;
    int layer_count, gdn_layer_count, attention_layer_count; // the trunk, without the MTP block
    int query_heads, kv_heads;
    int gdn_key_heads, gdn_value_heads;
    int shared_width;                             // of Layer.shared
    int expert_count, experts_used, expert_width; // 0 in a dense model
    float norm_epsilon, rope_base;
} Shape;

// Norms, `conv`, `a` and `dt_bias` are always F32 and in memory. Matrices have any type.
typedef struct {
    const char *name;
    Shape shape;
    Vocabulary vocabulary;
    struct {
        float temperature, top_p;
        int top_k;
    } sampling; // the file's recommendation, else 1, 1 and 0
    Tensor embedding, output_norm;
    Tensor output; // a copy of `embedding` when the head is tied
    Layer *layers;
    bool has_mtp;
    struct {
        Layer layer;
        Tensor projection, embedding_norm, hidden_norm, output_norm;
    } mtp;
    bool is_seeded;
    struct ModelStorage *storage;
} Model;

// How the matrices of a safetensors folder are kept. Either way they are copied into memory.
typedef enum { WEIGHTS_Q8_0, WEIGHTS_STORED } FolderWeights;

// `source` is the path of a GGUF file or of a safetensors folder, or "seeded:SHAPE" for seeded weights of a real
// model's shapes and types.
Model *model_open_as(const char *source, FolderWeights weights, Error *error);
// The same with WEIGHTS_Q8_0.
Model *model_open(const char *source, Error *error);
void model_close(Model *model);

// Fails if the file `name`, the config.json of a safetensors model, shows that Baton cannot run that model.
bool model_check_config(const char *folder, const char *name, Error *error);

// A digest of the shape and of every byte of every weight.
void model_fingerprint(const Model *model, uint8_t fingerprint[FINGERPRINT_BYTES]);

static inline size_t tensor_row_bytes(const Tensor *tensor) {
    return quant_bytes(tensor->type, (size_t)tensor->columns);
}

static inline size_t tensor_bytes(const Tensor *tensor) {
    return tensor_row_bytes(tensor) * (size_t)tensor->rows * (size_t)tensor->experts;
}
