// A whole node in this process, on the tiny model.
#include "common/log.h"
#include "common/signals.h"
#include "common/thread.h"
#include "node/node.h"
#include "proto/key.h"
#include "proto/node_methods.h"
#include "tests/unit/check.h"
#include "tests/unit/rig.h"

enum { PATIENCE_MS = 60000, ROUNDS = 1000 };

static const char URL[] = "inproc://node";

static void *run_node(void *model) {
    EngineOptions engine = {DEVICE_CPU,         KV_Q8,        .context = 16, .slots = 4,
                            .memory = 16 << 20, .threads = 1, .drafts = 2};
    NodeOptions options = {URL, "node", .drain_timeout_ms = PATIENCE_MS};
    return node_run(model, &engine, "q8", &options, &(Error){0}) ? model : NULL;
}

// Every field is set. The caller frees the bytes.
static ProtobufCBinaryData pack_generate(void) {
    static int32_t tokens[] = {5, 6, 7, 8, 9, 10};
    static uint8_t key[KEY_BYTES];
    Node__Sampling sampling = NODE__SAMPLING__INIT;
    sampling.has_seed = sampling.has_temperature = sampling.has_top_k = sampling.has_top_p = sampling.has_min_p = true;
    sampling.has_presence_penalty = sampling.has_repetition_penalty = sampling.has_top_logprobs = true;
    Node__Mark marks[] = {{PROTOBUF_C_MESSAGE_INIT(&node__mark__descriptor), NODE__MARK__KIND__SYSTEM, 2, true},
                          {PROTOBUF_C_MESSAGE_INIT(&node__mark__descriptor), NODE__MARK__KIND__REPLY, 5}};
    Node__Generate message = NODE__GENERATE__INIT;
    message.prompt = message.generated = message.stop_tokens = message.bias_tokens = tokens;
    message.n_prompt = COUNT_OF(tokens);
    message.n_generated = message.n_stop_tokens = message.n_bias_tokens = message.n_bias_values = 1;
    message.bias_values = &(float){1};
    message.marks = (Node__Mark *[]){&marks[0], &marks[1]};
    message.n_marks = COUNT_OF(marks);
    message.tenant = "ann";
    message.has_conversation = message.has_max_tokens = message.has_logprobs = message.logprobs = true;
    message.conversation = (ProtobufCBinaryData){sizeof key, key};
    message.sampling = &sampling;
    message.max_tokens = 2;
    message.constraint = "{\"schema\":{}}";
    message.has_in_reasoning = message.in_reasoning = true;
    uint8_t *bytes = memory_alloc(node__generate__get_packed_size(&message), 1);
    return (ProtobufCBinaryData){node__generate__pack(&message, bytes), bytes};
}

// Returns whether the node took it. What does not even parse is the transport's to refuse.
static bool send_damaged(RpcClient *client, uint64_t epoch, uint64_t *seed) {
    ProtobufCBinaryData packed = pack_generate();
    for (uint64_t count = 1 + check_random(seed) % 3; count > 0; count--) {
        uint64_t draw = check_random(seed);
        packed.data[draw % packed.len] ^= draw >> 63 ? (uint8_t)(draw >> 32) : 1 << (draw >> 32) % 8;
    }
    Node__Generate *message = node__generate__unpack(NULL, packed.len, packed.data);
    free(packed.data);
    if (!message)
        return false;
    message->epoch = epoch;
    Error error;
    bool is_taken = rpc_call(client, &node_generate_method, &(RpcMessage){message}, PATIENCE_MS, NULL, &error);
    node__generate__free_unpacked(message, NULL);
    CHECK_OK(is_taken || error.status == ERROR_INVALID, error);
    return is_taken;
}

static void await_finish(RpcClient *client, Node__Poll *poll) {
    for (bool has_finished = false; !has_finished;) {
        RpcReply reply;
        Error error;
        CHECK_OK(rpc_call(client, &node_poll_method, &(RpcMessage){poll}, PATIENCE_MS, &reply, &error), error);
        const Node__Events *events = reply.header;
        poll->after = events->last;
        has_finished = events->n_events && events->events[events->n_events - 1]->finish;
        rpc_reply_free(&reply);
    }
}

TEST(damaged_requests_are_refused_or_finished_and_the_node_goes_on) {
    signals_hold();
    log_set_level(LOG_LEVEL_WARN);
    Error error;
    Model *model = rig_model(TINY_MODEL_PATH);
    pthread_t node = thread_start("node", run_node, model);
    RpcClient *client = rpc_client_open(&(RpcClientOptions){URL}, &error);
    RpcReply reply;
    CHECK_OK(rpc_call(client, &node_describe_method, NULL, PATIENCE_MS, &reply, &error), error);
    Node__Poll poll = NODE__POLL__INIT;
    poll.epoch = ((const Node__Description *)reply.header)->epoch;
    poll.wait_ms = NODE__LIMIT__MAX_POLL_WAIT_MS;
    rpc_reply_free(&reply);

    int taken = 0;
    for (uint64_t round = 0, seed = 1; round < ROUNDS; round++) {
        if (!send_damaged(client, poll.epoch, &seed))
            continue;
        await_finish(client, &poll);
        taken++;
    }
    CHECK(taken > ROUNDS / 20 && taken < ROUNDS / 2);

    poll.wait_ms = 0;
    CHECK_OK(rpc_call(client, &node_poll_method, &(RpcMessage){&poll}, PATIENCE_MS, NULL, &error), error);
    rpc_client_close(client);
    signals_request_stop();
    void *result;
    pthread_join(node, &result);
    CHECK(result);
    model_close(model);
}
