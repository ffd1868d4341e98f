/* What gpu.h promises beyond the results of ops. Usage: cuda_interface DEVICE */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/check.h"
#include "engine/gpu/devices.h"
#include "tests/unit/engine/random.h"

enum {
    ROOM = 4 << 20
};

static const char *device_name;
static struct bh_gpu *gpu;
static struct bh_gpu_info info;
static struct bh_gpu_staging staging;
static struct bh_error error;

static int open_device(void **state)
{
    gpu = bh_gpu_open(device_name, &info, &error);
    if (!gpu)
        print_error("%s\n", error.message);
    return gpu && gpu->allocate_staging(gpu, ROOM, &staging) ? seed_randomness(state) : -1;
}

static int close_device(void **state)
{
    (void)state;
    if (gpu)
        gpu->destroy(gpu);
    return 0;
}

static void finish(void)
{
    if (!gpu->finish(gpu, BH_GPU_STEPS, &error))
        fail_msg("%s", error.message);
}

static void put(bh_address to, const void *bytes, size_t size)
{
    memcpy(staging.bytes, bytes, size);
    gpu->upload(gpu, to, &staging, 0, size);
    finish();
}

static bh_address place(const void *bytes, size_t size)
{
    bh_address address = gpu->allocate(gpu, size);
    assert_true(address && address % BH_GPU_ALIGNMENT == 0);
    if (bytes)
        put(address, bytes, size);
    return address;
}

/* Valid until the next copy. */
static const void *get(bh_address from, size_t size)
{
    gpu->download(gpu, BH_GPU_STEPS, &staging, 0, from, size);
    finish();
    return staging.bytes;
}

static void a_lack_of_room_does_not_lose_the_device(void **state)
{
    (void)state;
    assert_int_equal(gpu->allocate(gpu, (size_t)1 << 50), 0);
    bh_address first = place("abcdefgh", 8);
    bh_address second = place("........", 8);
    gpu->copy(gpu, second + 4, first, 4);
    assert_memory_equal(get(second, 8), "....abcd", 8);
}

static const float *ranked_logits;

static int by_rank(const void *one, const void *other)
{
    int32_t a = *(const int32_t *)one;
    int32_t b = *(const int32_t *)other;
    float x = ranked_logits[a];
    float y = ranked_logits[b];
    if (isnan(x) != isnan(y))
        return isnan(x) ? -1 : 1;
    return x > y ? -1 : x < y ? 1 : a - b;
}

static void check_best(const float *logits, uint32_t width, const struct bh_gpu_candidate *found)
{
    int32_t *tokens = bh_allocate(width, sizeof *tokens);
    for (uint32_t at = 0; at < width; at++)
        tokens[at] = (int32_t)at;
    ranked_logits = logits;
    qsort(tokens, width, sizeof *tokens, by_rank);
    int32_t chosen[BH_MOST_BEST];
    for (size_t at = 0; at < BH_MOST_BEST; at++) {
        assert_in_range(chosen[at] = found[at].token, 0, width - 1);
        assert_memory_equal(&found[at].logit, &logits[chosen[at]], sizeof(float));
    }
    qsort(chosen, BH_MOST_BEST, sizeof *chosen, by_rank);
    assert_memory_equal(chosen, tokens, sizeof chosen);
    free(tokens);
}

static void the_best_logits_are_found_in_any_row(void **state)
{
    (void)state;
    static const uint32_t widths[] = {BH_MOST_BEST + 1, 1000, 9001};
    for (const uint32_t *width = widths; width < widths + BH_COUNT(widths); width++) {
        enum {
            ROWS = 6
        };
        float *logits = bh_allocate(ROWS * *width, sizeof *logits);
        for (uint32_t at = 0; at < *width; at++) {
            const float kinds[ROWS] = {
                random_between(-20, 20),
                -INFINITY,
                at % 2 ? 0.0F : -0.0F,
                (float)at,
                at % 64 == 7 ? -1e9F : random_between(-9, -1), /* the first bar is far too low */
                random_below(300) ? (float)random_below(3) * 2e38F : -NAN,
            };
            for (uint32_t row = 0; row < ROWS; row++)
                logits[row * *width + at] = kinds[row];
        }
        size_t bytes = ROWS * BH_MOST_BEST * sizeof(struct bh_gpu_candidate);
        bh_address candidates = place(NULL, bytes);
        struct bh_gpu_value value = {place(logits, ROWS * *width * sizeof *logits), *width, *width};
        gpu->select_best(gpu, value, ROWS, candidates);
        const struct bh_gpu_candidate *found = get(candidates, bytes);
        for (uint32_t row = 0; row < ROWS; row++)
            check_best(logits + row * *width, *width, found + row * BH_MOST_BEST);
        free(logits);
    }
}

