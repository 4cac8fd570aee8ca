#include "engine/model/gguf.h"

#include "common/memory.h"
#include "engine/model/file.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_KEYS = 1 << 12, MAX_TENSORS = 1 << 14, DEFAULT_ALIGNMENT = 32, MAX_PARTS = 4096, PART_DIGITS = 5 };

struct Gguf {
    Mapping file;
    size_t data_offset, alignment;
    GgufValue *values;
    GgufTensor *tensors;
    size_t value_count, tensor_count;
    Gguf *next; // of a split model
};

// Past the end it gives zeros and sets `overrun`, so that callers check once.
typedef struct {
    const uint8_t *at;
    size_t left;
    bool overrun;
} Reader;

static const uint8_t element_sizes[GGUF_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

static const uint8_t *take(Reader *reader, uint64_t count, size_t size) {
    const uint8_t *start = reader->at;
    reader->overrun |= count > reader->left / size;
    if (!reader->overrun) {
        reader->at += count * size;
        reader->left -= count * size;
    }
    return start;
}

static uint64_t take_integer(Reader *reader, size_t size) {
    uint64_t value = 0;
    const uint8_t *bytes = take(reader, 1, size);
    if (!reader->overrun)
        memcpy(&value, bytes, size);
    return value;
}

static Text take_text(Reader *reader) {
    uint64_t length = take_integer(reader, 8);
    const char *bytes = (const char *)take(reader, length, 1);
    return (Text){bytes, reader->overrun ? 0 : length};
}

static bool read_value(Reader *reader, GgufValue *value, Error *error) {
    value->key = take_text(reader);
    uint64_t type = take_integer(reader, 4);
    value->is_array = type == GGUF_ARRAY;
    if (value->is_array)
        type = take_integer(reader, 4);
    value->count = value->is_array ? take_integer(reader, 8) : 1;
    if (type >= GGUF_TYPE_COUNT || type == GGUF_ARRAY)
        return error_set(error, ERROR_CORRUPT, "the header is damaged: a key has the unknown type %d", (int)type);
    value->type = (GgufType)type;
    value->data = reader->at;
    if (type != GGUF_STRING)
        take(reader, value->count, element_sizes[type]);
    for (size_t i = 0; type == GGUF_STRING && i < value->count && !reader->overrun; i++)
        take_text(reader);
    return true;
}

static bool read_tensor(Reader *reader, GgufTensor *tensor, Error *error) {
    tensor->name = take_text(reader);
    uint64_t rank = take_integer(reader, 4);
    if (rank > GGUF_MAX_RANK)
        return error_set(error, ERROR_CORRUPT, "the header is damaged: a tensor has %zu dimensions", (size_t)rank);
    for (uint64_t i = 0; i < GGUF_MAX_RANK; i++)
        tensor->sizes[i] = i < rank ? take_integer(reader, 8) : 1;
    tensor->type = (uint32_t)take_integer(reader, 4);
    tensor->offset = take_integer(reader, 8);
    return true;
}

static double number_or(const Gguf *gguf, const char *key, double absent) {
    const GgufValue *value = gguf_value(gguf, key);
    return value ? gguf_number(value, 0) : absent;
}

static bool check_magic(const Gguf *gguf, Error *error) {
    return mapping_has_at(&gguf->file, 0, "GGUF") ||
           error_set(error, ERROR_INVALID, "this is not a GGUF file%s",
                     mapping_has_at(&gguf->file, 8, "{\"") ? " but safetensors; name the folder that holds it"
                                                           : ": it does not start with \"GGUF\"");
}

static bool read_header(Gguf *gguf, Error *error) {
    Reader reader = {gguf->file.bytes + 4, gguf->file.size - 4, false};
    uint64_t version = take_integer(&reader, 4);
    gguf->tensor_count = take_integer(&reader, 8);
    gguf->value_count = take_integer(&reader, 8);
    if (!reader.overrun && version != 2 && version != 3)
        return error_set(error, ERROR_INVALID, "GGUF version %zu is not one that Baton reads (2 or 3, little-endian)",
                         (size_t)version);
    if (gguf->tensor_count > MAX_TENSORS || gguf->value_count > MAX_KEYS)
        return error_set(error, ERROR_CORRUPT, "the header is damaged: it claims %zu tensors and %zu keys",
                         gguf->tensor_count, gguf->value_count);
    gguf->values = memory_zeroed(gguf->value_count, sizeof *gguf->values);
    gguf->tensors = memory_zeroed(gguf->tensor_count, sizeof *gguf->tensors);
    for (size_t i = 0; i < gguf->value_count; i++)
        if (!read_value(&reader, &gguf->values[i], error))
            return false;
    for (size_t i = 0; i < gguf->tensor_count; i++) {
        gguf->tensors[i].part = gguf;
        if (!read_tensor(&reader, &gguf->tensors[i], error))
            return false;
    }
    if (reader.overrun)
        return error_set(error, ERROR_CORRUPT,
                         "the file is cut short: it ends inside its header, after %zu bytes; download it again",
                         gguf->file.size);
    double alignment = number_or(gguf, "general.alignment", DEFAULT_ALIGNMENT);
    if (!(alignment >= 8 && alignment <= 1 << 30 && fmod(alignment, 8) == 0))
        return error_set(error, ERROR_CORRUPT, "general.alignment is %g, not a multiple of 8", alignment);
    gguf->alignment = (size_t)alignment;
    gguf->data_offset = (gguf->file.size - reader.left + gguf->alignment - 1) / gguf->alignment * gguf->alignment;
    return true;
}

static Gguf *open_part(const char *path, Error *error) {
    Gguf *gguf = memory_zeroed(1, sizeof *gguf);
    bool opened = mapping_open(&gguf->file, path, error) && check_magic(gguf, error) && read_header(gguf, error);
    if (!opened)
        gguf_close(gguf);
    return opened ? gguf : NULL;
}

static Gguf *open_parts(const char *path, int count, Error *error) {
    char ending[32];
    int ending_length = snprintf(ending, sizeof ending, "-of-%05d.gguf", count);
    int stem_length = (int)strlen(path) - ending_length - PART_DIGITS;
    if (stem_length < 0 || strcmp(path + stem_length + PART_DIGITS, ending) != 0) {
        error_set(error, ERROR_INVALID, "it is one of %d parts, which must be named NAME-00001%s and so on", count,
                  ending);
        return NULL;
    }
    Gguf *first = NULL, **link = &first;
    for (int part = 0; part < count; part++, link = &(*link)->next) {
        char *part_path = string_format("%.*s%05d%s", stem_length, path, part + 1, ending);
        *link = open_part(part_path, error);
        bool belongs =
            *link && ((number_or(*link, "split.no", -1) == part && number_or(*link, "split.count", 1) == count) ||
                      error_set(error, ERROR_INVALID, "its header says that it is another part"));
        if (!belongs)
            error_wrap(error, "part %s", part_path);
        free(part_path);
        if (!belongs) {
            gguf_close(first);
            return NULL;
        }
    }
    return first;
}

Gguf *gguf_open(const char *path, Error *error) {
    Gguf *gguf = open_part(path, error);
    double count = gguf ? number_or(gguf, "split.count", 1) : 1;
    if (!(count > 1 && count <= MAX_PARTS))
        return gguf;
    gguf_close(gguf);
    return open_parts(path, (int)count, error);
}

void gguf_close(Gguf *gguf) {
    for (Gguf *next; gguf; gguf = next) {
        next = gguf->next;
        mapping_close(&gguf->file);
        free(gguf->values);
        free(gguf->tensors);
        free(gguf);
    }
}

const GgufValue *gguf_value(const Gguf *gguf, const char *key) {
    for (size_t i = 0; i < gguf->value_count; i++)
        if (text_is(gguf->values[i].key, key))
            return &gguf->values[i];
    return NULL;
}

const GgufTensor *gguf_tensor(const Gguf *gguf, const char *name) {
    for (; gguf; gguf = gguf->next)
        for (size_t i = 0; i < gguf->tensor_count; i++)
            if (text_is(gguf->tensors[i].name, name))
                return &gguf->tensors[i];
    return NULL;
}

const GgufTensor *gguf_tensor_at(const Gguf *gguf, size_t index) {
    for (; gguf && index >= gguf->tensor_count; gguf = gguf->next)
        index -= gguf->tensor_count;
    return gguf ? &gguf->tensors[index] : NULL;
}

const uint8_t *gguf_tensor_data(const GgufTensor *tensor, size_t size, Error *error) {
    const Gguf *gguf = tensor->part;
    size_t room = gguf->file.size > gguf->data_offset ? gguf->file.size - gguf->data_offset : 0;
    int name_length = (int)tensor->name.length;
    if (tensor->offset % gguf->alignment != 0)
        error_set(error, ERROR_CORRUPT, "the header is damaged: tensor %.*s is not aligned", name_length,
                  tensor->name.bytes);
    else if (tensor->offset > room || size > room - tensor->offset)
        error_set(error, ERROR_CORRUPT,
                  "the file is cut short: its %zu bytes end before tensor %.*s does; download it again",
                  gguf->file.size, name_length, tensor->name.bytes);
    else
        return gguf->file.bytes + gguf->data_offset + tensor->offset;
    return NULL;
}

double gguf_number(const GgufValue *value, size_t index) {
    size_t size = element_sizes[value->type];
    if (size == 0 || index >= value->count)
        return NAN;
    union {
        uint64_t natural;
        float f32;
        double f64;
    } element = {0};
    memcpy(&element, value->data + index * size, size);
    unsigned unused = 64 - 8 * (unsigned)size;
    switch (value->type) {
    case GGUF_F32:
        return element.f32;
    case GGUF_F64:
        return element.f64;
    case GGUF_I8:
    case GGUF_I16:
    case GGUF_I32:
    case GGUF_I64:
        return (double)((int64_t)(element.natural << unused) >> unused);
    default:
        return (double)element.natural;
    }
}

void gguf_strings(const GgufValue *value, Text *texts) {
    Reader reader = {value->data, SIZE_MAX, false};
    for (size_t i = 0; i < value->count; i++)
        texts[i] = take_text(&reader);
}
