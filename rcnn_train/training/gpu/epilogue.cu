// What follows a convolution, in both directions: bias or batch norm, residual and ReLU.
//
// A channels-last tensor is a matrix of `row_count` rows and `depth` 16-byte vectors. The kernels that read one have
// a grid of (ceil(depth / 32), any) and 256 threads, and each thread stays in one column, so that its channels'
// coefficients and sums stay in registers. Sums are reduced in a fixed order, through `partial_sums`.
#include <select.cuh>

constexpr int BLOCK_THREADS = 256, MAX_BLOCK_COLUMNS = 32;

struct Arguments {
    const uint4* input;            // the convolution's output
    const uint4* residual;         // may be null; with `residual_width`, it has half the height and width
    const uint4* activation;       // the forward pass's output; null if it had no ReLU
    const uint4* gradient;         // of the forward pass's output
    const uint4* second_gradient;  // null, or another term of `gradient`
    uint4* output;
    const bool* image_mask;        // null, or (N): the images that count in the batch statistics
    float* partial_sums;           // (2, C, partial_count)
    float* coefficients;           // (6, C), with rows as in `Coefficient`
    const float* weight;           // (C)
    const float* bias;             // (C)
    float* weight_gradient;
    float* bias_gradient;
    float* running_mean;
    float* running_variance;
    long long* batch_count;
    int row_count, depth, channels, image_rows, partial_count, residual_width, relu;
    Precision precision;
    float momentum, epsilon;
};

enum Coefficient : int { MEAN, INVERSE_STD, SCALE, SHIFT, GRADIENT_SLOPE, GRADIENT_OFFSET };

// This thread's column and rows: `first_row`, then every `row_step`. A thread with no column has no rows.
struct Cursor {
    int block_columns, block_rows, column, first_row, row_step;

    __device__ explicit Cursor(const Arguments& a) {
        block_columns = min(a.depth, MAX_BLOCK_COLUMNS), block_rows = BLOCK_THREADS / block_columns;
        const int own_column = blockIdx.x * block_columns + threadIdx.x % block_columns;
        const int own_row = threadIdx.x / block_columns;
        column = min(own_column, a.depth - 1);
        first_row = own_column < a.depth && own_row < block_rows ? blockIdx.y * block_rows + own_row : a.row_count;
        row_step = gridDim.y * block_rows;
    }
};

template <class T>
__device__ inline Vector<T> load_channels(const float* values, const Cursor& cursor) {
    Vector<T> vector;
#pragma unroll
    for (int i = 0; i < Vector<T>::SIZE; ++i) vector.value[i] = values[cursor.column * Vector<T>::SIZE + i];
    return vector;
}

template <class T>
__device__ inline Vector<T> load_coefficient(const Arguments& a, Coefficient row, const Cursor& cursor) {
    return load_channels<T>(a.coefficients + row * a.channels, cursor);
}

__device__ inline bool is_counted(const Arguments& a, int row) {
    return !a.image_mask || a.image_mask[row / a.image_rows];
}

// The vectors that one row needs from up to four tensors.
struct Loaded {
    uint4 input, other, gradient, second_gradient;
};

// Call process(row, offset, load(row, offset)) for this thread's rows, with the loads of ROWS rows in flight.
template <int ROWS, class Load, class Process>
__device__ inline void for_each_row(const Arguments& a, const Cursor& cursor, Load load, Process process) {
    for (int first = cursor.first_row; first < a.row_count; first += ROWS * cursor.row_step) {
        Loaded loaded[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const int row = first + i * cursor.row_step;
            loaded[i] = row < a.row_count ? load(row, size_t(row) * a.depth + cursor.column) : Loaded{};
        }
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const int row = first + i * cursor.row_step;
            if (row < a.row_count) process(row, size_t(row) * a.depth + cursor.column, loaded[i]);
        }
    }
}

__shared__ float staged_sums[16 * BLOCK_THREADS];

// Add the threads' two sums over the block, and write them to the block's slot of `partial_sums`.
template <class T>
__device__ inline void store_partial_sums(const Arguments& a, const Cursor& cursor, const Vector<T> (&sums)[2]) {
    constexpr int SIZE = Vector<T>::SIZE;
#pragma unroll
    for (int i = 0; i < 2 * SIZE; ++i) staged_sums[i * BLOCK_THREADS + threadIdx.x] = sums[i / SIZE].value[i % SIZE];
    __syncthreads();
    for (int item = threadIdx.x; item < 2 * SIZE * cursor.block_columns; item += BLOCK_THREADS) {
        const int i = item / cursor.block_columns, column = item % cursor.block_columns;
        const int channel = (blockIdx.x * cursor.block_columns + column) * SIZE + i % SIZE;
        float sum = 0;
        for (int row = 0; row < cursor.block_rows; ++row)
            sum += staged_sums[i * BLOCK_THREADS + row * cursor.block_columns + column];
        if (channel < a.channels)
            a.partial_sums[(i / SIZE * a.channels + channel) * a.partial_count + blockIdx.y] = sum;
    }
}

