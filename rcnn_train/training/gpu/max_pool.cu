// Max pooling of a channels-last tensor, forward only. PyTorch's also writes an int64 index for each output,
// which a frozen stem never reads. Grid (ceil(output vectors / 256)), 256 threads, one for each 16-byte vector.
#include <elements.cuh>

constexpr int KERNEL_SIZE = 3, STRIDE = 2, PADDING = 1;

struct Arguments {
    const uint4* input;  // (N, height, width, depth)
    uint4* output;       // (N, output_height, output_width, depth)
    int vector_count, depth, height, width, output_height, output_width;
    Precision precision;
};

template <class T>
__device__ inline void pool_window(const Arguments& a) {
    const u32 index = blockIdx.x * 256 + threadIdx.x;
    if (index >= u32(a.vector_count)) return;
    const u32 cell = index / a.depth, row = cell / a.output_width;
    const int top = row % a.output_height * STRIDE - PADDING, left = cell % a.output_width * STRIDE - PADDING;
    const uint4* image = a.input + size_t(row / a.output_height) * a.height * a.width * a.depth + index % a.depth;
    uint4 window[KERNEL_SIZE * KERNEL_SIZE];
#pragma unroll
    for (int i = 0; i < KERNEL_SIZE * KERNEL_SIZE; ++i) {
        // A padded position reads the nearest cell instead, which is in the window too.
        const int y = min(max(top + i / KERNEL_SIZE, 0), a.height - 1);
        const int x = min(max(left + i % KERNEL_SIZE, 0), a.width - 1);
        window[i] = __ldg(image + size_t(y * a.width + x) * a.depth);
    }
    Vector<T> maximum = Vector<T>::unpack(window[0]);
#pragma unroll
    for (int i = 1; i < KERNEL_SIZE * KERNEL_SIZE; ++i) {
        const Vector<T> values = Vector<T>::unpack(window[i]);
#pragma unroll
        for (int j = 0; j < Vector<T>::SIZE; ++j) maximum.value[j] = fmaxf(maximum.value[j], values.value[j]);
    }
    a.output[index] = maximum.pack();
}

extern "C" __global__ void __launch_bounds__(256) max_pool(const __grid_constant__ Arguments a) {
    DISPATCH_PRECISION(pool_window, a);
}
