#include "engine/text/stop.h"

#include "common/memory.h"

typedef struct StopString {
    Text text;
    size_t matched;
    size_t *fallbacks; // [n] is the longest proper prefix that the first n bytes end with
} StopString;

static size_t extend(const StopString *string, size_t matched, char byte) {
    while (matched && string->text.bytes[matched] != byte)
        matched = string->fallbacks[matched];
    return matched + (string->text.bytes[matched] == byte);
}

void stop_filter_init(StopFilter *filter, const Text *strings, int count) {
    *filter = (StopFilter){.strings = memory_zeroed((size_t)count, sizeof(StopString)), .count = count, .met = -1};
    for (int i = 0; i < count; i++) {
        StopString *string = &filter->strings[i];
        string->text = strings[i];
        string->fallbacks = memory_zeroed(strings[i].length + 1, sizeof(size_t));
        for (size_t n = 1; n < strings[i].length; n++)
            string->fallbacks[n + 1] = extend(string, string->fallbacks[n], strings[i].bytes[n]);
    }
}

void stop_filter_free(StopFilter *filter) {
    for (int i = 0; i < filter->count; i++)
        free(filter->strings[i].fallbacks);
    free(filter->strings);
    buffer_free(&filter->held);
}

// Returns how many bytes, ending with this one, must be held back. Of two strings that end here, the longer is met.
static size_t advance(StopFilter *filter, char byte) {
    size_t longest = 0;
    for (int i = 0; i < filter->count; i++) {
        StopString *string = &filter->strings[i];
        if (!string->text.length)
            continue;
        string->matched = extend(string, string->matched, byte);
        longest = string->matched > longest ? string->matched : longest;
        if (string->matched == string->text.length &&
            (filter->met < 0 || string->matched > filter->strings[filter->met].matched))
            filter->met = i;
    }
    return filter->met < 0 ? longest : filter->strings[filter->met].matched;
}

Text stop_filter_feed(StopFilter *filter, Text text) {
    if (filter->met >= 0)
        return TEXT("");
    buffer_consume(&filter->held, filter->released);
    size_t at = 0, held = filter->held.size;
    while (at < text.length && filter->met < 0)
        held = advance(filter, text.bytes[at++]);
    text_append(&filter->held, text_before(text, at));
    filter->released = filter->held.size - held;
    return text_before(text_of_buffer(&filter->held), filter->released);
}

Text stop_filter_flush(StopFilter *filter) {
    if (filter->met >= 0)
        return TEXT("");
    Text rest = text_from(text_of_buffer(&filter->held), filter->released);
    filter->released = filter->held.size;
    for (int i = 0; i < filter->count; i++)
        filter->strings[i].matched = 0;
    return rest;
}
