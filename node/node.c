#include "node/node.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/machine.h"
#include "common/signals.h"
#include "common/thread.h"
#include "common/units.h"
#include "engine/text/grammar/matcher.h"
#include "node/mover.h"
#include "node/service.h"

#include <sys/param.h>
#include <unistd.h>

enum {
    TICK_MS = 20,
    FAREWELL_MS = 1000, // for routers to collect the last events
};

static const size_t GREATEST_DEFAULT_RAM = (size_t)8 << 30; // pinning memory slows the start

typedef struct {
    const NodeOptions *options;
    const Model *model;
    bool is_gpu;
    ClusterKey key;
    RequestLimits limits;
    Engine *engine;
    Description description;
    Inbox inbox;
    Mover *mover;
    Service *service;

    // The scheduler's thread's own.
    Scheduler scheduler;
    Mails mails;
    int job_count, copy_count; // with the mover; and those of them that wait for the device alone

    atomic_int stuck_ticks; // the main thread counts them; cleared when the device finishes something, or has no work
    atomic_bool is_drained;
} Node;

// Nothing is freed: a call to a lost device may never return. The routers see the connection break, and move on.
static _Noreturn void die(const char *cause) {
    log_error("the device is lost, so this node exits: %s", cause);
    _exit(1);
}

// ---- The scheduler's thread

static void note_progress(Node *node) {
    atomic_store_explicit(&node->stuck_ticks, 0, memory_order_relaxed);
}

static void finish_job(Node *node, Job *job, double now) {
    if (job_is_copy(job)) {
        if (job->error.status)
            die(job->error.message);
        node->copy_count--;
        note_progress(node);
    }
    if (job->error.status && job->kind != JOB_FIND)
        log_warn("a checkpoint of %d tokens was not %s: %s", job->checkpoint->position,
                 job->kind == JOB_PUT ? "stored" : "fetched", job->error.message);
    else if (job->kind == JOB_PUT || job->kind == JOB_FETCH)
        log_debug("%s a checkpoint of %d tokens: %s in %.1f ms", job->kind == JOB_PUT ? "stored" : "fetched",
                  job->checkpoint->position, units_size(job->traffic.wire_bytes).text, job->seconds * 1e3);
    scheduler_finish_job(&node->scheduler, job, now);
    node->job_count--;
}

static void read_mail(Node *node, const Mail *mail, double now) {
    Scheduler *scheduler = &node->scheduler;
    switch (mail->kind) {
    case MAIL_REQUEST:
        scheduler_add(scheduler, mail->request);
        break;
    case MAIL_CANCEL:
    case MAIL_EPOCH_ENDED:
        scheduler_cancel(scheduler, mail->epoch, mail->kind == MAIL_CANCEL ? &mail->id : NULL, now);
        break;
    case MAIL_JOB_DONE:
        finish_job(node, mail->job, now);
        break;
    case MAIL_FORGET:
        scheduler_forget(scheduler, rpc_request(mail->call)->header, now);
        rpc_reply(mail->call, &(RpcMessage){&(Node__Done)NODE__DONE__INIT});
        break;
    case MAIL_DRAIN: {
        double give_up = (double)MAX(node->options->drain_timeout_ms - 2L * FAREWELL_MS, 0) / 1e3;
        scheduler_drain(scheduler, now + (double)node->options->drain_grace_ms / 1e3, now + give_up);
        break;
    }
    }
}

static void start_jobs(Node *node) {
    Jobs *jobs = &node->scheduler.cache.jobs;
    for (size_t i = 0; i < jobs->count; i++) {
        node->copy_count += job_is_copy(jobs->items[i]);
        mover_start(node->mover, jobs->items[i]);
    }
    node->job_count += (int)jobs->count;
    jobs->count = 0;
}

static void settle(Node *node) {
    inbox_take(&node->inbox, &node->mails);
    double now = clock_seconds();
    for (size_t i = 0; i < node->mails.count; i++)
        read_mail(node, &node->mails.items[i], now);
    scheduler_settle(&node->scheduler, now);
    start_jobs(node);
    Load load = load_of(&node->scheduler);
    service_publish(node->service, &load);
}

static void *run_scheduler(void *argument) {
    Node *node = argument;
    Scheduler *scheduler = &node->scheduler;
    // Between two steps that only decode, with no news, all the settling is done while the device works.
    bool is_hurried = false;
    while (!scheduler_is_drained(scheduler) || node->job_count) {
        if (node->copy_count == 0)
            note_progress(node);
        if (!is_hurried)
            settle(node);
        if (!scheduler_submit(scheduler, clock_seconds())) {
            start_jobs(node);
            if (!is_hurried)
                inbox_wait(&node->inbox, TICK_MS);
            is_hurried = false;
            continue;
        }
        settle(node);
        Error error;
        if (!engine_collect(node->engine, scheduler->results, &error))
            die(error.message);
        note_progress(node);
        scheduler_collect(scheduler, clock_seconds());
        is_hurried = scheduler->prompt_tokens == 0 && !node->inbox.has_mail;
    }
    node->is_drained = true;
    return NULL;
}

// ---- The main thread

// Ticks are counted, not seconds, so that a process that was suspended does not take itself for hung.
static void tick(Node *node) {
    service_tick(node->service);
    if (node->is_gpu && ++node->stuck_ticks > node->options->step_timeout_ms / TICK_MS)
        die("a step or a copy has taken longer than --step-timeout");
}

