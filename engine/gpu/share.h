/* One card's share of a plan: its ops as the kernels see them, and all that they use. share.c lays
 * it out and loads it, tables.c describes each step to it, and launch.c queues its ops. */
#pragma once

#include "engine/gpu/card.h"
#include "engine/gpu/heap.h"
#include "engine/gpu/runner.h"
#include "engine/plan/uses.h"

enum {
    BH_KEPT_SHAPES = 96, /* replies of 1 to 64 streams, and some with drafts */
};

/* Some bytes of a recurrent state, as the cache has it and as one device does. */
struct bh_state_piece {
    size_t offset;
    size_t own_offset;
    size_t bytes;
};

typedef BH_LIST(struct bh_state_piece) bh_state_pieces;

/* Steps that agree in this have the same launches. It has no padding. */
struct bh_step_shape {
    struct bh_gpu_step step;
    uint32_t logit_count;
    uint32_t selects_best;
};

struct bh_recorded_shape {
    struct bh_step_shape shape;
    uint64_t last_step;
    struct bh_gpu_recording **recordings; /* by first op; NULL until the shape comes again */
};

struct bh_share {
    const struct bh_plan *plan;
    const struct bh_runner_options *options;
    struct bh_card *card;
    uint8_t device;
    struct bh_backend *cpu; /* NULL while it is only measured */

    struct bh_gpu_op *ops;          /* by the plan's index; `op` is NULL where it is not run here */
    struct bh_gpu_matrix *matrices; /* by the plan's index, those that stay here */
    struct bh_gpu_slot *slots;      /* by the plan's index */
    bh_state_pieces state_pieces;
    struct bh_gpu_step largest;
    struct bh_gpu_needs needs;
    size_t transient_bytes; /* of a page */
    size_t largest_panel;
    size_t largest_piece;

    struct bh_heap heap;
    struct bh_heap streamed; /* holds the matrices of one op at a time */
    bh_address arena;
    bh_address tables;
    bh_address given;
    bh_address candidates;
    bh_address *transient_pages;
    bh_address *pages[BH_PAGE_GROUPS];   /* by place */
    bh_address *states;                  /* by slot */
    size_t page_offsets[BH_PAGE_GROUPS]; /* of its bytes in the cache's pages */

    /* Of the step at hand. */
    uint8_t *host_tables;
    struct bh_step_shape shape;
    bool has_tables;
    struct bh_recorded_shape *recorded; /* NULL unless its launches are recorded */
    struct bh_recorded_shape shapes[BH_KEPT_SHAPES];
    uint64_t step_count;
};

/* share.c. Measuring allocates nothing on the card. Release the share even if that fails. */
BH_MUST_USE bool bh_share_measure(struct bh_share *share, const struct bh_plan *plan,
                                  const struct bh_runner_options *options, uint8_t device,
                                  struct bh_error *error);
BH_MUST_USE bool bh_share_load(struct bh_share *share, struct bh_backend *cpu,
                               const struct bh_gpu_pools *pools, const struct bh_source *source,
                               struct bh_error *error);
void bh_share_release(struct bh_share *share);
/* Uploads the matrices of an op that is the CPU's, in place of the last such op's. */
void bh_share_stream(struct bh_share *share, size_t index);
void bh_state_pieces_add(bh_state_pieces *pieces, struct bh_state_range range, size_t own_offset);

/* tables.c */
size_t bh_share_transient_pages(const struct bh_plan *plan);
/* Sets `largest`, and returns the bytes that any step's tables take. */
size_t bh_share_bound_tables(struct bh_share *share);
/* `places` has, for each entry of the batch's page tables, its place or BH_NO_PLACE. */
void bh_share_send_tables(struct bh_share *share, const struct bh_batch *batch,
                          const uint32_t *places);

/* launch.c. An op's units are its rows, or for attention its tiles. */
size_t bh_share_units(const struct bh_share *share, size_t index, size_t rows);
bool bh_op_can_be_cut(const struct bh_op *op);
void bh_share_launch(struct bh_share *share, size_t index, size_t rows, size_t first_unit,
                     size_t units);
void bh_share_select_best(struct bh_share *share);
/* After the tables are sent, decides whether this step's launches are recorded. */
void bh_share_recall_shape(struct bh_share *share);
/* Queues ops whole, and then the choice of the best logits if the last of them makes those. */
void bh_share_launch_run(struct bh_share *share, const struct bh_batch *batch, size_t first,
                         size_t end);
void bh_share_drop_recordings(struct bh_share *share);

static inline bh_address bh_share_buffer(const struct bh_share *share, uint32_t buffer)
{
    return share->arena + share->plan->buffers.items[buffer].place * sizeof(float);
}
