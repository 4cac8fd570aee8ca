#include "statestore/client/members.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/thread.h"

#include <stdio.h>
#include <sys/param.h>

enum { LOOK_MS = 25, RETRY_MS = 250, GREET_MS = 1000, RESOLVE_MS = 3000, FIRST_CONNECT_MS = 1000 };

// What the watcher alone knows of a member.
typedef struct {
    int source;            // the URL that it was resolved from
    int64_t down_since_ms; // 0 while it is up
    int64_t greet_at_ms;
} Watch;

struct Members {
    Url *urls;
    int url_count, connections;
    ClusterKey key_bytes;
    const ClusterKey *key;
    pthread_t watcher;
    pthread_mutex_t lock; // for the fields below, which only the watcher changes
    pthread_cond_t closing;
    bool is_closing;
    Roster all;
    int unresolved_count;
    Error trouble; // the latest reason why a store was down
    Watch watches[MAX_MEMBERS];
};

static bool is_among(const Url *url, const Url *urls, int count) {
    for (int i = 0; i < count; i++)
        if (strcmp(url->text, urls[i].text) == 0)
            return true;
    return false;
}

static void add_member(Members *members, const Url *url, int source) {
    for (int i = 0; i < members->all.count; i++)
        if (is_among(url, &members->all.members[i]->url, 1))
            return;
    Error error;
    Member member = {.url = *url};
    if (members->all.count == MAX_MEMBERS) {
        error_set(&error, ERROR_LIMIT, "there are already %d", MAX_MEMBERS);
    } else if ((member.control = rpc_client_open(&(RpcClientOptions){url->text, members->key}, &error))) {
        member.bulk = rpc_client_open(&(RpcClientOptions){url->text, members->key, members->connections}, &error);
    }
    if (!member.bulk) {
        log_warn("leaving out the store %s: %s", url->text, error.message);
        rpc_client_close(member.control);
        return;
    }
    pthread_mutex_lock(&members->lock);
    members->watches[members->all.count] = (Watch){source};
    roster_add(&members->all, memory_copy(&member, 1, sizeof member));
    pthread_mutex_unlock(&members->lock);
}

static void drop_member(Members *members, int index) {
    Roster dropped = {{members->all.members[index]}, 1};
    log_info("the store %s has left DNS", dropped.members[0]->url.text);
    pthread_mutex_lock(&members->lock);
    int last = --members->all.count;
    members->all.members[index] = members->all.members[last];
    members->watches[index] = members->watches[last];
    pthread_mutex_unlock(&members->lock);
    roster_release(&dropped);
}

// A name that stops resolving keeps its members: DNS may be all that is down.
static void follow_dns(Members *members, bool is_first) {
    Url *found = memory_alloc(MAX_MEMBERS, sizeof *found);
    int unresolved_count = 0;
    for (int source = 0; source < members->url_count; source++) {
        int count = address_resolve(members->urls[source].text, found, MAX_MEMBERS), kept = 0;
        for (int i = members->all.count - 1; i >= 0; i--) {
            if (members->watches[i].source != source)
                continue;
            if (count && !is_among(&members->all.members[i]->url, found, count))
                drop_member(members, i);
            kept++;
        }
        for (int i = 0; i < count; i++)
            add_member(members, &found[i], source);
        if (count || kept)
            continue;
        unresolved_count++;
        pthread_mutex_lock(&members->lock);
        error_set(&members->trouble, ERROR_UNAVAILABLE, "%s is unreachable: its host name is unknown",
                  members->urls[source].text);
        pthread_mutex_unlock(&members->lock);
        if (is_first)
            log_warn("store %s", members->trouble.message);
    }
    free(found);
    pthread_mutex_lock(&members->lock);
    members->unresolved_count = unresolved_count;
    pthread_mutex_unlock(&members->lock);
}

static bool lists_removal(const Store__Removals *list, uint64_t id) {
    for (size_t i = 0; i < list->n_removals; i++)
        if (list->removals[i]->id == id)
            return true;
    return false;
}

