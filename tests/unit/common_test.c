#include <math.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <utf8proc.h>

#include "common/array.h"
#include "common/files.h"
#include "common/machine.h"
#include "common/signals.h"
#include "common/table.h"
#include "common/text_file.h"
#include "common/units.h"
#include "tests/unit/check.h"

TEST(an_array_keeps_its_order) {
    ARRAY(int) numbers = {0};
    array_push(&numbers, 0);
    for (int i = 1; i < 100; i++)
        array_push(&numbers, numbers.items[i - 1] + 1);
    array_append(&numbers, ((int[]){100, 101}), 2);
    array_remove(&numbers, 0);
    CHECK_EQUAL(numbers.count, 101);
    for (size_t i = 0; i < numbers.count; i++)
        CHECK_EQUAL(numbers.items[i], i + 1);
    array_free(&numbers);
}

TEST(escaped_text_is_one_line_of_utf8) {
    Buffer escaped = {0};
    static const char sample[] = "é\n\033[2J\xc2\x9b\xff";
    buffer_append_escaped(&escaped, sample, sizeof sample);
    CHECK_STRING(escaped.data, "é\\n\\x1b[2J\\xc2\\x9b\\xff\\x00");
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        uint64_t bytes = check_random(&seed);
        buffer_truncate(&escaped, 0);
        buffer_append_escaped(&escaped, (const char *)&bytes, sizeof bytes);
        for (size_t at = 0; at < escaped.size;) {
            int32_t character = 0;
            ptrdiff_t length = utf8proc_iterate((uint8_t *)escaped.data + at, escaped.size - at, &character);
            CHECK(length > 0 && character >= ' ' && (character < 0x7f || character > 0x9f));
            at += (size_t)length;
        }
    }
    buffer_free(&escaped);
}

TEST(sizes_and_durations_are_read_as_they_are_shown) {
    int64_t value = 0;
    CHECK_STRING(units_size(1536).text, "1.5 KiB");
    CHECK(units_parse_size("1.5 KiB", &value) && value == 1536);
    CHECK(units_parse_size("2gb", &value) && value == INT64_C(2) << 30);
    CHECK_STRING(units_duration(90000).text, "1.5 m");
    CHECK(units_parse_duration("1.5 m", &value) && value == 90000);
    CHECK(units_parse_duration("2", &value) && value == 2000);
    static const char *const wrong[] = {"", "K", "1e3", "0x10", "1,5G", "1GG", "inf", "0.5", "1.2.3"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        CHECK(!units_parse_size(wrong[i], &value));
}

static void check_table(TableStyle style, const char *expected) {
    Table *table = table_create("name|>size");
    table_cell(table, "café\n");
    table_cell(table, "%d", 7);
    char text[128] = "";
    FILE *stream = fmemopen(text, sizeof text, "w");
    table_print(table, style, stream);
    fclose(stream);
    table_destroy(table);
    CHECK_STRING(text, expected);
}

TEST(tables_line_up) {
    check_table(TABLE_PLAIN, "name    size\ncafé\\n     7\n");
    check_table(TABLE_MARKDOWN, "| name   | size |\n|--------|-----:|\n| café\\n |    7 |\n");
}

static void check_reads_as(const void *bytes, size_t size, const char *expected) {
    Buffer text = {0};
    Error error;
    CHECK_OK(text_file_read(check_temporary_file("text", bytes, size), 100, &text, &error), error);
    CHECK_STRING(buffer_string(&text), expected);
    buffer_free(&text);
}

TEST(text_files_read_alike_however_they_were_saved) {
    static const char marked[] = "\xef\xbb\xbfé\r\n😀\r\n", old_mac[] = "é\r😀\r";
    static const uint8_t little[] = {0xff, 0xfe, 0xe9, 0, '\r', 0, '\n', 0, 0x3d, 0xd8, 0, 0xde, '\n', 0};
    static const uint8_t big[] = {0xfe, 0xff, 0, 0xe9, 0, '\n', 0xd8, 0x3d, 0xde, 0, 0, '\n'};
    check_reads_as(marked, strlen(marked), "é\n😀\n");
    check_reads_as(old_mac, strlen(old_mac), "é\n😀\n");
    check_reads_as(little, sizeof little, "é\n😀\n");
    check_reads_as(big, sizeof big, "é\n😀\n");
    check_reads_as("", 0, "");
}

TEST(a_file_that_is_not_text_is_refused) {
    Buffer text = {0};
    Error error;
    const char *path = check_temporary_file("latin1", "a\ncaf\xe9\n", 7);
    CHECK_FAILS(text_file_read(path, 100, &text, &error), error, "latin1: line 2 is not UTF-8");
    CHECK_FAILS(text_file_read(path, 6, &text, &error), error, "larger than 6 B");
    CHECK_FAILS(text_file_read("tests", 100, &text, &error), error, "tests: Is a directory");
    CHECK(!text.data);
}

TEST(a_control_group_has_the_least_limit_of_those_above_it) {
    Error error;
    const char *inner = check_temporary_path("pod/container");
    CHECK_OK(files_make_folders(inner, 0700, &error), error);
    check_temporary_file("pod/container/cpu.max", "max 100000\n", 11);
    check_temporary_file("pod/container/memory.max", "4096\n", 5);
    check_temporary_file("pod/memory.max", "max\n", 4);
    CHECK(isinf(machine_group_limit(inner, "cpu.max")));
    check_temporary_file("pod/cpu.max", "250000 100000\n", 14);
    check_temporary_file("cpu.max", "800000 100000\n", 14);
    CHECK_NEAR(machine_group_limit(inner, "cpu.max"), 2.5, 0);
    CHECK_NEAR(machine_group_limit(inner, "memory.max"), 4096, 0);
}

TEST(readiness_reaches_an_abstract_socket) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "@baton-test-%d", getpid());
    setenv("NOTIFY_SOCKET", address.sun_path, true);
    socklen_t size = (socklen_t)SUN_LEN(&address);
    address.sun_path[0] = '\0';
    int listener = socket(AF_UNIX, SOCK_DGRAM, 0);
    CHECK(bind(listener, (struct sockaddr *)&address, size) == 0);
    signals_announce_ready();
    char notice[16] = "";
    recv(listener, notice, sizeof notice - 1, MSG_DONTWAIT);
    close(listener);
    unsetenv("NOTIFY_SOCKET");
    CHECK_STRING(notice, "READY=1");
}
