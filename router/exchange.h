// The life of one request: a worker reads and tokenises it, the fleet generates, and the protocol writes the reply as
// the tokens come. Belongs to the loop's thread.
#pragma once

#include "router/gateway.h"
#include "router/http.h"
#include "router/protocol.h"

typedef struct {
    const char *name; // for the log
    const Protocol *protocol;
    FaultWriter *write_fault;
    Tenant *tenant;
    const char *resource; // see Request; copied
} ExchangeOptions;

// Sees the call through to its end.
void exchange_start(Gateway *gateway, HttpCall *call, const ExchangeOptions *options);

// Fails every exchange; those that a worker holds, when it lets go.
void exchange_fail_all(Gateway *gateway, const Fault *fault);

// Ends a call that has sent nothing yet.
void exchange_refuse(HttpCall *call, FaultWriter *write_fault, const Fault *fault);