// Tells member `index` of each removal that another has and it lacks.
static bool catch_up(Member *member, const Answer *lists, int count, int index, Error *error) {
    if (!lists[index].reply.header) {
        *error = lists[index].error;
        return false;
    }
    for (int other = 0; other < count; other++) {
        const Store__Removals *list = lists[other].reply.header;
        for (size_t i = 0; list && i < list->n_removals; i++) {
            Store__Remove remove = STORE__REMOVE__INIT;
            remove.removal = list->removals[i];
            remove.has_is_late = remove.is_late = true;
            bool is_known = lists_removal(lists[index].reply.header, remove.removal->id);
            for (int earlier = 0; earlier < other && !is_known; earlier++)
                is_known =
                    lists[earlier].reply.header && lists_removal(lists[earlier].reply.header, remove.removal->id);
            if (!is_known &&
                !member_ask(member, &store_remove_method, &(RpcMessage){&remove}, LOOKUP_TIMEOUT_MS, NULL, error))
                return false;
        }
    }
    return true;
}

static bool removals_differ(const Answer *hellos, int count) {
    const Store__Hello *first = NULL;
    for (int i = 0; i < count; i++) {
        const Store__Hello *hello = hellos[i].reply.header;
        if (first && hello && hello->removals != first->removals)
            return true;
        first = first ? first : hello;
    }
    return false;
}

static void mark_down(Members *members, int index, const Error *error) {
    Member *member = members->all.members[index];
    Watch *watch = &members->watches[index];
    member->is_up = false;
    int64_t now_ms = clock_now_ms();
    if (!watch->down_since_ms) {
        log_warn("cannot use a store, and will keep trying: %s", error->message);
        watch->down_since_ms = now_ms;
    }
    // The pauses start short, since a store that is shutting down may be back at once.
    int64_t pause_ms = MIN(now_ms - watch->down_since_ms, RETRY_MS);
    watch->greet_at_ms = rpc_client_connected(member->control) ? now_ms + pause_ms : 0;
    pthread_mutex_lock(&members->lock);
    members->trouble = *error;
    pthread_mutex_unlock(&members->lock);
}

static void greet(Members *members) {
    Member **all = members->all.members;
    int count = members->all.count;
    int64_t start_ms = clock_now_ms();
    Answer *hellos = members_ask(all, count, &store_hello_method, NULL, LOOKUP_TIMEOUT_MS);
    // A frozen peer keeps its connections open but cannot accept new ones, so after this nobody waits for it.
    for (int i = 0; i < count && clock_now_ms() - start_ms >= LOOKUP_TIMEOUT_MS - 1; i++)
        if (!hellos[i].ok) {
            rpc_client_reconnect(all[i]->control);
            rpc_client_reconnect(all[i]->bulk);
        }
    // A hello may have waited for its store to restart, so that the others' are from before a removal.
    bool is_in_doubt = clock_now_ms() - start_ms >= LOOK_MS;
    for (int i = 0; i < count; i++)
        is_in_doubt = is_in_doubt || (hellos[i].ok && !all[i]->is_up);
    Answer *lists = is_in_doubt || removals_differ(hellos, count)
                        ? members_ask(all, count, &store_removals_method, NULL, LOOKUP_TIMEOUT_MS)
                        : NULL;
    for (int i = 0; i < count; i++) {
        const Store__Hello *hello = hellos[i].reply.header;
        if (!hello || (lists && !catch_up(all[i], lists, count, i, &hellos[i].error))) {
            mark_down(members, i, &hellos[i].error);
            continue;
        }
        all[i]->id = hello->id;
        all[i]->capacity = hello->capacity;
        all[i]->is_up = true;
        if (members->watches[i].down_since_ms)
            log_info("the store %s is reachable", all[i]->url.text);
        members->watches[i] = (Watch){members->watches[i].source};
    }
    answers_free(lists, lists ? count : 0);
    answers_free(hellos, count);
}

