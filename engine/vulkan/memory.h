/* Memory on the device and for staging, and copies. gpu.h describes these calls. */
#pragma once

#include "engine/vulkan/context.h"

bh_address bh_vulkan_allocate(struct bh_gpu *gpu, size_t bytes);
bool bh_vulkan_allocate_staging(struct bh_gpu *gpu, size_t bytes, struct bh_gpu_staging *staging);
void bh_vulkan_release_memory(struct bh_vulkan *vulkan);

void bh_vulkan_upload(struct bh_gpu *gpu, bh_address to, const struct bh_gpu_staging *from,
                      size_t offset, size_t bytes);
void bh_vulkan_download(struct bh_gpu *gpu, enum bh_gpu_queue queue,
                        const struct bh_gpu_staging *to, size_t offset, bh_address from,
                        size_t bytes);
void bh_vulkan_copy(struct bh_gpu *gpu, bh_address to, bh_address from, size_t bytes);
