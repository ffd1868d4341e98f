/* What an op uses beside its values, whatever its kind, for code that treats all ops alike. */
#pragma once

#include "base/error.h"
#include "engine/format/panel.h"
#include "engine/plan/plan.h"

/* Returns how many. They are a table; a matmul's; or gate, up and down. */
size_t bh_op_matrices(const struct bh_op *op, const struct bh_matrix *matrices[BH_MATMUL_MATRICES]);
/* How often a row multiplies each of the op's weights, on average. */
double bh_op_use_of_weights(const struct bh_op *op);
/* The rows that multiply each of them so many times, and once at least; infinite if none do. */
double bh_op_rows_to_use(const struct bh_op *op, uint32_t times);
const struct bh_cache_slot *bh_op_slot(const struct bh_op *op); /* or NULL */

enum {
    BH_CACHE_BLOCK = 32 /* elements of a quantized key or value that share a scale */
};

BH_MUST_USE bool bh_slot_check_types(const struct bh_cache_slot *slot, enum bh_type key_type,
                                     enum bh_type value_type, struct bh_error *error);

/* Its floats of a sequence's recurrent state, with their padding; `count` may be 0. */
struct bh_state_range {
    size_t first;
    size_t count;
};
struct bh_state_range bh_op_state(const struct bh_op *op);

/* How a matrix is packed, with no code flipped. `quantize` makes floats Q8_0 where they may be. */
struct bh_packing bh_matrix_packing(const struct bh_matrix *matrix, bool quantize);
const uint8_t *bh_matrix_row(const struct bh_matrix *matrix, size_t part, size_t row);
void bh_matrix_pack_panel(const struct bh_matrix *matrix, const struct bh_packing *packing,
                          size_t part, size_t panel, uint8_t *packed);

static inline size_t bh_matrix_panels(const struct bh_matrix *matrix)
{
    return (matrix->rows + BH_PANEL_ROWS - 1) / BH_PANEL_ROWS;
}
