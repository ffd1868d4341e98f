// A matrix times many rows, on the matrix units. Weights and input meet in shared memory as F16,
// and sums are F32. Each row of the input comes with a scale that keeps it within F16's range.
// A subgroup takes as many rows of the matrix as it has threads, and all the tile's tokens.
#version 460
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#define ARGUMENTS bh_product_arguments
#include "shaders/common.glsl"

#include "shaders/parts.glsl"
#include "shaders/weights.glsl"

#include "shaders/tile.glsl"

#define Inputs coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

const uint DOWN = TILE_TOKENS / MATRIX_M;
const uint ACROSS = SUBGROUP / MATRIX_N;
const uint STRIDE = 9; // two chunks of halves, and a gap that spreads rows over the banks

shared uvec4 weights[BH_TILE_ROWS * STRIDE];
shared uvec4 inputs[TILE_TOKENS * STRIDE];
shared float results[THREADS / SUBGROUP * MATRIX_M * MATRIX_N];
Sums sums[DOWN * ACROSS];

void share_weights(uint64_t panel, uint quad, uint chunk)
{
    Chunk read;
    if (IS_QUANTIZED)
        read = read_chunk(panel, quad % 4, chunk);
    [[unroll]] for (uint octet = 0; octet < 4; octet++) {
        mat4 rows[2];
        [[unroll]] for (uint step = 0; step < 2; step++)
            rows[step] = transpose(
                IS_QUANTIZED
                    ? step_of(read, 2 * octet + step)
                    : read_float_step(panel, quad % 4, 8 * chunk + 2 * octet + step, op.columns));
        [[unroll]] for (uint row = 0; row < 4; row++) {
            f16vec4 low = f16vec4(rows[0][row]);
            f16vec4 high = f16vec4(rows[1][row]);
            weights[(4 * quad + row) * STRIDE + chunk % 2 * 4 + octet] =
                uvec4(packFloat2x16(low.xy), packFloat2x16(low.zw), packFloat2x16(high.xy),
                      packFloat2x16(high.zw));
        }
    }
}

void share_inputs(uint thread, uint first_chunk, uint chunks)
{
    [[unroll]] for (uint first = 0; first < TILE_TOKENS; first += THREADS / 16) {
        uint token = first + thread / 8;
        if (thread % 8 < 4 * chunks)
            inputs[token * STRIDE + thread % 8] =
                Words4(op.x + tile_offsets[token]).at[1 + 4 * first_chunk + thread % 8];
    }
}

void multiply(uint column)
{
    Weights across[ACROSS];
    [[unroll]] for (uint at = 0; at < ACROSS; at++)
        coopMatLoad(across[at], weights,
                    (gl_SubgroupID * SUBGROUP + at * MATRIX_N) * STRIDE + column / 8, STRIDE,
                    gl_CooperativeMatrixLayoutColumnMajor);
    [[unroll]] for (uint down = 0; down < DOWN; down++) {
        Inputs x;
        coopMatLoad(x, inputs, down * MATRIX_M * STRIDE + column / 8, STRIDE,
                    gl_CooperativeMatrixLayoutRowMajor);
        [[unroll]] for (uint at = 0; at < ACROSS; at++)
            sums[down * ACROSS + at] = coopMatMulAdd(x, across[at], sums[down * ACROSS + at]);
    }
}

// Which thread holds which element is the driver's secret, so they go through shared memory.
void store_sums(Tile tile)
{
    const uint ELEMENTS = MATRIX_M * MATRIX_N;
    uint first = gl_SubgroupID * ELEMENTS;
    [[unroll]] for (uint at = 0; at < DOWN * ACROSS; at++) {
        barrier();
        coopMatStore(sums[at], results, first, MATRIX_N, gl_CooperativeMatrixLayoutRowMajor);
        barrier();
        [[dont_unroll]] for (uint element = gl_SubgroupInvocationID; element < ELEMENTS;
                             element += SUBGROUP) {
            uint token = at / ACROSS * MATRIX_M + element / MATRIX_N;
            store_in_tile(tile, token,
                          gl_SubgroupID * SUBGROUP + at % ACROSS * MATRIX_N + element % MATRIX_N,
                          results[first + element] * Floats(op.x + tile_offsets[token]).at[0]);
        }
    }
}

void main()
{
    load_tables();
    Tile tile = find_tile();
    if (tile.token_count == 0)
        return;
    uint thread = gl_LocalInvocationID.x;
    uint quad = thread % (BH_TILE_ROWS / 4);
    uint64_t panel = panel_of(tile, quad);
    [[unroll]] for (uint at = 0; at < DOWN * ACROSS; at++)
        sums[at] = Sums(0);

    uint all_chunks = divide_up(op.columns, 32);
    for (uint first = 0; first < all_chunks; first += 2) {
        uint chunks = min(2, all_chunks - first);
        barrier();
        // Half of the threads decode while the others fetch.
        if (thread >= THREADS / 2)
            share_inputs(thread - THREADS / 2, first, chunks);
        else if (thread / (BH_TILE_ROWS / 4) < chunks)
            share_weights(panel, quad, first + thread / (BH_TILE_ROWS / 4));
        barrier();
        for (uint column = 0; column < 32 * chunks; column += MATRIX_K)
            multiply(column);
    }
    store_sums(tile);
}
