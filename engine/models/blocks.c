/* The blocks that architectures share. */
#include "engine/models/blocks.h"

#include <math.h>
#include <stdio.h>

#include "base/check.h"
#include "engine/models/pooling.h"

enum {
    MOST_LAYERS = 1024
};

struct bh_value bh_block_embed(struct bh_model *model, bool scale_by_root_of_width)
{
    model->width = bh_model_size(model, "embedding_length");
    bool is_encoder = model->embedding.is_encoder;
    const char *epsilon =
        is_encoder ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
    model->epsilon = bh_model_real_or(model, epsilon, -1);
    bh_builder_require(model->builder, model->epsilon >= 0, BH_ERROR_INVALID,
                       "%s.%s is missing or negative; convert or download the model again",
                       model->architecture, epsilon);

    bh_builder_require(model->builder, is_encoder || bh_model_size_or(model, "attention.causal", 1),
                       BH_ERROR_UNSUPPORTED,
                       "it attends in both directions, and Bulkhead's %s only looks back; choose "
                       "another model",
                       model->architecture);

    /* Layers that predict further tokens come last, and play no part in the next one. */
    size_t stored = bh_model_size(model, "block_count");
    size_t predictors = bh_model_size_or(model, "nextn_predict_layers", 0);
    if (bh_builder_require(
            model->builder, predictors < stored && stored <= MOST_LAYERS, BH_ERROR_INVALID,
            "%s.block_count is %zu, where %zu to %d is possible; convert or download "
            "the model again",
            model->architecture, stored, predictors + 1, MOST_LAYERS)) {
        model->layer_count = stored - predictors;
        for (model->layer = (int)model->layer_count; model->layer < (int)stored; model->layer++)
            bh_model_skip_tensors(model, "");
        model->layer = BH_NO_LAYER;
    }

    size_t vocabulary = bh_model_tensor_size(model, "token_embd.weight", 1);
    model->embeddings = bh_model_matrix(model, "token_embd", model->width, vocabulary);
    float scale = scale_by_root_of_width ? sqrtf((float)model->width) : 1;
    return bh_add_embed(model->builder, (struct bh_embed){model->embeddings, scale});
}

bool bh_model_next_layer(struct bh_model *model)
{
    model->layer++;
    model->builder->stage++;
    if (model->builder->failed || (size_t)model->layer >= model->layer_count)
        model->layer = BH_NO_LAYER;
    return model->layer != BH_NO_LAYER;
}

struct bh_value bh_block_mixed(struct bh_model *model, struct bh_value x)
{
    return (size_t)model->layer + 1 == model->layer_count ? bh_add_select(model->builder, x) : x;
}

struct bh_value bh_block_logits(struct bh_model *model, struct bh_value x)
{
    struct bh_matmul head = {{model->embeddings}, bh_model_rms(model, "output_norm", model->width)};
    x = bh_add_select(model->builder, x);
    if (model->embedding.pooling)
        bh_pooling_end_decoder(model, x, head.norm);
    if (!model->generates) {
        bh_model_skip_tensors(model, "output.");
        return model->builder->plan->hidden;
    }
    if (bh_model_has_tensor(model, "output.weight"))
        head.matrices[0] = bh_model_matrix(model, "output", model->width, model->embeddings->rows);
    x = bh_add_matmul(model->builder, x, BH_NO_VALUE, head);

    float cap = bh_model_real_or(model, "final_logit_softcapping", model->usual_logit_cap);
    if (cap <= 0)
        return x;
    return bh_add_elementwise(model->builder, x, BH_NO_VALUE, BH_NO_VALUE,
                              (struct bh_elementwise){BH_TANH, 1 / cap, cap});
}

struct bh_value bh_block_linear(struct bh_model *model, struct bh_value x, struct bh_norm norm,
                                const char *name, size_t rows, struct bh_value residual)
{
    return bh_add_matmul(model->builder, x, residual,
                         (struct bh_matmul){{bh_model_matrix(model, name, x.width, rows)}, norm});
}

