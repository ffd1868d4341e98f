/* Spreads an engine's plans over its devices, and gives each a back end. */
#pragma once

#include "engine/engine.h"
#include "engine/gpu/runner.h"

struct bh_part {
    const struct bh_source *source; /* NULL for a part that the engine lacks */
    struct bh_plan plan;
    uint8_t *op_devices; /* NULL if it is all the CPU's */
    struct bh_backend *cpu;
    struct bh_backend *backend; /* the CPU's, or else a runner that owns that */
    size_t packed_offset;
};

struct bh_spread {
    struct bh_part parts[BH_ENGINE_PARTS];
    struct bh_runner_options options; /* it owns the cards */
};

/* The plans are built, and `options.backend` is filled. Adds the memory and the devices to the
 * facts. */
BH_MUST_USE bool bh_spread_parts(struct bh_spread *spread, const struct bh_engine_options *options,
                                 struct bh_engine_facts *facts, struct bh_error *error);
void bh_spread_release(struct bh_spread *spread);
