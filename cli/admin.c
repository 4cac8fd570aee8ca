#include "cli/admin.h"

const Option admin_options[] = {
    {"url", OPTION_STRING, OPTION_FIELD(AdminAddress, url), "URL", "a router", .preset = "http://127.0.0.1:8080"},
    {"api-key", OPTION_STRING, OPTION_FIELD(AdminAddress, api_key), "KEY",
     "of the tenant admin, if the router has keys; BATON_API_KEY keeps it out of `ps`"},
    {0},
};

json_object *admin_call(const AdminAddress *address, const char *path, json_object *body, Error *error) {
    char *url = http_endpoint(address->url, path);
    HttpRequest request = {
        .url = url, .body = body ? json_object_to_json_string(body) : NULL, .bearer = address->api_key};
    json_object *reply = http_json(&request, error);
    free(url);
    return reply;
}
