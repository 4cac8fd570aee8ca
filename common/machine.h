// How much of the machine this process may use. In a container or a systemd unit that is often less than all of it.
#pragma once

#include <stddef.h>

// In processors; infinite without a quota. It is read once, since buffers are sized by it.
double machine_cpu_quota(void);
size_t machine_memory_bytes(void);

// The least that `file`, such as "memory.max", allows in the control group (version 2) at `folder` and in those above
// it; infinite if none has a limit. A quota is divided by its period.
double machine_group_limit(const char *folder, const char *file);
