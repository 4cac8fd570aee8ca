#include "engine/model/survey.h"

#include "common/memory.h"
#include "common/parallel.h"
#include "common/thread.h"

#include <math.h>

enum { SAMPLED_ROWS = 16 };

typedef struct {
    const Tensor *tensor;
    size_t stride, checked;
    double squares;
} Check;

static void check_tensor(void *context, size_t index, int thread) {
    (void)thread;
    Check *check = (Check *)context + index;
    const Tensor *tensor = check->tensor;
    uint8_t *stored = memory_alloc(1, tensor_row_bytes(tensor));
    size_t columns = (size_t)tensor->columns;
    for (size_t row = 0; row < (size_t)tensor->rows * (size_t)tensor->experts; row += check->stride) {
        tensor_copy_rows(tensor, row, 1, stored);
        for (size_t at = 0; at < columns; at += QUANT_GROUP) {
            float weights[QUANT_GROUP] = {0};
            if (columns - at >= QUANT_GROUP)
                quant_decode(tensor->type, stored, at / QUANT_GROUP, weights);
            else // only F32 vectors are this short
                memcpy(weights, stored + at * sizeof(float), (columns - at) * sizeof(float));
            double squares = 0;
            for (int i = 0; i < QUANT_GROUP; i++)
                squares += (double)weights[i] * weights[i];
            check->squares += squares;
        }
        check->checked += columns;
    }
    free(stored);
}

static void count_bytes(const Shape *shape, const TensorEntry *entry, Survey *survey) {
    size_t bytes = tensor_bytes(entry->tensor);
    survey->bytes += bytes;
    if (entry->layer == shape->layer_count)
        survey->mtp_bytes += bytes;
    else if (entry->role == ROLE_EXPERT_IN || entry->role == ROLE_EXPERT_OUT)
        survey->expert_bytes += bytes / (size_t)shape->expert_count * (size_t)shape->experts_used;
    else if (entry->role != ROLE_HEAD)
        survey->shared_bytes += entry->role == ROLE_EMBEDDING ? tensor_row_bytes(entry->tensor) : bytes;
}

Survey model_survey(const Model *model, bool every_row) {
    const TensorEntry *entries;
    size_t count = (size_t)model_tensors(model, &entries);
    Check *checks = memory_zeroed(count, sizeof *checks);
    for (size_t i = 0; i < count; i++) {
        const Tensor *tensor = entries[i].tensor;
        checks[i] = (Check){tensor, every_row ? 1 : (size_t)tensor->rows * (size_t)tensor->experts / SAMPLED_ROWS + 1};
    }
    Parallel *parallel = parallel_create(thread_cpu_count());
    parallel_for(parallel, count, check_tensor, checks);
    parallel_destroy(parallel);

    Survey survey = {.head_bytes = tensor_bytes(&model->output)};
    for (size_t i = 0; i < count; i++) {
        const Tensor *tensor = entries[i].tensor;
        TypeSurvey *type = &survey.types[tensor->type];
        size_t weights = (size_t)tensor->columns * (size_t)tensor->rows * (size_t)tensor->experts;
        *type = (TypeSurvey){type->tensors + 1, type->weights + weights, type->bytes + tensor_bytes(tensor),
                             type->checked + checks[i].checked, type->squares + checks[i].squares};
        survey.weights += weights;
        count_bytes(&model->shape, &entries[i], &survey);
        if (!survey.damaged && !isfinite(checks[i].squares))
            survey.damaged = tensor;
    }
    free(checks);
    return survey;
}
