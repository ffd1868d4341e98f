/* Looks into the ops' union. */
#include "engine/plan/uses.h"

#include <math.h>

#include "base/check.h"

size_t bh_op_matrices(const struct bh_op *op, const struct bh_matrix *matrices[BH_MATMUL_MATRICES])
{
    size_t count = 0;
    if (op->kind == BH_OP_EMBED)
        matrices[count++] = op->embed.table;
    for (; op->kind == BH_OP_MATMUL && count < BH_MATMUL_MATRICES && op->matmul.matrices[count];
         count++)
        matrices[count] = op->matmul.matrices[count];
    if (op->kind == BH_OP_EXPERTS) {
        matrices[count++] = op->experts.gate;
        matrices[count++] = op->experts.up;
        matrices[count++] = op->experts.down;
    }
    return count;
}

double bh_op_use_of_weights(const struct bh_op *op)
{
    if (op->kind == BH_OP_EXPERTS)
        return op->inputs[1].width / 2.0 / (double)op->experts.gate->count;
    return op->kind == BH_OP_MATMUL;
}

double bh_op_rows_to_use(const struct bh_op *op, uint32_t times)
{
    double use = bh_op_use_of_weights(op);
    return use > 0 ? BH_MAX(times, 1) / use : INFINITY;
}

const struct bh_cache_slot *bh_op_slot(const struct bh_op *op)
{
    if (op->kind == BH_OP_ROPE)
        return op->rope.slot;
    return op->kind == BH_OP_ATTENTION ? op->attention.slot : NULL;
}

static bool check_width(enum bh_type type, size_t width, const char *flag, struct bh_error *error)
{
    if (type == BH_TYPE_F16 || width % BH_CACHE_BLOCK == 0)
        return true;
    return bh_fail(error, BH_ERROR_UNSUPPORTED,
                   "a cache in %s needs heads whose width is a multiple of %d, and this model's "
                   "are %zu wide; use %s f16",
                   bh_type_info(type)->name, BH_CACHE_BLOCK, width, flag);
}

bool bh_slot_check_types(const struct bh_cache_slot *slot, enum bh_type key_type,
                         enum bh_type value_type, struct bh_error *error)
{
    return check_width(key_type, slot->key_width, "-ctk", error) &&
           (slot->value_in_key || check_width(value_type, slot->value_width, "-ctv", error));
}

struct bh_state_range bh_op_state(const struct bh_op *op)
{
    const struct bh_value *inputs = op->inputs;
    struct bh_state_range range = {0};
    if (op->kind == BH_OP_CONV)
        range = (struct bh_state_range){op->conv.state, (op->conv.taps - 1) * inputs[0].width};
    if (op->kind == BH_OP_SCAN)
        range = (struct bh_state_range){op->scan.state, (size_t)inputs[2].width * inputs[0].width};
    if (op->kind == BH_OP_DELTA)
        range = (struct bh_state_range){op->delta.state,
                                        inputs[1].width / op->delta.key_heads * inputs[2].width};
    range.count = bh_round_up(range.count, BH_LINE_BYTES / sizeof(float));
    return range;
}

struct bh_packing bh_matrix_packing(const struct bh_matrix *matrix, bool quantize)
{
    bool converted = quantize && matrix->multiplied && !matrix->exact &&
                     bh_type_info(matrix->type)->block_size == 1 &&
                     matrix->columns % bh_type_info(BH_TYPE_Q8_0)->block_size == 0;
    return (struct bh_packing){matrix->type, converted ? BH_TYPE_Q8_0 : matrix->type,
                               matrix->columns};
}

const uint8_t *bh_matrix_row(const struct bh_matrix *matrix, size_t part, size_t row)
{
    size_t row_bytes = bh_type_bytes(matrix->type, matrix->columns);
    if (matrix->parts)
        return (const uint8_t *)matrix->parts[part] + row * row_bytes;
    return (const uint8_t *)matrix->data + (part * matrix->part_rows + row) * row_bytes;
}

void bh_matrix_pack_panel(const struct bh_matrix *matrix, const struct bh_packing *packing,
                          size_t part, size_t panel, uint8_t *packed)
{
    size_t row = panel * BH_PANEL_ROWS;
    struct bh_packing of_part = *packing;
    of_part.factor = matrix->factors ? &matrix->factors[part] : NULL;
    bh_panel_pack(&of_part, bh_matrix_row(matrix, part, row),
                  BH_MIN(matrix->rows - row, BH_PANEL_ROWS), packed);
}
