// The limits on one request. docs/api.md states them.
#pragma once

enum {
    MAX_BODY_BYTES = 32 << 20,
    MAX_HEADER_BYTES = 64 << 10,
    MAX_JSON_DEPTH = 128,
    MAX_JSON_CONTAINERS = 250000, // json-c spends near a kilobyte on an object, however small
    MAX_JSON_VALUES = 2000000,
    MAX_MESSAGES = 50000,
    MAX_TOOLS = 1024,
    MAX_CONSTRAINT_BYTES = 1 << 20, // the schemas of structured output, with the tools that may be called
    MAX_CHOICES = 128,              // prompts times n
    MAX_STOP_STRINGS = 64,
    MAX_STOP_BYTES = 1024,
    MAX_BIASES = 4096,
    MAX_NAME_BYTES = 256, // of a model, a tool, a cache salt or a cache key
};
