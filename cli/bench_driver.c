// Runs loads side by side. Those in the background start first; once they all have tokens, the clock and the others
// start, and the run ends with the last of the others.
#include "cli/bench_load.h"
#include "cli/json_output.h"
#include "common/clock.h"
#include "common/log.h"

#include <signal.h>
#include <sys/param.h>

typedef struct Driver Driver;

typedef struct {
    Driver *driver;
    BenchLoad load;
    Tally tally;
    struct event *arrival;
    double due_seconds; // of the next conversation
    int started, running;
} Lane;

typedef struct {
    Lane *lane;
    int number, turn, prompt_tokens, reply_tokens;
    size_t place;    // among the driver's
    bool is_awaited; // the clock waits for its first token
    struct event *thinking;
    Completion completion;
} Conversation;

struct Driver {
    const BenchSettings *settings;
    Client *client;
    Lane *lanes;
    size_t lane_count;
    ARRAY(Conversation *) conversations;
    Tally total;
    double since;    // infinite until the clock starts
    int64_t awaited; // conversations in the background
    int64_t left;    // the others
    int cut_short;   // replies
    Error failure;   // the first
};

static void set_timer(struct event *timer, double seconds) {
    int64_t us = (int64_t)(fmin(seconds, INT32_MAX) * 1e6);
    event_add(timer, &(struct timeval){us / 1000000, us % 1000000});
}

static void start_lanes(Driver *driver, bool in_background) {
    double now = clock_seconds();
    driver->since = in_background ? INFINITY : now;
    for (Lane *lane = driver->lanes; lane < driver->lanes + driver->lane_count; lane++) {
        if (lane->load.is_background == in_background) {
            lane->due_seconds = now + lane->load.start_ms / 1e3;
            event_active(lane->arrival, 0, 0);
        }
    }
}

static void on_first_token(void *context) {
    Conversation *conversation = context;
    Driver *driver = conversation->lane->driver;
    if (conversation->is_awaited && --driver->awaited == 0)
        start_lanes(driver, false);
    conversation->is_awaited = false;
}

static void tally_turn(Conversation *conversation) {
    Driver *driver = conversation->lane->driver;
    Completion *completion = &conversation->completion;
    tally_add(&conversation->lane->tally, completion, conversation->prompt_tokens, driver->since);
    tally_add(&driver->total, completion, conversation->prompt_tokens, driver->since);
    driver->cut_short +=
        completion->completion_tokens >= 0 && completion->completion_tokens < conversation->reply_tokens;
    if (completion->error.status && !driver->failure.status)
        driver->failure = completion->error;
    completion_free(completion);
}

static void end_conversation(Driver *driver, Conversation *conversation) {
    Conversation *last = driver->conversations.items[--driver->conversations.count];
    last->place = conversation->place;
    driver->conversations.items[last->place] = last;
    event_free(conversation->thinking);
    free(conversation);
}

// A conversation goes on after a turn that failed.
static void on_turn_end(void *context) {
    Conversation *conversation = context;
    Lane *lane = conversation->lane;
    tally_turn(conversation);
    on_first_token(conversation);
    if (++conversation->turn < lane->load.turns) {
        set_timer(conversation->thinking, lane->load.think_ms / 1e3);
        return;
    }
    end_conversation(lane->driver, conversation);
    lane->running--;
    event_active(lane->arrival, 0, 0);
    if (!lane->load.is_background && --lane->driver->left == 0)
        event_base_loopbreak(client_loop(lane->driver->client));
}

static void send_turn(evutil_socket_t socket, short events, void *context) {
    (void)socket, (void)events;
    Conversation *conversation = context;
    const Driver *driver = conversation->lane->driver;
    BenchPrompt prompt = {0};
    conversation->reply_tokens = load_request(&conversation->lane->load, conversation->number, conversation->turn,
                                              driver->settings->token_limit, &prompt);
    conversation->prompt_tokens = (int)prompt.count - 2 * conversation->turn; // less the marks between messages
    conversation->completion = (Completion){on_first_token, on_turn_end, conversation};
    client_send(driver->client, &conversation->completion, &prompt, conversation->reply_tokens, false);
    array_free(&prompt);
}

