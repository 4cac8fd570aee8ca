// CUDA's errors in the project's convention.
#pragma once

#include "common/error.h"

#include <cuda_runtime_api.h>

// Also fails if an earlier call on this thread did, such as a launch.
static inline bool cuda_succeeded(cudaError_t status, const char *doing, Error *error) {
    cudaError_t earlier = cudaGetLastError();
    status = status == cudaSuccess ? earlier : status;
    if (status == cudaErrorMemoryAllocation)
        return error_set(error, ERROR_LIMIT, "too little memory while %s; lower --vram, or free the card", doing);
    return status == cudaSuccess ||
           error_set(error, ERROR_SYSTEM, "CUDA failed while %s: %s", doing, cudaGetErrorString(status));
}
