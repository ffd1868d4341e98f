/* The driver's pipeline cache on disk, in a file for each kind of card.
 *
 * It only saves time, so nothing here reports a failure. Drivers are known to crash on damaged
 * data, so it is checked first. The checksum also covers the driver's version and the shaders, so
 * what an older build left is replaced rather than carried along. */
#pragma once

#include <vulkan/vulkan.h>

/* Under $XDG_CACHE_HOME or ~/.cache; NULL if neither is known. The caller frees it. */
char *bh_vulkan_cache_path(const VkPhysicalDeviceProperties *device);

/* NULL, and no bytes, unless the file is whole and was written for this driver and this build. */
void *bh_vulkan_read_cache(const char *path, const VkPhysicalDeviceProperties *device,
                           size_t *bytes);
/* Readers see the old file or the new one. */
void bh_vulkan_write_cache(const char *path, const VkPhysicalDeviceProperties *device,
                           const void *data, size_t bytes);
