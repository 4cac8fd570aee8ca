// Who is asking. With a key file, the key names the tenant; without one, everybody is the tenant "".
// Belongs to the loop's thread. A Tenant lasts as long as the Tenants, and any thread may read its name.
#pragma once

#include "common/error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct Tenants Tenants;

typedef struct {
    char *name;
    bool is_admin;
    int waiting, running; // its replies that have no node yet, and those that have
    int64_t requests, prompt_tokens, cached_tokens, completion_tokens;
} Tenant;

// `path` is the key file, or NULL. It must outlive the result.
Tenants *tenants_open(const char *path, Error *error);
void tenants_close(Tenants *tenants);
// Reads the file again. On failure the old keys stay.
bool tenants_reload(Tenants *tenants, Error *error);

// NULL when a key is needed and this one, which may be NULL, is not known.
Tenant *tenants_find(const Tenants *tenants, const char *key);

// All that ever had a key. NULL past the last.
const Tenant *tenants_at(const Tenants *tenants, size_t index);
