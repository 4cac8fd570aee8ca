#include "common/machine.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/memory.h"
#include "common/text_file.h"

enum { MAX_FILE_BYTES = 1 << 16 };

// The file holds "max", a number, or either of them and then a period.
static double read_limit(const char *folder, const char *file) {
    char *path = string_format("%s/%s", folder, file), *rest = NULL;
    Buffer text = {0};
    text_file_read(path, MAX_FILE_BYTES, &text, &(Error){0});
    double amount = strtod(buffer_string(&text), &rest), period = strtod(rest, NULL);
    buffer_free(&text);
    free(path);
    return amount > 0 ? amount / fmax(period, 1) : INFINITY;
}

double machine_group_limit(const char *folder, const char *file) {
    char *group = string_copy(folder);
    double limit = INFINITY;
    for (char *slash; (slash = strrchr(group, '/')); *slash = '\0')
        limit = fmin(limit, read_limit(group, file));
    free(group);
    return limit;
}

static double own_limit(const char *file) {
    Buffer groups = {0};
    text_file_read("/proc/self/cgroup", MAX_FILE_BYTES, &groups, &(Error){0});
    const char *line = strstr(buffer_string(&groups), "0::/"), *name = line ? line + strlen("0::") : "";
    char *folder = string_format("/sys/fs/cgroup%.*s", (int)strcspn(name, "\n"), name);
    double limit = machine_group_limit(folder, file);
    free(folder);
    buffer_free(&groups);
    return limit;
}

static double cpu_quota;

static void read_cpu_quota(void) {
    cpu_quota = own_limit("cpu.max");
}

double machine_cpu_quota(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_cpu_quota);
    return cpu_quota;
}

size_t machine_memory_bytes(void) {
    return (size_t)fmin((double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE), own_limit("memory.max"));
}
