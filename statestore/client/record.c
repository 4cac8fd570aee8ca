#include "statestore/client/record.h"

static int usable_marks(const StoreSequence *sequence) {
    int count = 0;
    while (count < sequence->mark_count && sequence->marks[count] >= 0 &&
           sequence->marks[count] <= sequence->token_count)
        count++;
    return count;
}

static uint64_t text_key(KeyChain *chain, const StoreSequence *sequence, uint32_t position) {
    return key_short(key_chain_at(chain, sequence->tokens, (int)position));
}

void record_draft(RecordDraft *draft, const StoreSequence *sequence, const Key *root) {
    // Of a very long conversation, the opening and the latest messages are the ones that get edited.
    int usable = usable_marks(sequence), count = usable < RECORD_MAX_MARKS ? usable : RECORD_MAX_MARKS;
    KeyChain chain;
    key_chain_init(&chain, &sequence->conversation);
    for (int i = 0; i <= count; i++) {
        int mark = i < RECORD_MAX_MARKS / 4 ? i : usable - count + i;
        Store__Record__Point *point = draft->pointers[i] = &draft->points[i];
        store__record__point__init(point);
        point->position = (uint32_t)(i < count ? sequence->marks[mark] : sequence->token_count);
        point->text = text_key(&chain, sequence, point->position);
    }
    key_chain_free(&chain);
    draft->points[count].has_root = true;
    draft->points[count].root = key_short(*root);
    store__record__init(&draft->record);
    draft->record.marks = draft->pointers;
    draft->record.n_marks = (size_t)count;
    draft->record.checkpoints = draft->pointers + count;
    draft->record.n_checkpoints = 1;
    draft->record.tenant = (char *)(sequence->owner.tenant ? sequence->owner.tenant : "");
}

static bool lies_on(const Store__Record__Point *point, KeyChain *chain, const StoreSequence *sequence) {
    return point->position <= (uint32_t)sequence->token_count &&
           text_key(chain, sequence, point->position) == point->text;
}

static StoreMiss explain_lost(const Store__Record *record, KeyChain *chain, const StoreSequence *sequence,
                              const Key *root, int position) {
    StoreMiss miss = STORE_MISS_NONE;
    for (size_t i = 0; i < record->n_checkpoints && miss != STORE_MISS_EVICTED; i++) {
        const Store__Record__Point *point = record->checkpoints[i];
        if (point->position > (uint32_t)position && lies_on(point, chain, sequence))
            miss = point->root == key_short(*root) ? STORE_MISS_EVICTED : STORE_MISS_OTHER_WEIGHTS;
    }
    return miss;
}

static StoreMiss explain_change(const Store__Record *record, KeyChain *chain, const StoreSequence *sequence,
                                int position, int *changed_message) {
    size_t shared = 0;
    while (shared < record->n_marks && lies_on(record->marks[shared], chain, sequence))
        shared++;
    int usable = usable_marks(sequence), message = 0;
    while (shared && message < usable && (uint32_t)sequence->marks[message] <= record->marks[shared - 1]->position)
        message++;
    // A prompt that only stops short of the record has changed nothing, and one found past the change has lost nothing.
    if (shared == record->n_marks || message == usable || sequence->marks[message] <= position)
        return STORE_MISS_NONE;
    *changed_message = message;
    return STORE_MISS_HISTORY_CHANGED;
}

StoreMiss record_explain(const Store__Record *record, const StoreSequence *sequence, const Key *root, int position,
                         int *changed_message) {
    KeyChain chain;
    key_chain_init(&chain, &sequence->conversation);
    StoreMiss miss = explain_lost(record, &chain, sequence, root, position);
    if (miss == STORE_MISS_NONE)
        miss = explain_change(record, &chain, sequence, position, changed_message);
    key_chain_free(&chain);
    return miss;
}
