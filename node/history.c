#include "node/history.h"

#include <stdio.h>

enum { RECORD_COUNT = 16384, SET_SIZE = 8 }; // a conversation's record is in one set, which keeps its latest

typedef struct {
    uint64_t conversation;
    int header; // where its checkpoint was taken
    uint64_t header_key;
    uint64_t *message_keys;
    int message_count;
} Record;

struct History {
    Record records[RECORD_COUNT];
};

History *history_create(void) {
    return memory_zeroed(1, sizeof(History));
}

void history_destroy(History *history) {
    for (int i = 0; i < RECORD_COUNT; i++)
        free(history->records[i].message_keys);
    free(history);
}

static Miss changed_at(const Origin *origin, int index) {
    bool is_known = index >= 0 && index < origin->message_count;
    return (Miss){NODE__MISS__REASON__HISTORY_CHANGED, is_known ? origin->message_numbers[index] : -1};
}

static Miss stores_reason(const Request *request) {
    const Job *find = request->find;
    if (!find)
        return (Miss){0};
    if (!find->is_finished || find->error.status)
        return (Miss){NODE__MISS__REASON__STORE_UNREACHABLE};
    switch (find->found.miss) {
    case STORE_MISS_HISTORY_CHANGED:
        return changed_at(request->sequence.origin, find->found.changed_message);
    case STORE_MISS_EVICTED:
        return (Miss){NODE__MISS__REASON__EVICTED};
    case STORE_MISS_OTHER_WEIGHTS:
        return (Miss){NODE__MISS__REASON__OTHER_WEIGHTS};
    case STORE_MISS_UNREACHABLE:
        return (Miss){NODE__MISS__REASON__STORE_UNREACHABLE};
    default:
        return (Miss){0};
    }
}

static Miss explain(const Record *record, Request *request) {
    if (request->cached_tokens >= request->header)
        return (Miss){0};
    if (request->miss.reason)
        return request->miss; // a checkpoint was found, and not used
    Miss stores = stores_reason(request);
    if (!record)
        return stores;
    Sequence *sequence = &request->sequence;
    if (record->header <= sequence->count && key_short(sequence_key(sequence, record->header)) == record->header_key) {
        if (request->cached_tokens < record->header)
            return stores.reason == NODE__MISS__REASON__STORE_UNREACHABLE ? stores
                                                                          : (Miss){NODE__MISS__REASON__EVICTED};
        // The stores' record may be from before a change that has been paid for already.
        return stores.reason == NODE__MISS__REASON__EVICTED ? stores : (Miss){0};
    }
    for (int i = 0; i < record->message_count && i < sequence->origin->message_count; i++)
        if (record->message_keys[i] != request->message_keys[i])
            return changed_at(sequence->origin, i);
    return stores;
}

// Moves the conversation's record, or else the oldest of its set, to the front.
static Record *record_for(History *history, uint64_t conversation) {
    Record *set = &history->records[conversation % (RECORD_COUNT / SET_SIZE) * SET_SIZE];
    size_t place = 0;
    while (place < SET_SIZE - 1 && set[place].conversation != conversation)
        place++;
    Record record = set[place];
    memmove(set + 1, set, place * sizeof *set);
    *set = record;
    return set;
}

Miss history_explain(History *history, Request *request) {
    const Origin *origin = request->sequence.origin;
    uint64_t conversation = key_short(origin->conversation) ^ key_short(origin->root);
    Record *record = record_for(history, conversation);
    Miss miss = explain(record->conversation == conversation ? record : NULL, request);
    free(record->message_keys);
    *record = (Record){
        .conversation = conversation,
        .header = request->header,
        .header_key = key_short(sequence_key(&request->sequence, request->header)),
        .message_keys = memory_copy(request->message_keys, (size_t)origin->message_count, sizeof(uint64_t)),
        .message_count = origin->message_count,
    };
    return miss;
}

void miss_format(Miss miss, char *text, size_t size) {
    static const char *const words[] = {
        [NODE__MISS__REASON__HISTORY_CHANGED] = "history changed",
        [NODE__MISS__REASON__EVICTED] = "evicted",
        [NODE__MISS__REASON__OTHER_WEIGHTS] = "other weights or KV type",
        [NODE__MISS__REASON__STORE_UNREACHABLE] = "store unreachable",
        [NODE__MISS__REASON__CORRUPT] = "corrupt piece",
        [NODE__MISS__REASON__RECOMPUTE_FASTER] = "recomputing was faster",
    };
    if (miss.reason == NODE__MISS__REASON__HISTORY_CHANGED && miss.message >= 0)
        snprintf(text, size, "%s at message %d", words[miss.reason], miss.message);
    else
        snprintf(text, size, "%s", words[miss.reason]);
}
