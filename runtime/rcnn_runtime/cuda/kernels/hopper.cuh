// Hopper's asynchronous instructions (sm 90a): transaction barriers, tensor copies and warpgroup products.
// A shared-memory address is a 32-bit offset, as `get_shared_address` returns it.
#pragma once
#include <elements.cuh>

struct alignas(64) TensorMap {
    u64 opaque[16];
};

__device__ inline u32 get_shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The compiler knows that the result is the same in every lane, and keeps what follows from it in uniform registers.
__device__ inline int get_warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// True in one lane of the warp.
__device__ inline bool elect_lane() {
    u32 is_elected;
    asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xffffffff;\nselp.u32 %0, 1, 0, elected;\n}" : "=r"(is_elected));
    return is_elected;
}

// As `pack_halves` after ReLU. A NaN stays a NaN.
__device__ inline u32 pack_rectified_halves(float first, float second) {
    u32 pair;
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

__device__ inline void init_barrier(u32 barrier, int arrival_count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.mbarrier_init.release.cluster;" ::"r"(barrier), "r"(arrival_count) : "memory");
}

__device__ inline void arrive_at_barrier(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until copies of `byte_count` bytes have completed on the barrier.
__device__ inline void expect_bytes(u32 barrier, int byte_count) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(byte_count) : "memory");
}

// Waits for the end of the phase with this `parity`. A new barrier counts as having ended a phase of parity 1.
__device__ inline void wait_for_barrier(u32 barrier, u32 parity) {
    asm volatile("{\n.reg .pred done;\n"
                 "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra retry;\n}" ::"r"(barrier), "r"(parity) : "memory");
}

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the map's box at (`row`, `column`) of a matrix. Elements outside the matrix are zero.
__device__ inline void copy_tile(u32 destination, const TensorMap& map, u32 barrier, int column, int row) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(destination), "l"(&map), "r"(barrier), "r"(column), "r"(row) : "memory");
}

// Copies one tap (`dx`, `dy`) of successive convolution windows, from the window whose corner is (`x`, `y`).
__device__ inline void copy_windows(u32 destination, const TensorMap& map, u32 barrier, int channel, int x, int y,
                                    int image, u16 dx, u16 dy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 ::"r"(destination), "l"(&map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy)
                 : "memory");
}

__device__ inline void copy_vector_async(uint4* destination, const uint4* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(get_shared_address(destination)), "l"(source) : "memory");
}

__device__ inline void wait_for_vector_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int MAX_PENDING_GROUPS>
__device__ inline void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(MAX_PENDING_GROUPS) : "memory");
}

// Keeps the compiler from moving accesses of `sums` across the asynchronous products that write them.
template <int SIZE>
__device__ inline void fence_registers(float (&sums)[SIZE]) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#define NAMES_TO_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
    "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_TO_64 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
    "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_TO_128 "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
    "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
    "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
    "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define PRODUCT(columns, names, matrices) \
    "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32.f16.f16 {" names "}, " matrices ", 1, 1, 1, 0, 0;"

// sums (64, 2 * SIZE) += left (64, 16) * transposed right (2 * SIZE, 16), across a warpgroup. The matrices'
// addresses are in units of 16 bytes. Their rows are 128 bytes apart, with the tensor copies' 128-byte swizzle.
// Lane l of warp w has, in sums[4j + i], row 16w + l / 4 + 8 * (i / 2) and column 8j + 2 * (l % 4) + i % 2.
template <int SIZE>
__device__ inline void multiply_accumulate(float (&sums)[SIZE], u32 left, u32 right) {
    constexpr u64 LAYOUT = 1ull << 62 | 64ull << 32;  // the swizzle, and 1,024 bytes for each 8 rows
    const u64 a = LAYOUT | (left + 0x10000), b = LAYOUT | (right + 0x10000);
    if constexpr (SIZE == 32) {
        asm volatile(PRODUCT("64", NAMES_TO_32, "%32, %33") : SUMS_32(0) : "l"(a), "l"(b));
    } else if constexpr (SIZE == 64) {
        asm volatile(PRODUCT("128", NAMES_TO_32 "," NAMES_TO_64, "%64, %65") : SUMS_32(0), SUMS_32(32) : "l"(a), "l"(b));
    } else {
        asm volatile(PRODUCT("256", NAMES_TO_32 "," NAMES_TO_64 "," NAMES_TO_128, "%128, %129")
                     : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96) : "l"(a), "l"(b));
    }
}
