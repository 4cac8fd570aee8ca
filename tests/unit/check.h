// The test harness. Each *_test.c is a program; the harness supplies main, and runs its tests in order from the
// repository's root. Arguments choose the tests whose names contain them. A failed check ends its test.
//
//     TEST(sizes_take_suffixes) {
//         CHECK(units_parse_size("1K", &size));
//         CHECK_EQUAL(size, 1024);
//     }
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

#define TINY_MODEL_PATH "tests/tiny/tiny.gguf"

#define TEST(name)                                                                                                     \
    static void test_##name(void);                                                                                     \
    __attribute__((constructor)) static void register_##name(void) {                                                   \
        check_register(#name, test_##name);                                                                            \
    }                                                                                                                  \
    static void test_##name(void)

// Only on the test's own thread.
#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
// For a call that fills `error` (an Error, not a pointer) when it returns false or NULL.
#define CHECK_OK(call, error) ((call) ? (void)0 : FAIL("%s: %s", #call, (error).message))
// The call must fail with a message that contains `part`.
#define CHECK_FAILS(call, error, part) ((call) ? FAIL("%s succeeded", #call) : CHECK_CONTAINS((error).message, part))
#define CHECK_EQUAL(actual, expected) check_equal(__FILE__, __LINE__, #actual, (int64_t)(actual), (int64_t)(expected))
#define CHECK_NEAR(actual, expected, tolerance) check_near(__FILE__, __LINE__, #actual, actual, expected, tolerance)
#define CHECK_STRING(actual, expected) check_text(__FILE__, __LINE__, #actual, actual, expected, true)
#define CHECK_CONTAINS(actual, part) check_text(__FILE__, __LINE__, #actual, actual, part, false)

// Ends the test, and reports it as skipped.
_Noreturn void check_skip(const char *reason);
// A path in a folder that is the running test's own, starts empty and is removed after it, as is the string.
const char *check_temporary_path(const char *name);
// The same, for a file holding these bytes.
const char *check_temporary_file(const char *name, const void *bytes, size_t size);
// Seeded randomness for property tests: any value of `*state` is a seed.
uint64_t check_random(uint64_t *state);

// For a program with a main of its own.
void check_register(const char *name, void (*body)(void));
int check_main(int count, char **arguments);

_Noreturn void check_fail(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
void check_equal(const char *file, int line, const char *what, int64_t actual, int64_t expected);
void check_near(const char *file, int line, const char *what, double actual, double expected, double tolerance);
void check_text(const char *file, int line, const char *what, const char *actual, const char *expected, bool whole);
