/* Each allocation is a buffer with memory of its own. Copies find the buffer by address. */
#include "engine/vulkan/memory.h"

#include "base/check.h"

enum {
    LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    VISIBLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
    COHERENT = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
};

/* Drivers list the plainest types first. Staging is read back, which is slow unless it is cached.
 * Returns the number of types if none will do. */
static uint32_t choose_type(const struct bh_vulkan_device *device, uint32_t allowed,
                            bool is_staging)
{
    const VkPhysicalDeviceMemoryProperties *memory = &device->memory;
    static const VkMemoryPropertyFlags wishes[2][2] = {
        {LOCAL, LOCAL}, {VISIBLE | COHERENT | CACHED, VISIBLE | COHERENT}};
    for (int wish = 0; wish < 2; wish++) {
        VkMemoryPropertyFlags flags = wishes[is_staging][wish];
        for (uint32_t type = 0; type < memory->memoryTypeCount; type++)
            if ((allowed >> type & 1) &&
                (memory->memoryTypes[type].propertyFlags & flags) == flags &&
                (is_staging || memory->memoryTypes[type].heapIndex == device->heap))
                return type;
    }
    return memory->memoryTypeCount;
}

static bool bind_memory(struct bh_vulkan *vulkan, struct bh_vulkan_buffer *buffer, bool is_staging)
{
    const VkPhysicalDeviceMemoryProperties *memory = &vulkan->physical.memory;
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(vulkan->device, buffer->buffer, &needs);
    VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, is_staging ? NULL : &flags,
                                 needs.size,
                                 choose_type(&vulkan->physical, needs.memoryTypeBits, is_staging)};
    if (info.memoryTypeIndex == memory->memoryTypeCount ||
        needs.size >
            memory->memoryHeaps[memory->memoryTypes[info.memoryTypeIndex].heapIndex].size ||
        vkAllocateMemory(vulkan->device, &info, NULL, &buffer->memory) != VK_SUCCESS) {
        buffer->memory = VK_NULL_HANDLE;
        return false;
    }
    return vkBindBufferMemory(vulkan->device, buffer->buffer, buffer->memory, 0) == VK_SUCCESS;
}

static void destroy_buffer(struct bh_vulkan *vulkan, const struct bh_vulkan_buffer *buffer)
{
    vkDestroyBuffer(vulkan->device, buffer->buffer, NULL);
    vkFreeMemory(vulkan->device, buffer->memory, NULL);
}

/* For staging if `mapped` is not NULL. */
static bool create_buffer(struct bh_vulkan *vulkan, size_t bytes, void **mapped,
                          struct bh_vulkan_buffer *buffer)
{
    VkBufferCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = bytes,
        .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT,
    };
    if (!mapped)
        info.usage |=
            VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
    *buffer = (struct bh_vulkan_buffer){.bytes = bytes};
    if (vulkan->buffers.count >= vulkan->physical.properties.limits.maxMemoryAllocationCount ||
        vkCreateBuffer(vulkan->device, &info, NULL, &buffer->buffer) != VK_SUCCESS)
        return false;
    if (!bind_memory(vulkan, buffer, mapped) ||
        (mapped &&
         vkMapMemory(vulkan->device, buffer->memory, 0, VK_WHOLE_SIZE, 0, mapped) != VK_SUCCESS)) {
        destroy_buffer(vulkan, buffer);
        return false;
    }
    VkBufferDeviceAddressInfo which = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = buffer->buffer};
    if (!mapped)
        buffer->address = vkGetBufferDeviceAddress(vulkan->device, &which);
    pthread_mutex_lock(&vulkan->lock);
    BH_LIST_PUSH(&vulkan->buffers, *buffer);
    pthread_mutex_unlock(&vulkan->lock);
    return true;
}

bh_address bh_vulkan_allocate(struct bh_gpu *gpu, size_t bytes)
{
    /* Vulkan promises no such alignment of an address. */
    struct bh_vulkan_buffer buffer;
    if (bytes > gpu->largest_allocation ||
        !create_buffer(bh_vulkan_of(gpu), bytes + BH_GPU_ALIGNMENT, NULL, &buffer))
        return 0;
    return bh_round_up(buffer.address, BH_GPU_ALIGNMENT);
}

bool bh_vulkan_allocate_staging(struct bh_gpu *gpu, size_t bytes, struct bh_gpu_staging *staging)
{
    struct bh_vulkan_buffer buffer;
    void *mapped = NULL;
    if (bytes > gpu->largest_allocation ||
        !create_buffer(bh_vulkan_of(gpu), BH_MAX(bytes, 4), &mapped, &buffer))
        return false;
    *staging = (struct bh_gpu_staging){mapped, buffer.buffer};
    return true;
}

void bh_vulkan_release_memory(struct bh_vulkan *vulkan)
{
    for (size_t at = 0; at < vulkan->buffers.count; at++)
        destroy_buffer(vulkan, &vulkan->buffers.items[at]);
    free(vulkan->buffers.items);
}

static struct bh_vulkan_place on_device(struct bh_vulkan *vulkan, bh_address address, size_t bytes)
{
    struct bh_vulkan_place place = {.address = address};
    pthread_mutex_lock(&vulkan->lock);
    for (size_t at = 0; at < vulkan->buffers.count && !place.buffer; at++) {
        const struct bh_vulkan_buffer *buffer = &vulkan->buffers.items[at];
        place.offset = address - buffer->address;
        if (buffer->address && address >= buffer->address && place.offset + bytes <= buffer->bytes)
            place.buffer = buffer->buffer;
    }
    pthread_mutex_unlock(&vulkan->lock);
    BH_ASSERT(place.buffer);
    return place;
}

static struct bh_vulkan_place in_staging(const struct bh_gpu_staging *staging, size_t offset)
{
    return (struct bh_vulkan_place){staging->handle, offset, (uintptr_t)staging->bytes + offset};
}

void bh_vulkan_upload(struct bh_gpu *gpu, bh_address to, const struct bh_gpu_staging *from,
                      size_t offset, size_t bytes)
{
    struct bh_vulkan *vulkan = bh_vulkan_of(gpu);
    bh_vulkan_transfer(vulkan, BH_GPU_STEPS, on_device(vulkan, to, bytes), in_staging(from, offset),
                       bytes);
}

void bh_vulkan_download(struct bh_gpu *gpu, enum bh_gpu_queue queue,
                        const struct bh_gpu_staging *to, size_t offset, bh_address from,
                        size_t bytes)
{
    struct bh_vulkan *vulkan = bh_vulkan_of(gpu);
    bh_vulkan_transfer(vulkan, queue, in_staging(to, offset), on_device(vulkan, from, bytes),
                       bytes);
}

void bh_vulkan_copy(struct bh_gpu *gpu, bh_address to, bh_address from, size_t bytes)
{
    struct bh_vulkan *vulkan = bh_vulkan_of(gpu);
    bh_vulkan_transfer(vulkan, BH_GPU_STEPS, on_device(vulkan, to, bytes),
                       on_device(vulkan, from, bytes), bytes);
}