struct bh_value bh_block_norm(struct bh_model *model, struct bh_value x, struct bh_norm norm,
                              struct bh_value residual)
{
    return bh_add_norm(model->builder, x, BH_NO_VALUE, residual, norm);
}

struct bh_value bh_block_scale(struct bh_model *model, struct bh_value x, float scale)
{
    return bh_add_elementwise(model->builder, x, BH_NO_VALUE, BH_NO_VALUE,
                              (struct bh_elementwise){BH_IDENTITY, 1, scale});
}

struct bh_attention_block bh_attention_read(struct bh_model *model)
{
    struct bh_attention_block block = {.heads = bh_model_size(model, "attention.head_count")};
    block.key_heads = bh_model_size_or(model, "attention.head_count_kv", block.heads);
    block.key_width = bh_model_size_or(model, "attention.key_length", model->width / block.heads);
    block.value_width = bh_model_size_or(model, "attention.value_length", block.key_width);
    block.scale = 1 / sqrtf((float)block.key_width);
    return block;
}

bool bh_model_layer_is_windowed(struct bh_model *model, size_t period, size_t usual_window)
{
    static const char key[] = "attention.sliding_window_pattern";
    const struct bh_meta *pattern = bh_model_setting(model, key);
    size_t given = bh_model_size_or(model, key, period);
    bool windowed = pattern && pattern->is_array
                        ? given != 0
                        : given == 0 || (size_t)(model->layer + 1) % given != 0;
    /* Converters write 0, or any number beyond the context, for no window. */
    float window = bh_model_real_or(model, "attention.sliding_window", (float)usual_window);
    if (!windowed || window < 1)
        return false;
    struct bh_plan *plan = model->builder->plan;
    uint32_t tokens = window < (float)model->context ? (uint32_t)window : 0;
    bh_builder_require(model->builder, !model->has_window || plan->window == tokens,
                       BH_ERROR_UNSUPPORTED,
                       "its layers have windows of different lengths; choose another model");
    model->has_window = true;
    plan->window = tokens;
    return true;
}

struct bh_attention bh_attention_over(struct bh_model *model, const struct bh_cache_slot *slot,
                                      size_t heads, float scale)
{
    struct bh_attention attention = {slot, scale};
    attention.sinks = bh_model_vector_or_null(model, "attn_sinks.weight", heads);
    attention.sharpening = bh_model_real_or(model, "attention.temperature_scale", 0);
    if (attention.sharpening != 0)
        attention.sharpening_period =
            bh_model_size(model, bh_model_setting(model, "attention.temperature_length")
                                     ? "attention.temperature_length"
                                     : "rope.scaling.original_context_length");
    return attention;
}

static struct bh_value norm_heads(struct bh_model *model, struct bh_value x, const char *name,
                                  const char *weight, size_t width)
{
    if (!x.buffer || !bh_model_has_tensor(model, weight))
        return x;
    return bh_block_norm(model, x, bh_model_rms(model, name, width), BH_NO_VALUE);
}

struct bh_value bh_block_attend(struct bh_model *model, struct bh_value q, struct bh_value k,
                                struct bh_value v, const struct bh_attention_block *block,
                                const struct bh_cache_slot **slot)
{
    struct bh_builder *builder = model->builder;
    q = norm_heads(model, q, "attn_q_norm", "attn_q_norm.weight", block->key_width);
    k = norm_heads(model, k, "attn_k_norm", "attn_k_norm.weight", block->key_width);
    bool windowed = block->windowed && builder->plan->window;
    if (!*slot)
        *slot = bh_add_slot(builder, (struct bh_cache_slot){
                                         windowed ? BH_PAGES_WINDOW : BH_PAGES_FULL,
                                         block->key_heads, block->key_width, block->value_width});
    const struct bh_rotary *rotary = block->rotary ? block->rotary : &(struct bh_rotary){0};
    q = bh_add_rope(builder, q, k, v, rotary->angles,
                    (struct bh_rope){*slot, .interleaved = rotary->interleaved});
    struct bh_attention attention = bh_attention_over(model, *slot, block->heads, block->scale);
    attention.soft_cap = block->soft_cap;
    return bh_add_attention(builder, q, attention);
}

