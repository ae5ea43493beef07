// Replaces the kernels' header of this name. Copies and products complete at once, and a warp that waits
// for a barrier yields to the others. fake_driver.py writes the tensor maps.
#pragma once
#include <tensor_core.cuh>

struct alignas(64) TensorMap {
    const u16* elements;
    long long channels, width, height, batch, box_rows, stride, lower[2], upper[2], unused[5];
};

struct Barrier {
    unsigned char parity, arrival_count;
    short pending_arrivals;
    int pending_bytes;
};

constexpr u32 DYNAMIC_SHARED_ADDRESS = 1040;  // CUDA promises an alignment of only 16 bytes.

inline u32 get_shared_address(const void* pointer) {
    return static_cast<const char*>(pointer) - reinterpret_cast<char*>(dynamic_shared) + DYNAMIC_SHARED_ADDRESS;
}

template <class T>
T* get_pointer(u32 address) { return reinterpret_cast<T*>(reinterpret_cast<char*>(dynamic_shared) + address - DYNAMIC_SHARED_ADDRESS); }

inline u16* get_swizzled(u32 address) { return get_pointer<u16>(address ^ (address >> 7 & 7) << 4); }

inline void update_barrier(u32 address, int arrivals, int byte_count) {
    Barrier& barrier = *get_pointer<Barrier>(address);
    barrier.pending_arrivals -= arrivals, barrier.pending_bytes += byte_count, has_progressed = true;
    if (barrier.pending_arrivals < 0) fail("too many arrivals at a barrier", __LINE__);
    if (!barrier.pending_arrivals && !barrier.pending_bytes) barrier.parity ^= 1, barrier.pending_arrivals = barrier.arrival_count;
}

inline void init_barrier(u32 address, int count) { *get_pointer<Barrier>(address) = {0, (unsigned char)count, short(count), 0}; }
inline void arrive_at_barrier(u32 address) { update_barrier(address, 1, 0); }
inline void expect_bytes(u32 address, int byte_count) { update_barrier(address, 1, byte_count); }

inline void wait_for_barrier(u32 address, u32 parity, int line = __builtin_LINE()) {
    while (!__ballot_sync(ALL_LANES, get_pointer<Barrier>(address)->parity != parity, line)) wait_at(SPINNING, line);
}

inline void copy_windows(u32 destination, const TensorMap& map, u32 barrier, int channel, int x, int y, int image, u16 dx, u16 dy) {
    if (destination % 1024) fail("a swizzled copy is not aligned to 1,024 bytes", __LINE__);
    for (int row = 0; row < map.box_rows; ++row) {
        const bool is_inside = u32(x + dx) < map.width && u32(y + dy) < map.height && image < map.batch;
        const long long first = ((image * map.height + y + dy) * map.width + x + dx) * map.channels + channel;
        for (int k = 0; k < 64; ++k)
            *get_swizzled(destination + 128 * row + 2 * k) = is_inside && channel + k < map.channels ? map.elements[first + k] : 0;
        if ((x += map.stride) >= map.width + map.upper[0]) x = map.lower[0], y += map.stride;
        if (y >= map.height + map.upper[1]) y = map.lower[1], ++image;
    }
    update_barrier(barrier, 0, -128 * map.box_rows);
}

inline void copy_tile(u32 destination, const TensorMap& map, u32 barrier, int column, int row) {
    copy_windows(destination, map, barrier, column, row, 0, 0, 0, 0);
}

inline int get_warp_index() { return threadIdx.x / 32; }
inline bool elect_lane() { return threadIdx.x % 32 == 0; }
inline u32 pack_rectified_halves(float first, float second) { return pack_halves(first < 0 ? 0 : first, second < 0 ? 0 : second); }
inline void copy_vector_async(uint4* destination, const uint4* source) { *destination = *source; }
inline void prefetch_tensor_map(const TensorMap&) {}
inline void wait_for_vector_copies() {}
inline void begin_products() {}
inline void commit_products() {}
template <int> void wait_for_products() {}
template <int SIZE> void fence_registers(float (&)[SIZE]) {}

template <int SIZE>
void multiply_accumulate(float (&sums)[SIZE], u32 left, u32 right) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    for (int i = 0; i < SIZE; ++i) {
        const int row = 16 * warp + lane / 4 + 8 * (i / 2 % 2), column = 8 * (i / 4) + 2 * (lane % 4) + i % 2;
        for (int offset = 0; offset < 32; offset += 16) {
            const u16 *a = get_swizzled(16 * left + 128 * row + offset), *b = get_swizzled(16 * right + 128 * column + offset);
            for (int k = 0; k < 8; ++k) sums[i] += to_float(a[k]) * to_float(b[k]);
        }
    }
}
