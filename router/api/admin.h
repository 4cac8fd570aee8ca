// The endpoints that speak of the fleet, not to a model. They are answered on the loop, at once.
#pragma once

#include "router/gateway.h"
#include "router/http.h"

// Appends the reply's body, or sets the fault. `resource` is the end of the path, where the endpoint has one.
typedef void AdminHandler(Gateway *gateway, HttpCall *call, const char *resource, Buffer *out, Fault *fault);

AdminHandler admin_health, admin_models, admin_metrics, admin_status, admin_page, admin_drain, admin_forget;