struct bh_projections bh_block_project(struct bh_model *model, struct bh_value x,
                                       struct bh_norm norm, const struct bh_attention_block *block)
{
    struct bh_builder *builder = model->builder;
    size_t q = block->heads * block->key_width;
    size_t k = block->key_heads * block->key_width;
    size_t v = block->key_heads * block->value_width;
    struct bh_matmul projections = {.norm = norm};
    if (bh_model_has_tensor(model, "attn_qkv.weight")) {
        projections.matrices[0] = bh_model_matrix(model, "attn_qkv", x.width, q + k + v);
    } else {
        projections.matrices[0] = bh_model_matrix(model, "attn_q", x.width, q);
        projections.matrices[1] = bh_model_matrix(model, "attn_k", x.width, k);
        projections.matrices[2] = bh_model_matrix(model, "attn_v", x.width, v);
    }
    struct bh_value all = bh_add_matmul(builder, x, BH_NO_VALUE, projections);
    return (struct bh_projections){bh_slice_value(builder, all, 0, q),
                                   bh_slice_value(builder, all, q, k),
                                   bh_slice_value(builder, all, q + k, v)};
}

struct bh_value bh_block_attention(struct bh_model *model, struct bh_value x, struct bh_norm norm,
                                   const struct bh_attention_block *block, struct bh_value residual)
{
    struct bh_projections heads = bh_block_project(model, x, norm, block);
    const struct bh_cache_slot *slot = NULL;
    x = bh_block_mixed(model, bh_block_attend(model, heads.q, heads.k, heads.v, block, &slot));
    return bh_block_linear(model, x, BH_NO_NORM, "attn_output", model->width, residual);
}

struct bh_value bh_block_feed_forward(struct bh_model *model, struct bh_value x,
                                      struct bh_norm norm, const char *suffix,
                                      enum bh_activation activation, struct bh_value residual)
{
    struct bh_arena *arena = &model->builder->plan->arena;
    const char *gate = bh_arena_format(arena, "ffn_gate%s", suffix);
    const char *up = bh_arena_format(arena, "ffn_up%s", suffix);
    const char *down = bh_arena_format(arena, "ffn_down%s", suffix);
    size_t hidden = bh_model_tensor_size(model, bh_arena_format(arena, "%s.weight", down), 0);

    struct bh_matmul expand = {.norm = norm, .activation = activation, .gated = true};
    if (bh_model_tensor_size(model, bh_arena_format(arena, "%s.weight", up), 1) == 2 * hidden) {
        const struct bh_matrix *fused = bh_model_matrix(model, up, x.width, 2 * hidden);
        expand.matrices[0] = bh_model_matrix_rows(model, fused, 0, hidden);
        expand.matrices[1] = bh_model_matrix_rows(model, fused, hidden, hidden);
    } else {
        expand.matrices[0] = bh_model_matrix(model, gate, x.width, hidden);
        expand.matrices[1] = bh_model_matrix(model, up, x.width, hidden);
    }
    x = bh_add_matmul(model->builder, x, BH_NO_VALUE, expand);
    return bh_block_linear(model, x, BH_NO_NORM, down, model->width, residual);
}

struct bh_route bh_route_read(struct bh_model *model)
{
    return (struct bh_route){.used = bh_model_size_or(model, "expert_used_count", 0),
                             .normalize = bh_model_size_or(model, "expert_weights_norm", 1),
                             .scale = 1};
}

