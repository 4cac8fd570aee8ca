// Takes a request body through every protocol with no network, for the property test and the fuzzer.
#pragma once

#include "engine/text/text.h"

// Reads the body as each protocol would, and answers it with seeded tokens. Returns how many protocols took it, or -1
// if one wrote anything but whole events of valid JSON and UTF-8, or gave a refusal with no message.
int request_probe(Text body, uint64_t seed);
