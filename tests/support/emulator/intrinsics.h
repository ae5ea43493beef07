// The part of CUDA C++ that the kernels use, for g++.
#pragma once
#include <math.h>
#include <string.h>

#include "scheduler.h"

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
// Nothing else is thread-local, so the scheduler can find all shared memory and poison it.
#define __shared__ thread_local

struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };

__shared__ uint4 dynamic_shared[MAX_SHARED_BYTES / sizeof(uint4)];

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
template <class T> T __ldg(const T* address) { return *address; }
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }
inline void atomicMax(unsigned* address, unsigned value) { *address = value > *address ? value : *address; }

inline void __syncthreads(int line = __builtin_LINE()) { wait_at(BLOCK_BARRIER, line); }

// Returns every lane's `value`, once all 32 lanes have arrived.
template <class T>
const unsigned* exchange_in_warp(unsigned mask, T value, int line) {
    if (mask != 0xffffffffu) fail("only whole warps are emulated", line);
    running->warp_value = __builtin_bit_cast(unsigned, value);
    wait_at(WARP_BARRIER, line);
    return warp_values;
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    exchange_in_warp(mask, unsigned(vote), line);
    return ballot;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source_lane, int line = __builtin_LINE()) {
    return __builtin_bit_cast(T, exchange_in_warp(mask, value, line)[source_lane]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int line = __builtin_LINE()) {
    const int lane = threadIdx.x % 32;
    return __builtin_bit_cast(T, exchange_in_warp(mask, value, line)[lane ^ lane_mask]);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int step, int line = __builtin_LINE()) {
    const int lane = threadIdx.x % 32;
    return __builtin_bit_cast(T, exchange_in_warp(mask, value, line)[lane >= step ? lane - step : lane]);
}

template <class Arguments>
constexpr int get_argument_bytes(void (*)(Arguments)) { return sizeof(Arguments); }

template <class Arguments>
void call_kernel(void (*kernel)(Arguments), const void* bytes) {
    Arguments arguments;
    memcpy(&arguments, bytes, sizeof arguments);
    kernel(arguments);
}

#define EXPORT(kernel, max_threads, ...)                                                            \
    extern "C" const int kernel##_bytes = get_argument_bytes(kernel);                                    \
    extern "C" const char* kernel##_launch(const Launch* launch) {                                   \
        return run_grid(*launch, max_threads, dynamic_shared, [](const void* bytes) { call_kernel(kernel, bytes); }); \
    }
