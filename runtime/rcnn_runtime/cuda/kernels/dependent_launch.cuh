// Programmatic dependent launch (sm 90 and later): a kernel starts while the one before it is still running.
#pragma once

// Waits until the previous kernel's writes are visible, and then lets the next kernel start. Before this call
// a kernel may read only constants, and may write nothing to global memory. It does nothing in a plain launch.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts loading `vector_count` vectors of constants into the L1 cache, shared among LANES adjacent lanes.
template <int LANES>
__device__ inline void prefetch_row(const uint4* row, int vector_count) {
#if __CUDA_ARCH__ >= 900
    for (int vector = 2 * (threadIdx.x % LANES); vector < vector_count; vector += 2 * LANES)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(row + vector));
#endif
}
