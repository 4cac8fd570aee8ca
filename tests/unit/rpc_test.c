#include "common/clock.h"
#include "common/memory.h"
#include "proto/address.h"
#include "proto/frame.h"
#include "proto/node.pb-c.h"
#include "tests/unit/check.h"

#include <malloc.h>
#include <nng/protocol/reqrep0/req.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { PATIENCE_MS = 20000, HELD_MAX = 300 };

static const RpcMethod echo = {1}, hold = {2}, refuse = {3}, unknown = {4};
static const ClusterKey the_key = {{1}}, another_key = {{2}};

static struct {
    atomic_int echoes, held_slots, held_count, replies, failures;
    RpcCall *held[HELD_MAX];
} seen;

static void on_echo(void *context, RpcCall *call, const RpcMessage *request) {
    (void)context;
    seen.echoes++;
    rpc_reply(call, request);
}

static void on_hold(void *context, RpcCall *call, const RpcMessage *request) {
    (void)context, (void)request;
    seen.held[seen.held_slots++] = call;
    seen.held_count++;
}

static void on_refuse(void *context, RpcCall *call, const RpcMessage *request) {
    (void)context, (void)request;
    rpc_reply_error(call, &(Error){ERROR_NOT_FOUND, "no such %s"});
}

static void count_outcome(void *context, RpcReply *reply, const Error *error) {
    (void)context, (void)error;
    if (reply)
        rpc_reply_free(reply);
    ++*(reply ? &seen.replies : &seen.failures);
}

static RpcServer *try_serve(const char *url, const ClusterKey *key, Error *error) {
    static const RpcRoute routes[] = {{&echo, on_echo}, {&hold, on_hold}, {&refuse, on_refuse}};
    return rpc_server_open(&(RpcServerOptions){url, key, routes, COUNT_OF(routes)}, error);
}

static RpcServer *serve(const char *url, const ClusterKey *key) {
    memset(&seen, 0, sizeof seen);
    Error error;
    RpcServer *server = try_serve(url, key, &error);
    CHECK_OK(server, error);
    return server;
}

static RpcClient *dial(const RpcServer *server, const ClusterKey *key) {
    Error error;
    RpcClient *client = rpc_client_open(&(RpcClientOptions){rpc_server_url(server), key}, &error);
    CHECK_OK(client, error);
    return client;
}

static void await_count(atomic_int *count, int expected) {
    for (int64_t end = clock_now_ms() + PATIENCE_MS; *count < expected && clock_now_ms() < end;)
        clock_sleep_ms(1);
    CHECK_EQUAL(*count, expected);
}

TEST(payloads_of_any_size_come_back_plain_and_sealed) {
    const size_t sizes[] = {0, 1, 7, 1024 - 16, 4096, 3 << 20};
    uint8_t *bytes = memory_alloc(3 << 20, 1);
    for (uint64_t i = 0, seed = 1; i < 3 << 20; i++)
        bytes[i] = (uint8_t)check_random(&seed);
    for (int sealed = 0; sealed < 2; sealed++) {
        RpcServer *server = serve("tcp://127.0.0.1:0", sealed ? &the_key : NULL);
        RpcClient *client = dial(server, sealed ? &the_key : NULL);
        Error error;
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            RpcReply reply;
            CHECK_OK(rpc_call(client, &echo, &(RpcMessage){NULL, bytes, sizes[i]}, PATIENCE_MS, &reply, &error), error);
            CHECK(reply.payload_size == sizes[i] && memcmp(reply.payload, bytes, sizes[i]) == 0);
            CHECK_EQUAL((uintptr_t)reply.payload % 8, 0);
            rpc_reply_free(&reply);
        }
        CHECK_FAILS(rpc_call(client, &refuse, NULL, PATIENCE_MS, NULL, &error), error, "no such %s");
        CHECK_EQUAL(error.status, ERROR_NOT_FOUND);
        CHECK_FAILS(rpc_call(client, &unknown, NULL, PATIENCE_MS, NULL, &error), error, "another kind of daemon");
        RpcMessage huge = {NULL, bytes, RPC_MAX_PAYLOAD + 1};
        CHECK_FAILS(rpc_call(client, &echo, &huge, PATIENCE_MS, NULL, &error), error, "over the limit");
        rpc_client_close(client);
        rpc_server_close(server);
    }
    free(bytes);
}

