/* Packs, seals and maps the weights, on huge pages where the kernel has them. With those, a
 * restart maps the weights, and a dead worker is reaped, in next to no time. */
#include "worker/weights.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/check.h"
#include "base/log.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* from Linux 6.1; glibc has it from 2.37 */
#endif

enum {
    HUGE_PAGE = 2 << 20,
    BYTES_PER_REPORT = 64 << 20,
    SEALS = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW,
};

/* A huge page is mapped as one only at an address that is a multiple of its size. */
static char *map_aligned(int descriptor, size_t size, int protection, int flags)
{
    char *space =
        mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED)
        return NULL;
    size_t before = bh_round_up((uintptr_t)space, HUGE_PAGE) - (uintptr_t)space;
    char *bytes = mmap(space + before, size, protection, flags | MAP_FIXED, descriptor, 0);
    if (bytes == MAP_FAILED) {
        munmap(space, size + HUGE_PAGE);
        return NULL;
    }
    if (before > 0)
        munmap(space, before);
    munmap(bytes + size, HUGE_PAGE - before);
    madvise(bytes, size, MADV_HUGEPAGE);
    madvise(bytes, size, MADV_DONTDUMP);
    return bytes;
}

struct commitment {
    int descriptor;
    char *bytes;
    _Atomic int failure; /* an errno */
};

/* Collapsing before the weights are written copies nothing, and saves a fault for each small page.
 * The kernel collapses only a range that holds something. Where it cannot, small pages will do. */
static void commit_page(void *context, size_t index)
{
    struct commitment *work = context;
    size_t at = index * HUGE_PAGE;
    if (work->failure)
        return;
    work->bytes[at] = 0;
    if (madvise(work->bytes + at, HUGE_PAGE, MADV_COLLAPSE) != 0 &&
        fallocate(work->descriptor, 0, (off_t)at, HUGE_PAGE) != 0)
        work->failure = errno;
}

/* The kernel's zeroing takes longer than the packing, so all threads share it too. */
static bool commit(struct bh_engine *engine, int descriptor, char *bytes, size_t size)
{
    struct commitment work = {descriptor, bytes};
    bh_engine_parallel(engine, size / HUGE_PAGE, commit_page, &work);
    errno = work.failure;
    return work.failure == 0;
}

size_t bh_weights_draft_offset(const struct bh_engine *engine)
{
    return bh_round_up(bh_engine_facts(engine)->packed_bytes, HUGE_PAGE);
}

size_t bh_weights_bytes(const struct bh_engine *engine, const struct bh_engine *draft)
{
    return bh_weights_draft_offset(engine) + (draft ? bh_engine_facts(draft)->packed_bytes : 0);
}

bool bh_weights_pack(int descriptor, struct bh_engine *engine, struct bh_engine *draft,
                     struct bh_error *error)
{
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals >= 0 && (seals & SEALS) == SEALS)
        return true;

    size_t size = bh_round_up(bh_weights_bytes(engine, draft), HUGE_PAGE);
    if (ftruncate(descriptor, 0) != 0 || ftruncate(descriptor, (off_t)size) != 0)
        return bh_fail_errno(error, "cannot size the shared memory for the weights");
    if (size > 0) {
        char *bytes = map_aligned(descriptor, size, PROT_READ | PROT_WRITE, MAP_SHARED);
        bool committed = bytes && commit(engine, descriptor, bytes, size);
        if (committed)
            bh_engine_pack(engine, bytes);
        else
            bh_fail_errno(error,
                          "cannot get %s of shared memory for the weights; free some, or use "
                          "--no-repack to run them from the file",
                          bh_size_text(size).text);
        if (committed && draft)
            bh_engine_pack(draft, bytes + bh_weights_draft_offset(engine));
        if (bytes)
            munmap(bytes, size);
        if (!committed)
            return false;
    }
    if (fcntl(descriptor, F_ADD_SEALS, SEALS) != 0)
        return bh_fail_errno(error, "cannot seal the weights");
    return true;
}

bool bh_weights_map(struct bh_weights *weights, int descriptor, size_t packed_bytes,
                    struct bh_error *error)
{
    *weights = (struct bh_weights){.size = bh_round_up(packed_bytes, HUGE_PAGE)};
    struct stat status;
    if (fstat(descriptor, &status) != 0 || (size_t)status.st_size != weights->size)
        return bh_fail(error, BH_ERROR_SYSTEM,
                       "the weights in shared memory were packed from another model or by another "
                       "build; restart the server");
    if (weights->size == 0)
        return true;
    /* Older kernels refuse a shared mapping of a sealed file, even one that cannot write. */
    weights->bytes = map_aligned(descriptor, weights->size, PROT_READ, MAP_SHARED)
                         ?: map_aligned(descriptor, weights->size, PROT_READ, MAP_PRIVATE);
    if (!weights->bytes)
        return bh_fail_errno(error, "cannot map %s of weights", bh_size_text(weights->size).text);
    return true;
}

void bh_weights_prefault(const struct bh_weights *weights, const struct bh_progress *progress)
{
    for (size_t at = 0; weights->bytes && at < weights->size; at += BYTES_PER_REPORT) {
        madvise((char *)weights->bytes + at, BH_MIN(weights->size - at, BYTES_PER_REPORT),
                MADV_POPULATE_READ);
        progress->report(progress->context);
    }
}

void bh_weights_unmap(struct bh_weights *weights)
{
    if (weights->bytes)
        munmap(weights->bytes, weights->size);
    *weights = (struct bh_weights){0};
}
