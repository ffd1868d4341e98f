/* An open GPU, which an engine's plans share, and the way of bytes to and from it.
 *
 * A failure is kept until someone asks, with bh_card_finish(). All calls but one belong to the
 * thread that runs steps. */
#pragma once

#include <pthread.h>

#include "base/memory.h"
#include "base/progress.h"
#include "engine/gpu/devices.h"
#include "engine/plan/backend.h"

struct bh_card_transfer {
    size_t offset; /* in the staging memory */
    size_t bytes;
    bh_address to;
    void *host;
};

struct bh_card {
    struct bh_gpu *gpu;
    char name[BH_DEVICE_NAME_BYTES];
    struct bh_gpu_info info;
    /* The host fills one half of the staging memory while the device reads the other. */
    size_t half_bytes;

    struct bh_backend *helper; /* whose threads fill it */
    struct bh_progress progress;
    struct bh_gpu_staging staging;
    size_t half_start;
    size_t used;                                /* of that half */
    BH_LIST(struct bh_card_transfer) uploads;   /* not yet queued */
    BH_LIST(struct bh_card_transfer) downloads; /* queued */
    bool is_idle;
    bool is_lost;
    struct bh_error loss;

    pthread_mutex_t background_lock;
    struct bh_gpu_staging background;
};

BH_MUST_USE struct bh_card *bh_card_open(const char *name, struct bh_error *error);
void bh_card_close(struct bh_card *card);

/* Before the first transfer; it also checks that copies arrive. No unit will be larger than
 * `largest_unit`. */
BH_MUST_USE bool bh_card_begin(struct bh_card *card, size_t largest_unit, struct bh_backend *helper,
                               struct bh_progress progress, struct bh_error *error);
/* What that takes of the host's memory. */
size_t bh_card_host_bytes(const struct bh_card *card);

/* The bytes may change once these return. `fill` makes one unit, on any thread. */
void bh_card_write(struct bh_card *card, bh_address to, const void *bytes, size_t size);
void bh_card_write_units(struct bh_card *card, bh_address to, size_t count, size_t unit_bytes,
                         void (*fill)(const void *context, size_t unit, uint8_t *bytes),
                         const void *context);
/* The bytes are there after the next finish. */
void bh_card_read(struct bh_card *card, void *bytes, bh_address from, size_t size);
/* The device, for queueing work that follows all transfers so far. */
struct bh_gpu *bh_card_queue(struct bh_card *card);
/* `error` may be NULL. */
bool bh_card_finish(struct bh_card *card, struct bh_error *error);

/* On any thread; returns when the bytes are there. False if the device is lost. */
BH_MUST_USE bool bh_card_read_in_background(struct bh_card *card, void *bytes, bh_address from,
                                            size_t size);
