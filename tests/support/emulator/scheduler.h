// Runs a grid on one CPU thread, with a fibre for each CUDA thread. Blocks, warps and lanes run in a new random
// order each time, and each gets as far ahead as barriers allow, so a missing barrier changes the result.
#pragma once
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

constexpr int MAX_THREADS = 1024, MAX_SHARED_BYTES = 227 * 1024, POISON = 0xcb;
// Not a power of two, or the tops of all stacks would share their cache sets.
constexpr int STACK_BYTES = 64 * 1024 + 448;

struct Index { unsigned x, y, z; };
struct Launch { Index grid, block; unsigned shared_bytes, seed; const void* arguments; };
enum State { READY, WARP_BARRIER, BLOCK_BARRIER, SPINNING, DONE };
struct Fibre { void* resume[5]; State state; int line; unsigned warp_value; };

static Index threadIdx, blockIdx, blockDim, gridDim;
static Fibre fibres[MAX_THREADS], *running;
static void* scheduler[5];
static void (*body)(const void*);
static const void* body_arguments;
static unsigned warp_values[32], ballot;
static unsigned long long random_state;
static char failure[200];
static bool has_progressed;  // whether anything happened that a spinning warp may be waiting for

// swapcontext makes a system call for each switch, so ucontext only starts the fibres.
[[gnu::noipa]] static void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] static void switch_to(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }

static void wait_at(State state, int line) {
    running->state = state, running->line = line;
    switch_to(running->resume, scheduler);
}

static bool record_failure(const char* what, int line) {
    snprintf(failure, sizeof failure, "%s (line %d, block %u %u %u)", what, line, blockIdx.x, blockIdx.y, blockIdx.z);
    return false;
}

static void fail(const char* what, int line) { record_failure(what, line), wait_at(DONE, line); }

// g++'s -fsanitize=alignment,bounds calls these. A GPU faults on a misaligned access, where a CPU does not.
struct SourceLocation { const char* file; int line; };
extern "C" [[gnu::visibility("hidden")]] void __ubsan_handle_type_mismatch_v1(void* location, void*) {
    fail("misaligned access", static_cast<SourceLocation*>(location)->line);
}
extern "C" [[gnu::visibility("hidden")]] void __ubsan_handle_out_of_bounds(void* location, void*) {
    fail("index out of bounds", static_cast<SourceLocation*>(location)->line);
}

static void fibre_main() {
    for (;;) wait_at(DONE, 0), body(body_arguments);
}

[[gnu::noipa]] static void start(ucontext_t* context) { if (!__builtin_setjmp(scheduler)) setcontext(context); }

static void start_fibres() {
    static char* stacks = static_cast<char*>(malloc(size_t(MAX_THREADS) * STACK_BYTES));
    for (int i = 0; i < MAX_THREADS; ++i) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack.ss_sp = stacks + size_t(i) * STACK_BYTES, context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&context, fibre_main, 0);
        running = fibres + i;
        start(&context);
    }
}

static unsigned random_below(unsigned limit) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    return (random_state >> 32) * limit >> 32;
}

static void shuffle(unsigned* order, unsigned size) {
    for (unsigned i = 0; i < size; ++i) {
        const unsigned other = random_below(i + 1);
        order[i] = other == i ? i : order[other], order[other] = i;
    }
}

// Runs a warp until it ends or reaches a barrier of the block.
static bool run_warp(unsigned first) {
    for (Fibre* lanes = fibres + first;;) {
        unsigned order[32];
        shuffle(order, 32);
        for (unsigned lane : order) {
            running = lanes + lane, threadIdx.x = first + lane;
            switch_to(scheduler, running->resume);
            if (*failure) return false;
        }
        ballot = 0;
        for (int lane = 0; lane < 32; ++lane) {
            if (lanes[lane].state != lanes->state || lanes[lane].line != lanes->line)
                return record_failure("lanes wait at different barriers", lanes[lane].line ?: lanes->line);
            warp_values[lane] = lanes[lane].warp_value, ballot |= (warp_values[lane] & 1) << lane;
        }
        if (lanes->state != WARP_BARRIER) return true;
    }
}

static bool run_block() {
    do {
        for (bool is_first = true, is_spinning = true; is_spinning; is_first = false) {
            unsigned order[MAX_THREADS / 32];
            shuffle(order, blockDim.x / 32);
            is_spinning = false, has_progressed = is_first;
            for (unsigned i = 0; i < blockDim.x / 32; ++i) {
                const Fibre& warp = fibres[32 * order[i]];
                if ((is_first || warp.state == SPINNING) && !run_warp(32 * order[i])) return false;
                is_spinning |= warp.state == SPINNING;
            }
            if (is_spinning && !has_progressed) return record_failure("deadlock", 0);
        }
        for (unsigned i = 0; i < blockDim.x; i += 32)
            if (fibres[i].line != fibres->line)
                return record_failure("warps wait at different barriers", fibres[i].line ?: fibres->line);
    } while (fibres->state != DONE);
    return true;
}

struct Span { char* start; size_t size; };

// The thread-local storage that holds `address`.
static Span find_shared_memory(void* address) {
    Span span = {static_cast<char*>(address), 0};
    dl_iterate_phdr([](dl_phdr_info* library, size_t, void* result) {
        Span& span = *static_cast<Span*>(result);
        char* start = static_cast<char*>(library->dlpi_tls_data);
        for (int i = 0; start && i < library->dlpi_phnum; ++i) {
            const auto& segment = library->dlpi_phdr[i];
            if (segment.p_type == PT_TLS && start <= span.start && span.start < start + segment.p_memsz)
                return span = {start, segment.p_memsz}, 1;
        }
        return 0;
    }, &span);
    return span;
}

// Returns what went wrong, or null.
static const char* run_grid(const Launch& launch, unsigned max_threads, void* dynamic, void (*kernel)(const void*)) {
    gridDim = launch.grid, blockDim = launch.block;
    if (blockDim.x % 32 || blockDim.x > max_threads || blockDim.y * blockDim.z != 1) return "bad block shape";
    if (!running || *failure) start_fibres();
    body = kernel, body_arguments = launch.arguments, random_state = launch.seed, *failure = 0;

    const Span shared = find_shared_memory(dynamic);
    const char* dynamic_end = static_cast<char*>(dynamic) + launch.shared_bytes;
    const size_t unused_bytes = MAX_SHARED_BYTES - launch.shared_bytes;
    char* const after = static_cast<char*>(dynamic) + MAX_SHARED_BYTES;
    memset(shared.start, POISON, shared.size);

    const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    unsigned* order = static_cast<unsigned*>(malloc(blocks * sizeof(unsigned)));
    shuffle(order, blocks);
    for (unsigned i = 0; i < blocks; ++i) {
        blockIdx = {order[i] % gridDim.x, order[i] / gridDim.x % gridDim.y, order[i] / gridDim.x / gridDim.y};
        memset(shared.start, POISON, dynamic_end - shared.start);
        memset(after, POISON, shared.start + shared.size - after);
        if (!run_block()) break;
    }
    free(order);
    if (unused_bytes && (*dynamic_end != char(POISON) || memcmp(dynamic_end, dynamic_end + 1, unused_bytes - 1))) return "dynamic shared memory overrun";
    return *failure ? failure : nullptr;
}
