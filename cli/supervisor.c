#include "cli/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/files.h"
#include "common/log.h"
#include "common/units.h"

enum {
    STOP_TIMEOUT_MS = 60000, // for each stage; longer than the daemons' own limits
    FIRST_RESTART_DELAY_MS = 100,
    LONGEST_RESTART_DELAY_MS = 10000,
    STEADY_MS = 30000, // a child that lived so long was not crashing in a loop
};

typedef struct {
    char *name;
    ARRAY(char *) arguments; // ends with NULL
    int stage;
    bool reloads, ready;
    pid_t pid; // 0 while it does not run
    int wait_status;
    int64_t started_ms, restart_delay_ms, restart_at_ms; // the last is 0 while no restart is planned
} Child;

struct Supervisor {
    ARRAY(Child) children;
    char directory[sizeof P_tmpdir "/baton-XXXXXX"];
    char *program, *notify_variable;
    sigset_t held;
    int signals, notices;
    int stop_orders;
    bool reloads; // SIGHUP goes to a child; otherwise it means that the terminal has gone
};

#define FOR_EACH_CHILD(child, supervisor)                                                                              \
    for (Child * (child) = (supervisor)->children.items;                                                               \
         (child) && (child) < (supervisor)->children.items + (supervisor)->children.count; (child)++)

static void hold_signal(Supervisor *supervisor, int number) {
    sigaddset(&supervisor->held, number);
    sigprocmask(SIG_BLOCK, &supervisor->held, NULL);
    supervisor->signals = signalfd(supervisor->signals, &supervisor->held, SFD_CLOEXEC | SFD_NONBLOCK);
}

static bool open_notices(Supervisor *supervisor) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/notify", supervisor->directory);
    supervisor->notify_variable = string_format("NOTIFY_SOCKET=%s", address.sun_path);
    supervisor->notices = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return setsockopt(supervisor->notices, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) == 0 &&
           bind(supervisor->notices, (struct sockaddr *)&address, sizeof address) == 0;
}

Supervisor *supervisor_create(Error *error) {
    Supervisor *supervisor = memory_alloc(1, sizeof *supervisor);
    *supervisor = (Supervisor){.directory = P_tmpdir "/baton-XXXXXX", .signals = -1, .notices = -1};
    signal(SIGCHLD, SIG_DFL); // were it inherited as ignored, children would end unseen
    sigemptyset(&supervisor->held);
    hold_signal(supervisor, SIGCHLD);
    hold_signal(supervisor, SIGTERM);
    hold_signal(supervisor, SIGINT);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) // as it is under nohup
        hold_signal(supervisor, SIGHUP);
    supervisor->program = realpath("/proc/self/exe", NULL);
    if (supervisor->program && mkdtemp(supervisor->directory) && open_notices(supervisor))
        return supervisor;
    error_set(error, ERROR_SYSTEM, "cannot prepare sockets in " P_tmpdir ": %s", strerror(errno));
    supervisor_destroy(supervisor);
    return NULL;
}

const char *supervisor_directory(const Supervisor *supervisor) {
    return supervisor->directory;
}

bool supervisor_stopping(const Supervisor *supervisor) {
    return supervisor->stop_orders > 0;
}

void supervisor_add(Supervisor *supervisor, const ChildSpec *spec) {
    Child child = {.name = string_copy(spec->name), .stage = spec->stage, .reloads = spec->reloads};
    array_push(&child.arguments, string_copy(supervisor->program));
    for (size_t i = 0; i < spec->arguments.count; i++)
        array_push(&child.arguments, string_copy(spec->arguments.items[i]));
    array_push(&child.arguments, NULL);
    array_push(&supervisor->children, child);
    supervisor->reloads |= spec->reloads;
    if (spec->reloads)
        hold_signal(supervisor, SIGHUP);
}

// Between fork and exec, so nothing here may allocate or lock.
static _Noreturn void become_child(pid_t parent, char **arguments, char **variables) {
    static const char failure[] = "baton: cannot run its own program; was it moved?\n";
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    setsid();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execve(arguments[0], arguments, variables);
    (void)!write(STDERR_FILENO, failure, sizeof failure - 1);
    _exit(EXIT_FAILURE);
}

static void spawn(Supervisor *supervisor, Child *child) {
    ARRAY(char *) variables = {0};
    array_push(&variables, supervisor->notify_variable);
    for (char **variable = environ; *variable; variable++)
        if (strstr(*variable, "BATON_") != *variable && strstr(*variable, "NOTIFY_SOCKET=") != *variable)
            array_push(&variables, *variable);
    array_push(&variables, NULL);

    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become_child(parent, child->arguments.items, variables.items);
    if (pid < 0)
        log_error("cannot start %s: %s", child->name, strerror(errno));
    array_free(&variables);
    child->pid = MAX(pid, 0);
    child->ready = false;
    child->started_ms = clock_now_ms();
    child->restart_at_ms = 0;
}

static void read_notices(Supervisor *supervisor) {
    for (;;) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))] = {0};
        struct msghdr notice = {.msg_control = control, .msg_controllen = sizeof control};
        if (recvmsg(supervisor->notices, &notice, 0) < 0)
            return;
        struct ucred sender;
        memcpy(&sender, CMSG_DATA((struct cmsghdr *)control), sizeof sender);
        FOR_EACH_CHILD (child, supervisor)
            child->ready |= child->pid == sender.pid;
    }
}

