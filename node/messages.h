// What a node tells its routers, as the structs of node.proto.
#pragma once

#include "node/scheduler.h"

// With its vocabulary and sampling defaults; it points into the model. The caller sets the epoch.
typedef struct {
    Node__Description message;
    Node__Sampling sampling;
    Node__Vocabulary vocabulary;
    Key fingerprint, vocabulary_digest;
} Description;

void description_init(Description *description, const char *name, const Model *model, const Engine *engine,
                      const KeyModel *key_model);
void description_free(Description *description);

// A request's new tokens, and its end if `is_end`, in one allocation for free().
Node__Event *event_create(const Request *request, bool is_end, double now);

enum { FIGURE_COUNT = 16 };

// Plain data: message.figures is left empty.
typedef struct {
    Node__Load message;
    Node__Figure figures[FIGURE_COUNT];
} Load;

Load load_of(const Scheduler *scheduler);
