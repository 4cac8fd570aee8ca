// The GGUF container, mapped into memory. Opening checks that every key and tensor record lies within the file, so a
// damaged or hostile file gives an error. What the keys mean is load.c's business.
#pragma once

#include "common/error.h"
#include "engine/text/text.h"

typedef struct Gguf Gguf;

typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_TYPE_COUNT,
} GgufType;

// A single value reads like an array of one.
typedef struct {
    Text key;
    GgufType type; // of the elements
    bool is_array;
    size_t count;
    const uint8_t *data;
} GgufValue;

enum { GGUF_MAX_RANK = 4 };

typedef struct {
    Text name;
    uint32_t type;
    uint64_t sizes[GGUF_MAX_RANK]; // the first varies fastest; 1 past the rank
    uint64_t offset;
    const Gguf *part;
} GgufTensor;

// Any part of a split model opens them all; the keys are then those of the first.
Gguf *gguf_open(const char *path, Error *error);
void gguf_close(Gguf *gguf);

// NULL when absent.
const GgufValue *gguf_value(const Gguf *gguf, const char *key);
const GgufTensor *gguf_tensor(const Gguf *gguf, const char *name);
const GgufTensor *gguf_tensor_at(const Gguf *gguf, size_t index);

// The tensor's `size` bytes, aligned to at least 8. Fails when the file ends before they do.
const uint8_t *gguf_tensor_data(const GgufTensor *tensor, size_t size, Error *error);

// Element `index` of a value; NaN if it is not a number.
double gguf_number(const GgufValue *value, size_t index);

// Fills `texts` with the value's `count` strings.
void gguf_strings(const GgufValue *value, Text *texts);
