// Runs the same steps on the CPU back end and on CUDA, and compares them as compare.h says. Each row of its tables has
// the worst relative error of each kind of value, the mean KL, and the flipped choices of experts: pinned / all.
#include "common/clock.h"
#include "common/options.h"
#include "engine/model/tensors.h"
#include "tests/gpu/compare.h"
#include "tests/gpu/weights.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

#include <fnmatch.h>
#include <sys/param.h>

enum { EVERYTHING = FOR_QUICK | FOR_KV | FOR_WEIGHTS };

static const Scenario scenarios[] = {
    {"decode-1", EVERYTHING, 1, .steps = 3},
    {"decode-3", FOR_QUICK | FOR_WEIGHTS, 3, .steps = 2},
    {"decode-8", FOR_KV | FOR_WEIGHTS, 8, .steps = 2},
    {"decode-9", FOR_QUICK, 9, .steps = 2},
    {"decode-20", FOR_KV | FOR_WEIGHTS, 20, .steps = 2},
    {"decode-70", 0, 70, .steps = 1},
    {"prompt-1", 0, 0, {{0, 1}}, 2},
    {"prompt-2", 0, 0, {{0, 2}}, 2},
    {"prompt-63", 0, 0, {{0, 63}}, 2},
    {"prompt-64", 0, 0, {{0, 64}}, 2},
    {"prompt-65", EVERYTHING, 0, {{0, 65}}, 2},
    {"prompt-300", FOR_KV | FOR_WEIGHTS, 0, {{0, 300}}, 2},
    {"prompt-1500", 0, 0, {{0, 1531}}, 2},
    {"silent", 0, 0, {{250, 20, .is_silent = true}}, 2},
    {"mixed", FOR_KV, 5, {{0, 70}, {200, 129, .is_silent = true}, {1, 2}, {300, 1}, {511, 17}, {0, 1}}, 2},
    {"deep-tail", FOR_KV, 0, {{20000, 37}}, 2},
    {"deep-decode", FOR_KV, 2, {{33023, 1}}, 2},
    {"captures", 0, 1, {{40, 1, {1}}, {0, 200, {1, 64, 65, 198}}, {255, 70, {2, 3, 63, 70}}}, 2},
    {"long-captures", 0, 1, {{100, 1000, {450, 514, 999}}}, 1},
    {"small-mix", FOR_QUICK, 1, {{9, 1, {1}}, {0, 9, {2, 7}}, {250, 12, {12}}}, 1},
    {"moved", 0, 1, {{0, 260}, {100, 30}}, 3, .moves = true},
    {"nan-decode", 0, 2, {{70, 1, .is_poisoned = true}, {300, 1}}, 2},
    {"nan-prompt", 0, 2, {{5, 30}, {70, 40, .is_poisoned = true}, {0, 33}}, 2},
};

typedef struct {
    const char *name, *source;
    KvType kv_type;
    int only; // the scenarios with one of these uses, or 0 for all
    int modes;
    double kl_bound; // on the mean over the scenarios; one alone may have 10 times as much
    void (*change)(Model *model);
    int sampler_rounds;
    bool is_quick;
    int drafts;
} Variant;

#define ALL_MODES (MODE_KERNELS | MODE_FREE | MODE_BITS)
#define REAL_WIDTHS "seeded:35b,layers=4,mtp=0"
#define DENSE                                                                                                          \
    "seeded:27b,layers=4,width=768,ffn=1280,key_heads=2,value_heads=6,query_heads=12,kv_heads=2,vocabulary=4099"
#define NARROW "seeded:35b,layers=4,mtp=0,width=512,experts=16,experts_used=4,key_heads=2,value_heads=4,query_heads=4"
#define TYPED(type)                                                                                                    \
    { type, NARROW ",vocabulary=2048,type=" type, KV_Q8, FOR_WEIGHTS, ALL_MODES, 0.005, weights_vary_scales }
#define OUTLIER(name, change)                                                                                          \
    { name, REAL_WIDTHS ",experts=32,vocabulary=4096", KV_Q8, FOR_WEIGHTS, MODE_FREE, 0.05, change }

