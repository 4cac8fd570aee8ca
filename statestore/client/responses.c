// A response lives on the homes of its own key. Every store is asked for it, and one word of its deletion outweighs any
// number of copies, so a store that was away cannot bring it back.
#include "common/clock.h"
#include "common/memory.h"
#include "statestore/client/internal.h"
#include "statestore/codec.h"

typedef struct {
    Key key;
    Roster roster; // homes first
    int home_count;
    Answer *answers; // NULL until the stores are asked
} Lookup;

static bool begin(StoreClient *client, const char *tenant, const char *id, Lookup *lookup, Error *error) {
    Key scope = tenant_key(tenant);
    *lookup = (Lookup){key_content(&scope, id, strlen(id))};
    if (!members_roster(client->members, &lookup->roster, error))
        return false;
    lookup->home_count = roster_rank(&lookup->roster, &lookup->key, client->replicas);
    return true;
}

static void end(Lookup *lookup) {
    answers_free(lookup->answers, lookup->answers ? lookup->roster.count : 0);
    roster_release(&lookup->roster);
}

// Succeeds if any of them takes it. Empty content deletes.
static bool write_to(Member *const *members, int count, const Key *key, const RpcMessage *response, Error *error) {
    Store__ResponsePut put = STORE__RESPONSE_PUT__INIT;
    put.key = key_field(key);
    put.response = (Store__Response *)response->header;
    RpcMessage request = {&put, response->payload, response->payload_size};
    Answer *answers = members_ask(members, count, &store_put_response_method, &request, TRANSFER_TIMEOUT_MS);
    bool ok = false;
    for (int i = 0; i < count; i++) {
        ok = ok || answers[i].ok;
        *error = answers[i].error;
    }
    answers_free(answers, count);
    return ok;
}

// Writes to the homes that lack this version, and for a deletion to every other store that has the content.
static bool spread(const Lookup *lookup, const RpcMessage *response, Error *error) {
    Member *members[MAX_MEMBERS];
    int count = 0;
    bool is_deletion = response->payload_size == 0;
    for (int i = 0; i < lookup->roster.count; i++) {
        const Answer *answer = &lookup->answers[i];
        if (answer->ok ? is_deletion && answer->reply.payload_size
                       : i < lookup->home_count && answer->error.status != ERROR_UNAVAILABLE)
            members[count++] = lookup->roster.members[i];
    }
    return write_to(members, count, &lookup->key, response, error);
}

static const RpcReply *look_up(const StoreClient *client, Lookup *lookup, Error *error) {
    Store__Name name = name_message(&lookup->key);
    lookup->answers = members_ask(lookup->roster.members, lookup->roster.count, &store_get_response_method,
                                  &(RpcMessage){&name}, TRANSFER_TIMEOUT_MS);
    const RpcReply *best = NULL;
    int silent_count = 0;
    error_set(error, ERROR_NOT_FOUND, "no such response is stored");
    for (int i = 0; i < lookup->roster.count; i++) {
        const Answer *answer = &lookup->answers[i];
        if (answer->ok && (!best || answer->reply.payload_size == 0))
            best = &answer->reply;
        else if (!answer->ok && answer->error.status == ERROR_CORRUPT)
            *error = answer->error;
        else if (!answer->ok && answer->error.status != ERROR_NOT_FOUND)
            silent_count++;
    }
    Error ignored;
    if (best)
        spread(lookup, &(RpcMessage){best->header, best->payload, best->payload_size}, &ignored);
    else if (silent_count == lookup->roster.count ||
             client_may_be_blind(client, silent_count + lookup->roster.down_count))
        error_set(error, ERROR_UNAVAILABLE, "the stores that would have the response cannot be reached");
    return best && best->payload_size ? best : NULL;
}

static Store__Response new_response(const char *tenant) {
    Store__Response response = STORE__RESPONSE__INIT;
    response.tenant = (char *)(tenant ? tenant : "");
    response.created_ms = clock_wall_ms();
    return response;
}

bool store_response_put(StoreClient *client, const char *tenant, const char *id, const void *bytes, size_t size,
                        Error *error) {
    if (size == 0 || size > STORE_MAX_RESPONSE_BYTES)
        return error_set(error, ERROR_LIMIT, "a stored response has 1 to %d bytes, not %zu", STORE_MAX_RESPONSE_BYTES,
                         size);
    Store__Response response = new_response(tenant);
    size_t encoded_size;
    void *encoded = codec_encode(bytes, size, 1, &encoded_size);
    bool ok = false;
    // Homes that turn out to be down are not among those of the second try.
    for (int attempt = 0; !ok && attempt < 2 && (attempt == 0 || error->status == ERROR_UNAVAILABLE); attempt++) {
        Lookup lookup;
        ok = begin(client, tenant, id, &lookup, error) &&
             write_to(lookup.roster.members, lookup.home_count, &lookup.key,
                      &(RpcMessage){&response, encoded, encoded_size}, error);
        end(&lookup);
    }
    free(encoded);
    return ok;
}

char *store_response_get(StoreClient *client, const char *tenant, const char *id, size_t *size, Error *error) {
    Lookup lookup;
    const RpcReply *found = begin(client, tenant, id, &lookup, error) ? look_up(client, &lookup, error) : NULL;
    char *bytes = NULL;
    if (found) {
        *size = codec_size(found->payload, found->payload_size);
        bytes = memory_zeroed(*size + 1, 1);
        if (!codec_decode(found->payload, found->payload_size, bytes, *size)) {
            error_set(error, ERROR_CORRUPT, "the stored response is damaged");
            free(bytes);
            bytes = NULL;
        }
    }
    end(&lookup);
    return bytes;
}

bool store_response_delete(StoreClient *client, const char *tenant, const char *id, Error *error) {
    Lookup lookup;
    Store__Response tombstone = new_response(tenant);
    bool ok = begin(client, tenant, id, &lookup, error) && look_up(client, &lookup, error) &&
              spread(&lookup, &(RpcMessage){&tombstone}, error);
    end(&lookup);
    return ok;
}