struct bh_value bh_block_route(struct bh_model *model, struct bh_value x, struct bh_norm norm,
                               struct bh_route route)
{
    struct bh_matrix *router =
        bh_model_matrix(model, "ffn_gate_inp", x.width, bh_model_size(model, "expert_count"));
    router->exact = true;
    x = bh_add_matmul(model->builder, x, BH_NO_VALUE, (struct bh_matmul){{router}, norm});
    return bh_add_route(model->builder, x, route);
}

struct bh_value bh_block_experts(struct bh_model *model, struct bh_value x, struct bh_value route,
                                 enum bh_activation activation, struct bh_value residual)
{
    size_t count = bh_model_size(model, "expert_count");
    bool apart = bh_model_has_tensor(model, "ffn_down.0.weight");
    size_t hidden =
        bh_model_tensor_size(model, apart ? "ffn_down.0.weight" : "ffn_down_exps.weight", 0);
    struct bh_experts experts = {.activation = activation};
    if (bh_model_has_tensor(model, "ffn_gate_up_exps.weight")) {
        const struct bh_matrix *fused =
            bh_model_matrices(model, "ffn_gate_up_exps", x.width, 2 * hidden, count);
        experts.gate = bh_model_matrix_rows(model, fused, 0, hidden);
        experts.up = bh_model_matrix_rows(model, fused, hidden, hidden);
    } else {
        experts.gate = bh_model_experts(model, "ffn_gate", x.width, hidden, count);
        experts.up = bh_model_experts(model, "ffn_up", x.width, hidden, count);
    }
    experts.down = bh_model_experts(model, "ffn_down", hidden, model->width, count);
    return bh_add_experts(model->builder, x, route, residual, experts);
}

static struct bh_value shared_expert(struct bh_model *model, struct bh_value x,
                                     struct bh_value residual)
{
    if (!bh_model_has_tensor(model, "ffn_gate_inp_shexp.weight"))
        return bh_block_feed_forward(model, x, BH_NO_NORM, "_shexp", BH_SILU, residual);
    struct bh_matrix *gate = bh_model_matrix(model, "ffn_gate_inp_shexp", x.width, 1);
    gate->exact = true;
    struct bh_value opening =
        bh_add_matmul(model->builder, x, BH_NO_VALUE, (struct bh_matmul){{gate}});
    x = bh_block_feed_forward(model, x, BH_NO_NORM, "_shexp", BH_SILU, BH_NO_VALUE);
    return bh_add_elementwise(model->builder, opening, x, residual,
                              (struct bh_elementwise){BH_SIGMOID, 1, 1});
}

struct bh_value bh_block_dense_or_experts(struct bh_model *model, struct bh_value x,
                                          struct bh_norm norm, struct bh_route route)
{
    if (!bh_model_has_tensor(model, "ffn_gate_inp.weight"))
        return bh_block_feed_forward(model, x, norm, "", BH_SILU, x);
    struct bh_value normalized = bh_block_norm(model, x, norm, BH_NO_VALUE);
    if (bh_model_has_tensor(model, "ffn_down_shexp.weight"))
        x = shared_expert(model, normalized, x);
    struct bh_value chosen = bh_block_route(model, normalized, BH_NO_NORM, route);
    return bh_block_experts(model, normalized, chosen, BH_SILU, x);
}

struct bh_value bh_block_conv(struct bh_model *model, struct bh_value x)
{
    struct bh_conv conv = {.taps = bh_model_size(model, "ssm.conv_kernel")};
    conv.weight = bh_model_transposed(model, "ssm_conv1d.weight", conv.taps, x.width);
    conv.bias = bh_model_vector_or_null(model, "ssm_conv1d.bias", x.width);
    if (!conv.bias)
        conv.bias = bh_arena_allocate(&model->builder->plan->arena, x.width, sizeof(float));
    return bh_add_conv(model->builder, x, conv);
}
