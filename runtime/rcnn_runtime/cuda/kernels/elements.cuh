// Reading and writing tensors of either precision. All arithmetic is float32.
#pragma once
#include <half.cuh>

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = 0xffffffffu;

extern __shared__ uint4 dynamic_shared[];

// bfloat16, as the upper 16 bits of a float32.
struct BFloat16 {
    u16 bits;
};

// Round `low` and `high` to the nearest even bfloat16, and return them as the two halves of a word.
__device__ inline u32 pack_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    const auto round_bits = [](float value) {
        const u32 bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return round_bits(low) | round_bits(high) << 16;
#endif
}

template <class T> constexpr bool IS_BFLOAT16 = false;
template <> constexpr bool IS_BFLOAT16<BFloat16> = true;

__device__ inline float to_float(float value) { return value; }
__device__ inline void store_element(float& element, float value) { element = value; }
__device__ inline void store_element(u16& element, float value) { element = to_half(value); }
__device__ inline void store_element(BFloat16& element, float value) { element.bits = u16(pack_bfloat16(value, 0)); }

__device__ inline float load_element(const void* tensor, size_t index, bool is_half) {
    return is_half ? to_float(static_cast<const u16*>(tensor)[index]) : static_cast<const float*>(tensor)[index];
}

// The 16 bytes of one load or store, as float32 values. T is float, BFloat16, or u16 for half precision.
template <class T>
struct Vector {
    static constexpr int SIZE = 16 / sizeof(T);
    float value[SIZE];

    __device__ static Vector unpack(uint4 bits) {
        const u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
        Vector vector;
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            if constexpr (SIZE == 4) vector.value[i] = __uint_as_float(words[i]);
            else if constexpr (IS_BFLOAT16<T>) vector.value[i] = __uint_as_float(words[i / 2] >> (i % 2 * 16) << 16);
            else vector.value[i] = to_float(u16(words[i / 2] >> (i % 2 * 16)));
        }
        return vector;
    }

    __device__ uint4 pack() const {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if constexpr (SIZE == 4) words[i] = __float_as_uint(value[i]);
            else if constexpr (IS_BFLOAT16<T>) words[i] = pack_bfloat16(value[2 * i], value[2 * i + 1]);
            else words[i] = to_half(value[2 * i]) | u32(to_half(value[2 * i + 1])) << 16;
        }
        return make_uint4(words[0], words[1], words[2], words[3]);
    }
};

enum class Precision : int { FP32, FP16, BF16 };

// Call function<T>(arguments) with the element type of `arguments.precision`. This is a macro because NVRTC
// 13.0 treats a generic lambda in a kernel as a host function.
#define DISPATCH_PRECISION(function, arguments)                                \
    (arguments.precision == Precision::FP32   ? function<float>(arguments)     \
     : arguments.precision == Precision::FP16 ? function<u16>(arguments)       \
                                              : function<BFloat16>(arguments))
