// Holding members, ranking them, and asking them things.
#include "common/memory.h"
#include "statestore/client/members.h"

#include <semaphore.h>

void roster_add(Roster *roster, Member *member) {
    member->references++;
    roster->members[roster->count++] = member;
}

bool roster_has(const Roster *roster, const Member *member) {
    for (int i = 0; i < roster->count; i++)
        if (roster->members[i] == member)
            return true;
    return false;
}

void roster_release(Roster *roster) {
    for (; roster->count; roster->count--) {
        Member *member = roster->members[roster->count - 1];
        if (--member->references == 0) {
            rpc_client_close(member->control);
            rpc_client_close(member->bulk);
            free(member);
        }
    }
}

static int by_score(const void *a, const void *b, void *key) {
    uint64_t first = (*(Member *const *)a)->id, second = (*(Member *const *)b)->id;
    first = key_score(key, &first, sizeof first);
    second = key_score(key, &second, sizeof second);
    return (first < second) - (first > second);
}

int roster_rank(Roster *roster, const Key *key, int replicas) {
    qsort_r(roster->members, (size_t)roster->count, sizeof(Member *), by_score, (void *)key);
    return replicas < roster->count ? replicas : roster->count;
}

typedef struct {
    Member *member;
    Answer *answer;
    sem_t *finished;
} Question;

static void on_answer(void *context, RpcReply *reply, const Error *error) {
    Question *question = context;
    Answer *answer = question->answer;
    answer->ok = reply != NULL;
    if (reply) {
        answer->reply = *reply;
    } else {
        answer->error = *error;
        if (error->status == ERROR_UNAVAILABLE)
            question->member->is_up = false;
        else
            error_wrap(&answer->error, "store %s", question->member->url.text);
    }
    sem_post(question->finished);
}

static bool is_bulky(const RpcMethod *method) {
    return method == &store_get_piece_method || method == &store_put_piece_method ||
           method == &store_get_response_method || method == &store_put_response_method;
}

Answer *members_ask(Member *const *members, int count, const RpcMethod *method, const RpcMessage *request,
                    int timeout_ms) {
    Answer *answers = memory_zeroed((size_t)count, sizeof *answers);
    Question questions[MAX_MEMBERS];
    sem_t finished;
    sem_init(&finished, 0, 0);
    for (int i = 0; i < count; i++) {
        questions[i] = (Question){members[i], &answers[i], &finished};
        RpcClient *link = is_bulky(method) ? members[i]->bulk : members[i]->control;
        if (rpc_client_connected(members[i]->control)) {
            rpc_call_start(link, method, request, timeout_ms, on_answer, &questions[i]);
        } else {
            Error error;
            error_set(&error, ERROR_UNAVAILABLE, "%s is unreachable", members[i]->url.text);
            on_answer(&questions[i], NULL, &error);
        }
    }
    for (int waiting = count; waiting;)
        waiting -= sem_wait(&finished) == 0;
    sem_destroy(&finished);
    return answers;
}

void answers_free(Answer *answers, int count) {
    for (int i = 0; i < count; i++)
        rpc_reply_free(&answers[i].reply);
    free(answers);
}

bool member_ask(Member *member, const RpcMethod *method, const RpcMessage *request, int timeout_ms, RpcReply *reply,
                Error *error) {
    Answer *answer = members_ask(&member, 1, method, request, timeout_ms);
    bool ok = answer->ok;
    if (!ok)
        *error = answer->error;
    if (reply) {
        *reply = answer->reply;
        answer->reply = (RpcReply){0};
    }
    answers_free(answer, 1);
    return ok;
}
