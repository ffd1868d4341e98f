/* Whether there may be a GPU, told from files and variables alone. Loading drivers to find none
 * would cost every start a good part of a second. */
#pragma once

#include <stdbool.h>

struct bh_gpu_signs {
    bool has_cuda_driver; /* or CUDA_VISIBLE_DEVICES names a GPU */
    bool has_vulkan_driver;
    bool has_nvidia_card; /* on the PCI bus, perhaps out of this container's reach */
    bool has_amd_card;
    /* CUDA_VISIBLE_DEVICES is set, so the NVIDIA cards that CUDA does not list are not ours. */
    bool cuda_is_restricted;
};

/* /dev and /sys are looked for under `root`. */
struct bh_gpu_signs bh_gpu_signs_read(const char *root);

static inline bool bh_gpu_signs_any(const struct bh_gpu_signs *signs)
{
    return signs->has_cuda_driver || signs->has_vulkan_driver || signs->has_nvidia_card ||
           signs->has_amd_card;
}
