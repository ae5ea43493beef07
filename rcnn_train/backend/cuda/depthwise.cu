// A depthwise convolution with its bias and activation, and the squeeze-and-excitation layer after it.
// T is float, or u16 for half precision. Maps are channels-last, and are read in vectors of 16 bytes.
#include <activation.cuh>
#include <dependent_launch.cuh>

constexpr int MAX_SLAB_CHANNELS = 64, MAX_SQUEEZED_CHANNELS = 4096;

struct Depthwise {
    const uint4* input;
    const uint4* weights;  // (taps, vectors)
    const uint4* bias;
    uint4* output;
    const uint4* squeeze_weights;  // (hidden_count, vectors)
    const float* squeeze_bias;
    const uint4* excite_weights;   // (channels, hidden_count)
    const float* excite_bias;
    float* partial_sums;  // (N, partial_count, channels) of the output; null without squeeze-and-excitation
    float* hidden;        // (N, hidden_count)
    int input_height, input_width, height, width, vector_count, stride, padding;
    int slab_vectors;     // a power of two up to 8: how many of a cell's vectors one block takes
    int partial_count, hidden_count;
    Activation activation;
};

// Grid (partial_count, slabs, N), 256 threads. The blocks of a slab take its cells in turns.
template <class T, int KERNEL>
__device__ inline void convolve_depthwise(const Depthwise& a) {
    constexpr int SIZE = Vector<T>::SIZE;
    __shared__ float thread_sums[256 * SIZE];
    const int vector = blockIdx.y * a.slab_vectors + threadIdx.x % a.slab_vectors, block_cells = 256 / a.slab_vectors;
    const int cell_count = vector < a.vector_count ? a.height * a.width : 0;
    const uint4* input = a.input + size_t(blockIdx.z) * a.input_height * a.input_width * a.vector_count + vector;
    const uint4 bias = __ldg(a.bias + min(vector, a.vector_count - 1));
    wait_for_previous_kernel();

    Vector<T> total = {};
    for (int cell = blockIdx.x * block_cells + threadIdx.x / a.slab_vectors; cell < cell_count; cell += gridDim.x * block_cells) {
        const int top = cell / a.width * a.stride - a.padding, left = cell % a.width * a.stride - a.padding;
        Vector<T> sum = Vector<T>::unpack(bias);
#pragma unroll
        for (int tap = 0; tap < KERNEL * KERNEL; ++tap) {
            const int y = top + tap / KERNEL, x = left + tap % KERNEL;
            uint4 bits = {};
            if (u32(y) < u32(a.input_height) && u32(x) < u32(a.input_width)) bits = input[(y * a.input_width + x) * a.vector_count];
            const Vector<T> values = Vector<T>::unpack(bits);
            const Vector<T> weights = Vector<T>::unpack(__ldg(a.weights + tap * a.vector_count + vector));
#pragma unroll
            for (int i = 0; i < SIZE; ++i) sum.value[i] = fmaf(values.value[i], weights.value[i], sum.value[i]);
        }
        apply_activation(sum.value, a.activation);
        a.output[(size_t(blockIdx.z) * cell_count + cell) * a.vector_count + vector] = sum.pack();
#pragma unroll
        for (int i = 0; i < SIZE; ++i) total.value[i] += sum.value[i];
    }
    if (!a.partial_sums) return;

#pragma unroll
    for (int i = 0; i < SIZE; ++i) thread_sums[threadIdx.x * SIZE + i] = total.value[i];
    __syncthreads();
    const int slab_channels = a.slab_vectors * SIZE, channel = blockIdx.y * slab_channels + threadIdx.x;
    if (int(threadIdx.x) >= slab_channels || channel >= a.vector_count * SIZE) return;
    float sum = 0;
#pragma unroll 16
    for (int cell = 0; cell < block_cells; ++cell) sum += thread_sums[cell * slab_channels + threadIdx.x];
    a.partial_sums[(blockIdx.z * gridDim.x + blockIdx.x) * a.vector_count * SIZE + channel] = sum;
}

// The dot product of `vector_count` vectors of `weights` with `values`, shared among LANES adjacent lanes.
template <class T, int LANES>
__device__ inline float compute_dot_product(const uint4* weights, const float* values, int vector_count) {
    float sum = 0;
#pragma unroll 4
    for (int vector = threadIdx.x % LANES; vector < vector_count; vector += LANES) {
        const Vector<T> weight = Vector<T>::unpack(__ldg(weights + vector));
#pragma unroll
        for (int i = 0; i < Vector<T>::SIZE; ++i) sum = fmaf(weight.value[i], values[vector * Vector<T>::SIZE + i], sum);
    }
#pragma unroll
    for (int flip = LANES / 2; flip; flip /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, flip);
    return sum;
}

