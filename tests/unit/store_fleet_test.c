// Several stores: sharding, replicas, repair, removals and stored responses.
#include "common/clock.h"
#include "common/memory.h"
#include "tests/unit/check.h"
#include "tests/unit/store_fixture.h"

enum { CAPACITY = 16 << 20, STATE = 1000, TOKEN = 8, TALKS = 24, POSITION = 200 };

static StoreBench bench;
static Talk talk;

static void put_all(const char *tenant, int count) {
    for (int i = 0; i < count; i++) {
        talk_init(&talk, tenant, (uint64_t)i, 0);
        talk_put(&bench, &talk, POSITION);
    }
}

static int resume_all(const char *tenant, int count) {
    int hits = 0;
    for (int i = 0; i < count; i++) {
        talk_init(&talk, tenant, (uint64_t)i, 0);
        hits += talk_resume(&bench, &talk, BENCH_TOKENS, NULL) == POSITION;
    }
    return hits;
}

TEST(two_replicas_survive_one_loss_after_another) {
    bench_open(&bench, 3, CAPACITY, STATE, TOKEN);
    put_all("", TALKS);
    bench_await_checkpoints(&bench, 2 * TALKS);
    CHECK(bench_sums(&bench, 0).checkpoints < TALKS || bench_sums(&bench, 1).checkpoints < TALKS);
    bench_stop(&bench, 0);
    CHECK_EQUAL(resume_all("", TALKS), TALKS);
    bench_await_checkpoints(&bench, 2 * TALKS);
    bench_stop(&bench, 1);
    CHECK_EQUAL(resume_all("", TALKS), TALKS);
    StoreMiss miss;
    talk_init(&talk, "", TALKS, 0);
    CHECK(talk_resume(&bench, &talk, BENCH_TOKENS, &miss) == 0 && miss == STORE_MISS_UNREACHABLE);
    talk_put(&bench, &talk, POSITION);
    bench_close(&bench);
}

TEST(a_checkpoint_of_many_pieces_is_repaired_whole) {
    enum { LARGE_STATE = 33 << 20 };
    bench_open(&bench, 1, 4 * (uint64_t)LARGE_STATE, LARGE_STATE, TOKEN);
    put_all("", 1);
    bench_start(&bench, 1);
    bench_connect(&bench, 2);
    CHECK_EQUAL(resume_all("", 1), 1);
    bench_await_checkpoints(&bench, 2);
    bench_stop(&bench, 0);
    CHECK_EQUAL(resume_all("", 1), 1);
    bench_close(&bench);
}

static uint64_t store_id(int store) {
    RpcReply reply;
    Error error;
    CHECK_OK(bench_ask(&bench, store, &store_hello_method, NULL, &reply, &error), error);
    uint64_t id = ((const Store__Hello *)reply.header)->id;
    rpc_reply_free(&reply);
    return id;
}

TEST(a_new_store_takes_only_its_share_and_nothing_is_lost_meanwhile) {
    bench_open(&bench, 2, CAPACITY, STATE, TOKEN);
    bench_connect(&bench, 1);
    put_all("", TALKS);
    bench_start(&bench, 2);
    bench_connect(&bench, 1);
    uint64_t ids[] = {store_id(0), store_id(1), store_id(2)}, share = 0;
    for (int i = 0; i < TALKS; i++) {
        talk_init(&talk, "", (uint64_t)i, 0);
        const Key *key = &talk.sequence.conversation;
        uint64_t score = key_score(key, &ids[2], sizeof *ids);
        share += score > key_score(key, &ids[0], sizeof *ids) && score > key_score(key, &ids[1], sizeof *ids);
    }
    CHECK_EQUAL(resume_all("", TALKS), TALKS);
    bench_await_checkpoints(&bench, TALKS + share);
    CHECK_EQUAL(bench_sums(&bench, 2).checkpoints, share);
    bench_close(&bench);
}

static bool remove_from(int store, Store__Filter *filter, int64_t at_ms, Error *error) {
    Store__Removal removal = STORE__REMOVAL__INIT;
    removal.id = (uint64_t)at_ms;
    removal.at_ms = at_ms;
    removal.filter = filter;
    Store__Remove request = STORE__REMOVE__INIT;
    request.removal = &removal;
    return bench_ask(&bench, store, &store_remove_method, &(RpcMessage){&request}, NULL, error);
}

TEST(what_a_removal_by_age_has_spared_is_still_repaired) {
    bench_open(&bench, 1, CAPACITY, STATE, TOKEN);
    put_all("", 1);
    Store__Filter filter = STORE__FILTER__INIT;
    filter.has_used_before_ms = true;
    filter.used_before_ms = clock_wall_ms() + 1;
    clock_sleep_ms(2);
    CHECK_EQUAL(resume_all("", 1), 1);
    put_all("ann", 1); // which is written after that use
    Error error;
    CHECK_OK(remove_from(0, &filter, clock_wall_ms(), &error), error);
    bench_start(&bench, 1);
    bench_connect(&bench, 0);
    CHECK_EQUAL(resume_all("", 1), 1);
    bench_await_checkpoints(&bench, 3);
    bench_close(&bench);
}

