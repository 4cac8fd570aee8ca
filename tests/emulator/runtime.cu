// As much of the CUDA runtime as the back end calls: one card, whose memory is the host's, and whose work is done at
// once unless a graph is being captured. It is an Ampere, or with EMULATE_HOPPER in the environment a Hopper.
#include "tests/emulator/emulator.cuh"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// Few multiprocessors, so that small tests reach the kernels that large steps use on a real card.
constexpr int MULTIPROCESSORS = 16;
constexpr size_t MEMORY_BYTES = 4UL << 30;

struct CUgraph_st {
    std::vector<std::function<void()>> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

static thread_local CUgraph_st *capturing;

void emulator_enqueue(const std::function<void()> &work) {
    if (capturing)
        capturing->nodes.push_back(work);
    else
        work();
}

static bool is_hopper() {
    return getenv("EMULATE_HOPPER");
}

static int attribute_of_card(cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
        return MULTIPROCESSORS;
    case cudaDevAttrComputeCapabilityMajor:
        return is_hopper() ? 9 : 8;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        return (is_hopper() ? 227 : 99) * 1024;
    default:
        return 0;
    }
}

#define CALL(name, parameters, ...)                                                                                    \
    cudaError_t name parameters {                                                                                      \
        __VA_ARGS__;                                                                                                   \
        return cudaSuccess;                                                                                            \
    }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CALL(cudaGetDeviceCount, (int *count), *count = 1)
CALL(cudaSetDevice, (int), )
CALL(cudaGetLastError, (), )
CALL(cudaPeekAtLastError, (), )
CALL(cudaDeviceSynchronize, (), )
CALL(cudaGetDeviceProperties, (cudaDeviceProp * properties, int), snprintf(properties->name, 256, "emulator"))
CALL(cudaDeviceGetAttribute, (int *value, cudaDeviceAttr attribute, int), *value = attribute_of_card(attribute))
CALL(cudaFuncGetAttributes, (cudaFuncAttributes * attributes, const void *),
     attributes->ptxVersion = is_hopper() ? 90 : 80)
CALL(cudaMemGetInfo, (size_t * unused, size_t *total), *unused = *total = MEMORY_BYTES)

CALL(cudaMalloc, (void **bytes, size_t size), *bytes = aligned_alloc(256, (size + 255) / 256 * 256))
CALL(cudaMallocHost, (void **bytes, size_t size), cudaMalloc(bytes, size))
CALL(cudaHostRegister, (void *, size_t, unsigned), )
CALL(cudaHostUnregister, (void *), )
CALL(cudaFree, (void *bytes), free(bytes))
CALL(cudaFreeHost, (void *bytes), free(bytes))
CALL(cudaMemsetAsync, (void *to, int value, size_t size, cudaStream_t),
     emulator_enqueue([=] { memset(to, value, size); }))
CALL(cudaMemcpyAsync, (void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t),
     emulator_enqueue([=] { memcpy(to, from, size); }))

CALL(cudaStreamCreateWithFlags, (cudaStream_t *, unsigned), )
CALL(cudaStreamDestroy, (cudaStream_t), )
CALL(cudaStreamSynchronize, (cudaStream_t), )
CALL(cudaStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned), )
CALL(cudaEventCreateWithFlags, (cudaEvent_t *, unsigned), )
CALL(cudaEventDestroy, (cudaEvent_t), )
CALL(cudaEventRecord, (cudaEvent_t, cudaStream_t), )
CALL(cudaEventSynchronize, (cudaEvent_t), )

CALL(cudaStreamBeginCapture, (cudaStream_t, cudaStreamCaptureMode), capturing = new CUgraph_st)
CALL(cudaStreamEndCapture, (cudaStream_t, cudaGraph_t *graph), *graph = capturing, capturing = nullptr)
CALL(cudaGraphInstantiate, (cudaGraphExec_t * ready, cudaGraph_t graph, unsigned long long),
     *ready = new CUgraphExec_st{*graph})
CALL(cudaGraphLaunch, (cudaGraphExec_t ready, cudaStream_t), for (const auto &node : ready->nodes) node())
CALL(cudaGraphDestroy, (cudaGraph_t graph), delete graph)
CALL(cudaGraphExecDestroy, (cudaGraphExec_t ready), delete ready)
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

const char *cudaGetErrorString(cudaError_t /*error*/) {
    return "the emulator has no errors";
}
