/* Builds a plan op by op, checking every shape. The builder keeps its first error and ignores all
 * calls after it, so an architecture has no error branches. plan.h says what each op computes. */
#pragma once

#include "base/error.h"
#include "engine/plan/plan.h"

/* No width or count of a model is larger, so products of two fit a size_t with room to spare. */
enum {
    BH_LARGEST_WIDTH = 1 << 24
};

#define BH_NO_VALUE ((struct bh_value){0})

struct bh_builder {
    struct bh_plan *plan;
    struct bh_error *error;
    bool failed;
    uint32_t stage; /* of the ops that follow */
};

/* The plan must be all zeros. Release it whether or not building fails. */
void bh_builder_start(struct bh_builder *builder, struct bh_plan *plan, struct bh_error *error);
BH_MUST_USE bool bh_builder_finish(struct bh_builder *builder, struct bh_value logits,
                                   uint32_t max_rows, uint32_t max_logits);

/* Records an error unless the condition holds. Returns whether building goes on. */
bool bh_builder_require(struct bh_builder *builder, bool condition, enum bh_error_code code,
                        const char *format, ...) BH_PRINTF(4, 5);

/* These copy their argument into the plan, and never return NULL. */
struct bh_matrix *bh_add_matrix(struct bh_builder *builder, struct bh_matrix matrix);
const struct bh_cache_slot *bh_add_slot(struct bh_builder *builder, struct bh_cache_slot slot);

/* Some columns of a value. It costs no op. */
struct bh_value bh_slice_value(struct bh_builder *builder, struct bh_value value, size_t first,
                               size_t width);

/* An op that gets both selected and whole inputs selects from the latter by itself. */
struct bh_value bh_add_select(struct bh_builder *builder, struct bh_value x);

struct bh_value bh_add_embed(struct bh_builder *builder, struct bh_embed embed);
struct bh_value bh_add_given(struct bh_builder *builder, struct bh_given given);
struct bh_value bh_add_pool(struct bh_builder *builder, struct bh_value x, enum bh_pool_kind kind);
struct bh_value bh_add_merge(struct bh_builder *builder, struct bh_value x, struct bh_merger merge);
struct bh_value bh_add_norm(struct bh_builder *builder, struct bh_value x, struct bh_value gate,
                            struct bh_value residual, struct bh_norm norm);
struct bh_value bh_add_matmul(struct bh_builder *builder, struct bh_value x,
                              struct bh_value residual, struct bh_matmul matmul);
struct bh_value bh_add_angles(struct bh_builder *builder, struct bh_angles angles);
struct bh_value bh_add_rope(struct bh_builder *builder, struct bh_value q, struct bh_value k,
                            struct bh_value v, struct bh_value angles, struct bh_rope rope);
struct bh_value bh_add_attention(struct bh_builder *builder, struct bh_value q,
                                 struct bh_attention attention);
struct bh_value bh_add_route(struct bh_builder *builder, struct bh_value logits,
                             struct bh_route route);
struct bh_value bh_add_experts(struct bh_builder *builder, struct bh_value x, struct bh_value route,
                               struct bh_value residual, struct bh_experts experts);
struct bh_value bh_add_join(struct bh_builder *builder, struct bh_value a, struct bh_value b,
                            struct bh_join join);
struct bh_value bh_add_elementwise(struct bh_builder *builder, struct bh_value a, struct bh_value b,
                                   struct bh_value c, struct bh_elementwise elementwise);

/* These three reserve their own recurrent state. */
struct bh_value bh_add_conv(struct bh_builder *builder, struct bh_value x, struct bh_conv conv);
struct bh_value bh_add_scan(struct bh_builder *builder, struct bh_value x, struct bh_value step,
                            struct bh_value write, struct bh_value read, struct bh_value gate,
                            struct bh_scan scan);
struct bh_value bh_add_delta(struct bh_builder *builder, struct bh_value q, struct bh_value k,
                             struct bh_value v, struct bh_value alpha, struct bh_value beta,
                             struct bh_delta delta);
