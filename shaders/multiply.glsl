// The inner loops of GEMV and GEMM: a quad's weights, decoded once in registers, times TOKENS rows
// of the input. Before including it, define
//
//     vec4 sums[]                                  TOKENS of them for each matrix
//     uvec4 read_input(uint token, uint index)     16 bytes of a token's staged row
//
// With INTEGER_DOT the input is staged as bytes, else as floats.

vec4 add_product(vec4 sum, mat4 weights, vec4 x)
{
    [[unroll]] for (uint column = 0; column < 4; column++)
        sum = fma(weights[column], vec4(x[column]), sum);
    return sum;
}

void multiply_step(uint first_sum, mat4 weights, uint step)
{
    [[unroll]] for (uint token = 0; token < TOKENS; token++)
        sums[first_sum + token] = add_product(sums[first_sum + token], weights,
                                              uintBitsToFloat(read_input(token, step)));
}

#ifdef INTEGER_DOT
#include "shaders/dot.glsl"

const uint CHUNK_VECTORS = 3;

ivec4 multiply_side(Chunk weights, uint side, uvec4 x)
{
    ivec4 sum = ivec4(0);
    [[unroll]] for (uint step = 0; step < 4; step++)
        [[unroll]] for (uint row = 0; row < 4; row++)
            sum[row] += dot_of_bytes(weights.codes[4 * side + step][row], x[step]);
    return sum;
}

// `chunk` counts from where read_input() does.
void multiply_chunk(uint first_sum, Chunk weights, uint chunk)
{
    [[unroll]] for (uint token = 0; token < TOKENS; token++) {
        ivec4 low = multiply_side(weights, 0, read_input(token, 3 * chunk));
        ivec4 high = multiply_side(weights, 1, read_input(token, 3 * chunk + 1));
        vec4 x = uintBitsToFloat(read_input(token, 3 * chunk + 2));
        vec4 sum = sums[first_sum + token];
        sum += x.x * (GROUP_SIZE == 16
                          ? weights.scales[0] * vec4(low) + weights.scales[1] * vec4(high)
                          : weights.scales[0] * vec4(low + high));
        if (HAS_MINIMUM != 0)
            sum -= GROUP_SIZE == 16 ? weights.minimums[0] * x.y + weights.minimums[1] * x.z
                                    : weights.minimums[0] * (x.y + x.z);
        sums[first_sum + token] = sum;
    }
}
#else
const uint CHUNK_VECTORS = 8;

// For one token it is cheaper to scale the sums than the weights.
vec4 multiply_side(Chunk weights, uint side, uint chunk)
{
    vec4 sum = vec4(0);
    vec4 inputs = vec4(0);
    [[unroll]] for (uint step = 4 * side; step < 4 * side + 4; step++) {
        uvec4 codes = weights.codes[step];
        vec4 x = uintBitsToFloat(read_input(0, 8 * chunk + step));
        sum = add_product(sum, mat4(signed_bytes(codes, 0), signed_bytes(codes, 1),
                                    signed_bytes(codes, 2), signed_bytes(codes, 3)), x);
        inputs += x;
    }
    sum *= weights.scales[side];
    return HAS_MINIMUM != 0 ? sum - weights.minimums[side] * dot(inputs, vec4(1)) : sum;
}

void multiply_chunk(uint first_sum, Chunk weights, uint chunk)
{
    if (TOKENS == 1) {
        sums[first_sum] += multiply_side(weights, 0, chunk) + multiply_side(weights, 1, chunk);
        return;
    }
    [[unroll]] for (uint step = 0; step < 8; step++)
        multiply_step(first_sum, step_of(weights, step), 8 * chunk + step);
}
#endif
