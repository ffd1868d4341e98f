/* Chooses kernels for the CPU that the program runs on. */
#include "engine/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* The builtin also asks whether the system saves the registers; older ones lack these two bits. */
static bool has_avx2(void)
{
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static bool has_avx_vnni(void)
{
    unsigned a = 0, b = 0, c = 0, d = 0;
    return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
}

static bool has_avx512_vnni(void)
{
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

/* The compiler is told of Armv8.2, but what else that adds is of no use to these kernels. */
static bool has_dotprod(void)
{
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

static bool has_i8mm(void)
{
    return has_dotprod() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM);
}
#endif

static const struct set {
    const char *name;
    bool (*is_present)(void); /* NULL if every CPU of this build has it */
    bh_fill_kernels *floats;
    bh_fill_kernels *float_tiles;
    bh_fill_kernels *quantized;
} sets[BH_INSTRUCTION_SETS] = {
    [BH_PLAIN_C] = {"plain C", NULL, bh_fill_floats_plain, bh_fill_float_tiles_plain,
                    bh_fill_quantized_plain},
#if defined(__x86_64__)
    [BH_AVX2] = {"AVX2", has_avx2, bh_fill_floats_avx2, bh_fill_float_tiles_avx2,
                 bh_fill_quantized_avx2},
    [BH_AVX_VNNI] = {"AVX-VNNI", has_avx_vnni, bh_fill_floats_avx2, bh_fill_float_tiles_avx2,
                     bh_fill_quantized_avx_vnni},
    [BH_AVX512_VNNI] = {"AVX-512 VNNI", has_avx512_vnni, bh_fill_floats_avx2,
                        bh_fill_float_tiles_avx512, bh_fill_quantized_avx512},
#elif defined(__aarch64__)
    /* NEON is part of aarch64, so the plain float kernels are compiled for it. */
    [BH_NEON] = {"NEON", NULL, bh_fill_floats_plain, bh_fill_float_tiles_plain,
                 bh_fill_quantized_neon},
    [BH_NEON_DOTPROD] = {"NEON dotprod", has_dotprod, bh_fill_floats_plain,
                         bh_fill_float_tiles_plain, bh_fill_quantized_dotprod},
    [BH_NEON_I8MM] = {"NEON i8mm", has_i8mm, bh_fill_floats_plain, bh_fill_float_tiles_plain,
                      bh_fill_quantized_i8mm},
#endif
};

bool bh_kernels_fill(struct bh_kernels *kernels, enum bh_instruction_set set)
{
    const struct set *chosen = &sets[set];
    if (!chosen->name || (chosen->is_present && !chosen->is_present()))
        return false;
    *kernels = (struct bh_kernels){.name = chosen->name};
    chosen->floats(kernels);
    chosen->float_tiles(kernels);
    chosen->quantized(kernels);
    return true;
}

void bh_kernels_fill_best(struct bh_kernels *kernels)
{
    int set = BH_INSTRUCTION_SETS - 1;
    while (!bh_kernels_fill(kernels, set))
        set--;
}
