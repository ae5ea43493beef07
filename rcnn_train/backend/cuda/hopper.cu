// A half-precision convolution for sm 90 as an implicit matrix product, with its bias, residual and activation.
//
// The output is a matrix with a row for each cell. A block computes tiles of 64 rows for each of its warpgroups
// by COLUMNS channels. Its last warp is the producer: it fills a ring of stages in shared memory, each with
// 64 input channels of one tap and their weights. The warpgroups multiply them. Every tile shape adds the
// products in the same order, so the choice of a tile never changes a result.
#include <activation.cuh>
#include <dependent_launch.cuh>
#include <hopper.cuh>
#include <tensor_core.cuh>

constexpr int ROW_BYTES = 128, STEP_CHANNELS = 64, MAX_STAGES = 12;

// One input of the sum. A residual block's projection shortcut is a second one, with a 1×1 kernel.
struct Operand {
    int chunk_count;  // of 64 channels; 0 if the operand is absent
    int kernel_height, kernel_width, stride, padding, dilation;
    int is_matrix;    // whether its rows are the output's rows, and its map is tiled instead of im2col
};

struct Convolution {
    TensorMap input_maps[2], weight_map;
    Operand operands[2];
    const float2* bias;     // padded to whole tiles
    const uint4* residual;  // null, or as `output` but with `residual_shift` halvings of height and width
    uint4* output;
    u32 row_count, height, width, vector_count;  // of the output; a vector is 8 channels
    int step_count, stage_count;
    u32 tile_count, column_tile_count;
    int staging_offset;  // in bytes from the first stage; 0 reuses the stages, for a block with one tile
    int barrier_offset, residual_shift;
    Activation activation;
};

// A position in the ring of stages.
struct Ring {
    int stage = 0;
    u32 parity = 0;

    __device__ void advance(int stage_count) {
        if (++stage == stage_count) stage = 0, parity ^= 1;
    }
};

struct SharedLayout {
    u32 stages, barriers;
    int input_bytes, stage_bytes;

    __device__ u32 get_inputs(int stage) const { return stages + stage * stage_bytes; }
    __device__ u32 get_weights(int stage) const { return get_inputs(stage) + input_bytes; }
    __device__ u32 get_full_barrier(int stage) const { return barriers + 8 * stage; }
    __device__ u32 get_empty_barrier(int stage) const { return barriers + 8 * (MAX_STAGES + stage); }
};

template <int COLUMNS>
__device__ inline void produce_tiles(const Convolution& a, const SharedLayout& shared, int tile_rows) {
    const auto copy_weights = [&](int stage, int step, int first_column) {
        expect_bytes(shared.get_full_barrier(stage), shared.stage_bytes);
        copy_tile(shared.get_weights(stage), a.weight_map, shared.get_full_barrier(stage), step * STEP_CHANNELS, first_column);
    };
    // The weights are constants, so the first ones load while the previous layer is still running.
    int preloaded_count = min(a.stage_count, a.step_count);
    if (elect_lane()) {
        prefetch_tensor_map(a.input_maps[0]);
#pragma unroll 1
        for (int step = 0; step < preloaded_count; ++step) copy_weights(step, step, blockIdx.x % a.column_tile_count * COLUMNS);
    }

    Ring ring;
    for (u32 tile = blockIdx.x; tile < a.tile_count; tile += gridDim.x, preloaded_count = 0) {
        const u32 row = tile / a.column_tile_count * tile_rows, first_column = tile % a.column_tile_count * COLUMNS;
        const int x = row % a.width, y = row / a.width % a.height, image = row / a.width / a.height;
        if (preloaded_count) wait_for_previous_kernel();
        int step = 0;
#pragma unroll 1
        for (int index = 0; index < 2; ++index) {
            const Operand operand = a.operands[index];
            const int left = x * operand.stride - operand.padding, top = y * operand.stride - operand.padding;
            for (int dy = 0; dy < operand.kernel_height * operand.dilation; dy += operand.dilation)
            for (int dx = 0; dx < operand.kernel_width * operand.dilation; dx += operand.dilation)
#pragma unroll 1
            for (int chunk = 0; chunk < operand.chunk_count; ++chunk, ++step, ring.advance(a.stage_count)) {
                if (step >= preloaded_count) wait_for_barrier(shared.get_empty_barrier(ring.stage), ring.parity ^ 1);
                if (elect_lane()) {
                    const u32 inputs = shared.get_inputs(ring.stage), full = shared.get_full_barrier(ring.stage);
                    if (step >= preloaded_count) copy_weights(ring.stage, step, first_column);
                    if (operand.is_matrix) copy_tile(inputs, a.input_maps[index], full, chunk * STEP_CHANNELS, row);
                    else copy_windows(inputs, a.input_maps[index], full, chunk * STEP_CHANNELS, left, top, image, dx, dy);
                }
                __syncwarp();
            }
        }
    }
}

// Calls `visit(staged vector, output row, output vector)` for this lane's part of its warp's 16 rows.
template <int COLUMNS, class Visitor>
__device__ inline void visit_vectors(const Convolution& a, uint4* staging, int first_row, int first_vector, Visitor visit) {
    constexpr int VECTORS = COLUMNS / 8;
    const int lane = threadIdx.x % 32, vector = lane % VECTORS;
    if (first_vector + vector >= a.vector_count) return;
#pragma unroll 4
    for (int row = lane / VECTORS; row < 16; row += 32 / VECTORS) {
        if (first_row + row < a.row_count) visit(staging[row * VECTORS + (vector ^ row % 8)], first_row + row, first_vector + vector);
    }
}

