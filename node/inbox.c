#include "node/inbox.h"

#include "common/clock.h"

void inbox_post(Inbox *inbox, Mail mail) {
    pthread_mutex_lock(&inbox->lock);
    array_push(&inbox->mails, mail);
    inbox->has_mail = true;
    pthread_cond_signal(&inbox->has_arrived);
    pthread_mutex_unlock(&inbox->lock);
}

void inbox_take(Inbox *inbox, Mails *mails) {
    mails->count = 0;
    if (!inbox->has_mail)
        return;
    pthread_mutex_lock(&inbox->lock);
    Mails taken = inbox->mails;
    inbox->mails = *mails;
    *mails = taken;
    inbox->has_mail = false;
    pthread_mutex_unlock(&inbox->lock);
}

void inbox_wait(Inbox *inbox, int timeout_ms) {
    struct timespec deadline = clock_timespec(clock_now_ms() + timeout_ms);
    pthread_mutex_lock(&inbox->lock);
    if (!inbox->has_mail)
        pthread_cond_clockwait(&inbox->has_arrived, &inbox->lock, CLOCK_MONOTONIC, &deadline);
    pthread_mutex_unlock(&inbox->lock);
}

void inbox_free(Inbox *inbox) {
    array_free(&inbox->mails);
}
