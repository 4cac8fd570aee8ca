// `baton info`: a model's shape and types, what a token costs, and how a device's memory would be divided. The report
// is made once, as JSON, and the text is printed from that.
#include "cli/command.h"
#include "cli/engine_options.h"
#include "cli/json_output.h"
#include "common/buffer.h"
#include "common/units.h"
#include "engine/model/survey.h"
#include "proto/key.h"

typedef struct {
    EngineSettings engine;
    bool full, json;
} InfoSettings;

static const Option info_options[] = {
    {"full", OPTION_FLAG, OPTION_FIELD(InfoSettings, full), NULL,
     "decode every weight in place of a sample, and give the fingerprint"},
    {"json", OPTION_FLAG, OPTION_FIELD(InfoSettings, json), NULL, "print JSON"},
    {0},
};

static json_object *add_section(json_object *parent, const char *key) {
    json_object *section = json_object_new_object();
    json_object_object_add(parent, key, section);
    return section;
}

static void add_rounded(json_object *section, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.4g", value);
    json_object_object_add(section, key, isfinite(value) ? json_object_new_double_s(value, text) : NULL);
}

static void add_model(json_object *section, const Model *model, const Survey *survey, bool full) {
    json_add_text(section, "name", model->name);
    json_add_text(section, "architecture", model->shape.expert_count ? "qwen35moe" : "qwen35");
    json_object_object_add(section, "seeded", json_object_new_boolean(model->is_seeded));
    json_add_count(section, "weights", survey->weights);
    json_add_count(section, "weight_bytes", survey->bytes);
    json_add_count(section, "mtp_bytes", survey->mtp_bytes);
    add_rounded(section, "temperature", model->sampling.temperature);
    add_rounded(section, "top_p", model->sampling.top_p);
    json_add_count(section, "top_k", (size_t)model->sampling.top_k);
    if (!full)
        return;
    Key fingerprint;
    model_fingerprint(model, fingerprint.bytes);
    json_add_text(section, "fingerprint", key_format(&fingerprint, (char[KEY_TEXT_BYTES]){0}));
}

static void add_shape(json_object *section, const Model *model) {
    const Shape *shape = &model->shape;
    // clang-format off
    const struct { const char *key; int value; } sizes[] = {
        {"width", shape->width},                 {"vocabulary", shape->vocabulary_size},
        {"context", shape->context},             {"gdn_layers", shape->gdn_layer_count},
        {"gdn_key_heads", shape->gdn_key_heads}, {"gdn_value_heads", shape->gdn_value_heads},
        {"attention_layers", shape->attention_layer_count},
        {"query_heads", shape->query_heads},     {"kv_heads", shape->kv_heads},
        {"ffn_width", shape->shared_width},      {"experts", shape->expert_count},
        {"experts_used", shape->experts_used},   {"expert_width", shape->expert_width},
    };
    // clang-format on
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        json_add_count(section, sizes[i].key, (size_t)sizes[i].value);
    json_object_object_add(section, "tied_head", json_object_new_boolean(model->output.name == model->embedding.name));
}

static void add_types(json_object *section, const Survey *survey) {
    for (unsigned id = 0; id < TYPE_ID_COUNT; id++) {
        const TypeSurvey *type = &survey->types[id];
        if (type->tensors == 0)
            continue;
        json_object *entry = add_section(section, tensor_type_name(id));
        json_add_count(entry, "tensors", (size_t)type->tensors);
        json_add_count(entry, "bytes", type->bytes);
        json_add_count(entry, "weights", type->weights);
        json_add_count(entry, "decoded", type->checked);
        add_rounded(entry, "rms", sqrt(type->squares / (double)type->checked));
    }
}

static void add_token(json_object *section, const Shape *shape, const Survey *survey) {
    json_add_count(section, "shared_weight_bytes", survey->shared_bytes);
    json_add_count(section, "expert_bytes", survey->expert_bytes);
    json_add_count(section, "head_bytes", survey->head_bytes);
    json_add_count(section, "state_bytes", state_bytes(shape, false));
    json_add_count(section, "f16_kv_bytes", kv_token_bytes(shape, KV_F16, false));
    json_add_count(section, "q8_kv_bytes", kv_token_bytes(shape, KV_Q8, false));
    json_add_count(section, "q8q4_kv_bytes", kv_token_bytes(shape, KV_Q8Q4, false));
}

