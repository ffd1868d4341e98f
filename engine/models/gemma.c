/* Gemma 2, 3 and 4: norms after each block as well as before it, GELU, and most layers windowed.
 * Gemma 4 adds heads and RoPE that differ between the two kinds of layer, late layers that reuse an
 * earlier one's cache, an embedding for each layer, and experts beside the dense feed-forward. */
#include <math.h>

#include "engine/models/blocks.h"
#include "engine/models/models.h"

static struct bh_value norm_after(struct bh_model *model, struct bh_value y, const char *name,
                                  struct bh_value residual)
{
    return bh_block_norm(model, y, bh_model_rms(model, name, model->width), residual);
}

static struct bh_value dense(struct bh_model *model, struct bh_value x)
{
    return bh_block_feed_forward(model, x, bh_model_rms(model, "ffn_norm", model->width), "",
                                 BH_GELU, BH_NO_VALUE);
}

/* Windowed layers never look far, so their positions are not stretched. */
static struct bh_rotary local_rotary(struct bh_model *model, size_t width)
{
    struct bh_rotary rotary = {
        .width = bh_model_size_or(model, "rope.dimension_count_swa", width),
        .base = bh_model_real_or(model, "rope.freq_base_swa", 10000),
        .factor = 1,
        .magnitude = 1,
    };
    bh_rotary_add_angles(model, &rotary);
    return rotary;
}

/* What files, or the earliest of them, leave unsaid. */
struct generation {
    size_t period;
    size_t window;
    size_t layers_of_27b; /* that model scales queries by width / heads */
    float soft_cap;
    float base; /* of RoPE, if it is not the usual one */
    bool one_rotary;
};

static struct bh_value build(struct bh_model *model, struct generation generation)
{
    struct bh_value x = bh_block_embed(model, true);
    size_t key_width = bh_attention_read(model).key_width;
    struct bh_rotary global = bh_rotary_read(model, key_width, false);
    if (generation.base && !model->rope_overrides.base)
        global.base = bh_model_real_or(model, "rope.freq_base", generation.base);
    bh_rotary_add_angles(model, &global);
    struct bh_rotary local = generation.one_rotary ? global : local_rotary(model, key_width);

    while (bh_model_next_layer(model)) {
        struct bh_attention_block attention = bh_attention_read(model);
        if (model->layer_count == generation.layers_of_27b)
            attention.scale = sqrtf((float)attention.heads / (float)model->width);
        attention.scale = bh_model_real_or(model, "attention.scale", attention.scale);
        attention.soft_cap = bh_model_real_or(model, "attn_logit_softcapping", generation.soft_cap);
        attention.windowed =
            bh_model_layer_is_windowed(model, generation.period, generation.window);
        attention.rotary = attention.windowed ? &local : &global;
        struct bh_norm norm = bh_model_rms(model, "attn_norm", model->width);
        x = norm_after(model, bh_block_attention(model, x, norm, &attention, BH_NO_VALUE),
                       "post_attention_norm", x);
        x = norm_after(model, dense(model, x), "post_ffw_norm", x);
    }
    return bh_block_logits(model, x);
}

struct bh_value bh_build_gemma2(struct bh_model *model)
{
    model->usual_logit_cap = 30;
    return build(
        model,
        (struct generation){
            .period = 2, .window = 4096, .layers_of_27b = 46, .soft_cap = 50, .one_rotary = true});
}

struct bh_value bh_build_gemma3(struct bh_model *model)
{
    return build(model, (struct generation){.period = 6, .layers_of_27b = 62, .base = 1e6F});
}

/* [layer][width]: a token's own embedding for each layer, mixed with a projection of x. */
static struct bh_value layer_embeddings(struct bh_model *model, struct bh_value x, size_t width)
{
    struct bh_builder *builder = model->builder;
    size_t all = width * model->layer_count;
    struct bh_embed own = {
        bh_model_matrix(model, "per_layer_token_embd", all, model->embeddings->rows),
        sqrtf((float)width)};
    x = bh_block_linear(model, x, BH_NO_NORM, "per_layer_model_proj", all, BH_NO_VALUE);
    x = bh_block_scale(model, x, 1 / sqrtf((float)model->width));
    x = bh_block_norm(model, x, bh_model_rms(model, "per_layer_proj_norm", width),
                      bh_add_embed(builder, own));
    return bh_block_scale(model, x, (float)M_SQRT1_2);
}

