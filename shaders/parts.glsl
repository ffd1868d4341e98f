// Where a product finds its weights and input, and puts its result. See PARTS in arguments.h.

const bool IS_ROUTED = PARTS == BH_EXPERTS_BY_ROW || PARTS == BH_EXPERTS_BY_PAIR;

uint64_t find_part(uint64_t weights, uint part)
{
    return PARTS == BH_ONE_PART ? weights : Addresses(weights).at[part];
}

// Bytes from op.x. A token is a row of the result.
uint input_offset(uint token, uint part)
{
    return (PARTS == BH_EXPERTS_BY_ROW ? token / op.used : token) * op.x_bytes +
           (PARTS == BH_EACH_HEAD ? part * op.part_bytes : 0);
}

float with_bias(float sum, uint64_t bias, uint part, uint row)
{
    return sum + load_or(bias, part * op.rows + row, 0);
}

void store_result(uint token, uint part, uint row, float value)
{
    uint column = (PARTS == BH_EACH_HEAD ? part * op.rows : 0) + row;
    OutFloats(op.result).at[token * op.result_stride + column] =
        value + load_or(op.residual, token * op.residual_stride + column, 0);
}
