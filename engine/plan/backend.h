/* What the engine needs of a device. engine/engine.h gives the contracts of the like-named calls.
 */
#pragma once

#include "base/error.h"
#include "engine/format/panel.h"
#include "engine/format/source.h"
#include "engine/plan/memory.h"
#include "engine/plan/plan.h"

struct bh_backend_options {
    int threads;
    bool quantize;
    bool no_repack;
    enum bh_type key_type; /* of the cache: F16, Q8_0 or Q4_0 */
    enum bh_type value_type;
    void (*report_progress)(void *context);
    void *progress_context;
    /* Another plan's back end on this device, whose threads to use, and which outlives this one.
     * May be NULL. */
    struct bh_backend *sibling;
    /* [ops]: the CPU's are those with a 0, and it keeps only what they use. NULL is all zeros. */
    const uint8_t *op_devices;
};

/* The first member of each back end's own structure. */
struct bh_backend {
    const char *kernels;
    /* Changes with every change to the back end that changes a bit of a page or a state. */
    uint32_t numerics_version;
    size_t page_bytes[BH_PAGE_GROUPS];
    size_t packed_bytes;
    size_t mapped_bytes;
    size_t scratch_bytes;
    double work_per_second; /* multiply-adds, roughly */

    /* `source`, if not NULL, is told which of its bytes are no longer needed. */
    void (*pack)(struct bh_backend *backend, void *packed, const struct bh_source *source);
    void (*attach)(struct bh_backend *backend, const struct bh_engine_memory *memory);
    /* `op_seconds`, if not NULL, has each op's time added to it. */
    float *(*step)(struct bh_backend *backend, const struct bh_batch *batch, double *op_seconds,
                   struct bh_error *error);
    /* The same step in slices. Each advance does about `work` multiply-adds, and never less than
     * one op on one row. It sets *logits to NULL unless it ends the step. */
    void (*start)(struct bh_backend *backend, const struct bh_batch *batch);
    bool (*advance)(struct bh_backend *backend, double work, float **logits,
                    struct bh_error *error);
    float *(*hidden)(struct bh_backend *backend);
    void (*parallel)(struct bh_backend *backend, size_t count,
                     void (*task)(void *context, size_t index), void *context);
    void (*destroy)(struct bh_backend *backend);

    /* The rest is the CPU's alone, for one who shares a plan between it and GPUs. */
    float *arena;
    /* After start(), runs one op for all its rows. */
    void (*run_op)(struct bh_backend *backend, size_t index);
    /* A matrix that it multiplies. A panel that is not kept packed is made in `scratch`. */
    const struct bh_packing *(*packing)(struct bh_backend *backend, const struct bh_matrix *matrix);
    const uint8_t *(*panel)(struct bh_backend *backend, const struct bh_matrix *matrix, size_t part,
                            size_t panel, uint8_t *scratch);
};
