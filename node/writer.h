// Which checkpoints go to the stores, and when. The queue is a mark on checkpoints that are cached anyway, so a slow
// store builds no backlog: what is evicted before its turn is not written.
#pragma once

#include "node/costs.h"
#include "node/job.h"

typedef struct {
    bool has_stores;
    int min_tokens;          // past the nearest stored ancestor; below 0 for about 50 ms of prefill
    double bytes_per_second; // the budget, on average
} WriterOptions;

typedef struct {
    WriterOptions options;
    double balance, balanced_at; // bytes that may be written
    bool has_queue, is_writing, is_flushing;
    int shortest_flushed; // tokens
} Writer;

void writer_init(Writer *writer, const WriterOptions *options, double now);

// Queues a new checkpoint of `sequence` if it is worth writing. The stores are known to have one at `stored`.
void writer_consider(Writer *writer, const Cache *cache, const Costs *costs, Checkpoint *checkpoint, Sequence *sequence,
                     int stored);
// From now on the newest checkpoints of every conversation are written, whatever the budget, if they have at least
// `shortest` tokens.
void writer_flush(Writer *writer, const Cache *cache, int shortest);

// Starts the most valuable write, if none is running and the budget allows.
void writer_continue(Writer *writer, Cache *cache, double now);
void writer_note_put(Writer *writer, const Job *job);

static inline bool writer_is_idle(const Writer *writer) {
    return !writer->has_queue && !writer->is_writing;
}