// The totals of one channel, in every lane of the warp that calls it.
struct Totals {
    float first, second, row_count;
};

__device__ inline Totals add_partial_sums(const Arguments& a, int channel) {
    float first = 0, second = 0;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < a.partial_count; i += 32) {
        first += a.partial_sums[channel * a.partial_count + i];
        second += a.partial_sums[(a.channels + channel) * a.partial_count + i];
    }
    int image_count = 0;
    for (int i = threadIdx.x % 32; i < a.row_count / a.image_rows; i += 32)
        image_count += !a.image_mask || a.image_mask[i];
    return {sum_over_lanes<32>(first), sum_over_lanes<32>(second), float(max(sum_over_lanes<32>(image_count) * a.image_rows, 1))};
}

// output = input + bias + residual, or with `coefficients` input * SCALE + SHIFT + residual; then the ReLU.
// `output` may be `input`.
template <class T>
__device__ inline void apply_epilogue_typed(const Arguments& a) {
    const Cursor cursor(a);
    Vector<T> scale = {}, shift = {};
    if (a.coefficients) scale = load_coefficient<T>(a, SCALE, cursor), shift = load_coefficient<T>(a, SHIFT, cursor);
    else if (a.bias) shift = load_channels<T>(a.bias, cursor);
    const auto load = [&](u32 row, size_t offset) {
        Loaded loaded = {a.input[offset]};
        if (const u32 width = 2 * a.residual_width)
            offset = size_t(row / width / 2 * a.residual_width + row % width / 2) * a.depth + cursor.column;
        if (a.residual) loaded.other = __ldg(a.residual + offset);
        return loaded;
    };
    for_each_row<4>(a, cursor, load, [&](int, size_t offset, const Loaded& loaded) {
        Vector<T> x = Vector<T>::unpack(loaded.input);
        const Vector<T> residual = Vector<T>::unpack(loaded.other);
#pragma unroll
        for (int i = 0; i < Vector<T>::SIZE; ++i) {
            const float sum = fmaf(x.value[i], a.coefficients ? scale.value[i] : 1, shift.value[i]) + residual.value[i];
            x.value[i] = a.relu && sum < 0 ? 0 : sum;
        }
        a.output[offset] = x.pack();
    });
}

extern "C" __global__ void __launch_bounds__(256) apply_epilogue(const __grid_constant__ Arguments a) {
    DISPATCH_PRECISION(apply_epilogue_typed, a);
}

// The sums of input - pivot and of its square. The pivot is the first row, which is near enough to the mean that the
// variance does not cancel.
template <class T>
__device__ inline void sum_statistics_typed(const Arguments& a) {
    const Cursor cursor(a);
    const Vector<T> pivot = Vector<T>::unpack(a.input[cursor.column]);
    Vector<T> sums[2] = {};
    const auto load = [&](int, size_t offset) { return Loaded{__ldg(a.input + offset)}; };
    for_each_row<4>(a, cursor, load, [&](int row, size_t, const Loaded& loaded) {
        if (!is_counted(a, row)) return;
        const Vector<T> x = Vector<T>::unpack(loaded.input);
#pragma unroll
        for (int i = 0; i < Vector<T>::SIZE; ++i) {
            const float deviation = x.value[i] - pivot.value[i];
            sums[0].value[i] += deviation;
            sums[1].value[i] = fmaf(deviation, deviation, sums[1].value[i]);
        }
    });
    store_partial_sums(a, cursor, sums);
}

extern "C" __global__ void __launch_bounds__(256) sum_statistics(const __grid_constant__ Arguments a) {
    DISPATCH_PRECISION(sum_statistics_typed, a);
}

// Write the forward coefficients and update the running statistics. Grid (C / 8), 256 threads: a warp per channel.
extern "C" __global__ void __launch_bounds__(256) finish_statistics(const __grid_constant__ Arguments a) {
    const int channel = blockIdx.x * 8 + threadIdx.x / 32;
    const Totals totals = add_partial_sums(a, channel);
    if (threadIdx.x % 32) return;
    const float pivot = a.precision == Precision::BF16
                            ? __uint_as_float(u32(reinterpret_cast<const u16*>(a.input)[channel]) << 16)
                            : load_element(a.input, channel, a.precision == Precision::FP16);
    const float count = totals.row_count, deviation = totals.first / count, mean = pivot + deviation;
    const float difference = totals.second / count - deviation * deviation, variance = difference < 0 ? 0 : difference;
    const float inverse_std = 1 / sqrtf(variance + a.epsilon), scale = a.weight[channel] * inverse_std;
    a.coefficients[MEAN * a.channels + channel] = mean;
    a.coefficients[INVERSE_STD * a.channels + channel] = inverse_std;
    a.coefficients[SCALE * a.channels + channel] = scale;
    a.coefficients[SHIFT * a.channels + channel] = a.bias[channel] - mean * scale;
    a.running_mean[channel] += a.momentum * (mean - a.running_mean[channel]);
    a.running_variance[channel] += a.momentum * (variance * count / fmaxf(count - 1, 1) - a.running_variance[channel]);
    if (channel == 0) ++*a.batch_count;
}

