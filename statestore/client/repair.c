// Read repair: using a checkpoint is what restores its lost copies, and what moves it to a new store.
#include "common/log.h"
#include "common/memory.h"
#include "statestore/client/copy.h"
#include "statestore/client/internal.h"

enum { MAX_WAITING_REPAIRS = 32 }; // beyond these, a later use will do

typedef struct {
    StoreClient *client;
    Store__Manifest *manifest;
    Roster sources, targets, suspected;
    Digest suspects[MAX_MEMBERS];
} Repair;

bool member_audit(Member *member, const Store__Manifest *manifest, const Digest *suspect) {
    Store__Audit audit = STORE__AUDIT__INIT;
    audit.repair = audit.has_checkpoint = true;
    audit.checkpoint = manifest->key;
    RpcReply reply;
    Error error;
    bool was_damaged = member_ask(member, &store_audit_method, &(RpcMessage){&audit, suspect, sizeof *suspect},
                                  LOOKUP_TIMEOUT_MS, &reply, &error) &&
                       reply.payload_size > 0;
    rpc_reply_free(&reply);
    return was_damaged;
}

static void run_repair(void *argument) {
    Repair *repair = argument;
    StoreClient *client = repair->client;
    // With no clean holder, the damaged ones are all there is, and together they still make a whole checkpoint.
    for (int i = 0; repair->sources.count && i < repair->suspected.count && !client->is_closing; i++)
        member_audit(repair->suspected.members[i], repair->manifest, &repair->suspects[i]);
    for (int i = 0; repair->sources.count && i < repair->targets.count && !client->is_closing; i++) {
        Error error;
        Member *target = repair->targets.members[i];
        if (!copy_checkpoint(target, repair->manifest, member_piece, repair->sources.members[0], &error))
            log_debug("could not copy a checkpoint to %s: %s", target->url.text, error.message);
    }
    roster_release(&repair->sources);
    roster_release(&repair->targets);
    roster_release(&repair->suspected);
    message_free(repair->manifest);
    free(repair);
    client->repair_count--;
}

// A copy that is no longer at home is left to age, unless it is the only kind there is.
static void report_use(const Holding *holding, const Roster *homes, bool is_hit) {
    bool is_at_home = false;
    for (int i = 0; i < homes->count; i++)
        is_at_home = is_at_home || roster_has(&holding->holders, homes->members[i]);
    Store__Use use = STORE__USE__INIT;
    use.key = holding->manifest->key;
    use.is_hit = is_hit;
    for (int i = 0; i < holding->holders.count; i++) {
        Member *holder = holding->holders.members[i];
        if (is_at_home && !roster_has(homes, holder))
            continue;
        member_ask(holder, &store_use_method, &(RpcMessage){&use}, LOOKUP_TIMEOUT_MS, NULL, &(Error){0});
        use.is_hit = false; // so that the stores' hits add up
    }
}

void client_tend(StoreClient *client, const Holding *holding, bool is_hit, const Digest *suspects) {
    Roster roster, homes = {0};
    Error error;
    if (!members_roster(client->members, &roster, &error))
        return;
    int home_count = roster_rank(&roster, field_key(holding->manifest->conversation), client->replicas);
    for (int i = 0; i < home_count; i++)
        roster_add(&homes, roster.members[i]);
    roster_release(&roster);
    report_use(holding, &homes, is_hit);

    Repair *repair = memory_zeroed(1, sizeof *repair);
    repair->client = client;
    for (int i = 0; i < holding->holders.count; i++) {
        bool is_suspected = suspects && digest_is_known(&suspects[i]);
        if (is_suspected)
            repair->suspects[repair->suspected.count] = suspects[i];
        roster_add(is_suspected ? &repair->suspected : &repair->sources, holding->holders.members[i]);
    }
    for (int i = 0; i < homes.count; i++)
        if (!roster_has(&repair->sources, homes.members[i]))
            roster_add(&repair->targets, homes.members[i]);
    roster_release(&homes);
    if (++client->repair_count <= MAX_WAITING_REPAIRS && (repair->targets.count || repair->suspected.count)) {
        repair->manifest = message_copy(holding->manifest);
        pool_submit(client->repairer, run_repair, repair);
    } else {
        roster_release(&repair->sources); // which leaves it nothing to do but clean up
        run_repair(repair);
    }
}
