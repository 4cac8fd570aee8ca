// The release, which the Makefile also reads.
#pragma once

#define BATON_VERSION "0.1.0"

#ifdef BATON_CUDA
#define BATON_BACK_ENDS "CPU and CUDA"
#else
#define BATON_BACK_ENDS "CPU only"
#endif
