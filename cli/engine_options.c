#include "cli/engine_options.h"

#include "cli/hub.h"

#include <ctype.h>

#define FIELD(name) OPTION_FIELD(EngineSettings, name)

const Option engine_options[] = {
    {"model", OPTION_STRING, FIELD(model), "MODEL",
     "a GGUF file, a safetensors folder, hf:OWNER/REPO[:FILE], or seeded:35b (27b, 4b, 0.8b)", .letter = 'm'},
    {"weights", OPTION_CHOICE, FIELD(weights), "q8_0|stored", "how the matrices of a safetensors folder are kept",
     .preset = "q8_0"},
    {"device", OPTION_STRING, FIELD(device), "cpu|cuda:N", "where it runs (default: cuda:0 if there is one, else cpu)"},
    {"kv", OPTION_CHOICE, FIELD(options.kv_type), "f16|q8|q8q4", "how attention's keys and values are kept",
     .preset = "q8"},
    {"ctx", OPTION_INTEGER, FIELD(options.context), "TOKENS",
     "the longest sequence (default: the model's, or what fits)", .min = 1},
    {"slots", OPTION_INTEGER, FIELD(options.slots), "N", "sequences that run at once (default: suits the device)",
     .min = 1},
    {"step-tokens", OPTION_INTEGER, FIELD(options.step_tokens), "N", "tokens in one step (default: suits the device)",
     .min = 1},
    {"draft", OPTION_INTEGER, FIELD(options.drafts), "N",
     "the most tokens that the model's MTP block drafts in a step; 0 is off", .preset = "3", .max = MAX_DRAFTS},
    {"vram", OPTION_SIZE, FIELD(options.memory), "SIZE",
     "memory to use on the card; on the CPU, for states and KV (default: what fits)", .min = 1},
    {"threads", OPTION_INTEGER, FIELD(options.threads), "N",
     "threads of the CPU back end (default: the cores, up to 32)", .min = 1, .max = 1024},
    {0},
};

static bool parse_device(const char *text, int *device, Error *error) {
    static const char prefix[] = "cuda:";
    if (!text) {
        *device = engine_gpu_count() > 0 ? 0 : DEVICE_CPU;
        return true;
    }
    if (strcmp(text, "cpu") == 0 || strcmp(text, "cuda") == 0) {
        *device = strcmp(text, "cpu") == 0 ? DEVICE_CPU : 0;
        return true;
    }
    if (strncmp(text, prefix, strlen(prefix)) == 0 && isdigit((unsigned char)text[strlen(prefix)])) {
        char *end;
        long number = strtol(text + strlen(prefix), &end, 10);
        *device = (int)number;
        if (!*end && number == *device)
            return true;
    }
    return error_set(error, ERROR_INVALID, "--device is cpu or cuda:N, such as cuda:0, not \"%s\"", text);
}

Model *engine_options_open_model(EngineSettings *settings, Error *error) {
    if (!settings->model) {
        error_set(error, ERROR_INVALID, NO_MODEL_MESSAGE);
        return NULL;
    }
    if (!parse_device(settings->device, &settings->options.device, error))
        return NULL;
    char *source = hub_resolve(settings->model, false, error);
    Model *model = source ? model_open_as(source, settings->weights, error) : NULL;
    free(source);
    return model;
}

const char *kv_type_name(KvType type) {
    static const char *const names[] = {[KV_F16] = "f16", [KV_Q8] = "q8", [KV_Q8Q4] = "q8q4"};
    return names[type];
}
