// Replaces the kernels' header of this name, whose instructions are PTX.
#pragma once
#include <elements.cuh>

inline u32 pack_halves(float first, float second) { return to_half(first) | u32(to_half(second)) << 16; }

inline u32 __vmaxs2(u32 a, u32 b) { return u16(max(short(a), short(b))) | u32(max(short(a >> 16), short(b >> 16))) << 16; }

inline void __syncwarp(int line = __builtin_LINE()) { wait_at(WARP_BARRIER, line); }

inline void multiply_accumulate_in_warp(float (&sums)[4], uint2 upper, uint2 lower, uint2 right) {
    static u16 fragments[3][32][4];
    const int lane = threadIdx.x % 32;
    memcpy(fragments[0][lane], &upper, 8), memcpy(fragments[1][lane], &lower, 8), memcpy(fragments[2][lane], &right, 8);
    __syncwarp();
    for (int i = 0; i < 4; ++i) {
        const int row = lane / 4, column = 2 * (lane % 4) + i % 2;
        for (int k = 0; k < 16; ++k)
            sums[i] += to_float(fragments[i / 2][4 * row + k / 4][k % 4]) * to_float(fragments[2][4 * column + k / 4][k % 4]);
    }
    __syncwarp();
}