static const void *remove_meanwhile(void *filter, const Piece *piece, void *buffer, Error *error) {
    return piece->kind == PIECE_BLOCK || remove_from(0, filter, clock_wall_ms(), error) ? memset(buffer, 1, piece->size)
                                                                                        : NULL;
}

TEST(a_removal_stops_a_put_that_is_under_way_but_no_later_one_even_if_its_clock_is_ahead) {
    bench_open(&bench, 1, CAPACITY, STATE, TOKEN);
    Store__Filter filter = STORE__FILTER__INIT;
    filter.tenant = "ann";
    talk_init(&talk, "ann", 0, 0);
    talk.sequence.token_count = POSITION;
    Error error;
    CHECK_FAILS(store_put(bench.client, &talk.sequence, talk.blocks, remove_meanwhile, &filter, NULL, &error), error,
                "removed");
    CHECK_OK(remove_from(0, &filter, clock_wall_ms() + 3600000, &error), error);
    put_all("ann", 1);
    CHECK_EQUAL(resume_all("ann", 1), 1);
    bench_close(&bench);
}

TEST(a_store_that_missed_a_removal_does_not_bring_it_back) {
    bench_open(&bench, 2, CAPACITY, STATE, TOKEN);
    put_all("ann", 3);
    put_all("bob", 2);
    bench_stop(&bench, 1);
    CHECK_EQUAL(resume_all("ann", 3), 3);
    Store__Filter filter = STORE__FILTER__INIT;
    filter.tenant = "ann";
    Error error;
    CHECK_OK(remove_from(0, &filter, clock_wall_ms(), &error), error);
    bench_start(&bench, 1);
    for (int64_t end_ms = clock_now_ms() + BENCH_PATIENCE_MS; bench_sums(&bench, 1).checkpoints != 2;)
        CHECK(resume_all("ann", 3) == 0 && clock_now_ms() < end_ms);
    CHECK(resume_all("ann", 3) == 0 && resume_all("bob", 2) == 2);

    bench_connect(&bench, 0); // what is made afterwards is stored, and copied, as usual
    bench_stop(&bench, 1);
    put_all("ann", 1);
    bench_start(&bench, 1);
    bench_connect(&bench, 0);
    CHECK_EQUAL(resume_all("ann", 1), 1);
    bench_await_checkpoints(&bench, 6);
    bench_close(&bench);
}

static ErrorStatus get_status(const char *tenant, const char *id, const char *expected) {
    Error error;
    size_t size;
    char *bytes = store_response_get(bench.client, tenant, id, &size, &error);
    if (!bytes)
        return error.status;
    CHECK(size == strlen(expected) && strcmp(bytes, expected) == 0);
    free(bytes);
    return ERROR_NONE;
}

TEST(responses_are_replicated_private_and_stay_deleted) {
    bench_open(&bench, 2, CAPACITY, STATE, TOKEN);
    Error error;
    CHECK_OK(store_response_put(bench.client, "ann", "resp_1", "one", 3, &error), error);
    CHECK_EQUAL(get_status("bob", "resp_1", ""), ERROR_NOT_FOUND);
    CHECK_FAILS(store_response_delete(bench.client, "bob", "resp_1", &error), error, "no such response");
    bench_stop(&bench, 1);
    CHECK_EQUAL(get_status("ann", "resp_1", "one"), ERROR_NONE);
    CHECK_OK(store_response_delete(bench.client, "ann", "resp_1", &error), error);
    CHECK_OK(store_response_put(bench.client, "ann", "resp_2", "two", 3, &error), error);
    bench_start(&bench, 1);
    bench_connect(&bench, 0);
    CHECK_EQUAL(get_status("ann", "resp_1", ""), ERROR_NOT_FOUND);
    CHECK_EQUAL(get_status("ann", "resp_2", "two"), ERROR_NONE);
    bench_stop(&bench, 0); // those two reads have brought the other up to date
    CHECK_EQUAL(get_status("ann", "resp_1", ""), ERROR_NOT_FOUND);
    CHECK_EQUAL(get_status("ann", "resp_2", "two"), ERROR_NONE);
    bench_stop(&bench, 1);
    CHECK_EQUAL(get_status("ann", "resp_2", "two"), ERROR_UNAVAILABLE);
    bench_close(&bench);
}

