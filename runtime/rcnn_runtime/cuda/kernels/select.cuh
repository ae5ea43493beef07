// Top-k of 64-bit keys by one block. A key has a score in its high word and an inverted index in its low word,
// so keys are unique, ties keep their order, and results do not depend on thread order. The key 0 is an empty slot.
#pragma once
#include <elements.cuh>

constexpr int SELECT_THREADS = 1024;

// An integer that sorts as `score` does, with -0 equal to 0. Only NaN gives 0.
__device__ inline u32 to_sortable_bits(float score) {
    if (score != score) return 0;
    const u32 bits = score == 0 ? 0 : __float_as_uint(score);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline u64 make_key(u32 sortable_score, u32 index) {
    return sortable_score ? u64(sortable_score) << 32 | ~index : 0;
}

__device__ inline u32 get_key_index(u64 key) { return ~u32(key); }

__device__ inline float get_key_score(u64 key) {
    const u32 bits = key >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// The sum over each aligned group of LANES lanes, in all of them. The whole warp must call it.
template <int LANES, class T>
__device__ inline T sum_over_lanes(T value) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// Call visit(key, index) for each of this thread's non-empty keys, with four loads in flight.
template <class Keys, class Visit>
__device__ inline void for_each_key(Keys keys, int size, Visit visit) {
    for (int first = threadIdx.x; first < size; first += 4 * SELECT_THREADS) {
        u64 loaded[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int index = first + i * SELECT_THREADS;
            loaded[i] = index < size ? keys(index) : 0;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (loaded[i]) visit(loaded[i], first + i * SELECT_THREADS);
    }
}

// Radix select, 11 bits a pass: a threshold that `min_count` to `max_count` keys reach, or all keys if there are fewer.
template <class Keys>
__device__ inline u64 find_threshold_key(Keys keys, int size, int min_count, int max_count) {
    constexpr int BITS = 11, BINS = 1 << BITS;
    __shared__ int histogram[BINS], warp_totals[32];
    __shared__ int selected_bin, count_above_bin, count_through_bin;
    if (size <= max_count) return 0;

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int upper_bin = BINS - 1 - 2 * threadIdx.x, lower_bin = upper_bin - 1;
    u64 prefix = 0, prefix_mask = 0;
    int count_above = 0;
    for (int shift = 64 - BITS;; shift = max(shift - BITS, 0)) {
        histogram[upper_bin] = histogram[lower_bin] = 0;
        __syncthreads();
        for_each_key(keys, size, [&](u64 key, int) {
            if ((key & prefix_mask) == prefix) atomicAdd(&histogram[key >> shift & (BINS - 1)], 1);
        });
        __syncthreads();

        const int upper_count = histogram[upper_bin], lower_count = histogram[lower_bin];
        int cumulative_count = upper_count + lower_count;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            const int lower_lane_count = __shfl_up_sync(ALL_LANES, cumulative_count, step);
            if (lane >= step) cumulative_count += lower_lane_count;
        }
        if (lane == 31) warp_totals[warp] = cumulative_count;
        __syncthreads();
        cumulative_count += count_above + sum_over_lanes<32>(lane < warp ? warp_totals[lane] : 0);

        // Exactly one thread selects: the one whose bins contain rank `min_count`, or else the last thread.
        const int count_through_upper = cumulative_count - lower_count, count_before = count_through_upper - upper_count;
        if (count_before < min_count && (cumulative_count >= min_count || lower_bin == 0)) {
            const bool is_upper = count_through_upper >= min_count;
            selected_bin = is_upper ? upper_bin : lower_bin;
            count_above_bin = is_upper ? count_before : count_through_upper;
            count_through_bin = is_upper ? count_through_upper : cumulative_count;
        }
        __syncthreads();
        prefix |= u64(selected_bin) << shift;
        if (count_through_bin <= max_count || shift == 0) return prefix;
        prefix_mask = ~0ull << shift;
        count_above = count_above_bin;
    }
}

// Call emit(slot, key, index) for the top `min_count` to `max_count` of keys(0) ... keys(size - 1), in any order, with
// slots from 0 up; returns their count. All SELECT_THREADS threads must call it, and it starts with a barrier.
template <class Keys, class Emit>
__device__ inline int select_top_k(Keys keys, int size, int min_count, int max_count, Emit emit) {
    __shared__ int selected_count;
    if (threadIdx.x == 0) selected_count = 0;
    __syncthreads();
    const u64 threshold_key = find_threshold_key(keys, size, min_count, max_count);
    for_each_key(keys, size, [&](u64 key, int index) {
        if (key >= threshold_key) emit(atomicAdd(&selected_count, 1), key, index);
    });
    __syncthreads();
    return selected_count;
}