TEST(held_calls_are_answered_later_or_fail_once) {
    RpcServer *server = serve("tcp://127.0.0.1:0", NULL);
    RpcClient *client = dial(server, NULL);
    Error error;
    for (int i = 0; i < HELD_MAX - 1; i++)
        rpc_call_start(client, &hold, NULL, PATIENCE_MS, count_outcome, NULL);
    await_count(&seen.held_count, HELD_MAX - 1);
    CHECK_FAILS(rpc_call(client, &hold, NULL, 30, NULL, &error), error, "did not answer within 30 ms");
    for (int i = 0; i < 100; i++)
        rpc_reply(seen.held[i], NULL);
    await_count(&seen.replies, 100);
    rpc_server_stop(server);
    CHECK_FAILS(rpc_call(client, &echo, NULL, PATIENCE_MS, NULL, &error), error, "shutting down");
    char url[URL_BYTES];
    (void)snprintf(url, sizeof url, "%s", rpc_server_url(server));
    rpc_server_close(server);
    await_count(&seen.failures, HELD_MAX - 101);
    CHECK_FAILS(rpc_call(client, &echo, NULL, 30, NULL, &error), error, url);
    rpc_call_start(client, &echo, NULL, PATIENCE_MS, count_outcome, NULL);
    rpc_client_close(client);
    CHECK_EQUAL(seen.failures, HELD_MAX - 100);
}

TEST(a_client_finds_a_restarted_server_and_repeats_nothing) {
    char url[URL_BYTES];
    (void)snprintf(url, sizeof url, "ipc://%s", check_temporary_path("socket"));
    RpcServer *server = serve(url, &the_key);
    RpcClient *client = dial(server, &the_key);
    for (int round = 0; round < 3; round++) {
        Error error;
        CHECK_OK(rpc_call(client, &echo, NULL, PATIENCE_MS, NULL, &error), error);
        CHECK_EQUAL(seen.held_count, 0);
        rpc_call_start(client, &hold, NULL, PATIENCE_MS, count_outcome, NULL);
        await_count(&seen.held_count, 1);
        rpc_server_close(server);
        await_count(&seen.failures, 1);
        for (int64_t end = clock_now_ms() + PATIENCE_MS; rpc_client_connected(client); clock_sleep_ms(1))
            CHECK(clock_now_ms() < end);
        server = serve(url, &the_key);
    }
    rpc_client_close(client);
    rpc_server_close(server);
}

