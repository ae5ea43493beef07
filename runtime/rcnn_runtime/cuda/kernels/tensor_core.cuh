// The warp-level half-precision instructions of sm 75 and later. A u32 holds two halves, the first in its low bits.
#pragma once
#include <elements.cuh>

__device__ inline u32 pack_halves(float first, float second) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return to_half(first) | u32(to_half(second)) << 16;
#endif
}

// sums (16, 8) += left (16, 16) * transposed right (8, 16), across a warp. Lane l gives the same four columns,
// chosen by l % 4, of left's rows l / 4 (`upper`) and l / 4 + 8 (`lower`) and of right's row l / 4. It has, in
// sums[i], row l / 4 + 8 * (i / 2) and column 2 * (l % 4) + i % 2.
__device__ inline void multiply_accumulate_in_warp(float (&sums)[4], uint2 upper, uint2 lower, uint2 right) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
#endif
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y));
}
