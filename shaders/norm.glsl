// The norm of op.width columns of op.x, by one workgroup.

uint norm_row;
uint norm_first;
float norm_mean = 0;
float norm_factor = 1;

void measure(uint row, uint first)
{
    norm_row = row;
    norm_first = first;
    if (op.kind == BH_NORM_NONE)
        return;
    if (op.kind == BH_NORM_LAYER) {
        float sum = 0;
        for (uint at = thread_number(); at < op.width; at += THREADS)
            sum += load(op.x, row, first + at);
        norm_mean = sum_of_all(sum) / op.width;
    }
    float squares = 0;
    for (uint at = thread_number(); at < op.width; at += THREADS) {
        float x = load(op.x, row, first + at) - norm_mean;
        squares += x * x;
    }
    norm_factor =
        inversesqrt(sum_of_all(squares) / (op.kind == BH_NORM_L2 ? 1 : op.width) + op.epsilon);
}

float normalized(uint at)
{
    return (load(op.x, norm_row, norm_first + at) - norm_mean) * norm_factor *
               load_or(op.weight, at, 1) +
           load_or(op.bias, at, 0);
}
