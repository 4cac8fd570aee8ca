// `baton info`: a model's shape and types, what a token costs, and how a device's memory would be divided. The report
// is made once, as JSON, and the text is printed from that.
#include "cli/command.h"
#include "cli/engine_options.h"
#include "common/buffer.h"
#include "common/units.h"
#include "engine/model/survey.h"

#include <json-c/json.h>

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

static void add_number(json_object *section, const char *key, size_t value) {
    json_object_object_add(section, key, json_object_new_int64((int64_t)value));
}

static void add_text(json_object *section, const char *key, const char *text) {
    json_object_object_add(section, key, json_object_new_string(text));
}

static void add_real(json_object *section, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.4g", value);
    json_object_object_add(section, key, isfinite(value) ? json_object_new_double_s(value, text) : NULL);
}

static void add_model(json_object *section, const Model *model, const Survey *survey, bool full) {
    add_text(section, "name", model->name);
    add_text(section, "architecture", model->shape.expert_count ? "qwen35moe" : "qwen35");
    json_object_object_add(section, "seeded", json_object_new_boolean(model->is_seeded));
    add_number(section, "weights", survey->weights);
    add_number(section, "weight_bytes", survey->bytes);
    add_number(section, "mtp_bytes", survey->mtp_bytes);
    add_real(section, "temperature", model->sampling.temperature);
    add_real(section, "top_p", model->sampling.top_p);
    add_number(section, "top_k", (size_t)model->sampling.top_k);
    if (!full)
        return;
    uint8_t fingerprint[FINGERPRINT_BYTES];
    char hex[2 * FINGERPRINT_BYTES + 1];
    model_fingerprint(model, fingerprint);
    for (size_t i = 0; i < FINGERPRINT_BYTES; i++)
        snprintf(hex + 2 * i, 3, "%02x", fingerprint[i]);
    add_text(section, "fingerprint", hex);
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
        add_number(section, sizes[i].key, (size_t)sizes[i].value);
    json_object_object_add(section, "tied_head", json_object_new_boolean(model->output.name == model->embedding.name));
}

static void add_types(json_object *section, const Survey *survey) {
    for (unsigned id = 0; id < TYPE_ID_COUNT; id++) {
        const TypeSurvey *type = &survey->types[id];
        if (type->tensors == 0)
            continue;
        json_object *entry = add_section(section, tensor_type_name(id));
        add_number(entry, "tensors", (size_t)type->tensors);
        add_number(entry, "bytes", type->bytes);
        add_number(entry, "weights", type->weights);
        add_number(entry, "decoded", type->checked);
        add_real(entry, "rms", sqrt(type->squares / (double)type->checked));
    }
}

static void add_token(json_object *section, const Shape *shape, const Survey *survey) {
    add_number(section, "shared_weight_bytes", survey->shared_bytes);
    add_number(section, "expert_bytes", survey->expert_bytes);
    add_number(section, "head_bytes", survey->head_bytes);
    add_number(section, "state_bytes", state_bytes(shape, false));
    add_number(section, "f16_kv_bytes", kv_token_bytes(shape, KV_F16, false));
    add_number(section, "q8_kv_bytes", kv_token_bytes(shape, KV_Q8, false));
    add_number(section, "q8q4_kv_bytes", kv_token_bytes(shape, KV_Q8Q4, false));
}

static void add_plan(json_object *section, int device, const EnginePlan *plan) {
    char name[32];
    snprintf(name, sizeof name, device == DEVICE_CPU ? "cpu" : "cuda:%d", device);
    add_text(section, "device", name);
    add_text(section, "kv", kv_type_name(plan->kv_type));
    add_number(section, "context", (size_t)plan->context);
    add_number(section, "slots", (size_t)plan->slots);
    add_number(section, "step_tokens", (size_t)plan->step_tokens);
    add_number(section, "drafts", (size_t)plan->drafts);
    if (device != DEVICE_CPU) {
        add_number(section, "weight_bytes", plan->weight_bytes);
        add_number(section, "scratch_bytes", plan->scratch_bytes);
    }
    add_number(section, "states", (size_t)plan->state_count);
    add_number(section, "state_bytes", (size_t)plan->state_count * plan->state_bytes);
    add_number(section, "kv_tokens", (size_t)plan->block_count * BLOCK_TOKENS);
    add_number(section, "kv_bytes", (size_t)plan->block_count * BLOCK_TOKENS * plan->token_bytes);
    add_number(section, "total_bytes", plan->total_bytes);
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
        puts(json_object_to_json_string_ext(report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE));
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
