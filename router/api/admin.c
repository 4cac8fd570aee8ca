#include "router/api/admin.h"

#include "common/log.h"
#include "common/version.h"

#include <openssl/crypto.h>

void admin_health(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault) {
    (void)call, (void)resource;
    const LinkList *links = fleet_links(gateway->fleet);
    bool is_ready = false;
    for (size_t i = 0; i < links->count; i++)
        is_ready |= link_is_ready(links->items[i]);
    if (gateway->is_stopping)
        fault_set(fault, FAULT_UNAVAILABLE, "The router is shutting down");
    else if (!is_ready)
        fault_set(fault, FAULT_UNAVAILABLE, "No node is ready");
    json_write(out, "{'status':'ok'}");
}

static void write_model(Buffer *out, Offer offer) {
    json_write(out, "{'id':%s,'object':'model','created':%l,'owned_by':'baton','max_model_len':%d}", offer.model->name,
               offer.model->first_seen_s, offer.context);
}

void admin_models(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault) {
    (void)call;
    OfferList offers = {0};
    fleet_list_offers(gateway->fleet, &offers);
    Offer offer;
    if (!resource) {
        json_write(out, "{'object':'list','data':[");
        for (size_t i = 0; i < offers.count; i++) {
            json_separate(out);
            write_model(out, offers.items[i]);
        }
        json_write(out, "]}");
    } else if (offers_choose(&offers, resource, &offer, fault)) {
        write_model(out, offer);
    }
    array_free(&offers);
}

void admin_metrics(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault) {
    (void)call, (void)resource, (void)fault;
    metrics_write(&gateway->metrics, gateway->fleet, gateway->tenants, out);
}

static void write_node(Buffer *out, const Link *link, const OfferList *offers) {
    bool is_offered = false;
    for (size_t i = 0; i < offers->count; i++)
        is_offered |= offers->items[i].model == link->model;
    const char *state = !link->is_up ? "down" : link->is_draining ? "draining" : is_offered ? "ready" : "unused";
    const char *trouble = !link->is_up ? link->trouble.message
                          : is_offered || link->is_draining
                              ? NULL
                              : "other nodes hold different weights under its model's name";
    json_write(out, "{'name':%s,'url':%s,'state':%s,'trouble':%s,'model':%s,'device':%s,'context':%d,'slots':%d,",
               link->name, link->url, state, trouble, link->model ? link->model->name : NULL, link->device,
               link->context, link->candidate.slots);
    json_write(out, "'running':%d,'waiting':%d,'blocks_used':%d,'blocks':%d,'figures':{", (int)link->load.running,
               (int)link->load.waiting, (int)link->load.blocks_used, (int)link->load.block_count);
    for (size_t i = 0; i < link->figures.count; i++) {
        double value = link->figures.items[i].value;
        json_separate(out);
        json_write(out, "%s:", link->figures.items[i].name);
        buffer_printf(out, "%.17g", isfinite(value) ? value : 0);
    }
    json_write(out, "}}");
}

static void write_tenant(Buffer *out, const Tenant *tenant) {
    json_write(out,
               "{'name':%s,'running':%d,'waiting':%d,'requests':%l,'prompt_tokens':%l,'cached_tokens':%l,"
               "'completion_tokens':%l}",
               tenant->name, tenant->running, tenant->waiting, tenant->requests, tenant->prompt_tokens,
               tenant->cached_tokens, tenant->completion_tokens);
}

void admin_status(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault) {
    (void)call, (void)resource, (void)fault;
    const Metrics *metrics = &gateway->metrics;
    json_write(out, "{'version':%s,'generated_tokens':%l,'failovers':%l,'tiers':{", BATON_VERSION,
               metrics->generated_tokens, metrics->failovers);
    for (int tier = 0; tier < METRIC_TIERS; tier++) {
        json_separate(out);
        json_write(out, "%s:{'requests':%l,'tokens':%l}", answer_tier_name(tier), metrics->hits[tier],
                   metrics->cached_tokens[tier]);
    }
    json_write(out, "},'nodes':[");
    const LinkList *links = fleet_links(gateway->fleet);
    OfferList offers = {0};
    fleet_list_offers(gateway->fleet, &offers);
    for (size_t i = 0; i < links->count; i++) {
        json_separate(out);
        write_node(out, links->items[i], &offers);
    }
    array_free(&offers);
    json_write(out, "],'stores':[");
    for (size_t i = 0; i < gateway->settings.stores.count; i++)
        json_write(out, i ? ",%s" : "%s", gateway->settings.stores.items[i]);
    json_write(out, "],'tenants':[");
    const Tenant *tenant;
    for (size_t i = 0; (tenant = tenants_at(gateway->tenants, i)); i++) {
        json_separate(out);
        write_tenant(out, tenant);
    }
    json_write(out, "]}");
}

static Link *find_node(const LinkList *links, const char *name, Fault *fault) {
    Link *found = NULL;
    for (size_t i = 0; i < links->count; i++) {
        Link *link = links->items[i];
        if (!link->is_up || (strcmp(link->name, name) != 0 && strcmp(link->url, name) != 0))
            continue;
        if (found)
            fault_set(fault, FAULT_INVALID, "Several nodes are named '%s'; give a URL instead", name);
        found = link;
    }
    if (!found)
        fault_set(fault, FAULT_NOT_FOUND, "No node named '%s' is up; `baton status` lists them", name);
    return fault->kind ? NULL : found;
}

void admin_drain(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault) {
    (void)resource;
    Field body = field_parse_body(http_body(call), fault);
    Link *link = find_node(fleet_links(gateway->fleet), field_name(field_need(&body, "node"), ""), fault);
    json_object_put(body.value);
    if (!link)
        return;
    log_info("draining node %s", link->name);
    link_drain(link);
    json_write(out, "{'name':%s,'url':%s}", link->name, link->url);
}

void admin_forget(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault) {
    (void)resource;
    Field body = field_parse_body(http_body(call), fault), key = field_get(&body, "key");
    const char *model = field_name(field_get(&body, "model"), NULL);
    uint8_t prefix[KEY_BYTES];
    Node__Forget message = NODE__FORGET__INIT;
    message.tenant = (char *)field_name(field_get(&body, "tenant"), NULL);
    message.idle_seconds = (uint64_t)field_integer(field_get(&body, "idle_seconds"), 0, INT32_MAX, 0);
    message.has_idle_seconds = message.idle_seconds > 0;
    message.has_key_prefix = key.value != NULL;
    message.key_prefix.data = prefix;
    if (key.value && !OPENSSL_hexstr2buf_ex(prefix, sizeof prefix, &message.key_prefix.len, field_name(key, ""), 0))
        field_fail(key, "must be the start of a key, in pairs of hexadecimal digits");
    int told = 0;
    const LinkList *links = fleet_links(gateway->fleet);
    for (size_t i = 0; i < links->count && !fault->kind; i++) {
        if (links->items[i]->is_up && (!model || strcmp(links->items[i]->model->name, model) == 0)) {
            link_forget(links->items[i], &message);
            told++;
        }
    }
    json_write(out, "{'nodes':%d}", told);
    json_object_put(body.value);
}

__asm__(".pushsection .rodata\nstatus_page: .incbin \"router/api/status.html\"\n.byte 0\n.popsection");
extern const char status_page[] __attribute__((visibility("hidden")));

// The page is the same for everybody. It asks /admin/status for its figures, with a key if one is needed.
void admin_page(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault) {
    (void)gateway, (void)resource, (void)fault;
    http_add_header(call, "Content-Security-Policy",
                    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
                    "frame-ancestors 'none'");
    buffer_append_string(out, status_page);
}
