#include "node/writer.h"

#include "node/eviction.h"

#include <math.h>
#include <sys/param.h>

static const double WORTHWHILE_SECONDS = 0.05;
static const double BURST_SECONDS = 30; // of the budget may be saved up

enum { LEAST_MIN_TOKENS = 32, GREATEST_MIN_TOKENS = 4096 };

void writer_init(Writer *writer, const WriterOptions *options, double now) {
    *writer = (Writer){*options, .balance = options->bytes_per_second * BURST_SECONDS, .balanced_at = now};
}

static int min_tokens(const Writer *writer, const Costs *costs) {
    if (writer->options.min_tokens >= 0)
        return writer->options.min_tokens;
    return (int)fmin(fmax(costs->work_per_second * WORTHWHILE_SECONDS, LEAST_MIN_TOKENS), GREATEST_MIN_TOKENS);
}

static void enqueue(Writer *writer, Checkpoint *checkpoint) {
    checkpoint->storage = STORAGE_QUEUED;
    writer->has_queue = true;
}

void writer_consider(Writer *writer, const Cache *cache, const Costs *costs, Checkpoint *checkpoint, Sequence *sequence,
                     int stored) {
    if (!writer->options.has_stores || checkpoint->storage != STORAGE_NONE)
        return;
    int promised = 0; // by writes that are still to come
    for (size_t i = 0; i < cache->checkpoints.count; i++) {
        const Checkpoint *other = cache->checkpoints.items[i];
        int reach = other->storage == STORAGE_NONE ? other->stored_ancestor : other->position;
        if (reach <= stored || other->position >= checkpoint->position ||
            checkpoint_overlap(other, sequence) < other->position)
            continue;
        stored = MAX(stored, other->storage == STORAGE_DONE ? other->position : other->stored_ancestor);
        if (other->storage != STORAGE_NONE)
            promised = MAX(promised, other->position);
    }
    checkpoint->stored_ancestor = stored;

    int base = MAX(stored, promised);
    if (checkpoint->kind == CHECKPOINT_END)
        base = MAX(base, checkpoint->trunk); // the next turn may not descend from it, and would be written as well
    if (checkpoint->kind == CHECKPOINT_PAUSE)
        base = stored; // a stream will wait for this write alone
    bool is_due = checkpoint->position - base >= min_tokens(writer, costs);
    bool is_flushed = writer->is_flushing && checkpoint->position >= writer->shortest_flushed;
    if (checkpoint->kind == CHECKPOINT_PAUSE ? is_due && writer->is_flushing : is_due || is_flushed)
        enqueue(writer, checkpoint);
}

void writer_flush(Writer *writer, const Cache *cache, int shortest) {
    writer->is_flushing = true;
    writer->shortest_flushed = shortest;
    for (size_t i = 0; writer->options.has_stores && i < cache->checkpoints.count; i++) {
        Checkpoint *checkpoint = cache->checkpoints.items[i];
        if (checkpoint->standing == STANDING_CURRENT && checkpoint->storage == STORAGE_NONE &&
            !checkpoint->is_forgotten && checkpoint->position >= shortest)
            enqueue(writer, checkpoint);
    }
}

void writer_continue(Writer *writer, Cache *cache, double now) {
    double rate = writer->options.bytes_per_second;
    writer->balance = fmin(writer->balance + (now - writer->balanced_at) * rate, rate * BURST_SECONDS);
    writer->balanced_at = now;
    if (!writer->has_queue || writer->is_writing || (writer->balance <= 0 && !writer->is_flushing))
        return;
    Checkpoint *best = NULL;
    for (size_t i = 0; i < cache->checkpoints.count; i++) {
        Checkpoint *checkpoint = cache->checkpoints.items[i];
        if (checkpoint->storage == STORAGE_QUEUED &&
            (!best || checkpoint_value(cache, checkpoint, now) > checkpoint_value(cache, best, now)))
            best = checkpoint;
    }
    writer->has_queue = writer->is_writing = best != NULL;
    if (best)
        job_start_put(cache, best);
}

void writer_note_put(Writer *writer, const Job *job) {
    writer->balance -= (double)job->traffic.bytes;
    writer->is_writing = false;
}
