#include "engine/plan.h"

#include <sys/param.h>

enum {
    MAX_STEP_TOKENS = 1 << 16,
    SPARE_STATES = MAX_CAPTURES,
    STATE_PERCENT = 35, // of what the weights and the scratch leave
    LEAST_DEFAULT_CONTEXT = 2048,
};

static size_t minus(size_t a, size_t b) {
    return a > b ? a - b : 0;
}

static size_t least_state_bytes(const EnginePlan *plan) {
    return (size_t)(plan->slots + SPARE_STATES) * plan->state_bytes;
}

static size_t least_kv_bytes(const EnginePlan *plan) {
    return (size_t)(blocks_for(plan->context) + 1) * BLOCK_TOKENS * plan->token_bytes;
}

static bool check_options(const Model *model, const EngineOptions *options, Error *error) {
    if (options->context < 0 || options->context > model->shape.context)
        return error_set(error, ERROR_INVALID, "--ctx %d is outside the model's context of %d tokens", options->context,
                         model->shape.context);
    if (options->slots < 0 || options->slots > MAX_SLOTS)
        return error_set(error, ERROR_INVALID, "--slots %d is outside 1 to %d", options->slots, MAX_SLOTS);
    if (options->step_tokens < 0 || options->step_tokens > MAX_STEP_TOKENS)
        return error_set(error, ERROR_INVALID, "--step-tokens %d is outside 1 to %d", options->step_tokens,
                         MAX_STEP_TOKENS);
    if (options->drafts < 0 || options->drafts > MAX_DRAFTS)
        return error_set(error, ERROR_INVALID, "--draft %d is outside 0 to %d", options->drafts, MAX_DRAFTS);
    if (options->step_tokens > 0 && options->step_tokens < options->slots)
        return error_set(error, ERROR_INVALID, "--step-tokens %d leaves no token for each of --slots %d",
                         options->step_tokens, options->slots);
    return true;
}

// Sets the plan's fixed costs, and gives the memory in all and the `room` that is left for states and KV.
static bool measure(const Backend *backend, const Model *model, const EngineOptions *options, EnginePlan *plan,
                    size_t *memory, size_t *room, Error *error) {
    BackendNeeds needs = {0};
    if (!backend->needs(model, options, plan, &needs, error))
        return false;
    plan->weight_bytes = needs.weight_bytes;
    plan->scratch_bytes = needs.scratch_bytes;
    *memory = options->memory ? options->memory : needs.memory;
    *room = minus(*memory, needs.weight_bytes + needs.scratch_bytes);
    return true;
}

// Lowers one of the settings left to their defaults, if the room calls for it.
static bool shrink(const EngineOptions *options, size_t room, EnginePlan *plan) {
    size_t states = least_state_bytes(plan);
    bool fits = states + least_kv_bytes(plan) <= room;
    bool may_drop_slots = !options->slots && plan->slots > 1;
    if (may_drop_slots && (states > room / 2 || (!fits && options->context))) {
        plan->slots /= 2;
        return true;
    }
    if (fits)
        return false;
    if (!options->context && plan->context > LEAST_DEFAULT_CONTEXT) {
        size_t blocks = minus(room, states) / (BLOCK_TOKENS * plan->token_bytes);
        plan->context = (int)MAX(minus(blocks, 1) * BLOCK_TOKENS, LEAST_DEFAULT_CONTEXT);
        return true;
    }
    plan->slots /= may_drop_slots ? 2 : 1;
    return may_drop_slots;
}

static bool refuse(const EnginePlan *plan, size_t memory, Error *error) {
    const double mebibyte = 1 << 20;
    size_t needed = plan->weight_bytes + plan->scratch_bytes + least_state_bytes(plan) + least_kv_bytes(plan);
    return error_set(error, ERROR_LIMIT,
                     "too little memory: %.1f MiB is available and %.1f MiB is needed (weights %.1f, scratch %.1f, "
                     "states for %d slots %.1f, KV for %d tokens %.1f); raise --vram, lower --ctx, --slots or "
                     "--step-tokens, or use a smaller model",
                     (double)memory / mebibyte, (double)needed / mebibyte, (double)plan->weight_bytes / mebibyte,
                     (double)plan->scratch_bytes / mebibyte, plan->slots, (double)least_state_bytes(plan) / mebibyte,
                     plan->context, (double)least_kv_bytes(plan) / mebibyte);
}

static void divide(size_t room, EnginePlan *plan) {
    size_t block_bytes = BLOCK_TOKENS * plan->token_bytes;
    size_t share = MIN(room / 100 * STATE_PERCENT, room - least_kv_bytes(plan));
    size_t states = MIN(MAX(share, least_state_bytes(plan)) / plan->state_bytes, MAX_STATES);
    size_t kv = MIN(room - states * plan->state_bytes, MAX(MAX_BLOCKS * block_bytes, least_kv_bytes(plan)));
    plan->state_count = (int)states;
    plan->block_count = (int)(kv / block_bytes);
    plan->total_bytes =
        plan->weight_bytes + plan->scratch_bytes + states * plan->state_bytes + (size_t)plan->block_count * block_bytes;
}

bool plan_memory(const Backend *backend, const Model *model, const EngineOptions *options, EnginePlan *plan,
                 Error *error) {
    if (!check_options(model, options, error))
        return false;
    int step_tokens = options->step_tokens ? options->step_tokens
                                           : (int)MAX((size_t)backend->default_step_tokens, (size_t)options->slots);
    int drafts = model->has_mtp ? options->drafts : 0;
    *plan = (EnginePlan){
        .kv_type = options->kv_type,
        .context = options->context ? options->context : model->shape.context,
        .slots = options->slots ? options->slots : (int)MIN((size_t)backend->default_slots, (size_t)step_tokens),
        .step_tokens = step_tokens,
        .drafts = drafts,
        .state_bytes = state_bytes(&model->shape, drafts > 0),
        .token_bytes = kv_token_bytes(&model->shape, options->kv_type, drafts > 0),
    };
    size_t memory, room;
    do {
        if (!measure(backend, model, options, plan, &memory, &room, error))
            return false;
    } while (shrink(options, room, plan));
    if (least_state_bytes(plan) + least_kv_bytes(plan) > room)
        return refuse(plan, memory, error);
    divide(room, plan);
    return true;
}
