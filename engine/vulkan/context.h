/* An open Vulkan device, and the parts of the module that work on it.
 *
 * Shaders reach all memory by address, so there is one pipeline layout, of push constants alone,
 * and the range of a storage buffer limits nothing. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/memory.h"
#include "engine/vulkan/commands.h"
#include "engine/vulkan/device.h"
#include "engine/vulkan/pipelines.h"

struct bh_vulkan_buffer {
    VkBuffer buffer;
    VkDeviceMemory memory;
    bh_address address; /* 0 for staging */
    size_t bytes;
};

struct bh_vulkan {
    struct bh_gpu gpu;
    char kernels[96];
    VkInstance instance;
    struct bh_vulkan_device physical;
    VkDevice device;

    /* Guards the buffers, the failure, and submissions, since the queues may be one. */
    pthread_mutex_t lock;
    BH_LIST(struct bh_vulkan_buffer) buffers;
    atomic_bool has_failed;
    struct bh_error failure;

    bh_address tables; /* for the decoders: see bh_product_arguments */
    struct bh_vulkan_commands commands;
    struct bh_vulkan_pipelines pipelines;
};

static inline struct bh_vulkan *bh_vulkan_of(const struct bh_gpu *gpu)
{
    return (struct bh_vulkan *)gpu;
}

/* Keeps the first failure for finish(). From then on the device counts as lost. */
void bh_vulkan_lose(struct bh_vulkan *vulkan, const struct bh_error *error);
/* The same, unless the result is a success. False if the device is lost, for whatever reason. */
bool bh_vulkan_check(struct bh_vulkan *vulkan, VkResult result, const char *call);
