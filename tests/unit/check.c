#include "tests/unit/check.h"

#include <inttypes.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/array.h"
#include "common/files.h"

typedef enum { PASSED, FAILED, SKIPPED, OUTCOME_COUNT } Outcome;

typedef struct {
    const char *name;
    void (*body)(void);
} Test;

static ARRAY(Test) tests;
static const Test *running;
static jmp_buf test_end;
static ARRAY(char *) temporary_paths; // the first is the folder

void check_register(const char *name, void (*body)(void)) {
    array_push(&tests, (Test){name, body});
}

void check_fail(const char *file, int line, const char *format, ...) {
    printf("FAIL %s: %s:%d: ", running->name, file, line);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    longjmp(test_end, FAILED);
}

void check_skip(const char *reason) {
    printf("SKIP %s: %s\n", running->name, reason);
    longjmp(test_end, SKIPPED);
}

void check_equal(const char *file, int line, const char *what, int64_t actual, int64_t expected) {
    if (actual != expected)
        check_fail(file, line, "%s is %" PRId64 ", expected %" PRId64, what, actual, expected);
}

void check_near(const char *file, int line, const char *what, double actual, double expected, double tolerance) {
    if (!(fabs(actual - expected) <= tolerance)) // also catches NaN
        check_fail(file, line, "%s is %.9g, expected %.9g within %g", what, actual, expected, tolerance);
}

void check_text(const char *file, int line, const char *what, const char *actual, const char *expected, bool whole) {
    if (!actual || (whole ? strcmp(actual, expected) != 0 : !strstr(actual, expected)))
        check_fail(file, line, "%s is \"%s\", expected %s\"%s\"", what, actual ? actual : "(null)",
                   whole ? "" : "it to contain ", expected);
}

const char *check_temporary_path(const char *name) {
    if (!temporary_paths.count) {
        array_push(&temporary_paths, string_copy(P_tmpdir "/baton-test-XXXXXX"));
        CHECK(mkdtemp(temporary_paths.items[0]));
    }
    array_push(&temporary_paths, string_format("%s/%s", temporary_paths.items[0], name));
    return temporary_paths.items[temporary_paths.count - 1];
}

const char *check_temporary_file(const char *name, const void *bytes, size_t size) {
    const char *path = check_temporary_path(name);
    FILE *file = fopen(path, "wb");
    CHECK(file);
    size_t written = fwrite(bytes, 1, size, file);
    CHECK(fclose(file) == 0 && written == size);
    return path;
}

// SplitMix64.
uint64_t check_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static void remove_temporary_files(void) {
    if (temporary_paths.count)
        files_remove_tree(temporary_paths.items[0]);
    for (size_t i = 0; i < temporary_paths.count; i++)
        free(temporary_paths.items[i]);
    array_free(&temporary_paths);
}

static Outcome run(const Test *test) {
    running = test;
    switch (setjmp(test_end)) {
    case PASSED:
        running->body();
        return PASSED;
    case SKIPPED:
        return SKIPPED;
    default:
        return FAILED;
    }
}

int check_main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    int outcomes[OUTCOME_COUNT] = {0};
    for (size_t i = 0; i < tests.count; i++) {
        bool chosen = count == 1;
        for (int word = 1; word < count; word++)
            chosen |= strstr(tests.items[i].name, arguments[word]) != NULL;
        if (chosen)
            outcomes[run(&tests.items[i])]++;
        remove_temporary_files();
    }
    printf("%s: %d passed, %d failed, %d skipped\n", arguments[0], outcomes[PASSED], outcomes[FAILED],
           outcomes[SKIPPED]);
    return outcomes[FAILED] || outcomes[PASSED] + outcomes[SKIPPED] == 0;
}

__attribute__((weak)) int main(int count, char **arguments) {
    return check_main(count, arguments);
}
