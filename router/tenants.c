#include "router/tenants.h"

#include "common/array.h"
#include "common/text_file.h"

#include <openssl/sha.h>

enum { MAX_FILE_BYTES = 16 << 20, MAX_TENANT_BYTES = 64 };

// Keys are compared by digest, so that the time a search takes says nothing about them.
typedef struct {
    uint8_t digest[SHA256_DIGEST_LENGTH];
    Tenant *tenant;
    int line;
} Credential;

typedef ARRAY(Credential) CredentialList;

struct Tenants {
    const char *path;
    ARRAY(Tenant *) all;
    CredentialList credentials; // sorted
};

static Credential credential_for(const char *key) {
    Credential credential = {0};
    SHA256((const uint8_t *)key, strlen(key), credential.digest);
    return credential;
}

static int compare_credentials(const void *a, const void *b) {
    return memcmp(((const Credential *)a)->digest, ((const Credential *)b)->digest, SHA256_DIGEST_LENGTH);
}

static Tenant *tenant_named(Tenants *tenants, const char *name) {
    for (size_t i = 0; i < tenants->all.count; i++)
        if (strcmp(tenants->all.items[i]->name, name) == 0)
            return tenants->all.items[i];
    Tenant tenant = {.name = string_copy(name), .is_admin = !tenants->path || strcmp(name, "admin") == 0};
    array_push(&tenants->all, memory_copy(&tenant, 1, sizeof tenant));
    return tenants->all.items[tenants->all.count - 1];
}

static bool is_visible_ascii(const char *text) {
    while (*text > ' ' && *text < 0x7F)
        text++;
    return !*text;
}

// Messages give the line's number and never its text, which holds a key.
static bool read_line(Tenants *tenants, char *line, int number, CredentialList *credentials, Error *error) {
    char *rest, *name = strtok_r(line, " \t", &rest);
    if (!name || *name == '#')
        return true;
    char *key = strtok_r(NULL, " \t", &rest), *extra = strtok_r(NULL, " \t", &rest);
    if (!key || *key == '#' || (extra && *extra != '#'))
        return error_set(error, ERROR_INVALID, "line %d is not a TENANT KEY pair with a space between", number);
    if (strlen(name) > MAX_TENANT_BYTES)
        return error_set(error, ERROR_INVALID, "line %d: a tenant has at most %d bytes", number, MAX_TENANT_BYTES);
    if (!is_visible_ascii(key) || strchr("\"'", *key) || strchr("\"'", *name))
        return error_set(error, ERROR_INVALID, "line %d: write no quotes, and keys in plain ASCII", number);
    Credential credential = credential_for(key);
    credential.tenant = tenant_named(tenants, name);
    credential.line = number;
    array_push(credentials, credential);
    return true;
}

static bool read_credentials(Tenants *tenants, char *text, CredentialList *credentials, Error *error) {
    for (int number = 1; text; number++)
        if (!read_line(tenants, strsep(&text, "\n"), number, credentials, error))
            return false;
    if (!credentials->count)
        return error_set(error, ERROR_INVALID, "it has no keys; write one TENANT KEY pair a line");
    qsort(credentials->items, credentials->count, sizeof(Credential), compare_credentials);
    for (const Credential *next = credentials->items + 1; next < credentials->items + credentials->count; next++)
        if (compare_credentials(next - 1, next) == 0 && next[-1].tenant != next->tenant)
            return error_set(error, ERROR_INVALID, "lines %d and %d give one key to two tenants", next[-1].line,
                             next->line);
    return true;
}

bool tenants_reload(Tenants *tenants, Error *error) {
    if (!tenants->path)
        return true;
    Buffer text = {0};
    if (!text_file_read(tenants->path, MAX_FILE_BYTES, &text, error))
        return false;
    CredentialList credentials = {0};
    bool read = read_credentials(tenants, text.data, &credentials, error);
    buffer_free(&text);
    if (!read) {
        array_free(&credentials);
        return error_wrap(error, "API key file %s", tenants->path);
    }
    array_free(&tenants->credentials);
    tenants->credentials = credentials;
    return true;
}

Tenants *tenants_open(const char *path, Error *error) {
    Tenants *tenants = memory_zeroed(1, sizeof *tenants);
    tenants->path = path;
    if (!path)
        tenant_named(tenants, "");
    if (tenants_reload(tenants, error))
        return tenants;
    tenants_close(tenants);
    return NULL;
}

void tenants_close(Tenants *tenants) {
    for (size_t i = 0; i < tenants->all.count; i++) {
        free(tenants->all.items[i]->name);
        free(tenants->all.items[i]);
    }
    array_free(&tenants->all);
    array_free(&tenants->credentials);
    free(tenants);
}

Tenant *tenants_find(const Tenants *tenants, const char *key) {
    if (!tenants->path)
        return tenants->all.items[0];
    Credential wanted = credential_for(key ? key : "");
    const Credential *found =
        bsearch(&wanted, tenants->credentials.items, tenants->credentials.count, sizeof wanted, compare_credentials);
    return found ? found->tenant : NULL;
}

const Tenant *tenants_at(const Tenants *tenants, size_t index) {
    return index < tenants->all.count ? tenants->all.items[index] : NULL;
}
