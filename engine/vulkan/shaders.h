/* The SPIR-V that the build embeds. Its table is made from shaders/embedded.c.in. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    BH_VULKAN_MOST_SHADERS = 32
};

/* Bit n stands for bh_vulkan_shaders[n]. */
typedef uint32_t bh_vulkan_shader_set;

struct bh_vulkan_shader {
    const char *name; /* its file's in shaders/, with a suffix if it is a variant */
    const uint32_t *words;
    size_t bytes;
};

extern const struct bh_vulkan_shader bh_vulkan_shaders[];
extern const size_t bh_vulkan_shader_count;

/* NULL for one that the compiler lacked an extension for. */
const struct bh_vulkan_shader *bh_vulkan_find_shader(const char *name);

static inline bh_vulkan_shader_set bh_vulkan_shader_bit(const struct bh_vulkan_shader *shader)
{
    return 1U << (shader - bh_vulkan_shaders);
}

/* Such as "gemv, stage". */
void bh_vulkan_name_shaders(bh_vulkan_shader_set set, char *names, size_t size);
