// Every store is asked, not only the conversation's homes. That finds what a new or returning store has not been given
// yet, and prefixes that were stored by other conversations.
#include "common/memory.h"
#include "statestore/client/internal.h"
#include "statestore/client/record.h"

static void holding_free(Holding *holding) {
    if (!holding)
        return;
    message_free(holding->manifest);
    roster_release(&holding->holders);
    free(holding);
}

void store_found_free(StoreFound *found) {
    for (int i = 0; i < found->count; i++)
        holding_free(found->checkpoints[i].holding);
    *found = (StoreFound){0};
}

// Nothing that a store says can make a fetch write outside the caller's state and blocks.
static bool is_of_sequence(const StoreClient *client, const Store__Manifest *manifest, const StoreSequence *sequence,
                           KeyChain *chain, int after) {
    Error error;
    if (!manifest_check(manifest, &error) || (int)manifest->position <= after ||
        (int)manifest->position > sequence->token_count || manifest->state_bytes != client->model.state_bytes ||
        manifest->token_bytes != client->model.token_bytes || manifest->state_piece_bytes > STATE_PIECE_BYTES)
        return false;
    Key key = key_chain_at(chain, sequence->tokens, (int)manifest->position);
    return key_equal(&key, manifest_key(manifest));
}

static bool has_same_bits(const Store__Manifest *a, const Store__Manifest *b) {
    return a->position == b->position && a->digests.len == b->digests.len &&
           memcmp(a->digests.data, b->digests.data, a->digests.len) == 0;
}

static void add_found(StoreFound *found, const Store__Manifest *manifest, Member *member) {
    int place = 0;
    for (; place < found->count && found->checkpoints[place].position >= (int)manifest->position; place++) {
        Holding *holding = found->checkpoints[place].holding;
        if (has_same_bits(holding->manifest, manifest)) {
            if (!roster_has(&holding->holders, member))
                roster_add(&holding->holders, member);
            return;
        }
    }
    if (place == STORE_MAX_FOUND)
        return;
    if (found->count == STORE_MAX_FOUND)
        holding_free(found->checkpoints[--found->count].holding);
    for (int i = found->count++; i > place; i--)
        found->checkpoints[i] = found->checkpoints[i - 1];
    Holding *holding = memory_zeroed(1, sizeof *holding);
    manifest = holding->manifest = message_copy(manifest);
    roster_add(&holding->holders, member);
    int first_block = manifest_state_pieces(manifest);
    found->checkpoints[place] =
        (StoreCheckpoint){*manifest_key(manifest), (int)manifest->position, manifest_pieces(manifest) - first_block,
                          manifest_digest(manifest, first_block), holding};
}

static void explain(const StoreClient *client, const Store__Record *record, int silent_count,
                    const StoreSequence *sequence, const Key *root, int after, StoreFound *found) {
    int position = found->count ? found->checkpoints[0].position : after;
    if (record)
        found->miss = record_explain(record, sequence, root, position, &found->changed_message);
    if (record ? found->miss == STORE_MISS_EVICTED && silent_count : client_may_be_blind(client, silent_count))
        found->miss = STORE_MISS_UNREACHABLE;
}

bool store_find(StoreClient *client, const StoreSequence *sequence, int after, StoreFound *found, Error *error) {
    *found = (StoreFound){.miss = STORE_MISS_UNREACHABLE};
    Roster roster;
    if (!members_roster(client->members, &roster, error))
        return false;
    Key root = key_root(&client->model, &sequence->owner);
    Store__Find find = STORE__FIND__INIT;
    find.root = key_field(&root);
    find.conversation = key_field(&sequence->conversation);
    find.after = (uint32_t)after;
    RpcMessage request = {&find, sequence->tokens, (size_t)sequence->token_count * sizeof(int32_t)};
    Answer *answers = members_ask(roster.members, roster.count, &store_find_method, &request, LOOKUP_TIMEOUT_MS);
    KeyChain chain;
    key_chain_init(&chain, &root);
    const Store__Record *record = NULL;
    int answered = 0;
    for (int i = 0; i < roster.count; i++) {
        const Store__Found *reply = answers[i].reply.header;
        answered += reply != NULL;
        for (size_t j = 0; reply && j < reply->n_manifests; j++)
            if (is_of_sequence(client, reply->manifests[j], sequence, &chain, after))
                add_found(found, reply->manifests[j], roster.members[i]);
        if (reply && reply->record && (!record || reply->record->written_ms > record->written_ms))
            record = reply->record;
    }
    if (answered) {
        found->miss = STORE_MISS_NONE;
        explain(client, record, roster.down_count + roster.count - answered, sequence, &root, after, found);
    } else {
        error_set(error, ERROR_UNAVAILABLE, "no store answered: %s", answers[0].error.message);
    }
    key_chain_free(&chain);
    answers_free(answers, roster.count);
    roster_release(&roster);
    return answered > 0;
}
