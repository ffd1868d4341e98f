/* Every entry of every kernel table that this CPU can run, against arithmetic in doubles. Each
 * array ends at a page that cannot be touched. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/check.h"
#include "engine/cpu/tiling.h"
#include "tests/unit/engine/random.h"

enum {
    PANELS = 4,
    ROWS = PANELS * BH_PANEL_ROWS,
    MOST_TOKENS = 41,
};

static struct bh_kernels kernels;
static BH_LIST(struct mapping {
    void *start;
    size_t bytes;
}) mappings;

static void *guarded(size_t count, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t usable = bh_round_up(count * size, page);
    char *start = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(start + page, usable, PROT_READ | PROT_WRITE), 0);
    BH_LIST_PUSH(&mappings, (struct mapping){start, usable + 2 * page});
    return start + page + usable - count * size;
}

static int unmap_all(void **state)
{
    (void)state;
    for (size_t at = 0; at < mappings.count; at++)
        munmap(mappings.items[at].start, mappings.items[at].bytes);
    mappings.count = 0;
    return 0;
}

static float *random_floats(size_t count, float low, float high)
{
    float *floats = guarded(count, sizeof *floats);
    for (size_t at = 0; at < count; at++)
        floats[at] = random_between(low, high);
    return floats;
}

static void assert_near(const char *what, double got, double expected, double tolerance)
{
    if (!(fabs(got - expected) <= tolerance))
        fail_msg("%s, %s: %.9g, expected %.9g", kernels.name, what, got, expected);
}

struct product {
    enum bh_type type;
    size_t columns;
    uint8_t *stored;
    float *rows; /* [MOST_TOKENS][columns] */
    const uint8_t *panels[PANELS];
    const uint8_t *inputs[MOST_TOKENS];
};

/* Whole numbers, with 127 in every 32, are quantized without loss. */
static struct product random_product(enum bh_type type, size_t columns)
{
    struct product product = {type, columns, guarded(ROWS, bh_type_bytes(type, columns))};
    random_weights(type, product.stored, ROWS * columns, 1);
    product.rows = guarded(MOST_TOKENS * columns, sizeof(float));
    for (size_t at = 0; at < MOST_TOKENS * columns; at++)
        product.rows[at] =
            (at % 32 == 5 ? 127 : (float)random_below(255) - 127) * (at / 256 % 2 ? 0.25F : 2);
    return product;
}

static void pack(struct product *product)
{
    const struct bh_multiplier *multiplier = &kernels.multipliers[product->type];
    struct bh_packing packing = {product->type, product->type, product->columns,
                                 multiplier->code_flip};
    size_t row_bytes = bh_type_bytes(product->type, product->columns);
    for (size_t at = 0; at < PANELS; at++) {
        uint8_t *panel = guarded(1, bh_panel_bytes(product->type, product->columns));
        bh_panel_pack(&packing, product->stored + at * BH_PANEL_ROWS * row_bytes, BH_PANEL_ROWS,
                      panel);
        product->panels[at] = panel;
    }
    for (size_t at = 0; at < MOST_TOKENS; at++) {
        uint8_t *input =
            guarded(product->columns / multiplier->block_size, multiplier->input_block_bytes);
        multiplier->prepare(product->rows + at * product->columns, product->columns, input);
        product->inputs[at] = input;
    }
}

static float *multiply(const struct product *product, size_t first_token, size_t tokens)
{
    struct bh_tiling tiling = {
        .multiplier = &kernels.multipliers[product->type],
        .panels = product->panels,
        .panel_count = PANELS,
        .inputs = product->inputs + first_token,
        .token_count = tokens,
        .columns = product->columns,
        .sums = guarded(tokens * ROWS, sizeof(float)),
        .sums_stride = ROWS,
        .next_panel = product->panels[0],
        .unpacked = guarded(1, BH_UNPACKED_BYTES),
    };
    bh_tiling_run(&tiling);
    return tiling.sums;
}

static void check_product(struct product *product)
{
    pack(product);
    const char *name = bh_type_info(product->type)->name;
    const float *all = multiply(product, 0, MOST_TOKENS);
    float *weights = guarded(product->columns, sizeof *weights);
    for (size_t row = 0; row < ROWS; row++) {
        bh_type_to_floats(product->type,
                          product->stored + row * bh_type_bytes(product->type, product->columns),
                          weights, product->columns);
        for (size_t token = 0; token < MOST_TOKENS; token++) {
            double sum = 0;
            double size = 0;
            for (size_t at = 0; at < product->columns; at++) {
                double term = (double)weights[at] * product->rows[token * product->columns + at];
                sum += term;
                size += fabs(term);
            }
            assert_near(name, all[token * ROWS + row], sum, 2e-6 * size);
        }
    }
    static const size_t counts[] = {1, 2, 3, 4, 5, 6, 7, 9, 16, 18, 19, 24};
    for (size_t at = 0; at < BH_COUNT(counts); at++) {
        size_t first = random_below(MOST_TOKENS - counts[at]);
        if (memcmp(multiply(product, first, counts[at]), all + first * ROWS,
                   counts[at] * ROWS * sizeof *all) != 0)
            fail_msg("%s, %s: %zu tokens differ from %d", kernels.name, name, counts[at],
                     MOST_TOKENS);
    }
}

