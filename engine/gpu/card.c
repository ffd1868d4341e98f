/* Moves bytes through staging memory. The device's only fence is the end of its queue, so uploads
 * are held back until their half is full: by then the other half's have had time to arrive. */
#include "engine/gpu/card.h"

#include <stdio.h>
#include <string.h>

#include "base/check.h"
#include "base/log.h"

enum {
    USUAL_HALF_BYTES = 16 << 20,
    BACKGROUND_BYTES = 8 << 20,
    BYTES_PER_TASK = 256 << 10,
    COPY_UNIT = 4096,
    CHECKED_WORDS = 4096,
};

struct bh_card *bh_card_open(const char *name, struct bh_error *error)
{
    struct bh_gpu_info info;
    struct bh_gpu *gpu = bh_gpu_open(name, &info, error);
    if (!gpu)
        return NULL;
    struct bh_card *card = bh_allocate(1, sizeof *card);
    card->gpu = gpu;
    card->info = info;
    card->half_bytes = USUAL_HALF_BYTES;
    card->is_idle = true;
    snprintf(card->name, sizeof card->name, "%s", name);
    pthread_mutex_init(&card->background_lock, NULL);
    return card;
}

void bh_card_close(struct bh_card *card)
{
    if (!card)
        return;
    card->gpu->destroy(card->gpu);
    pthread_mutex_destroy(&card->background_lock);
    free(card->uploads.items);
    free(card->downloads.items);
    free(card);
}

size_t bh_card_host_bytes(const struct bh_card *card)
{
    return 2 * card->half_bytes + BACKGROUND_BYTES;
}

/* A bad riser or IOMMU setting garbles copies without any error, and replies with them. */
static bool check_copies(struct bh_card *card, struct bh_error *error)
{
    uint32_t sent[CHECKED_WORDS];
    uint32_t returned[BH_GPU_QUEUES][CHECKED_WORDS] = {0};
    for (uint32_t at = 0; at < CHECKED_WORDS; at++)
        sent[at] = (at + 1) * 0x9E3779B9;
    bh_address first = card->gpu->allocate(card->gpu, 2 * sizeof sent);
    if (!first)
        return bh_fail(error, BH_ERROR_MEMORY,
                       "%s has no memory left; stop the programs that use it", card->name);
    bh_address second = first + sizeof sent;
    bh_card_write(card, first, sent, sizeof sent);
    bh_card_queue(card)->copy(card->gpu, second, first, sizeof sent);
    bh_card_read(card, returned[BH_GPU_STEPS], second, sizeof sent);
    if (!bh_card_finish(card, error))
        return false;
    if (bh_card_read_in_background(card, returned[BH_GPU_BACKGROUND], second, sizeof sent) &&
        memcmp(returned[BH_GPU_STEPS], sent, sizeof sent) == 0 &&
        memcmp(returned[BH_GPU_BACKGROUND], sent, sizeof sent) == 0)
        return true;
    return bh_fail(
        error, BH_ERROR_SYSTEM,
        "%s does not return the bytes that were copied to it; check its driver, its slot "
        "and the IOMMU's settings, or leave it out of -dev",
        card->name);
}

bool bh_card_begin(struct bh_card *card, size_t largest_unit, struct bh_backend *helper,
                   struct bh_progress progress, struct bh_error *error)
{
    card->helper = helper;
    card->progress = progress;
    size_t least = bh_round_up(BH_MAX(largest_unit, COPY_UNIT), BH_GPU_ALIGNMENT);
    if (card->staging.bytes && least <= card->half_bytes)
        return true;
    if (card->staging.bytes && !bh_card_finish(card, error))
        return false;
    card->half_bytes = BH_MAX(card->half_bytes, least);
    card->half_start = 0;
    struct bh_gpu *gpu = card->gpu;
    if (gpu->allocate_staging(gpu, 2 * card->half_bytes, &card->staging) &&
        (card->background.bytes || gpu->allocate_staging(gpu, BACKGROUND_BYTES, &card->background)))
        return check_copies(card, error);
    return bh_fail(error, BH_ERROR_MEMORY,
                   "%s: cannot get %s of the host's memory to copy through; free some memory",
                   card->name, bh_size_text(bh_card_host_bytes(card)).text);
}

struct bh_gpu *bh_card_queue(struct bh_card *card)
{
    for (size_t at = 0; at < card->uploads.count; at++) {
        const struct bh_card_transfer *upload = &card->uploads.items[at];
        card->gpu->upload(card->gpu, upload->to, &card->staging, upload->offset, upload->bytes);
    }
    card->uploads.count = 0;
    card->is_idle = false;
    return card->gpu;
}

static void wait_for_queue(struct bh_card *card)
{
    if (!card->is_idle && !card->is_lost &&
        !card->gpu->finish(card->gpu, BH_GPU_STEPS, &card->loss)) {
        card->is_lost = true;
        bh_error_prefix(&card->loss, "%s", card->name);
    }
    card->is_idle = true;
    for (size_t at = 0; at < card->downloads.count && !card->is_lost; at++) {
        const struct bh_card_transfer *download = &card->downloads.items[at];
        memcpy(download->host, card->staging.bytes + download->offset, download->bytes);
    }
    card->downloads.count = 0;
}

