// The calls of node.proto, for both ends.
#pragma once

#include "proto/node.pb-c.h"
#include "proto/rpc.h"

extern const RpcMethod node_describe_method, node_generate_method, node_cancel_method, node_poll_method,
    node_drain_method, node_forget_method;