template <int COLUMNS>
__device__ inline void consume_tiles(const Convolution& a, const SharedLayout& shared, int tile_rows, uint4* staging) {
    constexpr int VECTORS = COLUMNS / 8;
    const int warp = get_warp_index(), lane = threadIdx.x % 32;
    staging += warp * 16 * VECTORS;
    // The word of `staging` that holds sums[2 * pair] and sums[2 * pair + 1]. The swizzle avoids bank conflicts.
    const auto get_word = [&](int pair) -> u32& {
        return reinterpret_cast<u32*>(staging + (lane / 4 + pair % 2 * 8) * VECTORS + (pair / 2 ^ lane / 4))[lane % 4];
    };

    Ring ring;
    for (u32 tile = blockIdx.x; tile < a.tile_count; tile += gridDim.x) {
        const int first_row = tile / a.column_tile_count * tile_rows + 16 * warp;
        const int first_vector = tile % a.column_tile_count * VECTORS;
        float sums[COLUMNS / 2];
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector) {
            const float2 bias = __ldg(a.bias + 4 * (first_vector + vector) + lane % 4);
            sums[4 * vector] = sums[4 * vector + 2] = bias.x;
            sums[4 * vector + 1] = sums[4 * vector + 3] = bias.y;
        }
        if (tile == blockIdx.x) wait_for_previous_kernel();
        if (a.residual) {
            visit_vectors<COLUMNS>(a, staging, first_row, first_vector, [&](uint4& staged, u32 row, int vector) {
                if (a.residual_shift) row = row / a.width / 2 * (a.width / 2) + row % a.width / 2;
                copy_vector_async(&staged, a.residual + size_t(row) * a.vector_count + vector);
            });
        }

        Ring previous;
        fence_registers(sums);
        for (int step = 0; step < a.step_count; ++step) {
            wait_for_barrier(shared.get_full_barrier(ring.stage), ring.parity);
            const u32 inputs = (shared.get_inputs(ring.stage) + warp / 4 * 64 * ROW_BYTES) / 16;
            const u32 weights = shared.get_weights(ring.stage) / 16;
            begin_products();
#pragma unroll
            for (int offset = 0; offset < ROW_BYTES / 16; offset += 2) multiply_accumulate(sums, inputs + offset, weights + offset);
            commit_products();
            wait_for_products<1>();
            if (step > 0 && lane == 0) arrive_at_barrier(shared.get_empty_barrier(previous.stage));
            previous = ring;
            ring.advance(a.stage_count);
        }
        wait_for_products<0>();
        fence_registers(sums);
        if (lane == 0) arrive_at_barrier(shared.get_empty_barrier(previous.stage));
        if (a.staging_offset == 0) wait_for_barrier(shared.get_empty_barrier(previous.stage), previous.parity);

        if (a.residual) {
            wait_for_vector_copies();
            __syncwarp();
#pragma unroll
            for (int pair = 0; pair < COLUMNS / 4; ++pair) {
                const u32 word = get_word(pair);
                sums[2 * pair] += to_float(u16(word)), sums[2 * pair + 1] += to_float(u16(word >> 16));
            }
        }
        if (a.activation == RELU) {
#pragma unroll
            for (int pair = 0; pair < COLUMNS / 4; ++pair) get_word(pair) = pack_rectified_halves(sums[2 * pair], sums[2 * pair + 1]);
        } else {
            apply_activation(sums, a.activation);
#pragma unroll
            for (int pair = 0; pair < COLUMNS / 4; ++pair) get_word(pair) = pack_halves(sums[2 * pair], sums[2 * pair + 1]);
        }
        __syncwarp();
        visit_vectors<COLUMNS>(a, staging, first_row, first_vector, [&](uint4& staged, int row, int vector) {
            a.output[size_t(row) * a.vector_count + vector] = staged;
        });
        __syncwarp();
    }
}

// Grid (up to tile_count), 128 threads for each warpgroup and 32 for the producer.
template <int COLUMNS>
__device__ inline void convolve(const Convolution& a) {
    const int consumer_threads = blockDim.x - 32, tile_rows = consumer_threads / 2;
    // The swizzle repeats every 1,024 bytes, and the stages must start at a repeat.
    const u32 alignment_gap = -get_shared_address(dynamic_shared) % 1024;
    const u32 stages = get_shared_address(dynamic_shared) + alignment_gap;
    const SharedLayout shared = {stages, stages + a.barrier_offset, tile_rows * ROW_BYTES, (tile_rows + COLUMNS) * ROW_BYTES};
    if (int(threadIdx.x) < a.stage_count) {
        init_barrier(shared.get_full_barrier(threadIdx.x), 1);
        init_barrier(shared.get_empty_barrier(threadIdx.x), consumer_threads / 32);
    }
    __syncthreads();
    if (32 * get_warp_index() == consumer_threads) produce_tiles<COLUMNS>(a, shared, tile_rows);
    else consume_tiles<COLUMNS>(a, shared, tile_rows, dynamic_shared + (alignment_gap + a.staging_offset) / 16);
}

extern "C" __global__ void __launch_bounds__(288, 3) convolve_64(const __grid_constant__ Convolution a) { convolve<64>(a); }

extern "C" __global__ void __launch_bounds__(544, 1) convolve_128(const __grid_constant__ Convolution a) { convolve<128>(a); }

extern "C" __global__ void __launch_bounds__(288, 1) convolve_256(const __grid_constant__ Convolution a) { convolve<256>(a); }
