#include "proto/node_methods.h"

const RpcMethod node_describe_method = {NODE__METHOD__DESCRIBE, &node__describe__descriptor,
                                        &node__description__descriptor};
const RpcMethod node_generate_method = {NODE__METHOD__GENERATE, &node__generate__descriptor, &node__done__descriptor};
const RpcMethod node_cancel_method = {NODE__METHOD__CANCEL, &node__cancel__descriptor, &node__done__descriptor};
const RpcMethod node_poll_method = {NODE__METHOD__POLL, &node__poll__descriptor, &node__events__descriptor};
const RpcMethod node_drain_method = {NODE__METHOD__DRAIN, &node__drain__descriptor, &node__done__descriptor};
const RpcMethod node_forget_method = {NODE__METHOD__FORGET, &node__forget__descriptor, &node__done__descriptor};
