// Marks the small functions that C and CUDA both compile, so that each formula is written once.
#pragma once

#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif
