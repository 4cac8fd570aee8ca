#include "router/roster.h"

#include "common/log.h"
#include "proto/address.h"

enum { MAX_NODES = 4096, LOOKUP_INTERVAL_MS = 2000 };

struct Roster {
    const LinkOwner *owner;
    const StringList *urls;
    LinkList links;
    Pool *resolver;
    struct event *timer; // NULL once closing
    // The resolver's, until it posts.
    Url *found;
    int found_count;
    bool *was_unknown; // for each URL
};

static bool was_found(const Roster *roster, const Link *link) {
    for (int i = 0; i < roster->found_count; i++)
        if (strcmp(roster->found[i].text, link->url) == 0)
            return true;
    return false;
}

static void add_link(Roster *roster, const char *url) {
    for (size_t i = 0; i < roster->links.count; i++)
        if (strcmp(roster->links.items[i]->url, url) == 0)
            return;
    Error error;
    Link *link = link_open(roster->owner, url, &error);
    if (link)
        array_push(&roster->links, link);
    else
        log_warn("%s", error.message);
}

static void on_resolved(void *argument) {
    Roster *roster = argument;
    if (!roster->timer)
        return;
    // A node that still answers stays, since it may be draining, or DNS may be failing.
    for (size_t i = roster->links.count; i-- > 0;) {
        if (!roster->links.items[i]->is_up && !was_found(roster, roster->links.items[i])) {
            link_close(roster->links.items[i]);
            array_remove(&roster->links, i);
        }
    }
    for (int i = 0; i < roster->found_count; i++)
        add_link(roster, roster->found[i].text);
    loop_schedule(roster->timer, LOOKUP_INTERVAL_MS);
}

static void resolve(void *argument) {
    Roster *roster = argument;
    roster->found_count = 0;
    for (size_t i = 0; i < roster->urls->count; i++) {
        const char *url = roster->urls->items[i];
        int count = address_resolve(url, roster->found + roster->found_count, MAX_NODES - roster->found_count);
        if (!count && !roster->was_unknown[i])
            log_warn("the host of %s has no address yet", url);
        roster->was_unknown[i] = !count;
        roster->found_count += count;
    }
    loop_post(roster->owner->loop, on_resolved, roster);
}

static void on_timer(evutil_socket_t unused, short what, void *argument) {
    (void)unused, (void)what;
    Roster *roster = argument;
    pool_submit(roster->resolver, resolve, roster);
}

Roster *roster_open(const LinkOwner *owner, const StringList *urls, Error *error) {
    for (size_t i = 0; i < urls->count; i++)
        if (!address_check(urls->items[i], error))
            return NULL;
    Roster *roster = memory_alloc(1, sizeof *roster);
    *roster = (Roster){.owner = owner,
                       .urls = urls,
                       .resolver = pool_create("resolver", 1),
                       .timer = evtimer_new(loop_base(owner->loop), on_timer, roster),
                       .found = memory_alloc(MAX_NODES, sizeof(Url)),
                       .was_unknown = memory_zeroed(urls->count, sizeof(bool))};
    pool_submit(roster->resolver, resolve, roster);
    return roster;
}

void roster_close(Roster *roster) {
    event_free(roster->timer);
    roster->timer = NULL;
    for (size_t i = 0; i < roster->links.count; i++)
        link_close(roster->links.items[i]);
    pool_destroy(roster->resolver);
    pool_wait(roster->owner->workers);
    loop_run_posted(roster->owner->loop);
    array_free(&roster->links);
    free(roster->found);
    free(roster->was_unknown);
    free(roster);
}

const LinkList *roster_links(const Roster *roster) {
    return &roster->links;
}
