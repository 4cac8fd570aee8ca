#include "node/sequence.h"

#include "common/memory.h"

_Static_assert((int)KEY_BLOCK_TOKENS == (int)BLOCK_TOKENS, "a link of the key chain is a KV block");

Origin *origin_create(const KeyModel *model, const KeyOwner *owner, int message_limit) {
    Origin *origin = memory_alloc(1, sizeof *origin);
    *origin = (Origin){
        .references = 1,
        .owner = {string_copy(owner->tenant), memory_copy(owner->salt, owner->salt_size, 1), owner->salt_size},
        .root = key_root(model, owner),
        .message_ends = memory_alloc((size_t)message_limit, sizeof(int32_t)),
        .message_numbers = memory_alloc((size_t)message_limit, sizeof(int32_t)),
    };
    return origin;
}

Origin *origin_share(Origin *origin) {
    origin->references++;
    return origin;
}

void origin_release(Origin *origin) {
    if (--origin->references > 0)
        return;
    free((void *)origin->owner.tenant);
    free((void *)origin->owner.salt);
    free(origin->message_ends);
    free(origin->message_numbers);
    free(origin);
}

void sequence_init(Sequence *sequence, Origin *origin, int capacity) {
    *sequence = (Sequence){.origin = origin, .tokens = memory_alloc((size_t)capacity, sizeof(int32_t))};
    key_chain_init(&sequence->chain, &origin->root);
}

void sequence_free(Sequence *sequence) {
    key_chain_free(&sequence->chain);
    free(sequence->tokens);
    origin_release(sequence->origin);
}

Key sequence_key(Sequence *sequence, int position) {
    return key_chain_at(&sequence->chain, sequence->tokens, position);
}