static void add_plan(json_object *section, int device, const EnginePlan *plan) {
    char name[32];
    snprintf(name, sizeof name, device == DEVICE_CPU ? "cpu" : "cuda:%d", device);
    json_add_text(section, "device", name);
    json_add_text(section, "kv", kv_type_name(plan->kv_type));
    json_add_count(section, "context", (size_t)plan->context);
    json_add_count(section, "slots", (size_t)plan->slots);
    json_add_count(section, "step_tokens", (size_t)plan->step_tokens);
    json_add_count(section, "drafts", (size_t)plan->drafts);
    if (device != DEVICE_CPU) {
        json_add_count(section, "weight_bytes", plan->weight_bytes);
        json_add_count(section, "scratch_bytes", plan->scratch_bytes);
    }
    json_add_count(section, "states", (size_t)plan->state_count);
    json_add_count(section, "state_bytes", (size_t)plan->state_count * plan->state_bytes);
    json_add_count(section, "kv_tokens", (size_t)plan->block_count * BLOCK_TOKENS);
    json_add_count(section, "kv_bytes", (size_t)plan->block_count * BLOCK_TOKENS * plan->token_bytes);
    json_add_count(section, "total_bytes", plan->total_bytes);
}

static void append_words(Buffer *text, const char *key, size_t length) {
    for (size_t i = 0; i < length; i++)
        buffer_append_byte(text, key[i] == '_' ? ' ' : key[i]);
}

static void append_value(Buffer *text, const char *key, json_object *value) {
    if (strstr(key, "bytes"))
        buffer_append_string(text, units_size((uint64_t)json_object_get_int64(value)).text);
    else if (value)
        buffer_append_escaped(text, json_object_get_string(value), strlen(json_object_get_string(value)));
    else
        buffer_append_string(text, "not finite");
}

static void print_text(json_object *report) {
    enum { VALUE_COLUMN = 22 };
    Buffer text = {0};
    json_object_object_foreach(report, title, section) {
        append_words(&text, title, strlen(title));
        json_object_object_foreach(section, key, value) {
            buffer_append_string(&text, "\n  ");
            size_t start = text.size;
            bool is_type = json_object_is_type(value, json_type_object);
            if (is_type)
                buffer_append_string(&text, key);
            else
                append_words(&text, key, strlen(key));
            buffer_printf(&text, "%*s", (int)(start + VALUE_COLUMN - text.size), "");
            if (!is_type) {
                append_value(&text, key, value);
                continue;
            }
            json_object_object_foreach(value, part, number) {
                buffer_printf(&text, "%s%s ", text.size > start + VALUE_COLUMN ? ", " : "", part);
                append_value(&text, part, number);
            }
        }
        buffer_append_byte(&text, '\n');
    }
    fputs(buffer_string(&text), stdout);
    buffer_free(&text);
}

static bool run_info(void *argument, const StringList *operands, Error *error) {
    InfoSettings *settings = argument;
    if (operands->count > 1)
        return error_set(error, ERROR_INVALID, "name one model");
    settings->engine.model = operands->count ? operands->items[0] : settings->engine.model;
    Model *model = engine_options_open_model(&settings->engine, error);
    if (!model)
        return false;
    Survey survey = model_survey(model, settings->full);
    json_object *report = json_object_new_object();
    add_model(add_section(report, "model"), model, &survey, settings->full);
    add_shape(add_section(report, "shape"), model);
    add_types(add_section(report, "types"), &survey);
    add_token(add_section(report, "per_token"), &model->shape, &survey);
    EnginePlan plan;
    bool is_fine = engine_plan_for(model, &settings->engine.options, &plan, error);
    if (is_fine)
        add_plan(add_section(report, "memory_plan"), settings->engine.options.device, &plan);
    if (settings->json)
        puts(json_pretty(report));
    else
        print_text(report);
    if (survey.damaged)
        is_fine = error_set(error, ERROR_CORRUPT, "tensor %s has weights that are not finite; download the file again",
                            survey.damaged->name);
    json_object_put(report);
    model_close(model);
    return is_fine;
}

static const OptionGroup groups[] = {
    {"Model", engine_options, offsetof(InfoSettings, engine)}, {"Report", info_options, 0}, {0}};

const Command info_command = {
    .name = "info",
    .summary = "Describe a model, check its weights and plan its memory",
    .operands = "[MODEL]",
    .examples = "  baton info model.gguf\n"
                "  baton info -m seeded:35b --device cuda:0 --ctx 128k --json\n",
    .groups = groups,
    .settings_size = sizeof(InfoSettings),
    .run = run_info,
};
