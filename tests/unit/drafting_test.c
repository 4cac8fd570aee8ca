// The length of drafts follows their acceptance and their cost, in simulation.
#include "tests/unit/check.h"
#include "tests/unit/node_simulation.h"

#include <math.h>

enum { REPLY_TOKENS = 500, REPLIES = 3 };

static Simulation *node_with(int drafts, int acceptance_percent, double draft_cost) {
    Simulation *simulation = simulation_create((EnginePlan){.drafts = drafts}, (SchedulerOptions){0}, NULL, 1);
    toy_set_acceptance(simulation->engine, acceptance_percent);
    simulation->draft_cost = draft_cost;
    return simulation;
}

static double seconds_for(Simulation *simulation, int streams) {
    Call calls[32];
    double seconds = 0;
    for (int reply = 0; reply < REPLIES; reply++) {
        for (int i = 0; i < streams; i++) {
            calls[i] = call_opening(i + 1, 0, 5);
            calls[i].max_tokens = REPLY_TOKENS;
            simulation_send(simulation, &calls[i]);
        }
        simulation_finish(simulation);
        for (int i = 0; i < streams; i++) {
            seconds += calls[i].last_token_at - calls[i].first_token_at;
            array_free(&calls[i].tokens);
        }
    }
    return seconds;
}

// After a warm-up, against a node that does not draft.
static double speed_up(Simulation *simulation, int streams) {
    Simulation *plain = node_with(0, 0, 0);
    seconds_for(simulation, streams);
    double ratio = seconds_for(plain, streams) / seconds_for(simulation, streams);
    simulation_destroy(plain);
    return ratio;
}

static double best_speed_up(double acceptance, double draft_cost) {
    double best = 1, tokens = 1;
    for (int length = 1; length <= MAX_DRAFTS; length++) {
        tokens += pow(acceptance, length);
        best = fmax(best, tokens / (1 + draft_cost * length));
    }
    return best;
}

TEST(drafting_never_costs_3_percent_and_comes_near_the_best_fixed_length) {
    const double costs[] = {0.1, 0.3, 0.6, 1};
    for (int streams = 1; streams <= 32; streams *= 32) {
        for (size_t i = 0; i < COUNT_OF(costs); i++) {
            for (int percent = 0; percent <= 100; percent += streams == 1 ? 20 : 50) {
                Simulation *simulation = node_with(MAX_DRAFTS, percent, costs[i]);
                double gain = speed_up(simulation, streams), best = best_speed_up(percent / 100.0, costs[i]);
                simulation_destroy(simulation);
                if (gain < 0.97 || gain < 0.85 * best)
                    FAIL("%d streams, %d%% accepted, cost %.1f: %.3f of %.3f", streams, percent, costs[i], gain, best);
            }
        }
    }
}

TEST(drafts_stop_at_once_when_none_is_accepted_and_come_back) {
    Simulation *simulation = node_with(MAX_DRAFTS, 0, 0.3);
    seconds_for(simulation, 1);
    CHECK(simulation->scheduler.counts.drafted_tokens < 40);
    toy_set_acceptance(simulation->engine, 90);
    CHECK(speed_up(simulation, 1) > 1.6);
    simulation_destroy(simulation);
}

TEST(a_text_outside_the_slice_drafts_from_the_whole_vocabulary) {
    int32_t types[2048], tokens[100] = {0};
    for (int i = 0; i < 2048; i++)
        types[i] = i < 2000 ? TOKEN_NORMAL : TOKEN_CONTROL;
    Drafting drafting = drafting_create(3, 500, &(Vocabulary){2048, .token_types = types});
    for (int i = 0; i < 20; i++)
        tokens[i] = 2040;
    DraftHistory history = {0};
    drafting_begin(&drafting, &history, tokens, 100);
    CHECK_EQUAL(drafting_slice(&drafting, &history), 512);
    for (int i = 0; i < 10; i++)
        drafting_note_result(&drafting, &history, 0, &(StepResult){1, {{1500}}});
    CHECK_EQUAL(drafting_slice(&drafting, &history), 0);
    for (int i = 0; i < 100; i++)
        drafting_note_result(&drafting, &history, 0, &(StepResult){1, {{7}}});
    CHECK_EQUAL(drafting_slice(&drafting, &history), 512);
}