static bool next_type(enum bh_type *type)
{
    while (++*type < (enum bh_type)BH_TYPE_LIMIT)
        if (bh_type_info(*type) && bh_type_info(*type)->supported)
            return true;
    return false;
}

static void products_are_exact_and_the_same_for_any_number_of_tokens(void **state)
{
    (void)state;
    enum bh_type type = BH_TYPE_F32;
    do {
        size_t block = bh_type_info(type)->block_size;
        assert_int_equal(kernels.multipliers[type].block_size, block);
        assert_int_equal(kernels.multipliers[type].weight_block_bytes, bh_panel_bytes(type, block));
        size_t widths[] = {block, 1280 + (block == 1 ? 3 : 0)};
        for (size_t at = 0; at < BH_COUNT(widths); at++) {
            struct product product = random_product(type, widths[at]);
            check_product(&product);
        }
    } while (next_type(&type));
}

static void extreme_codes_do_not_overflow(void **state)
{
    (void)state;
    static const uint8_t patterns[] = {0x00, 0xFF, 0x80, 0x7F, 0x77};
    for (enum bh_type type = BH_TYPE_F16; next_type(&type);) {
        const struct bh_type_info *info = bh_type_info(type);
        if (!info->decode)
            continue;
        struct product product = random_product(type, 256);
        size_t blocks = 256 / info->block_size;
        for (size_t at = 0; at < ROWS * blocks; at++) {
            uint8_t *block = product.stored + at * info->block_bytes;
            memset(block, patterns[at / blocks % BH_COUNT(patterns)], info->block_bytes);
            set_scales(type, block, 1);
        }
        for (size_t at = 0; at < MOST_TOKENS * 256; at++)
            product.rows[at] = at >> (at / 256 % 10) & 1 ? 127 : -127;
        check_product(&product);
    }
}

static void an_input_that_is_not_a_number_reaches_every_output(void **state)
{
    (void)state;
    enum bh_type type = BH_TYPE_F32;
    do {
        struct product product = random_product(type, 256);
        product.rows[77] = NAN;
        product.rows[256 + 3] = INFINITY;
        memset(product.rows + 2 * 256, 0, 256 * sizeof(float));
        pack(&product);
        const float *sums = multiply(&product, 0, 3);
        for (size_t row = 0; row < ROWS; row++)
            assert_true(isnan(sums[row]) && !isfinite(sums[ROWS + row]) &&
                        sums[2 * ROWS + row] == 0);
    } while (next_type(&type));
}

static void packing_keeps_a_matrix_near_its_stored_size(void **state)
{
    (void)state;
    for (enum bh_type type = BH_TYPE_F16; next_type(&type);) {
        size_t block = bh_type_info(type)->block_size;
        size_t packed = bh_panel_bytes(type, block);
        assert_true(packed * 100 <= BH_PANEL_ROWS * bh_type_bytes(type, block) * 104);
        assert_int_equal(packed % 16, 0);
    }
}

static void a_packed_row_reads_back_as_stored(void **state)
{
    (void)state;
    enum bh_type type = BH_TYPE_F32;
    do {
        struct product product = random_product(type, 512);
        pack(&product);
        struct bh_packing packing = {type, type, 512, kernels.multipliers[type].code_flip};
        float got[512];
        float expected[512];
        for (size_t row = 0; row < BH_PANEL_ROWS; row++) {
            bh_panel_read_row(&packing, product.panels[0], row, got);
            bh_type_to_floats(type, product.stored + row * bh_type_bytes(type, 512), expected, 512);
            assert_memory_equal(got, expected, sizeof got);
        }
    } while (next_type(&type));
}

