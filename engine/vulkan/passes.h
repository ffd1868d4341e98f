/* Ops as passes: the dispatches that compute each.
 *
 * One function describes an op's pass for all purposes. To run it, its launches are queued. To
 * survey it, they are only noted, for a step of each size that could make a difference: so the
 * scratch that it needs, its pipelines and its shaders' names cannot disagree with what it does.
 * For that, a pass chooses by `size` and never by the exact rows, and its scratch grows with the
 * rows while the size stays the same. */
#pragma once

#include "engine/vulkan/context.h"

struct bh_vulkan_pass {
    struct bh_vulkan *vulkan;
    const struct bh_gpu_op *op;
    const struct bh_gpu_step *step;
    uint32_t size; /* the op's rows, rounded up to a power of two */
    size_t scratch_taken;

    enum {
        BH_PASS_RUNS,
        BH_PASS_MEASURES,
        BH_PASS_PREPARES,
    } purpose;
    bool assumes_aligned; /* in a survey, which has no addresses */
    bh_vulkan_shader_set shaders;
    bool has_failed;
    struct bh_error *error;
};

struct bh_vulkan_launch {
    const char *shader;
    struct bh_vulkan_constants constants;
    size_t groups;
    double cost; /* in multiply-adds */
    struct bh_vulkan_access access;
};

#define BH_VULKAN_LAUNCH(pass, launch, arguments) \
    bh_vulkan_launch(pass, launch, &(arguments), sizeof(arguments))
void bh_vulkan_launch(struct bh_vulkan_pass *pass, const struct bh_vulkan_launch *launch,
                      const void *arguments, size_t argument_bytes);
/* A launch that has a thread for each item, and that reads the op's inputs and writes its output.
 */
struct bh_vulkan_launch bh_vulkan_for_items(const struct bh_vulkan_pass *pass, const char *shader,
                                            size_t items);

bh_address bh_vulkan_take_scratch(struct bh_vulkan_pass *pass, size_t bytes);
/* To 16 bytes. */
bool bh_vulkan_is_aligned(const struct bh_vulkan_pass *pass, bh_address address);
/* A workgroup's size: on a card, the largest of 64, 128 and 256 that the items fill. */
uint32_t bh_vulkan_threads_for(const struct bh_vulkan_pass *pass, size_t items);
uint32_t bh_vulkan_power_above(size_t value);

static inline struct bh_rows bh_vulkan_rows(struct bh_gpu_value value)
{
    return (struct bh_rows){value.address, value.stride, value.width};
}

struct bh_vulkan_range bh_vulkan_range_of(struct bh_gpu_value value, size_t rows);
/* Stands for all pages and states. No allocation is at these addresses. */
static const struct bh_vulkan_range bh_vulkan_cache_range = {0, 1};

/* rows.c */
void bh_vulkan_given(struct bh_vulkan_pass *pass);
void bh_vulkan_gather(struct bh_vulkan_pass *pass);
void bh_vulkan_norm(struct bh_vulkan_pass *pass);
void bh_vulkan_angles(struct bh_vulkan_pass *pass);
void bh_vulkan_route(struct bh_vulkan_pass *pass);
void bh_vulkan_join(struct bh_vulkan_pass *pass);
void bh_vulkan_elementwise(struct bh_vulkan_pass *pass);
void bh_vulkan_conv(struct bh_vulkan_pass *pass);
void bh_vulkan_scan(struct bh_vulkan_pass *pass);
void bh_vulkan_delta(struct bh_vulkan_pass *pass);

/* products.c */
BH_MUST_USE bool bh_vulkan_upload_tables(struct bh_vulkan *vulkan, struct bh_error *error);
void bh_vulkan_embed(struct bh_vulkan_pass *pass);
void bh_vulkan_matmul(struct bh_vulkan_pass *pass);
void bh_vulkan_experts(struct bh_vulkan_pass *pass);

/* attention.c */
void bh_vulkan_rope(struct bh_vulkan_pass *pass);
void bh_vulkan_attention(struct bh_vulkan_pass *pass);

/* gpu.h describes these. */
size_t bh_vulkan_scratch_bytes(const struct bh_gpu *gpu, const struct bh_gpu_op *op,
                               const struct bh_gpu_step *largest);
bool bh_vulkan_prepare(struct bh_gpu *gpu, const struct bh_gpu_op *op,
                       const struct bh_gpu_step *largest, struct bh_error *error);
void bh_vulkan_name_kernels(const struct bh_gpu *gpu, const struct bh_gpu_op *op,
                            const struct bh_gpu_step *largest, char *names, size_t size);
void bh_vulkan_run(struct bh_gpu *gpu, const struct bh_gpu_op *op, const struct bh_gpu_step *step);
void bh_vulkan_select_best(struct bh_gpu *gpu, struct bh_gpu_value logits, uint32_t rows,
                           bh_address candidates);
