// What the URLs of daemons stand for.
#pragma once

#include "common/error.h"

enum { URL_BYTES = 320 };

typedef struct {
    char text[URL_BYTES];
} Url;

// Accepts tcp://HOST:PORT and ipc://PATH, and inproc://NAME for a server within this process.
bool address_check(const char *url, Error *error);

// Whether only this machine can reach a listener there.
bool address_is_private(const char *url);

// A URL for each address that the host has now (its IPv4 ones, if any), which is how a headless Service names its
// members; an ipc URL stands for itself. Blocks on DNS. Returns how many it wrote: 0 if the name is unknown.
int address_resolve(const char *url, Url *urls, int capacity);
