// Private to the scheduler: takes a request from its slot to its first step. It chooses where the request starts (in
// VRAM, in RAM, in a store, or at a checkpoint that another request is about to take) and reserves all the memory for
// its prompt at once, so that no two requests can each hold a part and wait for the other's.
#pragma once

#include "node/scheduler.h"

// Moves a waiting or restoring request on as far as it can go now. Returns false if it needs memory and got none,
// which it does not ask for unless `may_reserve`.
bool admission_continue(Scheduler *scheduler, Request *request, bool may_reserve, double now);