// g = gradient + second_gradient where `activation` is positive, and 0 elsewhere. It goes to `output`, and the sums
// of g and g * (input - MEAN) go to `partial_sums`. Each of those pointers may be null.
template <class T>
__device__ inline void mask_gradient_typed(const Arguments& a) {
    const Cursor cursor(a);
    const Vector<T> mean = a.input ? load_coefficient<T>(a, MEAN, cursor) : Vector<T>{};
    Vector<T> sums[2] = {};
    const auto load = [&](int, size_t offset) {
        const auto read = [&](const uint4* tensor) { return tensor ? __ldg(tensor + offset) : uint4{}; };
        return Loaded{read(a.input), read(a.activation), __ldg(a.gradient + offset), read(a.second_gradient)};
    };
    for_each_row<2>(a, cursor, load, [&](int, size_t offset, const Loaded& loaded) {
        Vector<T> g = Vector<T>::unpack(loaded.gradient);
        const Vector<T> x = Vector<T>::unpack(loaded.input), activation = Vector<T>::unpack(loaded.other);
        const Vector<T> second = Vector<T>::unpack(loaded.second_gradient);
#pragma unroll
        for (int i = 0; i < Vector<T>::SIZE; ++i) {
            g.value[i] = a.activation && activation.value[i] <= 0 ? 0 : g.value[i] + second.value[i];
            sums[0].value[i] += g.value[i];
            sums[1].value[i] = fmaf(g.value[i], x.value[i] - mean.value[i], sums[1].value[i]);
        }
        if (a.output) a.output[offset] = g.pack();
    });
    if (a.partial_sums) store_partial_sums(a, cursor, sums);
}

extern "C" __global__ void __launch_bounds__(256) mask_gradient(const __grid_constant__ Arguments a) {
    DISPATCH_PRECISION(mask_gradient_typed, a);
}

// Write the bias's gradient and, for a batch norm, the weight's gradient and the backward coefficients.
// Grid (C / 8), 256 threads: a warp per channel.
extern "C" __global__ void __launch_bounds__(256) finish_gradient(const __grid_constant__ Arguments a) {
    const int channel = blockIdx.x * 8 + threadIdx.x / 32;
    const Totals totals = add_partial_sums(a, channel);
    if (threadIdx.x % 32) return;
    a.bias_gradient[channel] = totals.first;
    if (!a.coefficients) return;
    const float inverse_std = a.coefficients[INVERSE_STD * a.channels + channel];
    const float factor = -a.coefficients[SCALE * a.channels + channel] / totals.row_count;
    a.weight_gradient[channel] = totals.second * inverse_std;
    a.coefficients[GRADIENT_SLOPE * a.channels + channel] = factor * totals.second * inverse_std * inverse_std;
    a.coefficients[GRADIENT_OFFSET * a.channels + channel] = factor * totals.first;
}

// The gradient of a batch norm's input, from the masked `gradient` of its output. Uncounted images get 0.
template <class T>
__device__ inline void backpropagate_norm_typed(const Arguments& a) {
    const Cursor cursor(a);
    const Vector<T> mean = load_coefficient<T>(a, MEAN, cursor), scale = load_coefficient<T>(a, SCALE, cursor);
    const Vector<T> slope = load_coefficient<T>(a, GRADIENT_SLOPE, cursor);
    const Vector<T> shift = load_coefficient<T>(a, GRADIENT_OFFSET, cursor);
    const auto load = [&](int, size_t offset) {
        return Loaded{__ldg(a.input + offset), {}, __ldg(a.gradient + offset)};
    };
    for_each_row<2>(a, cursor, load, [&](int row, size_t offset, const Loaded& loaded) {
        Vector<T> g = Vector<T>::unpack(loaded.gradient);
        const Vector<T> x = Vector<T>::unpack(loaded.input);
#pragma unroll
        for (int i = 0; i < Vector<T>::SIZE; ++i) {
            const float correction = fmaf(x.value[i] - mean.value[i], slope.value[i], shift.value[i]);
            g.value[i] = fmaf(g.value[i], scale.value[i], correction);
        }
        a.output[offset] = is_counted(a, row) ? g.pack() : uint4{};
    });
}

extern "C" __global__ void __launch_bounds__(256) backpropagate_norm(const __grid_constant__ Arguments a) {
    DISPATCH_PRECISION(backpropagate_norm_typed, a);
}