// hidden = relu(squeeze_weights * the mean of the output + squeeze_bias), with a warp for each value.
// Grid (ceil(hidden_count / 32), N), 1,024 threads.
template <class T>
__device__ inline void squeeze(const Depthwise& a) {
    __shared__ float4 group_sums[MAX_SQUEEZED_CHANNELS / 4];
    __shared__ float sums[MAX_SQUEEZED_CHANNELS];
    const int channels = a.vector_count * Vector<T>::SIZE, quads = channels / 4, group_count = min(1024 / quads, a.partial_count);
    const int row = min(int(blockIdx.x * 32 + threadIdx.x / 32), a.hidden_count - 1);
    const float bias = __ldg(a.squeeze_bias + row);
    prefetch_row<32>(a.squeeze_weights + row * a.vector_count, a.vector_count);
    wait_for_previous_kernel();

    if (int(threadIdx.x) < group_count * quads) {
        const float4* partial_sums = reinterpret_cast<const float4*>(a.partial_sums) + blockIdx.y * a.partial_count * quads;
        float4 sum = {};
#pragma unroll 4
        for (int index = threadIdx.x; index < a.partial_count * quads; index += group_count * quads) {
            const float4 part = partial_sums[index];
            sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
        }
        group_sums[threadIdx.x] = sum;
    }
    __syncthreads();
    for (int channel = threadIdx.x; channel < channels; channel += 1024) {
        float sum = 0;
#pragma unroll 8
        for (int group = 0; group < group_count; ++group) sum += reinterpret_cast<float*>(group_sums)[group * channels + channel];
        sums[channel] = sum;
    }
    __syncthreads();
    const float product = compute_dot_product<T, 32>(a.squeeze_weights + row * a.vector_count, sums, a.vector_count);
    float value[1] = {product / (a.height * a.width) + bias};
    apply_activation(value, RELU);
    if (threadIdx.x % 32 == 0 && row == int(blockIdx.x * 32 + threadIdx.x / 32)) a.hidden[blockIdx.y * a.hidden_count + row] = value[0];
}

// output *= hardsigmoid(excite_weights * hidden + excite_bias). The grid is that of `convolve_depthwise`.
template <class T>
__device__ inline void excite(const Depthwise& a) {
    constexpr int SIZE = Vector<T>::SIZE;
    __shared__ float gates[MAX_SLAB_CHANNELS], hidden[MAX_SQUEEZED_CHANNELS];
    const int channel = min(int(blockIdx.y * a.slab_vectors * SIZE + threadIdx.x / 4), a.vector_count * SIZE - 1);
    const int hidden_vectors = a.hidden_count / SIZE;
    const float bias = __ldg(a.excite_bias + channel);
    prefetch_row<4>(a.excite_weights + channel * hidden_vectors, hidden_vectors);
    wait_for_previous_kernel();

    const int part = threadIdx.x % a.slab_vectors, vector = blockIdx.y * a.slab_vectors + part, block_cells = 256 / a.slab_vectors;
    const int cell_count = vector < a.vector_count ? a.height * a.width : 0, step = gridDim.x * block_cells;
    uint4* output = a.output + size_t(blockIdx.z) * cell_count * a.vector_count + vector;
    int cell = blockIdx.x * block_cells + threadIdx.x / a.slab_vectors;
    uint4 next = {};  // Each load is issued one step before its use.
    if (cell < cell_count) next = output[cell * a.vector_count];
    for (int index = threadIdx.x; index < a.hidden_count; index += 256) hidden[index] = a.hidden[blockIdx.z * a.hidden_count + index];
    __syncthreads();
    float gate[1] = {compute_dot_product<T, 4>(a.excite_weights + channel * hidden_vectors, hidden, hidden_vectors) + bias};
    apply_activation(gate, HARDSIGMOID);
    if (threadIdx.x % 4 == 0) gates[threadIdx.x / 4] = gate[0];
    __syncthreads();
    for (; cell < cell_count; cell += step) {
        Vector<T> values = Vector<T>::unpack(next);
        if (cell + step < cell_count) next = output[(cell + step) * a.vector_count];
#pragma unroll
        for (int i = 0; i < SIZE; ++i) values.value[i] *= gates[part * SIZE + i];
        output[cell * a.vector_count] = values.pack();
    }
}

#define ARGUMENTS const __grid_constant__ Depthwise a
extern "C" __global__ void __launch_bounds__(256, 2) depthwise_3_fp32(ARGUMENTS) { convolve_depthwise<float, 3>(a); }
extern "C" __global__ void __launch_bounds__(256, 2) depthwise_3_fp16(ARGUMENTS) { convolve_depthwise<u16, 3>(a); }
extern "C" __global__ void __launch_bounds__(256, 1) depthwise_5_fp32(ARGUMENTS) { convolve_depthwise<float, 5>(a); }
extern "C" __global__ void __launch_bounds__(256, 2) depthwise_5_fp16(ARGUMENTS) { convolve_depthwise<u16, 5>(a); }
extern "C" __global__ void __launch_bounds__(1024, 1) squeeze_fp32(ARGUMENTS) { squeeze<float>(a); }
extern "C" __global__ void __launch_bounds__(1024, 1) squeeze_fp16(ARGUMENTS) { squeeze<u16>(a); }
extern "C" __global__ void __launch_bounds__(256, 2) excite_fp32(ARGUMENTS) { excite<float>(a); }
extern "C" __global__ void __launch_bounds__(256, 2) excite_fp16(ARGUMENTS) { excite<u16>(a); }
