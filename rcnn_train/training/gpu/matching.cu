// `match_batch` of matching.py, in the same order of operations. Grid (ceil(M / 256), N), 256 threads, one for
// each candidate. No IoU matrix is stored: with `keep_best`, the second kernel computes the IoUs again.
#include <boxes.cuh>

constexpr int BACKGROUND = -1, IGNORED = -2;

struct Arguments {
    const float4* candidates;  // (N, M), with `candidate_stride` boxes between images
    const bool* valid_mask;    // (N, M), with `mask_stride` elements between images
    const float4* boxes;       // (N, G)
    const long long* labels;   // (N, G); the padding, which is 0, comes last
    const float4* ignored;     // (N, G); only the padding, which comes last, has no area
    u32* best_ious;            // null, or (N, G) and initially 0: the bits of each box's highest IoU
    long long* matches;        // (N, M)
    int candidate_count, box_count, candidate_stride, mask_stride;
    float positive_iou, negative_iou, min_background_iou, max_ignored_fraction;
};

__device__ inline float intersect(float4 a, float4 b) {
    return fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0) * fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0);
}

__device__ inline float compute_iou(float4 box, float4 candidate) {
    const float intersection = intersect(box, candidate);
    return intersection > 0 ? intersection / (compute_area(box) + compute_area(candidate) - intersection) : 0;
}

// Returns whether this thread has a valid candidate. If not, `candidate` is empty and overlaps nothing.
__device__ inline bool load_candidate(const Arguments& a, float4& candidate) {
    const int index = blockIdx.x * 256 + threadIdx.x;
    const bool is_valid = index < a.candidate_count && a.valid_mask[size_t(blockIdx.y) * a.mask_stride + index];
    candidate = is_valid ? a.candidates[size_t(blockIdx.y) * a.candidate_stride + index] : make_float4(0, 0, 0, 0);
    return is_valid;
}

extern "C" __global__ void __launch_bounds__(256) find_best_ious(const __grid_constant__ Arguments a) {
    float4 candidate;
    load_candidate(a, candidate);
    const int first = blockIdx.y * a.box_count;
    for (int row = first; row < first + a.box_count && a.labels[row]; ++row) {
        float iou = compute_iou(a.boxes[row], candidate);
        // Non-negative floats sort as their bits do. A stale maximum only costs a redundant atomic.
        if (!__ballot_sync(ALL_LANES, __float_as_uint(iou) > a.best_ious[row])) continue;
#pragma unroll
        for (int step = 16; step; step /= 2) iou = fmaxf(iou, __shfl_xor_sync(ALL_LANES, iou, step));
        if (threadIdx.x % 32 == 0) atomicMax(a.best_ious + row, __float_as_uint(iou));
    }
}

extern "C" __global__ void __launch_bounds__(256) match_candidates(const __grid_constant__ Arguments a) {
    const int index = blockIdx.x * 256 + threadIdx.x, first = blockIdx.y * a.box_count;
    if (index >= a.candidate_count) return;
    float4 candidate;
    const bool is_valid = load_candidate(a, candidate);

    float best_iou = 0;
    int best_row = 0;
    bool is_best_of_a_box = false;
    for (int row = 0; row < a.box_count && a.labels[first + row]; ++row) {
        const float iou = compute_iou(a.boxes[first + row], candidate);
        if (iou > best_iou) best_iou = iou, best_row = row;
        if (a.best_ious) is_best_of_a_box |= iou == fmaxf(__uint_as_float(a.best_ious[first + row]), 1e-9f);
    }
    bool is_background = best_iou < a.negative_iou && (!a.labels[first] || best_iou >= a.min_background_iou);
    for (int row = first; row < first + a.box_count && compute_area(a.ignored[row]) > 0; ++row)
        is_background &= intersect(a.ignored[row], candidate) <= a.max_ignored_fraction * compute_area(candidate);

    const bool is_positive = is_best_of_a_box || best_iou >= a.positive_iou;
    const int match = is_positive ? best_row : is_background ? BACKGROUND : IGNORED;
    a.matches[size_t(blockIdx.y) * a.candidate_count + index] = is_valid ? match : IGNORED;
}