bool bh_card_finish(struct bh_card *card, struct bh_error *error)
{
    if (card->uploads.count > 0)
        bh_card_queue(card);
    wait_for_queue(card);
    card->used = 0;
    if (card->is_lost && error)
        *error = card->loss;
    return !card->is_lost;
}

/* Room for as many of `count` units as fit, and for one at least. */
static struct bh_card_transfer reserve(struct bh_card *card, size_t count, size_t unit_bytes)
{
    if (card->half_bytes - card->used < unit_bytes) {
        wait_for_queue(card);
        bh_card_queue(card);
        card->half_start = card->half_bytes - card->half_start;
        card->used = 0;
        if (card->progress.report)
            card->progress.report(card->progress.context);
    }
    size_t bytes = BH_MIN(count, (card->half_bytes - card->used) / unit_bytes) * unit_bytes;
    struct bh_card_transfer transfer = {card->half_start + card->used, bytes};
    card->used += bh_round_up(bytes, BH_GPU_ALIGNMENT);
    return transfer;
}

struct filling {
    void (*fill)(const void *context, size_t unit, uint8_t *bytes);
    const void *context;
    size_t unit_bytes;
    size_t units_per_task;
    size_t first;
    size_t count;
    uint8_t *bytes;
};

static void fill_task(void *context, size_t index)
{
    const struct filling *work = context;
    size_t first = index * work->units_per_task;
    for (size_t at = first; at < BH_MIN(first + work->units_per_task, work->count); at++)
        work->fill(work->context, work->first + at, work->bytes + at * work->unit_bytes);
}

void bh_card_write_units(struct bh_card *card, bh_address to, size_t count, size_t unit_bytes,
                         void (*fill)(const void *context, size_t unit, uint8_t *bytes),
                         const void *context)
{
    struct filling work = {fill, context, unit_bytes, bh_divide_up(BYTES_PER_TASK, unit_bytes)};
    for (; work.first < count && !card->is_lost; work.first += work.count) {
        struct bh_card_transfer upload = reserve(card, count - work.first, unit_bytes);
        upload.to = to + work.first * unit_bytes;
        work.count = upload.bytes / unit_bytes;
        work.bytes = card->staging.bytes + upload.offset;
        card->helper->parallel(card->helper, bh_divide_up(work.count, work.units_per_task),
                               fill_task, &work);
        BH_LIST_PUSH(&card->uploads, upload);
    }
}

static void copy_unit(const void *context, size_t unit, uint8_t *bytes)
{
    memcpy(bytes, (const uint8_t *)context + unit * COPY_UNIT, COPY_UNIT);
}

void bh_card_write(struct bh_card *card, bh_address to, const void *bytes, size_t size)
{
    size_t done = size > BYTES_PER_TASK ? size - size % COPY_UNIT : 0;
    bh_card_write_units(card, to, done / COPY_UNIT, COPY_UNIT, copy_unit, bytes);
    while (done < size && !card->is_lost) {
        struct bh_card_transfer upload = reserve(card, (size - done) / 4, 4);
        upload.to = to + done;
        memcpy(card->staging.bytes + upload.offset, (const uint8_t *)bytes + done, upload.bytes);
        BH_LIST_PUSH(&card->uploads, upload);
        done += upload.bytes;
    }
}

void bh_card_read(struct bh_card *card, void *bytes, bh_address from, size_t size)
{
    for (size_t done = 0; done < size && !card->is_lost;) {
        struct bh_card_transfer download = reserve(card, (size - done) / 4, 4);
        download.host = (uint8_t *)bytes + done;
        struct bh_gpu *gpu = bh_card_queue(card);
        gpu->download(gpu, BH_GPU_STEPS, &card->staging, download.offset, from + done,
                      download.bytes);
        BH_LIST_PUSH(&card->downloads, download);
        done += download.bytes;
    }
}

bool bh_card_read_in_background(struct bh_card *card, void *bytes, bh_address from, size_t size)
{
    struct bh_gpu *gpu = card->gpu;
    bool sound = true;
    pthread_mutex_lock(&card->background_lock);
    for (size_t done = 0; done < size && sound; done += BACKGROUND_BYTES) {
        size_t piece = BH_MIN(size - done, BACKGROUND_BYTES);
        gpu->download(gpu, BH_GPU_BACKGROUND, &card->background, 0, from + done, piece);
        struct bh_error error; /* the next step reports it */
        sound = gpu->finish(gpu, BH_GPU_BACKGROUND, &error);
        if (sound)
            memcpy((uint8_t *)bytes + done, card->background.bytes, piece);
    }
    pthread_mutex_unlock(&card->background_lock);
    return sound;
}
