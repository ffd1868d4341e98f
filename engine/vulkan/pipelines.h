/* A pipeline for each shader and set of constants, made on first use. */
#pragma once

#include <vulkan/vulkan.h>

#include "base/error.h"
#include "base/memory.h"
#include "engine/vulkan/arguments.h"
#include "engine/vulkan/shaders.h"

struct bh_vulkan;

struct bh_vulkan_constants {
#define BH_DECLARE_CONSTANT(id, glsl_name, name) uint32_t name;
    BH_FOR_EACH_CONSTANT(BH_DECLARE_CONSTANT)
#undef BH_DECLARE_CONSTANT
};

struct bh_vulkan_pipeline {
    const struct bh_vulkan_shader *shader;
    struct bh_vulkan_constants constants;
    VkPipeline handle;
};

struct bh_vulkan_pipelines {
    VkPipelineLayout layout;
    VkShaderModule modules[BH_VULKAN_MOST_SHADERS];
    BH_LIST(struct bh_vulkan_pipeline) made;

    VkPipelineCache cache;
    char *cache_path; /* NULL if there is no place for one */
    size_t saved_count;
    double next_save;
};

/* A failure loses the device. */
void bh_vulkan_create_pipelines(struct bh_vulkan *vulkan);
void bh_vulkan_release_pipelines(struct bh_vulkan *vulkan);

/* NULL on failure, which does not lose the device. */
VkPipeline bh_vulkan_pipeline(struct bh_vulkan *vulkan, const struct bh_vulkan_shader *shader,
                              const struct bh_vulkan_constants *constants, struct bh_error *error);

/* Writes the cache if it has grown; unless `at_once`, not more than every few seconds. */
void bh_vulkan_save_pipelines(struct bh_vulkan *vulkan, bool at_once);
