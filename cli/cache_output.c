#include "cli/cache.h"
#include "common/clock.h"

#include <unistd.h>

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

void cache_progress(const char *what, uint64_t done, uint64_t total) {
    enum { QUIET_MS = 1000, TERMINAL_MS = 200, LOG_MS = 5000 };
    static int64_t next_ms;
    static bool has_shown;
    bool is_terminal = isatty(STDERR_FILENO), is_last = done >= total;
    if (!next_ms)
        next_ms = clock_now_ms() + QUIET_MS;
    if (is_last ? !has_shown : clock_now_ms() < next_ms)
        return;
    fprintf(stderr, "%s: %llu of %llu%c", what, (unsigned long long)done, (unsigned long long)total,
            is_terminal && !is_last ? '\r' : '\n');
    has_shown = !is_last;
    next_ms = clock_now_ms() + (is_terminal ? TERMINAL_MS : LOG_MS);
}