static struct sockaddr_un socket_address(void) {
    struct sockaddr_un address = {AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", check_temporary_path("socket"));
    return address;
}

static Url url_of(const struct sockaddr_un *address) {
    Url url;
    (void)snprintf(url.text, sizeof url.text, "ipc://%s", address->sun_path);
    return url;
}

TEST(peers_that_leave_while_connecting_do_not_deafen_the_server) {
    struct sockaddr_un address = socket_address();
    RpcServer *server = serve(url_of(&address).text, NULL);
    for (int i = 0; i < 3; i++) {
        int peer = socket(AF_UNIX, SOCK_STREAM, 0);
        CHECK(connect(peer, (struct sockaddr *)&address, sizeof address) == 0 && close(peer) == 0);
        RpcClient *client = dial(server, NULL);
        Error error;
        CHECK_OK(rpc_call(client, &echo, NULL, PATIENCE_MS, NULL, &error), error);
        rpc_client_close(client);
    }
    rpc_server_close(server);
}

// The leak sanitizer is the judge of the messages that were on their way.
TEST(peers_that_leave_among_their_requests_leave_nothing_behind) {
    struct sockaddr_un address = socket_address();
    Error error;
    RpcServer *server =
        rpc_server_open(&(RpcServerOptions){url_of(&address).text, .replies_in_parallel = true}, &error);
    CHECK_OK(server, error);
    // nng's greeting, and then messages that hold only a request's id. Each is answered with an error.
    static const uint8_t greeting[] = {0, 'S', 'P', 0, 0, 0x30, 0, 0}, request[13] = {1, [8] = 4, 0x80};
    uint8_t burst[200][sizeof request], answer[64];
    for (size_t i = 0; i < COUNT_OF(burst); i++)
        memcpy(burst[i], request, sizeof request);
    for (int i = 0; i < 300; i++) {
        int peer = socket(AF_UNIX, SOCK_STREAM, 0);
        CHECK(connect(peer, (struct sockaddr *)&address, sizeof address) == 0);
        CHECK(write(peer, greeting, sizeof greeting) > 0 && write(peer, burst, sizeof burst) == sizeof burst);
        CHECK(recv(peer, answer, sizeof answer, MSG_WAITALL) == sizeof answer && close(peer) == 0);
    }
    rpc_server_close(server);
}

TEST(bad_addresses_are_refused_by_name) {
    RpcServer *server = serve("tcp://127.0.0.1:0", NULL);
    Error error;
    CHECK_FAILS(try_serve(rpc_server_url(server), NULL, &error), error, "already in use");
    CHECK_FAILS(try_serve("127.0.0.1:7001", NULL, &error), error, "tcp://HOST:PORT");
    CHECK_FAILS(try_serve("tcp://127.0.0.1", NULL, &error), error, "tcp://HOST:PORT");
    CHECK_FAILS(try_serve("tcp://127.0.0.1:70000", NULL, &error), error, "tcp://HOST:PORT");
    CHECK_FAILS(try_serve("tcp://0.0.0.0:0", NULL, &error), error, "--cluster-key");
    CHECK(!address_is_private("tcp://:1") && !address_is_private("tcp://[::]:1"));
    CHECK(address_is_private("tcp://localhost:1") && address_is_private("tcp://[::1]:1"));
    rpc_server_close(server);
}

TEST(a_peer_with_another_key_or_none_reaches_no_handler) {
    const ClusterKey *pairs[][2] = {{&the_key, NULL}, {&the_key, &another_key}, {NULL, &the_key}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        RpcServer *server = serve("tcp://127.0.0.1:0", pairs[i][0]);
        RpcClient *client = dial(server, pairs[i][1]);
        Error error;
        CHECK_FAILS(rpc_call(client, &echo, NULL, PATIENCE_MS, NULL, &error), error, "same --cluster-key");
        CHECK_EQUAL(seen.echoes, 0);
        rpc_client_close(client);
        rpc_server_close(server);
    }
}

// Sends a copy of `message` and returns the reply's status, or -1 if it is not sealed. A session lands in `ticket`.
static int exchange(nng_socket socket, nng_msg *message, Ticket *ticket) {
    nng_msg *copy, *reply;
    CHECK(nng_msg_dup(&copy, message) == 0 && nng_sendmsg(socket, copy, 0) == 0 && nng_recvmsg(socket, &reply, 0) == 0);
    Frame frame;
    Error error;
    int code = frame_open(reply, &the_key, true, &frame, &error) ? frame.code : -1;
    if (code == ERROR_NONE && !ticket->session)
        memcpy(&ticket->session, frame.payload, sizeof ticket->session);
    nng_msg_free(reply);
    return code;
}

static nng_msg *sealed_request(uint16_t method, Ticket ticket) {
    Error error;
    nng_msg *message = frame_begin(&(Frame){.code = method, .payload_size = 8}, NULL, true, &error);
    CHECK_OK(message && frame_seal(message, &the_key, ticket, &error), error);
    return message;
}

TEST(repeated_changed_and_cut_frames_are_refused) {
    RpcServer *server = serve("tcp://127.0.0.1:0", &the_key);
    nng_socket socket;
    CHECK(nng_req0_open(&socket) == 0 && nng_dial(socket, rpc_server_url(server), NULL, 0) == 0);
    Ticket ticket = {0, 5};
    nng_msg *hello = sealed_request(METHOD_SESSION, ticket);
    CHECK_EQUAL(exchange(socket, hello, &ticket), ERROR_NONE);
    ticket.count++;
    nng_msg *request = sealed_request(echo.id, ticket);
    for (size_t i = 0; i < nng_msg_len(request); i++) {
        ((uint8_t *)nng_msg_body(request))[i] ^= 4;
        CHECK_EQUAL(exchange(socket, request, &ticket), -1);
        ((uint8_t *)nng_msg_body(request))[i] ^= 4;
    }
    CHECK_EQUAL(exchange(socket, request, &ticket), ERROR_NONE);
    CHECK_EQUAL(exchange(socket, request, &ticket), ERROR_UNAVAILABLE);
    while (nng_msg_chop(request, 1) == 0)
        CHECK_EQUAL(exchange(socket, request, &ticket), -1);
    CHECK_EQUAL(seen.echoes, 1);
    nng_msg_free(hello);
    nng_msg_free(request);
    nng_close(socket);
    rpc_server_close(server);
}

TEST(a_frame_carries_no_old_memory) {
    for (int length = 0; length < 16; length++) {
        char tenant[16] = {0};
        Node__Forget header = NODE__FORGET__INIT;
        header.tenant = memset(tenant, 'a', (size_t)length);
        nng_msg *twins[2];
        for (int i = 0; i < 2; i++) {
            mallopt(M_PERTURB, 1 + i); // what new memory holds
            Frame frame = {.payload_size = 10000};
            Error error;
            CHECK_OK(twins[i] = frame_begin(&frame, &header.base, false, &error), error);
            memset(frame.payload, 'b', frame.payload_size);
        }
        mallopt(M_PERTURB, 0);
        CHECK(memcmp(nng_msg_body(twins[0]), nng_msg_body(twins[1]), nng_msg_len(twins[0])) == 0);
        nng_msg_free(twins[0]);
        nng_msg_free(twins[1]);
    }
}

TEST(a_session_admits_each_count_once_in_any_order) {
    Sessions *sessions = sessions_new();
    uint64_t session = sessions_begin(sessions, 100), seed = 3;
    static bool used[40000];
    CHECK(!sessions_admit(sessions, (Ticket){session, 100}) && !sessions_admit(sessions, (Ticket){0, 101}));
    for (uint64_t low = 101; low < 30000; low++) {
        uint64_t count = low + check_random(&seed) % 4000;
        CHECK_EQUAL(sessions_admit(sessions, (Ticket){session, count}), !used[count]);
        used[count] = true;
    }
    CHECK(!sessions_admit(sessions, (Ticket){session, 200}));
    CHECK(!sessions_admit(sessions, (Ticket){session ^ 1ULL << 40, 50000}));
    free(sessions);
}

TEST(a_key_file_reads_the_same_from_any_editor) {
    const char plain[] = "0123456789abcdef0123456789abcdef", windows[] = "\xef\xbb\xbf"
                                                                         "0123456789abcdef0123456789abcdef \r\n";
    ClusterKey a, b;
    Error error;
    CHECK_OK(cluster_key_load(check_temporary_file("a", plain, sizeof plain - 1), &a, &error), error);
    CHECK_OK(cluster_key_load(check_temporary_file("b", windows, sizeof windows - 1), &b, &error), error);
    CHECK(memcmp(&a, &b, sizeof a) == 0);
    CHECK_FAILS(cluster_key_load(check_temporary_file("c", "short\n", 6), &a, &error), error, "under 32 characters");
}
