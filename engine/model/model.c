// Opens, copies and closes models.
#include "common/machine.h"
#include "common/memory.h"
#include "common/parallel.h"
#include "common/thread.h"
#include "common/units.h"
#include "engine/model/seeded.h"
#include "engine/model/storage.h"

#include <stdlib.h>
#include <sys/stat.h>

static Model *model_new(void) {
    Model *model = memory_zeroed(1, sizeof *model);
    model->storage = memory_zeroed(1, sizeof *model->storage);
    return model;
}

// Finishes a model whose source has been read, or frees one whose source failed.
static Model *model_finish(Model *model, bool succeeded) {
    if (!succeeded) {
        model_close(model);
        return NULL;
    }
    if (model->storage->is_tied)
        model->output = model->embedding;
    return model;
}

static bool read_source(Model *model, const char *source, FolderWeights weights, Error *error) {
    static const char prefix[] = "seeded:";
    model->is_seeded = strncmp(source, prefix, strlen(prefix)) == 0;
    if (model->is_seeded)
        return model_seed(model, source + strlen(prefix), error);
    struct stat status;
    if (stat(source, &status) == 0 && S_ISDIR(status.st_mode))
        return model_load_folder(model, source, weights, error);
    return model_load(model, source, error);
}

Model *model_open_as(const char *source, FolderWeights weights, Error *error) {
    Model *model = model_new();
    return model_finish(model, read_source(model, source, weights, error) || error_wrap(error, "model %s", source));
}

Model *model_open(const char *source, Error *error) {
    return model_open_as(source, WEIGHTS_Q8_0, error);
}

void model_close(Model *model) {
    if (!model)
        return;
    struct ModelStorage *storage = model->storage;
    for (int i = 0; i < storage->owned_count; i++)
        free(storage->owned[i]);
    gguf_close(storage->gguf);
    free(storage->owned);
    free(storage->entries);
    free(storage);
    free(model->layers);
    free(model);
}

void *model_allocate(Model *model, size_t size, Error *error) {
    struct ModelStorage *storage = model->storage;
    void *bytes = calloc(1, size + 1);
    if (!bytes) {
        error_set(error, ERROR_LIMIT, "out of memory for %zu more bytes of the model", size);
        return NULL;
    }
    storage->owned = memory_resize(storage->owned, (size_t)storage->owned_count + 1, sizeof(void *));
    storage->owned[storage->owned_count++] = bytes;
    return bytes;
}

const char *text_printable(Text text, char *out, size_t size) {
    size_t length = text.length < size ? text.length : size - 1;
    while (length < text.length && length > 0 && (text.bytes[length] & 0xc0) == 0x80)
        length--;
    for (size_t i = 0; i < length; i++)
        out[i] = (char)((uint8_t)text.bytes[i] < ' ' || text.bytes[i] == 0x7f ? '?' : text.bytes[i]);
    out[length] = 0;
    return out;
}

// A recommendation that makes no sense is left out: it is no reason to refuse the model.
static double sensible(double value, double most, double otherwise) {
    return value >= 0 && value <= most ? value : otherwise;
}

bool model_describe(Model *model, Text name, double temperature, double top_p, double top_k, Error *error) {
    enum { NAME_BYTES = 128 };
    model->sampling.temperature = (float)sensible(temperature, 2, 1);
    model->sampling.top_p = (float)sensible(top_p, 1, 1);
    model->sampling.top_k = (int)sensible(top_k, MAX_VOCABULARY, 0);
    char *copy = model_allocate(model, NAME_BYTES, error);
    const char *architecture = model->shape.expert_count ? "qwen35moe" : "qwen35";
    model->name = copy && name.length > 0 ? text_printable(name, copy, NAME_BYTES) : architecture;
    return copy != NULL;
}

void tensor_copy_rows(const Tensor *tensor, size_t first, size_t count, uint8_t *out) {
    size_t row_bytes = tensor_row_bytes(tensor), block_bytes = (size_t)quant_block(tensor->type).bytes;
    if (tensor->data) {
        memcpy(out, tensor->data + first * row_bytes, count * row_bytes);
        return;
    }
    size_t first_block = first * row_bytes / block_bytes, block_count = count * row_bytes / block_bytes;
    for (size_t i = 0; i < block_count; i++)
        seeded_block(tensor->type, tensor->seed, tensor->deviation, first_block + i, out + i * block_bytes);
}

enum { ROWS_PER_TASK = 256 };

typedef struct {
    const Tensor *from;
    size_t row_count;
    uint8_t *to;
} Copy;

static void copy_task(void *context, size_t task, int thread) {
    (void)thread;
    const Copy *copy = context;
    size_t first = task * ROWS_PER_TASK, left = copy->row_count - first;
    tensor_copy_rows(copy->from, first, left < ROWS_PER_TASK ? left : ROWS_PER_TASK,
                     copy->to + first * tensor_row_bytes(copy->from));
}

static bool copy_tensors(Model *copy, const Model *model, Error *error) {
    Parallel *parallel = parallel_create(thread_cpu_count());
    bool copied = true;
    for (int i = 0; i < model->storage->entry_count && copied; i++) {
        const Tensor *from = model->storage->entries[i].tensor;
        Copy job = {from, (size_t)from->rows * (size_t)from->experts, model_allocate(copy, tensor_bytes(from), error)};
        copied = job.to != NULL;
        if (copied)
            parallel_for(parallel, (job.row_count + ROWS_PER_TASK - 1) / ROWS_PER_TASK, copy_task, &job);
        Tensor *to = copy->storage->entries[i].tensor;
        *to = *from;
        to->data = job.to;
    }
    parallel_destroy(parallel);
    return copied;
}

size_t model_bytes(const Model *model) {
    size_t bytes = 0;
    for (int i = 0; i < model->storage->entry_count; i++)
        bytes += tensor_bytes(model->storage->entries[i].tensor);
    return bytes;
}

// The system would grant the memory, and kill the process for using it.
bool model_check_room(const Model *model, const char *remedy, Error *error) {
    size_t needed = model_bytes(model), machine = machine_memory_bytes();
    return needed <= machine / 4 * 3 ||
           error_set(error, ERROR_LIMIT, "too little memory: the weights take %s of this machine's %s; %s",
                     units_size(needed).text, units_size(machine).text, remedy);
}

Model *model_materialise(const Model *model, Error *error) {
    if (!model_check_room(model, "use a card, or a smaller shape such as seeded:35b,layers=8", error))
        return NULL;
    Model *copy = model_new();
    struct ModelStorage *storage = copy->storage;
    *copy = *model;
    copy->layers = NULL;
    copy->storage = storage;
    storage->is_tied = model->storage->is_tied;
    bool is_attention[MAX_LAYERS];
    for (int layer = 0; layer < model->shape.layer_count; layer++)
        is_attention[layer] = model->layers[layer].is_attention;
    return model_finish(copy, model_lay_out(copy, is_attention, error) && copy_tensors(copy, model, error));
}
