// The activations that are fused into a layer. Each keeps a NaN, so that an overflow reaches the check for it.
#pragma once
#include <boxes.cuh>

enum Activation : int { NONE, RELU, HARDSWISH, HARDSIGMOID };

template <int SIZE>
__device__ inline void apply_activation(float (&values)[SIZE], Activation activation) {
    if (activation == RELU) {
#pragma unroll
        for (float& value : values) value = value < 0 ? 0 : value;
    } else if (activation != NONE) {
#pragma unroll
        for (float& value : values) value = (activation == HARDSWISH ? value : 1) * clamp_to_range(value + 3, 6) * (1.0f / 6);
    }
}