// One conversation at a time, so that the loop sends and reads in between.
static void on_arrival(evutil_socket_t socket, short events, void *context) {
    (void)socket, (void)events;
    Lane *lane = context;
    Driver *driver = lane->driver;
    const BenchLoad *load = &lane->load;
    if (lane->started == load->conversations || lane->running == load->concurrency)
        return;
    if (clock_seconds() >= lane->due_seconds) {
        Conversation *conversation = memory_alloc(1, sizeof *conversation);
        *conversation = (Conversation){lane, lane->started, .place = driver->conversations.count,
                                       .is_awaited = load->is_background && lane->started < load->concurrency,
                                       .thinking = evtimer_new(client_loop(driver->client), send_turn, conversation)};
        array_push(&driver->conversations, conversation);
        lane->running++;
        lane->due_seconds += ++lane->started < load->conversations ? load_pause(load, lane->started) : 0;
        send_turn(-1, 0, conversation);
    }
    set_timer(lane->arrival, fmax(lane->due_seconds - clock_seconds(), 0));
}

static void on_interrupt(evutil_socket_t signal, short events, void *loop) {
    (void)signal, (void)events;
    event_base_loopbreak(loop);
}

static void run(Driver *driver) {
    struct event_base *loop = client_loop(driver->client);
    struct event *interrupt = evsignal_new(loop, SIGINT, on_interrupt, loop);
    evsignal_add(interrupt, NULL);
    for (Lane *lane = driver->lanes; lane < driver->lanes + driver->lane_count; lane++)
        lane->arrival = evtimer_new(loop, on_arrival, lane);
    start_lanes(driver, driver->awaited > 0);
    event_base_dispatch(loop);
    while (driver->conversations.count) {
        Conversation *conversation = driver->conversations.items[driver->conversations.count - 1];
        if (conversation->completion.call)
            tally_turn(conversation);
        end_conversation(driver, conversation);
    }
    for (size_t i = 0; i < driver->lane_count; i++)
        event_free(driver->lanes[i].arrival);
    event_free(interrupt);
}

static bool report(Driver *driver, Error *error) {
    int failures = driver->total.failures, requests = driver->total.requests;
    json_object *whole = json_object_new_object(), *rows = json_object_new_array();
    for (Lane *lane = driver->lanes; lane < driver->lanes + driver->lane_count; lane++)
        json_object_array_add(rows, tally_finish(&lane->tally, lane->load.name));
    json_object_object_add(whole, "seed", json_object_new_int64(driver->settings->seed));
    json_object_object_add(whole, "loads", json_object_get(rows));
    json_object *total = tally_finish(&driver->total, "all");
    json_object_object_add(whole, "all", total);
    if (driver->settings->json) {
        puts(json_pretty(whole));
    } else {
        if (driver->lane_count > 1)
            json_object_array_add(rows, json_object_get(total));
        tallies_print(rows);
    }
    json_object_put(rows);
    json_object_put(whole);
    if (driver->cut_short)
        log_warn("%d replies were cut short: the server ignores ignore_eos, or its context is full", driver->cut_short);
    if (failures)
        return error_set(error, driver->failure.status, "%d of %d requests failed; the first: %s", failures, requests,
                         driver->failure.message);
    return driver->left == 0 || error_set(error, ERROR_UNAVAILABLE, "interrupted; the figures are those so far");
}

static bool read_loads(Driver *driver, const StringList *names, Error *error) {
    for (size_t i = 0; i < names->count; i++) {
        BenchLoad *load = &driver->lanes[i].load;
        driver->lanes[i].driver = driver;
        if (!load_parse(names->items[i], mix_bits(mix_bits((uint64_t)driver->settings->seed) + i), load, error))
            return false;
        if (load->is_background)
            driver->awaited += MIN(load->conversations, load->concurrency);
        else
            driver->left += load->conversations;
    }
    return driver->left > 0 || error_set(error, ERROR_INVALID, "a load in the background needs one that is not");
}

bool bench_loads(const BenchSettings *settings, const StringList *names, Error *error) {
    Driver driver = {settings, .lanes = memory_zeroed(names->count, sizeof(Lane)), .lane_count = names->count};
    bool has_run = read_loads(&driver, names, error) && (driver.client = client_open(settings, error));
    if (has_run) {
        run(&driver);
        client_close(driver.client);
        has_run = report(&driver, error);
    }
    for (size_t i = 0; i < names->count; i++)
        load_free(&driver.lanes[i].load);
    free(driver.lanes);
    array_free(&driver.conversations);
    return has_run;
}