// Notes who has gone, and returns whether someone is back.
static bool check_connections(Members *members) {
    bool found = false;
    for (int i = 0; i < members->all.count; i++) {
        Member *member = members->all.members[i];
        if (rpc_client_connected(member->control)) {
            found = found || (!member->is_up && clock_now_ms() >= members->watches[i].greet_at_ms);
            continue;
        }
        member->is_up = false;
        // Calls that were not yet sent would wait for a new connection until their deadlines.
        rpc_client_cancel(member->control);
        rpc_client_cancel(member->bulk);
    }
    return found;
}

static bool sleep_unless_closing(Members *members) {
    struct timespec until = clock_timespec(clock_now_ms() + LOOK_MS);
    pthread_mutex_lock(&members->lock);
    if (!members->is_closing)
        pthread_cond_clockwait(&members->closing, &members->lock, CLOCK_MONOTONIC, &until);
    bool slept = !members->is_closing;
    pthread_mutex_unlock(&members->lock);
    return slept;
}

static void *watch_members(void *argument) {
    Members *members = argument;
    for (int64_t resolved_ms = clock_now_ms(), greeted_ms = resolved_ms; sleep_unless_closing(members);) {
        if (clock_now_ms() >= resolved_ms + RESOLVE_MS) {
            follow_dns(members, false);
            resolved_ms = clock_now_ms();
        }
        if (check_connections(members) || clock_now_ms() >= greeted_ms + GREET_MS) {
            greet(members);
            greeted_ms = clock_now_ms();
        }
    }
    return NULL;
}

Members *members_open(const char *const *urls, int url_count, const ClusterKey *key, int connections, Error *error) {
    for (int i = 0; i < url_count; i++)
        if (!address_check(urls[i], error))
            return NULL;
    Members *members = memory_alloc(1, sizeof *members);
    *members = (Members){.urls = memory_alloc((size_t)url_count, sizeof(Url)),
                         .url_count = url_count,
                         .connections = connections,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .closing = PTHREAD_COND_INITIALIZER};
    error_set(&members->trouble, ERROR_UNAVAILABLE, "%s is unreachable", url_count ? urls[0] : "the store");
    for (int i = 0; i < url_count; i++)
        (void)snprintf(members->urls[i].text, URL_BYTES, "%s", urls[i]);
    if (key) {
        members->key_bytes = *key;
        members->key = &members->key_bytes;
    }
    follow_dns(members, true);
    int64_t deadline_ms = clock_now_ms() + FIRST_CONNECT_MS;
    for (int i = 0; i < members->all.count; i++)
        while (!rpc_client_connected(members->all.members[i]->control) && clock_now_ms() < deadline_ms)
            clock_sleep_ms(1);
    greet(members);
    members->watcher = thread_start("store-watch", watch_members, members);
    return members;
}

void members_close(Members *members) {
    if (!members)
        return;
    pthread_mutex_lock(&members->lock);
    members->is_closing = true;
    pthread_cond_signal(&members->closing);
    pthread_mutex_unlock(&members->lock);
    pthread_join(members->watcher, NULL);
    roster_release(&members->all);
    free(members->urls);
    free(members);
}

bool members_roster(Members *members, Roster *roster, Error *error) {
    pthread_mutex_lock(&members->lock);
    roster->count = 0;
    roster->down_count = members->unresolved_count;
    for (int i = 0; i < members->all.count; i++) {
        Member *member = members->all.members[i];
        bool is_alias = false; // one store may have several addresses
        for (int j = 0; j < roster->count; j++)
            is_alias = is_alias || roster->members[j]->id == member->id;
        if (is_alias)
            continue;
        if (member->is_up)
            roster_add(roster, member);
        else
            roster->down_count++;
    }
    if (!roster->count)
        error_set(error, ERROR_UNAVAILABLE, "no store can be reached: %s", members->trouble.message);
    pthread_mutex_unlock(&members->lock);
    return roster->count > 0;
}