TEST(responses_have_their_own_quota_and_time) {
    bench_open(&bench, 1, 1 << 20, 300000, TOKEN);
    enum { SIZE = 600000 };
    uint8_t *noise = talk_bytes(&talk, &(Piece){PIECE_BLOCK, 0, 0, SIZE});
    Error error;
    CHECK_OK(store_response_put(bench.client, "ann", "a", noise, SIZE, &error), error);
    CHECK_FAILS(store_response_put(bench.client, "ann", "b", noise, SIZE, &error), error, "--response-quota");
    CHECK_OK(store_response_put(bench.client, "bob", "b", noise, SIZE, &error), error);
    CHECK_OK(store_response_delete(bench.client, "ann", "a", &error), error);
    CHECK_OK(store_response_put(bench.client, "ann", "b", noise, SIZE, &error), error);
    free(noise);
    put_all("ann", 6);
    CHECK_OK(store_expire(bench.stores[0], clock_wall_ms() + bench.options[0].ttl_ms + 1000, &error), error);
    StoreSums sums = bench_sums(&bench, 0);
    CHECK(sums.evicted > 0 && sums.checkpoints == 0 && sums.responses == 2);
    CHECK_OK(store_expire(bench.stores[0], clock_wall_ms() + bench.options[0].response_ttl_ms + 1000, &error), error);
    CHECK_EQUAL(bench_sums(&bench, 0).responses, 0);
    bench_close(&bench);
}

// Fills a message with values of the right types, and often of the right sizes, but no sense.
static void *random_message(const ProtobufCMessageDescriptor *descriptor, uint64_t *seed) {
    char *message = memory_alloc(1, descriptor->sizeof_message);
    protobuf_c_message_init(descriptor, message);
    for (unsigned i = 0; i < descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &descriptor->fields[i];
        uint64_t draw = check_random(seed), number = draw % 4 ? 1 + draw / 4 % 2 : check_random(seed) >> draw % 64;
        if (field->label == PROTOBUF_C_LABEL_REPEATED || (field->label == PROTOBUF_C_LABEL_OPTIONAL && draw >> 63))
            continue;
        void *value = message + field->offset;
        if (field->quantifier_offset)
            *(protobuf_c_boolean *)(message + field->quantifier_offset) = true;
        if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
            *(void **)value = random_message(field->descriptor, seed);
        } else if (field->type == PROTOBUF_C_TYPE_STRING) {
            *(char **)value = string_format("%.*s", (int)(draw % 5), "\xff%n\n");
        } else if (field->type == PROTOBUF_C_TYPE_BYTES) {
            size_t size = draw % 16 == 0 ? draw / 16 % 200 : strcmp(field->name, "digests") ? KEY_BYTES : 2 * KEY_BYTES;
            *(ProtobufCBinaryData *)value =
                (ProtobufCBinaryData){size, memset(memory_alloc(size, 1), (int)(draw / 64 % 3), size)};
        } else {
            memcpy(value, &number,
                   field->type == PROTOBUF_C_TYPE_UINT32 || field->type == PROTOBUF_C_TYPE_BOOL ? 4 : 8);
        }
    }
    return message;
}

TEST(senseless_requests_are_all_answered_and_the_store_goes_on) {
    bench_open(&bench, 1, CAPACITY, STATE, TOKEN);
    const RpcMethod *methods[] = {&store_find_method,           &store_commit_method,       &store_use_method,
                                  &store_has_piece_method,      &store_get_piece_method,    &store_put_piece_method,
                                  &store_list_method,           &store_scrub_method,        &store_audit_method,
                                  &store_remove_method,         &store_get_response_method, &store_put_response_method,
                                  &store_count_responses_method};
    Error error;
    RpcClient *client = rpc_client_open(&(RpcClientOptions){bench.options[0].url}, &error);
    uint64_t seed = 1;
    int accepted = 0;
    for (int round = 0; round < 600; round++) {
        const RpcMethod *method = methods[round % COUNT_OF(methods)];
        const RpcMethod *shape = round % 7 ? method : methods[check_random(&seed) % COUNT_OF(methods)];
        void *header = random_message(shape->request, &seed);
        uint32_t payload[8] = {8, 1 << check_random(&seed) % 3, 8}; // about a piece
        RpcMessage request = {header, payload, round % 5 ? sizeof payload : check_random(&seed) % sizeof payload};
        bool ok = rpc_call(client, method, &request, BENCH_PATIENCE_MS, NULL, &error);
        CHECK_OK(ok || (error.status != ERROR_UNAVAILABLE && error.status != ERROR_SYSTEM), error);
        accepted += ok;
        message_free(header);
    }
    rpc_client_close(client);
    CHECK(accepted > 200 && accepted < 550);
    put_all("", 1);
    CHECK_EQUAL(resume_all("", 1), 1);
    bench_close(&bench);
}