/* Pages with a NaN in each place that holds nothing. `plain` gets [token][width]. */
static void fill_pages(bool keys, size_t tokens, size_t width, const uint16_t **pages, float *plain)
{
    size_t halves = BH_PAGE_TOKENS * (keys ? width : bh_round_up(width, BH_PANEL_ROWS));
    for (size_t first = 0; first < tokens; first += BH_PAGE_TOKENS) {
        uint16_t *page = memset(guarded(halves, sizeof *page), 0xFF, halves * sizeof *page);
        *pages++ = page;
        for (size_t at = 0; at < BH_MIN(tokens - first, BH_PAGE_TOKENS) * width; at++) {
            size_t row = keys ? at / width : at % width;
            size_t column = keys ? at % width : at / width;
            size_t line = row / BH_PANEL_ROWS * (keys ? width : BH_PAGE_TOKENS) + column;
            uint16_t half = bh_half_from_float(random_between(-1, 1));
            page[line * BH_PANEL_ROWS + row % BH_PANEL_ROWS] = half;
            *plain++ = bh_float_from_half(half);
        }
    }
}

static void check_page_product(bool keys, size_t tokens, size_t width)
{
    const size_t queries = 13;
    size_t columns = keys ? width : tokens;
    size_t rows = keys ? tokens : width;
    size_t stride = bh_round_up(rows, 2 * BH_PANEL_ROWS);
    const uint16_t *pages[3];
    float *plain = guarded(tokens * width, sizeof *plain);
    fill_pages(keys, tokens, width, pages, plain);
    const float *inputs = random_floats(queries * columns, -1, 1);

    const float *all = NULL;
    for (size_t count = queries; count > 0; count--) {
        float *outputs = guarded(count * stride, sizeof *outputs);
        struct bh_page_product product = {pages,  tokens,  width,   count,
                                          inputs, columns, outputs, stride};
        for (size_t at = 0; at < BH_PAGE_STREAMS; at++)
            product.upcoming[at] = (const uint8_t *)plain;
        (keys ? kernels.multiply_keys : kernels.multiply_values)(&product);
        all = all ?: outputs;
        for (size_t query = 0; query < count; query++)
            assert_memory_equal(outputs + query * stride, all + query * stride, rows * sizeof *all);
    }
    for (size_t at = 0; at < queries * rows; at++) {
        size_t row = at % rows;
        double sum = 0;
        for (size_t column = 0; column < columns; column++)
            sum += (double)inputs[at / rows * columns + column] *
                   plain[keys ? row * width + column : column * width + row];
        assert_near(keys ? "keys" : "values", all[at / rows * stride + row], sum, 1e-5);
    }
}

static void page_products_are_right_and_the_same_for_any_number_of_queries(void **state)
{
    (void)state;
    static const size_t shapes[][2] = {{1, 64}, {17, 7}, {64, 80}, {77, 24}};
    for (size_t at = 0; at < BH_COUNT(shapes); at++) {
        check_page_product(true, shapes[at][0], shapes[at][1]);
        check_page_product(false, shapes[at][0], shapes[at][1]);
    }
}

static void array_kernels_are_right_at_every_length(void **state)
{
    (void)state;
    for (size_t count = 1; count < 75; count++) {
        const float *a = random_floats(count, -4, 4);
        const float *b = random_floats(count, -4, 4);
        float *outputs[4];
        for (int at = 0; at < 4; at++)
            outputs[at] = random_floats(count, -4, 4);
        kernels.mix(a, 3, b, -2, outputs[0], count);
        kernels.scale(a, 3, b, outputs[1], count);
        kernels.multiply_add(a, b, a, outputs[2], count);
        memcpy(outputs[3], a, count * sizeof *a);
        float largest = 0;
        float sum = kernels.exponentiate(outputs[3], count, &largest);
        uint16_t *halves = guarded(count, sizeof *halves);
        kernels.to_halves(a, halves, count);

        double dot = 0;
        double expected_sum = 0;
        float expected_largest = a[0];
        for (size_t at = 0; at < count; at++) {
            assert_near("mix", outputs[0][at], 3.0 * a[at] - 2.0 * b[at], 4e-6);
            assert_near("scale", outputs[1][at], 3.0 * a[at] * b[at], 1e-5);
            assert_near("multiply_add", outputs[2][at], (double)a[at] * b[at] + a[at], 4e-6);
            assert_near("exponentiate", outputs[3][at], exp((double)a[at] - largest), 3e-7);
            assert_int_equal(halves[at], bh_half_from_float(a[at]));
            dot += (double)a[at] * b[at];
            expected_sum += exp((double)a[at] - largest);
            expected_largest = fmaxf(expected_largest, a[at]);
        }
        double mean = 0;
        for (size_t at = 0; at < count; at++)
            mean += a[at] / (double)count;
        kernels.center(a, outputs[0], count);
        for (size_t at = 0; at < count; at++)
            assert_near("center", outputs[0][at], a[at] - mean, 2e-6);
        assert_near("dot", kernels.dot(a, b, count), dot, 1e-4);
        assert_near("sum", sum, expected_sum, 1e-5);
        assert_near("largest", largest, expected_largest, 0);
    }
}

