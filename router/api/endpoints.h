// Every path that the router serves, and who may call it.
#pragma once

#include "router/http.h"

// The context is the Gateway.
HttpHandler endpoints_handle;
