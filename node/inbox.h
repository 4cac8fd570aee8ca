// The only way to the scheduler's thread. Any thread may post.
#pragma once

#include "node/request.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    enum { MAIL_REQUEST, MAIL_CANCEL, MAIL_EPOCH_ENDED, MAIL_JOB_DONE, MAIL_FORGET, MAIL_DRAIN } kind;
    Request *request;
    uint64_t epoch, id;
    Job *job;
    struct RpcCall *call; // a Forget, to be answered once it is done
} Mail;

typedef ARRAY(Mail) Mails;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_arrived;
    Mails mails;
    atomic_bool has_mail;
} Inbox;

#define INBOX_EMPTY ((Inbox){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER})

void inbox_post(Inbox *inbox, Mail mail);
// Replaces the contents of `mails` with what has come, in order.
void inbox_take(Inbox *inbox, Mails *mails);
// Returns when there is mail, or after the timeout.
void inbox_wait(Inbox *inbox, int timeout_ms);
void inbox_free(Inbox *inbox);