static const Variant variants[] = {
    {"tiny", TINY_MODEL_PATH, KV_Q8, 0, ALL_MODES, 0.005, .sampler_rounds = 24, .is_quick = true},
    {"tiny-f16", TINY_MODEL_PATH, KV_F16, 0, ALL_MODES, 0.005, .is_quick = true},
    {"tiny-q8q4", TINY_MODEL_PATH, KV_Q8Q4, 0, ALL_MODES, 0.005},
    {"35b", REAL_WIDTHS, KV_Q8, 0, ALL_MODES, 0.005},
    {"35b-f16", REAL_WIDTHS ",experts=32,vocabulary=4096", KV_F16, FOR_KV, ALL_MODES, 0.005},
    {"35b-q8q4", REAL_WIDTHS ",experts=32,vocabulary=4096", KV_Q8Q4, FOR_KV, ALL_MODES, 0.005},
    {"dense", DENSE, KV_Q8, 0, ALL_MODES, 0.005, .sampler_rounds = 8, .is_quick = true},
    {"tiny-mtp", TINY_MODEL_PATH, KV_Q8, 0, ALL_MODES, 0.005, .is_quick = true, .drafts = MAX_DRAFTS},
    {"35b-mtp", REAL_WIDTHS ",mtp=1,experts=32,vocabulary=4096", KV_Q8, FOR_QUICK, ALL_MODES, 0.005,
     .drafts = MAX_DRAFTS},
    {"dense-mtp", DENSE, KV_F16, FOR_QUICK, ALL_MODES, 0.005, .drafts = MAX_DRAFTS},
    {"tied", "seeded:0.8b,layers=4,vocabulary=4096,type=q4_k", KV_Q8, FOR_WEIGHTS, ALL_MODES, 0.005},
    {"vocabulary", NARROW ",width=256", KV_Q8, FOR_QUICK, ALL_MODES, 0.005, .sampler_rounds = 8},
    TYPED("f32"),
    TYPED("f16"),
    TYPED("bf16"),
    TYPED("q8_0"),
    TYPED("mxfp4"),
    TYPED("q4_0"),
    TYPED("q4_1"),
    TYPED("q5_0"),
    TYPED("q5_1"),
    TYPED("iq4_nl"),
    TYPED("iq4_xs"),
    TYPED("iq3_s"),
    TYPED("q3_k"),
    TYPED("q4_k"),
    TYPED("q5_k"),
    TYPED("q6_k"),
    {"mixed-types", NARROW ",vocabulary=2048,type=q8_0", KV_Q8, FOR_WEIGHTS, ALL_MODES, 0.005, weights_mix_types},
    OUTLIER("loud-channels", weights_add_loud_channels),
    OUTLIER("huge-activations", weights_add_huge_activations),
    OUTLIER("sharp-attention", weights_add_sharp_attention),
    OUTLIER("extreme-decay", weights_add_extreme_decay),
};

typedef struct {
    StringList models, scenarios, modes;
    const char *source;
    bool quick, cpu, help;
} Settings;

static const Option option_table[] = {
    {"model", OPTION_LIST, OPTION_FIELD(Settings, models), "NAME", "only these models; * matches anything"},
    {"source", OPTION_STRING, OPTION_FIELD(Settings, source), "MODEL", "this file or seeded model in their place"},
    {"scenario", OPTION_LIST, OPTION_FIELD(Settings, scenarios), "NAME", "only these scenarios, samplers or drafts"},
    {"mode", OPTION_LIST, OPTION_FIELD(Settings, modes), "kernels|free|bits", "only these comparisons"},
    {"quick", OPTION_FLAG, OPTION_FIELD(Settings, quick), NULL, "a small subset of whatever is not named"},
    {"cpu", OPTION_FLAG, OPTION_FIELD(Settings, cpu), NULL, "compare the CPU with itself, to try this program"},
    {"help", OPTION_FLAG, OPTION_FIELD(Settings, help), NULL, "list the options, models and scenarios"},
    {0},
};

static Settings settings;
static ARRAY(Variant) chosen;

static bool is_named(const StringList *names, const char *name, bool otherwise) {
    for (size_t i = 0; i < names->count; i++)
        if (fnmatch(names->items[i], name, 0) == 0)
            return true;
    return names->count == 0 && otherwise;
}

static bool is_wanted(const Variant *variant, const Scenario *scenario) {
    bool suits = (!variant->only || scenario->uses & variant->only) && (!settings.quick || scenario->uses & FOR_QUICK);
    return is_named(&settings.scenarios, scenario->name, suits);
}

// No more than the scenarios need, which keeps a sanitizer quick.
static Engine *open_engine(const Variant *variant, const Model *model, int device) {
    EngineOptions options = {device, variant->kv_type,         SAMPLER_BATCH * BLOCK_TOKENS, SAMPLER_BATCH,
                             64,     .drafts = variant->drafts};
    if (variant->drafts) {
        options.slots = DRAFT_BATCH + 1;
        options.context = options.slots * REPLY_BLOCKS * BLOCK_TOKENS;
        options.step_tokens = DRAFT_BATCH * (1 + MAX_DRAFTS) + DRAFT_PROMPT_TOKENS;
    }
    for (const Scenario *scenario = scenarios; scenario < scenarios + COUNT_OF(scenarios); scenario++) {
        Cast cast = cast_make(scenario, model);
        if (is_wanted(variant, scenario)) {
            options.context = MAX(options.context, cast.block_count * BLOCK_TOKENS);
            options.slots = MAX(options.slots, cast.state_count);
            options.step_tokens = MAX(options.step_tokens, MAX(cast.step_tokens, options.slots));
        }
        cast_free(&cast);
    }
    Error error;
    EnginePlan plan;
    options.memory = SIZE_MAX / 2;
    CHECK_OK(engine_plan_for(model, &options, &plan, &error), error);
    options.memory = plan.weight_bytes + plan.scratch_bytes +
                     (size_t)(options.slots + MAX_CAPTURES) * plan.state_bytes +
                     (size_t)(options.context + BLOCK_TOKENS) * plan.token_bytes;
    return rig_engine(model, options);
}

