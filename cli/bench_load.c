#include "cli/bench_load.h"

#include "common/option_value.h"

#include <sys/param.h>

#define FIELD(name) OPTION_FIELD(BenchLoad, name)

static const Option shared_settings[] = {
    {"conversations", OPTION_INTEGER, FIELD(conversations), .min = 1},
    {"concurrency", OPTION_INTEGER, FIELD(concurrency), .min = 1},
    {"start", OPTION_DURATION, FIELD(start_ms)},
    {"background", OPTION_FLAG, FIELD(is_background)},
    {0},
};

static const Option made_up_settings[] = {
    {"turns", OPTION_INTEGER, FIELD(turns), .min = 1},
    {"prompt", OPTION_INTEGER, FIELD(prompt_tokens), .min = 1},
    {"message", OPTION_INTEGER, FIELD(message_tokens), .min = 1},
    {"reply", OPTION_INTEGER, FIELD(reply_tokens), .min = 1},
    {"think", OPTION_DURATION, FIELD(think_ms)},
    {"rate", OPTION_REAL, FIELD(rate), .min = 0.001},
    {0},
};

static const Option trace_settings[] = {
    {"trace", OPTION_STRING, FIELD(trace_path)},
    {"speed", OPTION_REAL, FIELD(speed), .min = 0.001},
    {0},
};

static bool read_setting(char *value, bool has_trace, BenchLoad *load, Error *error) {
    const OptionGroup groups[] = {{"", shared_settings}, {"", has_trace ? trace_settings : made_up_settings}, {0}};
    const char *name = strsep(&value, "=");
    const Option *option = options_find(groups, name);
    if (!option)
        return error_set(error, ERROR_INVALID, "\"%s\" is not a setting of %s; --help lists them", name,
                         has_trace ? "a trace" : "a load without a trace");
    const char *absent = option->type == OPTION_FLAG ? "true" : "";
    return option_value_store(option, value ? value : absent, (char *)load + option->offset, error) ||
           error_wrap(error, "%s", name);
}

bool load_parse(const char *name, uint64_t text, BenchLoad *load, Error *error) {
    *load = (BenchLoad){.name = name,
                        .text = text,
                        .concurrency = INT32_MAX,
                        .turns = 1,
                        .prompt_tokens = DEFAULT_PROMPT,
                        .message_tokens = TURN_TOKENS,
                        .reply_tokens = DEFAULT_GENERATED,
                        .speed = 1};
    char *settings = string_format(",%s", name), *rest = settings + 1;
    bool has_trace = strstr(settings, ",trace"), is_read = true;
    while (is_read && rest)
        is_read = read_setting(strsep(&rest, ","), has_trace, load, error);
    is_read = is_read && (!has_trace || mooncake_read(load->trace_path, &load->trace, error));
    free(settings);
    if (has_trace)
        load->conversations = MIN(load->conversations ? load->conversations : INT32_MAX, (int)load->trace.count);
    load->conversations = MAX(load->conversations, 1);
    if (is_read &&
        load->prompt_tokens + (load->turns - 1.0) * ((double)load->reply_tokens + load->message_tokens) > MAX_SIZE)
        is_read = error_set(error, ERROR_LIMIT, "a prompt would have over %d tokens", MAX_SIZE);
    return is_read || error_wrap(error, "the load \"%s\"", name);
}

void load_free(BenchLoad *load) {
    mooncake_free(&load->trace);
}

double load_pause(const BenchLoad *load, int conversation) {
    enum { STEPS = 1 << 30 };
    if (conversation == 0)
        return 0;
    const MooncakeRequest *requests = load->trace.items;
    if (requests)
        return (requests[conversation].arrival_ms - requests[conversation - 1].arrival_ms) / 1000 / load->speed;
    return load->rate > 0 ? -log((bench_token(~load->text, conversation, STEPS) + 1.0) / STEPS) / load->rate : 0;
}

// Earlier replies come back as other tokens, as a chat template leaves them. So every server gets the same prompts.
int load_request(const BenchLoad *load, int conversation, int turn, int token_limit, BenchPrompt *prompt) {
    if (load->trace.count) {
        const MooncakeRequest *request = &load->trace.items[conversation];
        for (int i = 0; i < request->block_count; i++)
            prompt_extend(prompt, mix_bits(load->text + (uint64_t)request->block_ids[i]),
                          MIN(request->input_tokens - (int)prompt->count, MOONCAKE_BLOCK_TOKENS), token_limit);
        return MAX(request->output_tokens, 1);
    }
    uint64_t text = mix_bits(load->text + (uint64_t)conversation);
    prompt_extend(prompt, text, load->prompt_tokens, token_limit);
    for (int i = 0; i < 2 * turn; i++) {
        array_push(prompt, NEXT_MESSAGE);
        prompt_extend(prompt, text, i % 2 ? load->message_tokens : load->reply_tokens, token_limit);
    }
    return load->reply_tokens;
}
