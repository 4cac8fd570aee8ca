// Runs other commands of this program as child processes. They never outlive the supervisor's process, see none of
// its BATON_* variables, and get no signal from its terminal.
#pragma once

#include "common/array.h"
#include "common/error.h"

typedef struct Supervisor Supervisor;

// Call it before any thread starts: from here on SIGTERM, SIGINT and SIGHUP ask for an orderly stop.
Supervisor *supervisor_create(Error *error);
// A folder that only this user can enter, for the children's sockets. It goes with the supervisor.
const char *supervisor_directory(const Supervisor *supervisor);

typedef struct {
    const char *name;
    StringList arguments; // from the command's name on
    int stage;            // stages start in rising order, each once the one before is ready, and stop in reverse
    bool reloads;         // SIGHUP is passed to it, and stops nothing
} ChildSpec;

// Add them in order of stage. The spec is copied.
void supervisor_add(Supervisor *supervisor, const ChildSpec *spec);
// Returns once every child has called signals_announce_ready(), or on the order to stop. Fails if a child ends first.
bool supervisor_start(Supervisor *supervisor, Error *error);
bool supervisor_stopping(const Supervisor *supervisor);
// Restarts the children that end, until the order to stop.
void supervisor_watch(Supervisor *supervisor);
// Stops the children with SIGTERM, or with SIGKILL if they take too long or Ctrl-C comes again.
void supervisor_destroy(Supervisor *supervisor);
