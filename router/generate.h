// A stream as its node is told of it, and the checks on what the node says back.
#pragma once

#include "router/fleet.h"

// Sends the stream, with the tokens it has so far, to its link.
void generate_send(const Stream *stream);

bool generate_event_is_whole(const Stream *stream, const Node__Event *event);

// STOP or LENGTH if the stream has its last token already, and lacks only the node's word for it; else 0.
Node__Finish__Reason generate_finish_due(const Stream *stream);
