/* The way of bytes to and from a card, over a device that is plain memory. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "engine/gpu/card.h"

enum {
    HALF_BYTES = 4096,
    FIRST_ADDRESS = 256,
};

static uint8_t memory[1 << 16];
static uint8_t stagings[BH_GPU_QUEUES][1 << 16];
static size_t staging_count;
static int garbling_queue;

static bh_address allocate(struct bh_gpu *gpu, size_t bytes)
{
    (void)gpu;
    return FIRST_ADDRESS + bytes <= sizeof memory ? FIRST_ADDRESS : 0;
}

static bool allocate_staging(struct bh_gpu *gpu, size_t bytes, struct bh_gpu_staging *staging)
{
    (void)gpu, (void)bytes;
    staging->bytes = stagings[staging_count++];
    return true;
}

static void upload(struct bh_gpu *gpu, bh_address to, const struct bh_gpu_staging *from,
                   size_t offset, size_t bytes)
{
    (void)gpu;
    memcpy(memory + to, from->bytes + offset, bytes);
}

static void download(struct bh_gpu *gpu, enum bh_gpu_queue queue, const struct bh_gpu_staging *to,
                     size_t offset, bh_address from, size_t bytes)
{
    (void)gpu;
    memcpy(to->bytes + offset, memory + from, bytes);
    to->bytes[offset + bytes - 1] ^= (int)queue == garbling_queue;
}

static void copy(struct bh_gpu *gpu, bh_address to, bh_address from, size_t bytes)
{
    (void)gpu;
    memcpy(memory + to, memory + from, bytes);
}

static bool finish(struct bh_gpu *gpu, enum bh_gpu_queue queue, struct bh_error *error)
{
    (void)gpu, (void)queue, (void)error;
    return true;
}

static void a_card_that_garbles_copies_is_refused(void **state)
{
    (void)state;
    struct bh_gpu gpu = {.allocate = allocate,
                         .allocate_staging = allocate_staging,
                         .upload = upload,
                         .download = download,
                         .copy = copy,
                         .finish = finish};
    for (garbling_queue = -1; garbling_queue < BH_GPU_QUEUES; garbling_queue++) {
        struct bh_card card = {&gpu, "CUDA3", .half_bytes = HALF_BYTES,
                               .background_lock = PTHREAD_MUTEX_INITIALIZER};
        staging_count = 0;
        struct bh_error error = {0};
        bool begun = bh_card_begin(&card, 4, NULL, (struct bh_progress){0}, &error);
        assert_int_equal(begun, garbling_queue < 0);
        assert_true(begun || strstr(error.message, "CUDA3 does not return the bytes"));
        free(card.uploads.items);
        free(card.downloads.items);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_card_that_garbles_copies_is_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