/* A layer that reuses *slot has no keys. One without a matrix of values takes its keys for them. */
static struct bh_value attend(struct bh_model *model, struct bh_value x,
                              const struct bh_attention_block *block,
                              const struct bh_cache_slot **slot)
{
    struct bh_builder *builder = model->builder;
    size_t q = block->heads * block->key_width;
    size_t k = block->key_heads * block->key_width;
    struct bh_matmul projections = {{bh_model_matrix(model, "attn_q", x.width, q)},
                                    bh_model_rms(model, "attn_norm", x.width)};
    if (!*slot)
        projections.matrices[1] = bh_model_matrix(model, "attn_k", x.width, k);
    if (!*slot && bh_model_has_tensor(model, "attn_v.weight"))
        projections.matrices[2] = bh_model_matrix(model, "attn_v", x.width, k);
    x = bh_add_matmul(builder, x, BH_NO_VALUE, projections);

    struct bh_value keys = BH_NO_VALUE;
    struct bh_value values = BH_NO_VALUE;
    if (*slot) {
        bh_model_skip_tensors(model, "attn_k");
        bh_model_skip_tensors(model, "attn_v");
    } else {
        keys = bh_slice_value(builder, x, q, k);
        values = bh_block_norm(
            model, bh_slice_value(builder, x, x.width - k, k),
            (struct bh_norm){BH_NORM_RMS, block->key_width, NULL, model->epsilon}, BH_NO_VALUE);
    }
    x = bh_block_attend(model, bh_slice_value(builder, x, 0, q), keys, values, block, slot);
    return bh_block_linear(model, bh_block_mixed(model, x), BH_NO_NORM, "attn_output", model->width,
                           BH_NO_VALUE);
}

static struct bh_value dense_and_experts(struct bh_model *model, struct bh_value x)
{
    struct bh_norm router_norm = {BH_NORM_L2, .epsilon = model->epsilon * (float)x.width};
    router_norm.weight = bh_model_vector(model, "ffn_gate_inp.scale", x.width);
    struct bh_route route = bh_route_read(model);
    if (!bh_model_takes_factors(model, "ffn_down_exps"))
        route.expert_scales = bh_model_vector_or_null(model, "ffn_down_exps.scale",
                                                      bh_model_size(model, "expert_count"));
    struct bh_value chosen = bh_block_route(model, x, router_norm, route);

    struct bh_value y = norm_after(model, x, "pre_ffw_norm_2", BH_NO_VALUE);
    y = norm_after(model, bh_block_experts(model, y, chosen, BH_GELU, BH_NO_VALUE),
                   "post_ffw_norm_2", BH_NO_VALUE);
    return norm_after(model, dense(model, x), "post_ffw_norm_1", y);
}

static struct bh_value add_layer_embedding(struct bh_model *model, struct bh_value x,
                                           struct bh_value embedding)
{
    struct bh_value y =
        bh_block_linear(model, x, BH_NO_NORM, "inp_gate", embedding.width, BH_NO_VALUE);
    y = bh_add_elementwise(model->builder, y, embedding, BH_NO_VALUE,
                           (struct bh_elementwise){BH_GELU, 1, 1});
    return norm_after(model, bh_block_linear(model, y, BH_NO_NORM, "proj", x.width, BH_NO_VALUE),
                      "post_norm", x);
}

struct bh_value bh_build_gemma4(struct bh_model *model)
{
    struct bh_value x = bh_block_embed(model, true);
    size_t own_width = bh_model_size_or(model, "embedding_length_per_layer_input", 0);
    struct bh_value own = own_width ? layer_embeddings(model, x, own_width) : BH_NO_VALUE;

    /* [windowed] */
    size_t widths[2] = {bh_model_size(model, "attention.key_length"),
                        bh_model_size(model, "attention.key_length_swa")};
    struct bh_rotary rotaries[2] = {bh_rotary_read(model, widths[0], false),
                                    local_rotary(model, widths[1])};
    bh_rotary_add_angles(model, &rotaries[0]);
    const struct bh_cache_slot *slots[2] = {NULL, NULL};
    size_t sharing = bh_model_size_or(model, "attention.shared_kv_layers", 0);

    while (bh_model_next_layer(model)) {
        struct bh_attention_block block = bh_attention_read(model);
        block.windowed = bh_model_layer_is_windowed(model, 6, 0);
        block.key_width = block.value_width = widths[block.windowed];
        block.rotary = &rotaries[block.windowed];
        block.scale = 1;
        if ((size_t)model->layer + sharing < model->layer_count)
            slots[block.windowed] = NULL;
        x = norm_after(model, attend(model, x, &block, &slots[block.windowed]),
                       "post_attention_norm", x);

        bool has_experts = bh_model_has_tensor(model, "ffn_gate_inp.weight");
        x = norm_after(model, has_experts ? dense_and_experts(model, x) : dense(model, x),
                       "post_ffw_norm", x);
        if (own_width)
            x = add_layer_embedding(
                model, x,
                bh_slice_value(model->builder, own, (size_t)model->layer * own_width, own_width));
        const float *scale = bh_model_vector_or_null(model, "layer_output_scale.weight", 1);
        if (scale)
            x = bh_block_scale(model, x, *scale);
    }
    return bh_block_logits(model, x);
}
