// The release, which the Makefile also reads.
#pragma once

#define BATON_VERSION "0.1.0"
