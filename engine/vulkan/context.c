/* The module's entry: lists devices, opens one and closes it. */
#include "engine/vulkan/context.h"

#include <stdio.h>

#include "base/check.h"
#include "engine/vulkan/memory.h"
#include "engine/vulkan/passes.h"

enum {
    NUMERICS_VERSION = 1, /* changes with anything that changes what a page or a state holds */
    TILE_ROWS = 64,
    /* Room for our own alignment, and for a driver that rounds sizes up. */
    ALLOCATION_MARGIN = 1 << 20,
};

void bh_vulkan_lose(struct bh_vulkan *vulkan, const struct bh_error *error)
{
    pthread_mutex_lock(&vulkan->lock);
    if (!vulkan->has_failed)
        vulkan->failure = *error;
    vulkan->has_failed = true;
    pthread_mutex_unlock(&vulkan->lock);
}

bool bh_vulkan_check(struct bh_vulkan *vulkan, VkResult result, const char *call)
{
    if (result != VK_SUCCESS) {
        struct bh_error error;
        bh_fail(&error, BH_ERROR_SYSTEM, "%s: %s", call, bh_vulkan_result_name(result));
        bh_vulkan_lose(vulkan, &error);
    }
    return !vulkan->has_failed;
}

static int list_devices(struct bh_gpu_info *devices, int most, struct bh_error *error)
{
    VkInstance instance = VK_NULL_HANDLE;
    if (!bh_vulkan_create_instance(&instance, error))
        return -1;
    VkPhysicalDevice *handles = NULL;
    int count = (int)bh_vulkan_enumerate(instance, &handles);
    count = BH_MIN(count, most);
    for (int at = 0; at < count; at++) {
        struct bh_vulkan_device device;
        bh_vulkan_examine(instance, handles[at], &device, &devices[at]);
    }
    free(handles);
    vkDestroyInstance(instance, NULL);
    return count;
}

static void destroy(struct bh_gpu *gpu)
{
    struct bh_vulkan *vulkan = bh_vulkan_of(gpu);
    if (vulkan->device) {
        struct bh_error ignored;
        for (enum bh_gpu_queue queue = 0; queue < BH_GPU_QUEUES; queue++)
            bh_vulkan_finish(gpu, queue, &ignored);
        vkDeviceWaitIdle(vulkan->device); /* a failure may have left work running */
        bh_vulkan_save_pipelines(vulkan, true);
        bh_vulkan_release_commands(vulkan);
        bh_vulkan_release_pipelines(vulkan);
        bh_vulkan_release_memory(vulkan);
        vkDestroyDevice(vulkan->device, NULL);
    }
    if (vulkan->instance)
        vkDestroyInstance(vulkan->instance, NULL);
    pthread_mutex_destroy(&vulkan->lock);
    free(vulkan);
}

static bool choose_device(struct bh_vulkan *vulkan, int index, struct bh_gpu_info *info,
                          struct bh_error *error)
{
    VkPhysicalDevice *handles = NULL;
    uint32_t count = bh_vulkan_enumerate(vulkan->instance, &handles);
    bool exists = (uint32_t)index < count;
    if (exists)
        bh_vulkan_examine(vulkan->instance, handles[index], &vulkan->physical, info);
    free(handles);
    if (!exists)
        return bh_fail(error, BH_ERROR_NOT_FOUND,
                       "there is no such device, as Vulkan has %u; --list-devices shows them",
                       count);
    if (info->obstacle[0])
        return bh_fail(error, BH_ERROR_UNSUPPORTED, "%s cannot be used: %s", info->description,
                       info->obstacle);
    return true;
}

static bool start(struct bh_vulkan *vulkan, struct bh_error *error)
{
    const struct bh_vulkan_device *device = &vulkan->physical;
    if (!bh_vulkan_create_device(device, &vulkan->device, error))
        return false;
    snprintf(vulkan->kernels, sizeof vulkan->kernels, "Vulkan %04x:%04x%s%s",
             device->properties.vendorID, device->properties.deviceID,
             device->has_integer_dot ? " dot" : "", device->matrices.m ? " cooperative" : "");
    vulkan->gpu.kernels = vulkan->kernels;
    vulkan->gpu.largest_allocation =
        device->largest_allocation / ALLOCATION_MARGIN * ALLOCATION_MARGIN - ALLOCATION_MARGIN;
    bh_vulkan_create_commands(vulkan);
    bh_vulkan_create_pipelines(vulkan);
    return bh_vulkan_upload_tables(vulkan, error) &&
           bh_vulkan_finish(&vulkan->gpu, BH_GPU_STEPS, error);
}

static struct bh_gpu *open_device(int index, struct bh_gpu_info *info, struct bh_error *error)
{
    struct bh_vulkan *vulkan = bh_allocate(1, sizeof *vulkan);
    pthread_mutex_init(&vulkan->lock, NULL);
    vulkan->gpu = (struct bh_gpu){
        .numerics_version = NUMERICS_VERSION,
        .tile_rows = TILE_ROWS,
        .allocate = bh_vulkan_allocate,
        .allocate_staging = bh_vulkan_allocate_staging,
        .upload = bh_vulkan_upload,
        .download = bh_vulkan_download,
        .copy = bh_vulkan_copy,
        .scratch_bytes = bh_vulkan_scratch_bytes,
        .prepare = bh_vulkan_prepare,
        .name_kernels = bh_vulkan_name_kernels,
        .run = bh_vulkan_run,
        .select_best = bh_vulkan_select_best,
        .begin_recording = bh_vulkan_begin_recording,
        .end_recording = bh_vulkan_end_recording,
        .replay = bh_vulkan_replay,
        .drop_recording = bh_vulkan_drop_recording,
        .finish = bh_vulkan_finish,
        .destroy = destroy,
    };
    if (!bh_vulkan_create_instance(&vulkan->instance, error) ||
        !choose_device(vulkan, index, info, error) || !start(vulkan, error)) {
        destroy(&vulkan->gpu);
        return NULL;
    }
    info->free_bytes = bh_vulkan_free_bytes(&vulkan->physical);
    return &vulkan->gpu;
}

const struct bh_gpu_module bh_gpu_module = {
    BH_GPU_INTERFACE,
    list_devices,
    open_device,
};
