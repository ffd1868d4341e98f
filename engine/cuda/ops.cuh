/* The host function of each op, by the file that has it. */
#pragma once

#include "engine/cuda/device.cuh"

namespace bh
{

constexpr uint32_t ATTENTION_TILE_ROWS = 64;
/* Up to this many rows, an op may take more scratch for fewer rows. Beyond, it never does. */
constexpr uint32_t MOST_SPLIT_ROWS = 128;

/* rows.cu */
void run_given(Job &job);
void run_select(Job &job);
void run_pool(Job &job);
void run_merge(Job &job);
void run_norm(Job &job);
void run_angles(Job &job);
void run_join(Job &job);
void run_elementwise(Job &job);

/* lookup.cu */
void run_embed(Job &job);

/* product.cu */
void run_matmul(Job &job);

/* experts.cu */
void run_route(Job &job);
void run_experts(Job &job);

/* rope.cu, attention.cu */
void run_rope(Job &job);
void run_attention(Job &job);

/* recurrent.cu */
void run_conv(Job &job);
void run_scan(Job &job);
void run_delta(Job &job);

} // namespace bh
