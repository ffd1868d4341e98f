/* Runs a grid, one thread at a time.
 *
 * A thread runs until it must meet others, and a warp until it must meet the block, so whoever
 * comes first in the order is as far ahead as CUDA allows. A missing barrier then shows in one of
 * the two orders. A thread that meets nobody costs a call: the next one takes over its stack. */
#include <sys/mman.h>

#include "tests/unit/cuda/stand_in/internals.h"

dim3 threadIdx;
dim3 blockIdx;
dim3 blockDim;

/* With room behind for the bytes that tell of an overrun, where no sanitizer does. */
constexpr size_t WATCHED_BYTES = 4096;
alignas(128) uint8_t bh_shared_memory[stand_in::MOST_SHARED_BYTES + WATCHED_BYTES];

/* Leaves the present stack's top in `*from`, and goes on where `to` left off. */
extern "C" void stand_in_switch(void **from, void *to);
asm(R"(
    .pushsection .text
    .type stand_in_switch, @function
stand_in_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

/* The frames of a finished thread are abandoned, which would leave their red zones behind. */
#define UNSANITIZED __attribute__((no_sanitize("address", "undefined")))

namespace stand_in
{
namespace
{

constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t GUARD_BYTES = 4096;
constexpr int SAVED_REGISTERS = 6;

enum Kind : uint32_t {
    START,
    EXIT,
    BARRIER,
    WARP_BARRIER,
    SHUFFLE,
};

const char *const kind_names[] = {"its start", "its end", "__syncthreads()", "__syncwarp()",
                                  "a shuffle"};

/* Where a thread waits. */
struct Stop {
    Kind kind;
    int line;
    uint32_t collective_calls; /* since its last */
};

struct Warp {
    Stop stop;
    uint32_t round;
    uint32_t values[2][WARP]; /* by turns, since a lane may reach its next shuffle at once */
};

const Launch *running;
void *scheduler;
char *stacks[MOST_THREADS];
void *resumptions[MOST_THREADS]; /* NULL before a thread's start */
Warp warps[MOST_THREADS / WARP];
uint32_t collective_calls;

UNSANITIZED uint32_t in_order(uint32_t turn, uint32_t count)
{
    return settings.is_reversed ? count - 1 - turn : turn;
}

[[noreturn]] void report_divergence(Stop one, Stop other)
{
    fault("in block %u, threads part ways: one is at %s in line %d after %u calls of wmma, and "
          "another at %s in line %d after %u",
          blockIdx.x, kind_names[one.kind], one.line, one.collective_calls, kind_names[other.kind],
          other.line, other.collective_calls);
}

/* Notes where the thread is, and makes the warp's next one current. False if the warp must wait. */
UNSANITIZED bool pass_on(Kind kind, int line)
{
    Warp &warp = warps[threadIdx.x / WARP];
    Stop stop = {kind, line, collective_calls};
    collective_calls = 0;
    uint32_t turn = in_order(threadIdx.x % WARP, WARP);
    if (turn == 0)
        warp.stop = stop;
    else if (kind != warp.stop.kind || line != warp.stop.line ||
             stop.collective_calls != warp.stop.collective_calls)
        report_divergence(warp.stop, stop);
    threadIdx.x = threadIdx.x / WARP * WARP + in_order((turn + 1) % WARP, WARP);
    warp.round += turn + 1 == WARP;
    return turn + 1 < WARP || kind == WARP_BARRIER || kind == SHUFFLE;
}

void run_threads();

UNSANITIZED void *resumption()
{
    uint32_t thread = threadIdx.x;
    if (resumptions[thread])
        return resumptions[thread];
    if (!stacks[thread]) {
        void *mapped = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (mapped == MAP_FAILED || mprotect(mapped, GUARD_BYTES, PROT_NONE) != 0)
            fault("cannot map a stack");
        stacks[thread] = static_cast<char *>(mapped);
    }
    /* Staggered, so that the tops do not fight over one set of the CPU's cache. */
    void **top = reinterpret_cast<void **>(stacks[thread] + STACK_BYTES - thread % 256 * 192);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void *>(run_threads);
    return top - 2 - SAVED_REGISTERS;
}

UNSANITIZED void run_threads()
{
    bool goes_on = true;
    do {
        running->call(running->kernel, running->arguments);
        goes_on = pass_on(EXIT, 0);
    } while (goes_on && !resumptions[threadIdx.x]);
    static void *abandoned;
    stand_in_switch(&abandoned, goes_on ? resumption() : scheduler);
}

UNSANITIZED void wait_at(Kind kind, int line)
{
    void **own = &resumptions[threadIdx.x];
    stand_in_switch(own, pass_on(kind, line) ? resumption() : scheduler);
}

void run_block()
{
    uint32_t count = blockDim.x / WARP;
    memset(resumptions, 0, blockDim.x * sizeof *resumptions);
    forget_operands(blockDim.x);
    do {
        for (uint32_t turn = 0; turn < count; turn++) {
            threadIdx.x = in_order(turn, count) * WARP + in_order(0, WARP);
            stand_in_switch(&scheduler, resumption());
        }
        for (const Warp *warp = warps; warp < warps + count; warp++)
            if (warp->stop.kind != warps[0].stop.kind || warp->stop.line != warps[0].stop.line)
                report_divergence(warps[0].stop, warp->stop);
    } while (warps[0].stop.kind == BARRIER);
}

void check_mask(uint32_t mask)
{
    if (mask != 0xFFFFFFFF)
        fault("only whole warps can meet, not the lanes %#x", mask);
}

} // namespace

void run_grid(const Launch &launch)
{
    running = &launch;
    blockDim = launch.block;
    uint8_t *watched = bh_shared_memory + launch.shared_bytes;
    memset(watched, 0xFF, WATCHED_BYTES);
    ASAN_POISON_MEMORY_REGION(watched, sizeof bh_shared_memory - launch.shared_bytes);
    for (uint32_t turn = 0; turn < launch.grid.x; turn++) {
        blockIdx.x = in_order(turn, launch.grid.x);
        memset(bh_shared_memory, 0xFF, launch.shared_bytes);
        run_block();
    }
    ASAN_UNPOISON_MEMORY_REGION(watched, sizeof bh_shared_memory - launch.shared_bytes);
    if (watched[0] != 0xFF || memcmp(watched, watched + 1, WATCHED_BYTES - 1) != 0)
        fault("a kernel wrote beyond its %zu bytes of shared memory", launch.shared_bytes);
}

UNSANITIZED void count_collective_call()
{
    collective_calls++;
}

UNSANITIZED void meet_block(int line)
{
    wait_at(BARRIER, line);
}

UNSANITIZED void meet_warp(uint32_t mask, int line)
{
    check_mask(mask);
    wait_at(WARP_BARRIER, line);
}

UNSANITIZED uint32_t exchange(uint32_t mask, uint32_t value, uint32_t apart, int line)
{
    check_mask(mask);
    uint32_t lane = threadIdx.x % WARP;
    Warp &warp = warps[threadIdx.x / WARP];
    uint32_t *values = warp.values[warp.round % 2];
    values[lane] = value;
    wait_at(SHUFFLE, line);
    return values[(lane ^ apart) % WARP];
}

} // namespace stand_in
