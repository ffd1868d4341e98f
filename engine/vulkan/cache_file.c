/* The file is a header and then the driver's data. */
#include "engine/vulkan/cache_file.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/memory.h"
#include "engine/vulkan/shaders.h"

enum {
    FORMAT_VERSION = 1,
    MOST_BYTES = 256 << 20,
};

struct header {
    char magic[12];
    uint32_t version;
    uint64_t checksum;
};

char *bh_vulkan_cache_path(const VkPhysicalDeviceProperties *device)
{
    const char *caches = getenv("XDG_CACHE_HOME");
    bool is_set = caches && caches[0] == '/';
    const char *root = is_set ? caches : getenv("HOME");
    if (!root || root[0] != '/')
        return NULL;
    return bh_format("%s%s/bulkhead/vulkan-%04x-%04x.cache", root, is_set ? "" : "/.cache",
                     device->vendorID, device->deviceID);
}

static struct header header_for(const VkPhysicalDeviceProperties *device, const void *data,
                                size_t bytes)
{
    uint64_t hash =
        XXH3_64bits_withSeed(device->pipelineCacheUUID, VK_UUID_SIZE, device->driverVersion);
    for (size_t at = 0; at < bh_vulkan_shader_count; at++)
        hash = XXH3_64bits_withSeed(bh_vulkan_shaders[at].words, bh_vulkan_shaders[at].bytes, hash);
    return (struct header){"BHPIPELINES", FORMAT_VERSION, XXH3_64bits_withSeed(data, bytes, hash)};
}

void *bh_vulkan_read_cache(const char *path, const VkPhysicalDeviceProperties *device,
                           size_t *bytes)
{
    *bytes = 0;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return NULL;
    struct stat status;
    struct header found;
    void *data = NULL;
    if (fstat(descriptor, &status) == 0 && status.st_size > (off_t)sizeof found &&
        status.st_size <= MOST_BYTES && read(descriptor, &found, sizeof found) == sizeof found) {
        size_t size = (size_t)status.st_size - sizeof found;
        data = bh_allocate(size, 1);
        bool is_whole = read(descriptor, data, size) == (ssize_t)size;
        struct header expected = header_for(device, data, size);
        if (is_whole && memcmp(&found, &expected, sizeof found) == 0)
            *bytes = size;
    }
    close(descriptor);
    if (*bytes)
        return data;
    free(data);
    return NULL;
}

static void make_folders_above(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

void bh_vulkan_write_cache(const char *path, const VkPhysicalDeviceProperties *device,
                           const void *data, size_t bytes)
{
    char *temporary = bh_format("%s.XXXXXX", path);
    make_folders_above(temporary);
    int descriptor = mkostemp(temporary, O_CLOEXEC);
    if (descriptor >= 0) {
        struct header header = header_for(device, data, bytes);
        bool is_whole = write(descriptor, &header, sizeof header) == sizeof header &&
                        write(descriptor, data, bytes) == (ssize_t)bytes;
        if (close(descriptor) != 0 || !is_whole || rename(temporary, path) != 0)
            unlink(temporary);
    }
    free(temporary);
}
