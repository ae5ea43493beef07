// A backbone's first layer in half precision: a stride-2 convolution of the four-channel image to at most 64
// channels, its activation and, for a ResNet, the 3×3 max pooling after it. The map that is pooled, the
// largest of the network, stays in shared memory. Grid (tiles across, tiles down, N), 256 threads.
#include <activation.cuh>
#include <dependent_launch.cuh>
#include <tensor_core.cuh>

constexpr int MAX_VECTORS = 8, TILE_CELLS = 256, PATCH_WIDTH = 38, PATCH_HEIGHT = 39;

struct Stem {
    const uint2* images;   // (N, height, width) pixels
    const uint2* weights;  // (kernel row, group of 4 columns, output channel, column in the group)
    const float2* bias;
    uint4* output;
    int height, width, kernel, vector_count, is_pooled;
    Activation activation;
};

extern "C" __global__ void __launch_bounds__(256, 2) convolve_stem(const __grid_constant__ Stem a) {
    __shared__ uint2 patch[PATCH_HEIGHT * PATCH_WIDTH];
    __shared__ uint4 cells[TILE_CELLS * MAX_VECTORS];  // a cell's vectors are swizzled against bank conflicts
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    // A tile is 16×16 cells, or the 17×15 that give 8×7 pooled cells.
    const int tile_height = 16 + a.is_pooled, tile_width = 16 - a.is_pooled;
    const int top = blockIdx.y * 16 - a.is_pooled, left = blockIdx.x * (a.is_pooled ? 14 : 16) - a.is_pooled;

    float sums[2][MAX_VECTORS][4];
#pragma unroll
    for (int vector = 0; vector < MAX_VECTORS; ++vector) {
        const float2 bias = __ldg(a.bias + 4 * min(vector, a.vector_count - 1) + lane % 4);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i / 4][vector][i % 4] = i % 2 ? bias.y : bias.x;
    }
    wait_for_previous_kernel();
#pragma unroll
    for (int first = 0; first < PATCH_HEIGHT * PATCH_WIDTH; first += 256) {
        const int index = first + threadIdx.x;
        const int y = 2 * top - a.kernel / 2 + index / PATCH_WIDTH, x = 2 * left - a.kernel / 2 + index % PATCH_WIDTH;
        uint2 pixel = {};
        if (y >= 0 && y < a.height && x >= 0 && x < a.width) pixel = a.images[(size_t(blockIdx.z) * a.height + y) * a.width + x];
        if (index < PATCH_HEIGHT * PATCH_WIDTH) patch[index] = pixel;
    }
    __syncthreads();

    // A warp computes 32 cells, and each lane reads the windows of four of them.
    int windows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int cell = min(32 * warp + 8 * i + lane / 4, tile_height * tile_width - 1);
        windows[i] = 2 * (cell / tile_width * PATCH_WIDTH + cell % tile_width) + lane % 4;
    }
    const uint2* weights = a.weights + lane;
    for (int row = 0; row < a.kernel; ++row) {
        for (int column = 0; column < a.kernel; column += 4, weights += 32 * a.vector_count) {
            uint2 pixels[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) pixels[i] = patch[windows[i] + row * PATCH_WIDTH + column];
            uint2 taps[MAX_VECTORS];
#pragma unroll
            for (int vector = 0; vector < MAX_VECTORS; ++vector)
                if (vector < a.vector_count) taps[vector] = __ldg(weights + 32 * vector);
#pragma unroll
            for (int vector = 0; vector < MAX_VECTORS; ++vector) {
                if (vector >= a.vector_count) break;
                multiply_accumulate_in_warp(sums[0][vector], pixels[0], pixels[1], taps[vector]);
                multiply_accumulate_in_warp(sums[1][vector], pixels[2], pixels[3], taps[vector]);
            }
        }
    }
    const auto get_vector = [&](int cell, int vector) -> uint4& { return cells[cell * MAX_VECTORS + (vector ^ cell % 8)]; };
#pragma unroll
    for (int vector = 0; vector < MAX_VECTORS; ++vector) {
        if (vector >= a.vector_count) break;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            float pair[2] = {sums[i / 2][vector][i % 2 * 2], sums[i / 2][vector][i % 2 * 2 + 1]};
            apply_activation(pair, a.activation);
            reinterpret_cast<u32*>(&get_vector(32 * warp + 8 * i + lane / 4, vector))[lane % 4] = pack_halves(pair[0], pair[1]);
        }
    }
    __syncthreads();

    // Padded sides are multiples of 32, so only the pooling's padding and the last tile lie outside the map.
    const int height = a.height / 2 >> a.is_pooled, width = a.width / 2 >> a.is_pooled;
    const int rows = a.is_pooled ? 8 : 16, columns = a.is_pooled ? 7 : 16;
    for (int index = threadIdx.x; index < rows * columns * a.vector_count; index += 256) {
        const int vector = index % a.vector_count, cell = index / a.vector_count, row = cell / columns, column = cell % columns;
        const int y = blockIdx.y * rows + row, x = blockIdx.x * columns + column;
        if (x >= width) continue;
        uint4 result = {};
        if (!a.is_pooled) result = get_vector(cell, vector);
        else {
#pragma unroll
            for (int i = 0; i < 9; ++i) {
                if ((i / 3 == 0 && y == 0) || (i % 3 == 0 && x == 0)) continue;
                // After ReLU, halves are ordered as their bits are, with NaN on top.
                const uint4 other = get_vector((2 * row + i / 3) * 15 + 2 * column + i % 3, vector);
                result = make_uint4(__vmaxs2(result.x, other.x), __vmaxs2(result.y, other.y),
                                    __vmaxs2(result.z, other.z), __vmaxs2(result.w, other.w));
            }
        }
        a.output[((size_t(blockIdx.z) * height + y) * width + x) * a.vector_count + vector] = result;
    }
}