struct background {
    struct bh_gpu_staging staging;
    bh_address from;
    bool succeeded;
};

static void *download_in_background(void *context)
{
    struct background *work = context;
    struct bh_error own;
    gpu->download(gpu, BH_GPU_BACKGROUND, &work->staging, 0, work->from, 4);
    work->succeeded = gpu->finish(gpu, BH_GPU_BACKGROUND, &own);
    return NULL;
}

static void a_recording_is_not_disturbed_by_the_background_and_reads_memory_anew(void **state)
{
    (void)state;
    struct background work = {.from = place("page", 4)};
    assert_true(gpu->allocate_staging(gpu, 4, &work.staging));
    float number = 1;
    struct bh_op doubling = {BH_OP_ELEMENTWISE, .elementwise = {BH_IDENTITY, 1, 2}};
    struct bh_gpu_op op = {&doubling, 1, {place(&number, 4), 1, 1}, {{place(&number, 4), 1, 1}}};
    struct bh_gpu_step step = {1, 1};
    assert_true(!gpu->prepare || gpu->prepare(gpu, &op, &step, &error));

    gpu->begin_recording(gpu);
    gpu->run(gpu, &op, &step);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, download_in_background, &work), 0);
    pthread_join(thread, NULL);
    struct bh_gpu_recording *recording = gpu->end_recording(gpu);
    assert_true(recording && work.succeeded);
    assert_memory_equal(work.staging.bytes, "page", 4);
    assert_true(*(const float *)get(op.output.address, 4) == 1);

    for (int round = 3; round < 5; round++) {
        put(op.inputs[0].address, &(float){(float)round}, 4);
        gpu->replay(gpu, recording);
        assert_true(*(const float *)get(op.output.address, 4) == 2.0F * (float)round);
    }
    gpu->drop_recording(gpu, recording);
}

/* A request with a NaN is to fail, and its neighbours are not. */
static void a_nan_spoils_its_own_row_of_a_product_and_no_other(void **state)
{
    (void)state;
    enum {
        COLUMNS = 64,
        MOST_ROWS = 140
    };
    static uint8_t stored[BH_PANEL_ROWS * COLUMNS * 2];
    static uint8_t panel[sizeof stored];
    static float inputs[MOST_ROWS][COLUMNS];
    struct bh_packing packing = {BH_TYPE_Q8_0, BH_TYPE_Q8_0, COLUMNS};
    random_weights(BH_TYPE_Q8_0, stored, BH_PANEL_ROWS * COLUMNS, 1);
    bh_panel_pack(&packing, stored, BH_PANEL_ROWS, panel);
    inputs[0][41] = NAN;
    inputs[2][7] = INFINITY;

    struct bh_matrix matrix = {stored, BH_TYPE_Q8_0, COLUMNS, BH_PANEL_ROWS, 1};
    struct bh_op matmul = {BH_OP_MATMUL, .matmul = {{&matrix}, {.width = COLUMNS}}};
    bh_address panels = place(panel, sizeof panel);
    struct bh_gpu_op op = {
        &matmul,
        MOST_ROWS,
        {place(NULL, MOST_ROWS * BH_PANEL_ROWS * sizeof(float)), BH_PANEL_ROWS, BH_PANEL_ROWS},
        {{place(inputs, sizeof inputs), COLUMNS, COLUMNS}},
        {{panels, place(&panels, sizeof panels), 0, packing, bh_panel_bytes(BH_TYPE_Q8_0, COLUMNS),
          BH_PANEL_ROWS, 1}},
    };
    struct bh_gpu_step step = {MOST_ROWS, 1};
    op.scratch = place(NULL, gpu->scratch_bytes(gpu, &op, &step) + 4);
    assert_true(!gpu->prepare || gpu->prepare(gpu, &op, &step, &error));
    static const uint32_t row_counts[] = {1, 4, 20, MOST_ROWS};
    for (size_t at = 0; at < BH_COUNT(row_counts); at++) {
        op.rows = step.row_count = row_counts[at];
        gpu->run(gpu, &op, &step);
        const float *results = get(op.output.address, op.rows * BH_PANEL_ROWS * sizeof(float));
        for (uint32_t index = 0; index < op.rows * BH_PANEL_ROWS; index++) {
            uint32_t row = index / BH_PANEL_ROWS;
            assert_true(row == 0 || row == 2 ? !isfinite(results[index]) : results[index] == 0);
        }
    }
}

int main(int count, char **arguments)
{
    device_name = count > 1 ? arguments[1] : "CUDA0";
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lack_of_room_does_not_lose_the_device),
        cmocka_unit_test(the_best_logits_are_found_in_any_row),
        cmocka_unit_test(a_recording_is_not_disturbed_by_the_background_and_reads_memory_anew),
        cmocka_unit_test(a_nan_spoils_its_own_row_of_a_product_and_no_other),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
