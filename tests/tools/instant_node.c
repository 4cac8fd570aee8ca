// A node that computes nothing, for loading and timing a router: instant_node MODEL URL TOKEN_GAP_MS
// It has the model's vocabulary, and serves one router. Every reply is one token repeated: the first at once, and one
// more after each gap.
#include "common/array.h"
#include "common/signals.h"
#include "engine/model/model.h"
#include "proto/node_methods.h"

#include <pthread.h>
#include <stdio.h>

enum { TOKEN = 'a' - '!', SLOTS = 4096 }; // byte-level vocabularies start at '!'

typedef struct {
    uint64_t request;
    uint32_t tokens_left;
    bool is_due;
} Reply;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Node__Description description = NODE__DESCRIPTION__INIT;
static ARRAY(Reply) replies;
static RpcCall *open_poll;

// Answers the open poll with a token for each reply that is due. Call it with the lock held.
static void deliver(bool even_if_empty) {
    static Node__Finish finish = {PROTOBUF_C_MESSAGE_INIT(&node__finish__descriptor), NODE__FINISH__REASON__LENGTH};
    static Node__Event events[SLOTS], *pointers[SLOTS];
    static int32_t token = TOKEN;
    if (!open_poll)
        return;
    Node__Load load = NODE__LOAD__INIT;
    Node__Events message = {PROTOBUF_C_MESSAGE_INIT(&node__events__descriptor), .events = pointers, .load = &load};
    size_t kept = 0;
    for (size_t i = 0; i < replies.count; i++) {
        Reply reply = replies.items[i];
        if (reply.is_due && message.n_events < SLOTS) {
            Node__Event *event = pointers[message.n_events] = &events[message.n_events];
            message.n_events++;
            *event = (Node__Event){PROTOBUF_C_MESSAGE_INIT(&node__event__descriptor), reply.request, 1, &token};
            event->finish = --reply.tokens_left ? NULL : &finish;
            reply.is_due = false;
        }
        if (reply.tokens_left)
            replies.items[kept++] = reply;
    }
    replies.count = kept;
    if (message.n_events || even_if_empty) {
        rpc_reply(open_poll, &(RpcMessage){&message});
        open_poll = NULL;
    }
}

static void handle(void *context, RpcCall *call, const RpcMessage *request) {
    (void)context;
    const ProtobufCMessageDescriptor *kind = ((const ProtobufCMessage *)request->header)->descriptor;
    pthread_mutex_lock(&lock);
    if (kind == &node__describe__descriptor) {
        rpc_reply(call, &(RpcMessage){&description});
    } else if (kind == &node__poll__descriptor) {
        deliver(true);
        open_poll = call;
    } else {
        const Node__Generate *generate = request->header;
        const Node__Cancel *cancel = request->header;
        if (kind == &node__generate__descriptor)
            array_push(&replies, (Reply){generate->request, generate->max_tokens, true});
        for (size_t i = 0; kind == &node__cancel__descriptor && i < replies.count; i++)
            if (replies.items[i].request == cancel->request)
                array_remove(&replies, i);
        rpc_reply(call, &(RpcMessage){&(Node__Done)NODE__DONE__INIT});
    }
    deliver(false);
    pthread_mutex_unlock(&lock);
}

static ProtobufCBinaryData *as_bytes(const Text *texts, int count) {
    ProtobufCBinaryData *bytes = memory_alloc((size_t)count, sizeof *bytes);
    for (int i = 0; i < count; i++)
        bytes[i] = (ProtobufCBinaryData){texts[i].length, (uint8_t *)texts[i].bytes};
    return bytes;
}

static void describe(const Model *model) {
    static Node__Vocabulary vocabulary = NODE__VOCABULARY__INIT;
    static Node__Sampling sampling = NODE__SAMPLING__INIT;
    static uint8_t digest[FINGERPRINT_BYTES];
    const Vocabulary *source = &model->vocabulary;
    vocabulary.n_tokens = vocabulary.n_token_types = (size_t)source->token_count;
    vocabulary.tokens = as_bytes(source->tokens, source->token_count);
    vocabulary.token_types = (int32_t *)source->token_types;
    vocabulary.n_merges = (size_t)source->merge_count;
    vocabulary.merges = as_bytes(source->merges, source->merge_count);
    vocabulary.chat_template =
        (ProtobufCBinaryData){source->chat_template.length, (uint8_t *)source->chat_template.bytes};
    vocabulary.eos_token = source->eos_token;
    description.epoch = 1;
    description.name = description.model = "instant";
    description.fingerprint = description.vocabulary_digest = (ProtobufCBinaryData){sizeof digest, digest};
    description.context = (uint32_t)model->shape.context;
    description.slots = SLOTS;
    description.sampling = &sampling;
    description.vocabulary = &vocabulary;
}

int main(int count, char **arguments) {
    static const RpcRoute routes[] = {{&node_describe_method, handle},
                                      {&node_poll_method, handle},
                                      {&node_generate_method, handle},
                                      {&node_cancel_method, handle}};
    signals_hold();
    Error error = {.message = "usage: instant_node MODEL URL TOKEN_GAP_MS"};
    Model *model = count == 4 ? model_open(arguments[1], &error) : NULL;
    if (model)
        describe(model);
    RpcServer *server =
        model ? rpc_server_open(&(RpcServerOptions){arguments[2], NULL, routes, COUNT_OF(routes)}, &error) : NULL;
    if (!server) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    while (!signals_wait_stop(strtol(arguments[3], NULL, 10))) {
        pthread_mutex_lock(&lock);
        for (size_t i = 0; i < replies.count; i++)
            replies.items[i].is_due = true;
        deliver(true);
        pthread_mutex_unlock(&lock);
    }
    rpc_server_close(server);
    model_close(model);
    return 0;
}
