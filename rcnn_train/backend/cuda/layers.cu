// Passes over whole maps, around the library's layers. T is float, or u16 for half precision.
#include <activation.cuh>

struct Epilogue {
    uint4* values;          // (rows, width, depth) vectors, where rows is N * H
    const uint4* bias;      // (depth)
    const uint4* residual;  // null, or as `values` but with `shift` halvings of rows and width
    u32 vectors, width, depth, shift;
    Activation activation;
};

constexpr int VECTORS_PER_THREAD = 4;

// values = activation(values + bias + residual). Grid (ceil(vectors / 1024)), 256 threads.
template <class T>
__device__ inline void epilogue(const Epilogue& a) {
    const u32 first = blockIdx.x * 256 * VECTORS_PER_THREAD + threadIdx.x;
    uint4 values[VECTORS_PER_THREAD] = {}, residuals[VECTORS_PER_THREAD] = {};
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
        u32 index = first + 256 * i;
        if (index >= a.vectors) break;
        values[i] = a.values[index];
        if (a.shift) {
            const u32 cell = index / a.depth, row = cell / a.width >> a.shift, column = cell % a.width >> a.shift;
            index = (row * (a.width >> a.shift) + column) * a.depth + index % a.depth;
        }
        if (a.residual) residuals[i] = __ldg(a.residual + index);
    }
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
        const u32 index = first + 256 * i;
        if (index >= a.vectors) break;
        Vector<T> sum = Vector<T>::unpack(values[i]);
        const Vector<T> bias = Vector<T>::unpack(__ldg(a.bias + index % a.depth));
        const Vector<T> residual = Vector<T>::unpack(residuals[i]);
#pragma unroll
        for (int j = 0; j < Vector<T>::SIZE; ++j) sum.value[j] = sum.value[j] + bias.value[j] + residual.value[j];
        apply_activation(sum.value, a.activation);
        a.values[index] = sum.pack();
    }
}

extern "C" __global__ void __launch_bounds__(256) epilogue_fp32(const __grid_constant__ Epilogue a) {
    epilogue<float>(a);
}

extern "C" __global__ void __launch_bounds__(256) epilogue_fp16(const __grid_constant__ Epilogue a) {
    epilogue<u16>(a);
}

constexpr int MAX_CHECKED_TENSORS = 32;

struct OverflowCheck {
    const uint4* tensors[MAX_CHECKED_TENSORS];  // in half precision
    u32 vector_counts[MAX_CHECKED_TENSORS];
    unsigned char* flags;  // one for each block, so that nothing has to clear them
    int tensor_count;
};

// Sets a block's flag to whether its part of the tensors has an infinity or a NaN. Any grid, 512 threads.
extern "C" __global__ void __launch_bounds__(512) check_overflow(const __grid_constant__ OverflowCheck a) {
    __shared__ u32 warp_votes[16];
    u32 carries = 0;
    for (int tensor = 0; tensor < a.tensor_count; ++tensor) {
#pragma unroll 4
        for (u32 index = blockIdx.x * 512 + threadIdx.x; index < a.vector_counts[tensor]; index += gridDim.x * 512) {
            const uint4 bits = __ldg(a.tensors[tensor] + index);
            // Adding one to an exponent carries into the sign bit only if the exponent is all ones.
            const auto carry = [](u32 pair) { return (pair & 0x7c007c00) + 0x04000400; };
            carries |= carry(bits.x) | carry(bits.y) | carry(bits.z) | carry(bits.w);
        }
    }
    const u32 votes = __ballot_sync(ALL_LANES, carries & 0x80008000);
    if (threadIdx.x % 32 == 0) warp_votes[threadIdx.x / 32] = votes;
    __syncthreads();
    const u32 block_votes = __ballot_sync(ALL_LANES, warp_votes[threadIdx.x % 16]);
    if (threadIdx.x == 0) a.flags[blockIdx.x] = block_votes != 0;
}