// Sleeps until something happens or `deadline_ms` comes, and takes note of it.
static void await_news(Supervisor *supervisor, int64_t deadline_ms) {
    struct pollfd sources[] = {{supervisor->signals, POLLIN, 0}, {supervisor->notices, POLLIN, 0}};
    poll(sources, COUNT_OF(sources), (int)MAX(0, MIN(deadline_ms - clock_now_ms(), INT32_MAX)));
    read_notices(supervisor);
    bool reload = false;
    for (struct signalfd_siginfo info; read(supervisor->signals, &info, sizeof info) > 0;) {
        bool stops = info.ssi_signo == SIGTERM || (info.ssi_signo == SIGHUP && !supervisor->reloads);
        // Only Ctrl-C counts twice: wrappers often send SIGTERM both to a process and to its group.
        supervisor->stop_orders += info.ssi_signo == SIGINT || (stops && !supervisor->stop_orders);
        reload |= info.ssi_signo == SIGHUP;
    }
    FOR_EACH_CHILD (child, supervisor) {
        if (child->pid && waitpid(child->pid, &child->wait_status, WNOHANG) == child->pid)
            child->pid = 0;
        if (child->pid && child->reloads && reload)
            kill(child->pid, SIGHUP);
    }
}

static const char *describe_end(const Child *child) {
    static char text[64];
    if (WIFSIGNALED(child->wait_status))
        snprintf(text, sizeof text, "signal %d, %s", WTERMSIG(child->wait_status),
                 strsignal(WTERMSIG(child->wait_status)));
    else
        snprintf(text, sizeof text, "exit status %d", WEXITSTATUS(child->wait_status));
    return text;
}

// Waits for the first `count` children.
static bool await_ready(Supervisor *supervisor, size_t count, Error *error) {
    while (!supervisor_stopping(supervisor)) {
        bool all_ready = true;
        for (size_t i = 0; i < count; i++) {
            const Child *child = &supervisor->children.items[i];
            if (!child->pid)
                return error_set(error, ERROR_UNAVAILABLE, "%s could not start (%s)", child->name, describe_end(child));
            all_ready &= child->ready;
        }
        if (all_ready)
            break;
        await_news(supervisor, INT64_MAX);
    }
    return true;
}

bool supervisor_start(Supervisor *supervisor, Error *error) {
    Child *children = supervisor->children.items;
    for (size_t i = 0; i < supervisor->children.count && !supervisor_stopping(supervisor); i++) {
        spawn(supervisor, &children[i]);
        bool ends_stage = i + 1 == supervisor->children.count || children[i + 1].stage != children[i].stage;
        if (ends_stage && !await_ready(supervisor, i + 1, error))
            return false;
    }
    return true;
}

static void plan_restart(Child *child, int64_t now_ms) {
    int64_t doubled = now_ms - child->started_ms < STEADY_MS ? 2 * child->restart_delay_ms : 0;
    child->restart_delay_ms = MIN(MAX(doubled, FIRST_RESTART_DELAY_MS), LONGEST_RESTART_DELAY_MS);
    child->restart_at_ms = now_ms + child->restart_delay_ms;
    log_warn("%s ended (%s); restarting it in %s", child->name, describe_end(child),
             units_duration(child->restart_delay_ms).text);
}

void supervisor_watch(Supervisor *supervisor) {
    while (!supervisor_stopping(supervisor)) {
        int64_t now_ms = clock_now_ms(), deadline_ms = INT64_MAX;
        FOR_EACH_CHILD (child, supervisor) {
            if (child->restart_at_ms && child->restart_at_ms <= now_ms)
                spawn(supervisor, child);
            if (!child->pid && !child->restart_at_ms)
                plan_restart(child, now_ms);
            if (!child->pid)
                deadline_ms = MIN(deadline_ms, child->restart_at_ms);
        }
        await_news(supervisor, deadline_ms);
    }
}

static void stop_stage(Supervisor *supervisor, int stage) {
    FOR_EACH_CHILD (child, supervisor)
        if (child->stage == stage && child->pid)
            kill(child->pid, child->ready ? SIGTERM : SIGKILL); // one that is still starting has nothing to save
    int64_t deadline_ms = clock_now_ms() + STOP_TIMEOUT_MS;
    FOR_EACH_CHILD (child, supervisor) {
        if (child->stage != stage || !child->pid)
            continue;
        while (child->pid && supervisor->stop_orders < 2 && clock_now_ms() < deadline_ms)
            await_news(supervisor, deadline_ms);
        if (child->pid) {
            log_warn("killing %s, which has not stopped", child->name);
            kill(child->pid, SIGKILL);
            waitpid(child->pid, NULL, 0);
            child->pid = 0;
        }
    }
}

void supervisor_destroy(Supervisor *supervisor) {
    for (size_t i = supervisor->children.count; i-- > 0;)
        stop_stage(supervisor, supervisor->children.items[i].stage);
    FOR_EACH_CHILD (child, supervisor) {
        for (size_t i = 0; i < child->arguments.count; i++)
            free(child->arguments.items[i]);
        array_free(&child->arguments);
        free(child->name);
    }
    if (supervisor->notify_variable)
        files_remove_tree(supervisor->directory);
    close(supervisor->notices);
    close(supervisor->signals);
    array_free(&supervisor->children);
    free(supervisor->notify_variable);
    free(supervisor->program);
    free(supervisor);
}