static void activations_stay_finite_and_keep_nan(void **state)
{
    (void)state;
    static const float inputs[] = {-1e12F, -200, -70, 70, 200, 1e12F, NAN};
    static const float silu[] = {0, 0, 0, 70, 200, 1e12F};
    for (enum bh_activation activation = BH_IDENTITY; activation <= BH_CLAMPED_SILU; activation++) {
        float outputs[BH_COUNT(inputs)];
        kernels.activate(activation, inputs, NULL, outputs, BH_COUNT(inputs));
        for (size_t at = 0; at < BH_COUNT(silu); at++) {
            assert_true(isfinite(outputs[at]));
            if (activation == BH_SILU || activation == BH_GELU || activation == BH_EXACT_GELU ||
                activation == BH_QUICK_GELU || activation == BH_SOFTPLUS)
                assert_near("far from zero", outputs[at], silu[at], 1e-20);
        }
        assert_true(isnan(outputs[BH_COUNT(silu)]));
    }
}

static void halves_round_to_nearest_even(void **state)
{
    (void)state;
    for (uint16_t half = 0; half < 0x7C00; half++) {
        float value = bh_float_from_half(half);
        float next = half == 0x7BFF ? 65536 : bh_float_from_half(half + 1);
        float middle = (value + next) / 2;
        float floats[8] = {value, -value, middle, nextafterf(middle, 0), nextafterf(middle, next),
                           1e9F,  1e-9F,  1};
        uint16_t expected[8] = {half, half | 0x8000, half + half % 2, half, half + 1, 0x7C00,
                                0,    0x3C00};
        uint16_t got[8];
        kernels.to_halves(floats, got, 8);
        assert_memory_equal(got, expected, sizeof got);
    }
}

static int check_table(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(products_are_exact_and_the_same_for_any_number_of_tokens,
                                  unmap_all),
        cmocka_unit_test_teardown(extreme_codes_do_not_overflow, unmap_all),
        cmocka_unit_test_teardown(an_input_that_is_not_a_number_reaches_every_output, unmap_all),
        cmocka_unit_test(packing_keeps_a_matrix_near_its_stored_size),
        cmocka_unit_test_teardown(a_packed_row_reads_back_as_stored, unmap_all),
        cmocka_unit_test_teardown(page_products_are_right_and_the_same_for_any_number_of_queries,
                                  unmap_all),
        cmocka_unit_test_teardown(array_kernels_are_right_at_every_length, unmap_all),
        cmocka_unit_test(activations_stay_finite_and_keep_nan),
        cmocka_unit_test(halves_round_to_nearest_even),
    };
    return cmocka_run_group_tests_name(kernels.name, tests, seed_randomness, NULL);
}

#if defined(EMULATES_X86)
bh_fill_kernels bh_fill_quantized_emulated_avx_vnni, bh_fill_quantized_emulated_avx512,
    bh_fill_float_tiles_emulated_avx512;

static int check_emulated_tables(void)
{
    if (!bh_kernels_fill(&kernels, BH_AVX2))
        return 0;
    kernels.name = "AVX-VNNI, emulated";
    bh_fill_quantized_emulated_avx_vnni(&kernels);
    int failed = check_table();
    kernels.name = "AVX-512 VNNI, emulated";
    bh_fill_quantized_emulated_avx512(&kernels);
    bh_fill_float_tiles_emulated_avx512(&kernels);
    return failed + check_table();
}
#else
static void emulating_needs_x86_and_simde_and_no_sanitizer(void **state)
{
    (void)state;
    skip();
}

static int check_emulated_tables(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(emulating_needs_x86_and_simde_and_no_sanitizer)};
    return cmocka_run_group_tests_name("emulated", tests, NULL, NULL);
}
#endif

/* With an argument, checks the best table alone, which must have that name. */
int main(int argc, char **argv)
{
    int failed = 0;
    if (argc > 1) {
        bh_kernels_fill_best(&kernels);
        printf("This CPU gets %s kernels, and should get %s\n", kernels.name, argv[1]);
        failed = strcmp(kernels.name, argv[1]) != 0 || check_table();
    } else {
        for (int set = 0; set < BH_INSTRUCTION_SETS; set++)
            if (bh_kernels_fill(&kernels, set))
                failed += check_table();
        failed += check_emulated_tables();
    }
    free(mappings.items);
    return failed;
}
