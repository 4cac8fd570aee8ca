// The node's side of node.proto: it turns calls into mail for the scheduler, and keeps each router's events until the
// router has them. Any thread may call it, unless noted.
#pragma once

#include "node/inbox.h"
#include "node/messages.h"
#include "proto/rpc.h"

typedef struct Service Service;

typedef struct {
    const char *url;
    const ClusterKey *key;
    const Description *description; // must outlive the service
    RequestLimits limits;
    Inbox *inbox;
    Load load;
} ServiceOptions;

Service *service_open(const ServiceOptions *options, Error *error);
const char *service_url(const Service *service);
void service_close(Service *service);

// The scheduler's thread only. What is reported leaves with the next publish, in one message for each router.
Reporter service_report;
void service_publish(Service *service, const Load *load);

// Answers the polls that are due, and ends the epochs of routers that have gone. Call it every few tens of ms.
void service_tick(Service *service);
// Refuses requests from now on, and then tells the scheduler to drain.
void service_drain(Service *service);
// Whether a router has yet to confirm some event.
bool service_has_events(Service *service);
