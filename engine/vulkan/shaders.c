/* Shaders by name. */
#include "engine/vulkan/shaders.h"

#include <stdio.h>
#include <string.h>

const struct bh_vulkan_shader *bh_vulkan_find_shader(const char *name)
{
    for (size_t at = 0; at < bh_vulkan_shader_count; at++)
        if (strcmp(bh_vulkan_shaders[at].name, name) == 0)
            return &bh_vulkan_shaders[at];
    return NULL;
}

void bh_vulkan_name_shaders(bh_vulkan_shader_set set, char *names, size_t size)
{
    size_t length = 0;
    snprintf(names, size, "%s", "");
    for (size_t at = 0; at < bh_vulkan_shader_count && length < size; at++)
        if (set >> at & 1)
            length += (size_t)snprintf(names + length, size - length, "%s%s", length ? ", " : "",
                                       bh_vulkan_shaders[at].name);
}
