#include "cli/command.h"
#include "cli/hub.h"

typedef struct {
    bool cached;
} PullSettings;

static const Option pull_options[] = {
    {"cached", OPTION_FLAG, OPTION_FIELD(PullSettings, cached), NULL,
     "do not look for a newer version of what is in the cache, as -m does"},
    {0},
};

static bool run(void *argument, const StringList *operands, Error *error) {
    const PullSettings *settings = argument;
    if (!operands->count)
        return error_set(error, ERROR_INVALID, "name a model: baton pull hf:OWNER/REPO[:FILE]");
    for (size_t i = 0; i < operands->count; i++) {
        const char *given = operands->items[i];
        char *name = string_format("%s%s", strstr(given, HUB_PREFIX) == given ? "" : HUB_PREFIX, given);
        char *path = hub_resolve(name, !settings->cached, error);
        free(name);
        if (!path)
            return false;
        puts(path);
        free(path);
    }
    return true;
}

const Command pull_command = {
    .name = "pull",
    .summary = "Download a model from Hugging Face, or update it, and print its path",
    .operands = "hf:OWNER/REPO[:FILE]...",
    .examples = "  baton pull hf:unsloth/Qwen3.6-35B-A3B-MTP-GGUF:MXFP4_MOE    FILE may be just the quantisation\n"
                "  HF_HOME=/data/hf HF_TOKEN=... baton pull hf:OWNER/REPO      another cache, and a private model\n",
    .groups = (const OptionGroup[]){{"Download", pull_options, 0}, {0}},
    .settings_size = sizeof(PullSettings),
    .run = run,
};
