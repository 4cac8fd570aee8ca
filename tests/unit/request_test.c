#include "common/array.h"
#include "engine/text/json.h"
#include "router/id_array.h"
#include "router/json.h"
#include "tests/unit/check.h"
#include "tests/unit/request_probe.h"
#include "tests/unit/text_rig.h"

#include <glob.h>

typedef ARRAY(json_object *) JsonList;

static void list_containers(json_object *value, JsonList *containers, JsonList *values) {
    array_push(values, json_object_get(value));
    if (json_object_is_type(value, json_type_object) && json_object_object_length(value)) {
        array_push(containers, value);
        json_object_object_foreach(value, key, member) {
            (void)key;
            list_containers(member, containers, values);
        }
    } else if (json_object_is_type(value, json_type_array) && json_object_array_length(value)) {
        array_push(containers, value);
        for (size_t i = 0; i < json_object_array_length(value); i++)
            list_containers(json_object_array_get_idx(value, i), containers, values);
    }
}

// Replaces one value, anywhere, by an awkward one or by a copy of another.
static void mutate(json_object *root, uint64_t *seed) {
    static const char *const awkward[] = {"null", "true", "-1", "0",      "1e30",        "4294967296",
                                          "\"\"", "[]",   "{}", "[null]", "\"\\u0000\"", "\"none\""};
    JsonList containers = {0}, values = {0};
    list_containers(root, &containers, &values);
    CHECK(containers.count && values.count);
    json_object *container = containers.items[check_random(seed) % containers.count];
    json_object *other = values.items[check_random(seed) % values.count];
    json_object *value = json_tokener_parse(check_random(seed) % 2 ? awkward[check_random(seed) % COUNT_OF(awkward)]
                                                                   : json_object_to_json_string(other));
    if (json_object_is_type(container, json_type_array)) {
        json_object_array_put_idx(container, check_random(seed) % json_object_array_length(container), value);
    } else {
        struct lh_entry *entry = lh_table_head(json_object_get_object(container));
        for (uint64_t skipped = check_random(seed) % (uint64_t)json_object_object_length(container); skipped--;)
            entry = lh_entry_next(entry);
        json_object_object_add(container, lh_entry_k(entry), value);
    }
    for (size_t i = 0; i < values.count; i++)
        json_object_put(values.items[i]);
    array_free(&values);
    array_free(&containers);
}

TEST(any_request_gets_valid_json_back) {
    glob_t samples;
    CHECK_EQUAL(glob("tests/fuzz/requests/*.json", 0, NULL, &samples), 0);
    for (size_t sample = 0; sample < samples.gl_pathc; sample++) {
        for (uint64_t round = 0; round < 600; round++) {
            uint64_t seed = round;
            json_object *body = json_object_from_file(samples.gl_pathv[sample]);
            for (uint64_t i = 0; i < round % 3; i++)
                mutate(body, &seed);
            const char *text = json_object_to_json_string(body);
            if (request_probe(text_of_string(text), check_random(&seed)) < (round % 3 ? 0 : 1))
                FAIL("round %d: %s", (int)round, text);
            json_object_put(body);
        }
    }
    globfree(&samples);
}

TEST(written_text_is_escaped_and_repaired) {
    Buffer out = {0};
    json_write(&out, "[%t,%s,%f,%f]", TEXT("'\"\\\n\0é\xE2\x80\xA8\xED\xA0!"), NULL, (double)0.1F, 1 / 0.0);
    CHECK_STRING(out.data, "[\"'\\\"\\\\\\n\\u0000é\\u2028\\ufffd\\ufffd!\",null,0.100000001,null]");
    json_object *echoed = json_tokener_parse("[\"\\n\xE2\x80\xA8\xED\xA0\x80\"]");
    buffer_truncate(&out, 0);
    json_write(&out, "%j", echoed);
    CHECK_STRING(out.data, "[\"\\n\\u2028\\ufffd\\ufffd\\ufffd\"]");
    json_object_put(echoed);
    buffer_free(&out);
}

TEST(an_array_of_ids_reads_as_json_c_reads_it_or_is_left_to_it) {
    static const char *const openings[] = {"{\"prompt\":[1", "{\"a\":{\"prompt\":[2", "{\"\\\"prompt\" : [ 3",
                                           "{\"prompt\":[7],\"prompt\":[4"};
    static const char *const items[] = {",0", ", 12", ",\n248319 ", ",5", ",6",          "9",
                                        ",",  ",01",  ",-1",        ".0", ",9999999999", " 3"};
    static const char *const endings[] = {"]}", "] ,\"n\":1}", "]},\"prompt\":[]}", "],\"\\u0070rompt\":[5]}", "]5}",
                                          "]"};
    int lifted = 0;
    for (uint64_t round = 0, seed = 1; round < 3000; round++) {
        Buffer text = {0};
        buffer_append_string(&text, openings[check_random(&seed) % COUNT_OF(openings)]);
        append_random_pieces(&text, items, COUNT_OF(items), 3, &seed);
        buffer_append_string(&text, endings[check_random(&seed) % COUNT_OF(endings)]);
        json_object *fast = id_array_parse(text_of_buffer(&text), "prompt");
        json_object *slow = json_parse_object(text_of_buffer(&text), &(Error){0});
        const TokenList *ids = id_array_tokens(json_member(fast, "prompt"));
        for (int i = 0; ids && i < ids->count; i++)
            json_object_array_add(json_member(fast, "prompt"), json_object_new_int(ids->ids[i]));
        if (fast && !json_object_equal(fast, slow))
            FAIL("%s", text.data);
        lifted += fast != NULL;
        json_object_put(fast);
        json_object_put(slow);
        buffer_free(&text);
    }
    CHECK(lifted > 100);
}
