// For the commands that manage a fleet through one of its routers.
#pragma once

#include "cli/http.h"
#include "common/options.h"

typedef struct {
    const char *url, *api_key;
} AdminAddress;

extern const Option admin_options[];

// A GET, or a POST of `body` if that is not NULL. The caller releases the result.
json_object *admin_call(const AdminAddress *address, const char *path, json_object *body, Error *error);