static void drain(Node *node) {
    log_info("draining");
    service_drain(node->service);
    int64_t deadline = clock_now_ms() + node->options->drain_timeout_ms;
    while (!node->is_drained) {
        if (clock_now_ms() >= deadline) {
            log_warn("--drain-timeout has passed: leaving without the checkpoints that are not stored yet");
            _exit(0);
        }
        clock_sleep_ms(TICK_MS);
        tick(node);
    }
    deadline = MIN(deadline, clock_now_ms() + FAREWELL_MS);
    while (service_has_events(node->service) && clock_now_ms() < deadline)
        clock_sleep_ms(TICK_MS);
}

// A CPU node's working memory is RAM already.
static int page_count(const Node *node) {
    const EnginePlan *plan = engine_plan(node->engine);
    size_t page_bytes = plan->token_bytes * BLOCK_TOKENS, bytes = (size_t)MAX(node->options->cache_ram, 0);
    if (node->options->cache_ram < 0 && node->is_gpu) {
        size_t share = machine_memory_bytes() / 4 / (size_t)engine_gpu_count();
        bytes = MIN(MIN(share, GREATEST_DEFAULT_RAM), plan->total_bytes - plan->weight_bytes - plan->scratch_bytes);
    }
    return node->options->no_state_cache ? 0 : (int)MIN(bytes / page_bytes, INT32_MAX);
}

static void announce(const Node *node) {
    const EnginePlan *plan = engine_plan(node->engine);
    log_info("listening on %s with %s on %s: %d slots, a context of %d, %d states, KV for %lld tokens, %s of RAM cache",
             service_url(node->service), node->model->name, engine_device_name(node->engine), plan->slots,
             plan->context, plan->state_count, (long long)plan->block_count * BLOCK_TOKENS,
             units_size((size_t)page_count(node) * plan->token_bytes * BLOCK_TOKENS).text);
    signals_announce_ready();
}

static bool serve(Node *node, const ClusterKey *key, Error *error) {
    const NodeOptions *options = node->options;
    ServiceOptions service = {options->listen, key,          &node->description,
                              node->limits,    &node->inbox, load_of(&node->scheduler)};
    node->service = node->scheduler.options.report_context = service_open(&service, error);
    if (!node->service)
        return false;
    pthread_t thread = thread_start("scheduler", run_scheduler, node);
    announce(node);
    while (!signals_wait_stop(TICK_MS))
        tick(node);
    drain(node);
    pthread_join(thread, NULL);
    service_close(node->service);
    log_info("drained");
    return true;
}

static bool run_with_engine(Node *node, Error *error) {
    const NodeOptions *options = node->options;
    const ClusterKey *key = options->cluster_key ? &node->key : NULL;
    StoreClientOptions stores = {
        .urls = options->stores.items,
        .url_count = options->no_state_cache ? 0 : (int)options->stores.count,
        .key = key,
        .replicas = options->replicas,
        .model = node->limits.model,
        .model_name = node->model->name,
    };
    SchedulerOptions scheduler = {
        .is_caching = !options->no_state_cache,
        .always_fetches = options->fetch == FETCH_ALWAYS,
        .page_count = page_count(node),
        .writer = {stores.url_count > 0, options->cache_min, (double)options->write_budget},
        .costs = costs_guess(&node->model->shape, node->is_gpu),
        .drafting =
            drafting_create(engine_plan(node->engine)->drafts, options->draft_vocabulary, &node->model->vocabulary),
        .report = service_report,
    };
    node->mover = mover_open(node->engine, scheduler.page_count, &stores, &node->inbox, error);
    if (!node->mover)
        return false;
    description_init(&node->description, options->name, node->model, node->engine, &node->limits.model);
    scheduler_init(&node->scheduler, node->engine, &scheduler, clock_seconds());
    bool has_served = serve(node, key, error);
    scheduler_free(&node->scheduler);
    description_free(&node->description);
    mover_close(node->mover);
    return has_served;
}

static void *take_fingerprint(void *argument) {
    Node *node = argument;
    model_fingerprint(node->model, node->limits.model.fingerprint);
    return NULL;
}

bool node_run(const Model *model, const EngineOptions *engine_options, const char *kv_type, const NodeOptions *options,
              Error *error) {
    Node node = {options, model, .is_gpu = engine_options->device != DEVICE_CPU, .inbox = INBOX_EMPTY};
    EnginePlan plan;
    if ((options->cluster_key && !cluster_key_load(options->cluster_key, &node.key, error)) ||
        !engine_plan_for(model, engine_options, &plan, error))
        return false;
    // Both read all the weights, so they go side by side.
    pthread_t fingerprinter = thread_start("fingerprint", take_fingerprint, &node);
    node.engine = engine_open(model, engine_options, error);
    pthread_join(fingerprinter, NULL);
    if (!node.engine)
        return false;
    node.limits.model.kv_type = kv_type;
    node.limits.model.state_bytes = plan.state_bytes;
    node.limits.model.token_bytes = plan.token_bytes;
    node.limits.vocabulary_size = model->shape.vocabulary_size;
    node.limits.context = engine_plan(node.engine)->context;
    Tokenizer *tokenizer = tokenizer_open(&model->vocabulary, error);
    Lexicon *lexicon = tokenizer ? lexicon_open(tokenizer) : NULL;
    node.limits.lexicon = lexicon;
    bool has_served = lexicon && run_with_engine(&node, error);
    lexicon_close(lexicon);
    tokenizer_close(tokenizer);
    engine_close(node.engine);
    inbox_free(&node.inbox);
    array_free(&node.mails);
    return has_served;
}