static int modes_of(const Variant *variant) {
    const char *const names[] = {"kernels", "free", "bits"};
    int modes = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        modes |= is_named(&settings.modes, names[i], variant->modes >> i & 1) << i;
    return modes;
}

// Returns the number of failures.
static int compare_all(const Variant *variant, const Pair *pair, int *runs) {
    int failures = 0, kl_count = 0;
    double kl_total = 0;
    scores_print_heading();
    for (const Scenario *scenario = scenarios; scenario < scenarios + COUNT_OF(scenarios); scenario++) {
        if (!is_wanted(variant, scenario))
            continue;
        Scores scores = {0};
        compare_scenario(pair, scenario, modes_of(variant), &scores);
        double kl = scores.kl_count ? scores.kl_total / scores.kl_count : 0;
        snprintf(scores.place, sizeof scores.place, "%s, free", scenario->name);
        if (kl > 10 * variant->kl_bound)
            scores_fault(&scores, "KL is %.4f", kl);
        scores_print(&scores, scenario->name);
        kl_total += kl;
        kl_count += scores.kl_count > 0;
        failures += scores.fault_count > 0;
        ++*runs;
    }
    if (kl_count > 0) {
        bool is_close = kl_total / kl_count <= variant->kl_bound;
        printf("mean KL %.1e, at most %g%s\n", kl_total / kl_count, variant->kl_bound, is_close ? "" : " FAIL");
        failures += !is_close;
    }
    if (variant->sampler_rounds && is_named(&settings.scenarios, "samplers", true)) {
        Scores scores = {0};
        compare_samplers(pair, settings.quick ? 2 : variant->sampler_rounds, &scores);
        printf("samplers: %d disagreements%s\n", scores.fault_count, scores.fault_count ? " FAIL" : "");
        failures += scores.fault_count > 0;
        ++*runs;
    }
    if (engine_plan(pair->subject)->drafts && is_named(&settings.scenarios, "drafts", true)) {
        Scores scores = {0};
        compare_drafts(pair, settings.quick, &scores);
        failures += scores.fault_count > 0;
        ++*runs;
    }
    return failures;
}

// The harness calls this once for each chosen variant, in order.
static void test_next_variant(void) {
    static size_t next;
    const Variant *variant = &chosen.items[next++];
    double started = clock_seconds();
    Error error;
    Model *model = rig_model(variant->source), *changed = NULL;
    if (variant->change) {
        changed = model_materialise(model, &error);
        CHECK_OK(changed, error);
        variant->change(changed);
    }
    Pair pair = {.model = changed ? changed : model};
    pair.subject = open_engine(variant, pair.model, settings.cpu ? DEVICE_CPU : 0);
    pair.reference = open_engine(variant, pair.model, DEVICE_CPU);
    pair.stock = stock_make(pair.reference, pair.model);
    printf("\n== %s: %s against %s\n", variant->name, engine_device_name(pair.subject),
           engine_device_name(pair.reference));
    int runs = 0, failures = compare_all(variant, &pair, &runs);
    stock_free(&pair.stock);
    engine_close(pair.subject);
    engine_close(pair.reference);
    model_close(changed);
    model_close(model);
    printf("%.1f s\n", clock_seconds() - started);
    CHECK_EQUAL(failures, 0);
    if (runs == 0)
        check_skip("none of its scenarios was chosen");
}

static int print_usage(const OptionGroup *groups, const Error *error) {
    printf("%s\n", error->message);
    options_print_help(groups, stdout);
    printf("\nModels:");
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        printf(" %s", variants[i].name);
    printf("\nScenarios: samplers drafts");
    for (size_t i = 0; i < COUNT_OF(scenarios); i++)
        printf(" %s", scenarios[i].name);
    putchar('\n');
    return 2;
}

int main(int count, char **arguments) {
    static const OptionGroup groups[] = {{"Options", option_table, 0}, {0}};
    Error error = {.message = "Name the models to compare, or none for all."};
    Options *options = options_parse(groups, groups, count - 1, arguments + 1, &error);
    bool parsed = options && options_apply(options, groups, &settings, &error) && !settings.help;
    if (parsed && settings.source)
        array_push(&chosen, (Variant){settings.source, settings.source, KV_Q8, FOR_WEIGHTS, ALL_MODES, 0.05,
                                      .drafts = MAX_DRAFTS});
    for (size_t i = 0; parsed && !settings.source && i < COUNT_OF(variants); i++)
        if (is_named(&settings.models, variants[i].name, !settings.quick || variants[i].is_quick))
            array_push(&chosen, variants[i]);
    for (size_t i = 0; i < chosen.count; i++)
        check_register(chosen.items[i].name, test_next_variant);
    int status = chosen.count ? check_main(1, arguments) : print_usage(groups, &error);
    options_destroy(options);
    array_free(&chosen);
    return status;
}
