#include "cli/cache.h"

const char *cache_store_name(const Cache *cache, const Member *member) {
    return cache->settings->directory ? cache->settings->directory : member->url.text;
}

KeyText cache_key_text(ProtobufCBinaryData key, int digits) {
    KeyText result = {"?"};
    if (field_key(key))
        key_format(field_key(key), result.text)[digits] = 0;
    return result;
}

const char *cache_tenant_text(const char *tenant) {
    return *tenant ? tenant : "-";
}
