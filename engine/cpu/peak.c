/* Loops that do nothing but read, or nothing but multiply. */
#include "engine/cpu/peak.h"

#include <string.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "base/check.h"
#include "base/clock.h"
#include "engine/cpu/forms.h"
#include "engine/cpu/kernels.h"
#include "engine/cpu/pool.h"

enum {
    TRIES = 6,
    READ_BYTES = 1 << 30, /* far more than any cache */
    READ_TASKS = 1024,
    STREAMS = 4,
    PREFETCH_BYTES = 448,
    MULTIPLY_TASKS_PER_THREAD = 64,
    MULTIPLY_ROUNDS = 20000,
    MULTIPLY_VECTORS = 12,
};

static void read_part(void *memory, size_t index, int thread)
{
    (void)thread;
    size_t bytes = READ_BYTES / STREAMS / READ_TASKS;
    const char *first = (const char *)memory + index * bytes;
    for (const char *line = first; line < first + bytes; line += 64) {
        BH_UNROLLED (stream, STREAMS) {
            const char *place = line + (size_t)stream * (READ_BYTES / STREAMS);
            __builtin_prefetch(place + PREFETCH_BYTES);
            (void)*(const volatile char *)place;
        }
    }
}

static double best_rate(struct bh_pool *pool, size_t tasks, bh_pool_task *task, void *context,
                        double amount)
{
    double best = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        double start = bh_now();
        bh_pool_run(pool, tasks, task, context);
        double rate = amount / (bh_now() - start);
        best = BH_MAX(best, rate);
    }
    return best;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static void multiply_avx2(void *widen, size_t index, int thread)
{
    (void)index;
    (void)thread;
    __m256i sums[MULTIPLY_VECTORS] = {0};
    __m256i codes = _mm256_set1_epi8(1);
    for (int round = 0; round < MULTIPLY_ROUNDS; round++) {
        /* The empty statements keep the compiler from doing any of it just once. */
        if (widen) {
            BH_UNROLLED (at, MULTIPLY_VECTORS) {
                __asm__ volatile("" : "+x"(codes), "+x"(sums[at]));
                sums[at] = _mm256_add_epi32(
                    sums[at], _mm256_madd_epi16(_mm256_maddubs_epi16(codes, codes), codes));
            }
        } else {
            BH_UNROLLED (at, MULTIPLY_VECTORS) {
                __asm__ volatile("" : "+x"(codes), "+x"(sums[at]));
                sums[at] = _mm256_add_epi16(sums[at], _mm256_maddubs_epi16(codes, codes));
            }
        }
    }
}
#endif

static void measure_multiplying(struct bh_pool *pool, int threads, struct bh_limits *limits)
{
    bh_pool_task *multiply = NULL;
#if defined(__x86_64__)
    struct bh_kernels kernels;
    bh_kernels_fill_best(&kernels);
    if (strcmp(kernels.name, "AVX2") == 0) /* other sets multiply at other rates */
        multiply = multiply_avx2;
#endif
    if (!multiply)
        return;
    size_t tasks = (size_t)threads * MULTIPLY_TASKS_PER_THREAD;
    double operations = 2.0 * 32 * MULTIPLY_VECTORS * MULTIPLY_ROUNDS * (double)tasks;
    limits->int8_operations = best_rate(pool, tasks, multiply, limits, operations);
    limits->int4_operations = best_rate(pool, tasks, multiply, NULL, operations);
}

bool bh_limits_measure(int threads, struct bh_limits *limits, struct bh_error *error)
{
    *limits = (struct bh_limits){0};
    void *memory =
        mmap(NULL, READ_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return bh_fail_errno(error, "cannot map 1 GiB to measure the bandwidth");
    madvise(memory, READ_BYTES, MADV_HUGEPAGE);
    memset(memory, 1, READ_BYTES);
    struct bh_pool *pool = bh_pool_create(threads, NULL, NULL, error);
    bool started = pool != NULL;
    if (started) {
        limits->read_bytes = best_rate(pool, READ_TASKS, read_part, memory, READ_BYTES);
        measure_multiplying(pool, threads, limits);
    }
    bh_pool_destroy(pool);
    munmap(memory, READ_BYTES);
    return started;
}
