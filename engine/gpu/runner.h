/* Runs a plan across GPUs and the CPU, as one back end. It serves every GPU API.
 *
 * A page or a state has the CPU's bytes first and then each card's. The cards work on copies of
 * their parts: engine/engine.h gives the contracts of the calls that move them. */
#pragma once

#include "engine/gpu/card.h"
#include "engine/plan/placement.h"

enum {
    BH_NO_PLACE = -1
};

struct bh_runner_options {
    /* Its `op_devices` are as bh_place() gives them: device n + 1 is card n. */
    struct bh_backend_options backend;
    struct bh_card *cards[BH_MOST_GPUS]; /* borrowed */
    size_t card_count;
    /* The CPU's weights go to this device for a step that uses each of them so often; 0: none. */
    uint8_t streaming_device;
    uint32_t streaming_rows;
    uint32_t context;
    uint32_t max_sequences;
};

/* What the plan would need of each card. It allocates nothing there. */
BH_MUST_USE bool bh_runner_measure(const struct bh_plan *plan,
                                   const struct bh_runner_options *options,
                                   struct bh_gpu_needs needs[BH_MOST_GPUS], struct bh_error *error);

/* Takes over `cpu`, which was made with the same plan and options, even if this fails. */
BH_MUST_USE struct bh_backend *bh_runner_create(const struct bh_plan *plan,
                                                const struct bh_runner_options *options,
                                                struct bh_backend *cpu, struct bh_error *error);

/* The rest take what that returned. `source` may be NULL. */
BH_MUST_USE bool bh_runner_load(struct bh_backend *backend, const struct bh_gpu_pools *pools,
                                const struct bh_source *source, struct bh_error *error);

uint32_t bh_runner_hold_page(struct bh_backend *backend, enum bh_page_group group, uint32_t slot,
                             bool is_new);
void bh_runner_release_page(struct bh_backend *backend, enum bh_page_group group, uint32_t slot,
                            bool is_kept);
BH_MUST_USE bool bh_runner_save_page(struct bh_backend *backend, enum bh_page_group group,
                                     uint32_t place, void *bytes);

void bh_runner_copy_state(struct bh_backend *backend, uint32_t to, uint32_t from);
void bh_runner_load_state(struct bh_backend *backend, uint32_t slot, const void *bytes);
BH_MUST_USE bool bh_runner_save_state(struct bh_backend *backend, uint32_t slot, void *bytes);
