/* Looks for drivers' device files, and for display controllers on the PCI bus. */
#include "base/gpu_signs.h"

#include <glob.h>
#include <stdio.h>

#include "base/memory.h"

/* From the PCI ID repository. */
enum {
    DISPLAY_CLASS = 0x03,
    VENDOR_AMD = 0x1002,
    VENDOR_NVIDIA = 0x10de,
};

/* Release the result with globfree(). */
static glob_t find(const char *root, const char *pattern)
{
    char *path = bh_format("%s%s", root, pattern);
    glob_t found = {0};
    glob(path, GLOB_BRACE | GLOB_NOSORT, NULL, &found);
    free(path);
    return found;
}

static bool exists(const char *root, const char *pattern)
{
    glob_t found = find(root, pattern);
    bool any = found.gl_pathc > 0;
    globfree(&found);
    return any;
}

static unsigned long read_number(const char *folder, const char *name)
{
    char *path = bh_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    if (!file)
        return 0;
    char text[32];
    unsigned long number = fgets(text, sizeof text, file) ? strtoul(text, NULL, 16) : 0;
    fclose(file);
    return number;
}

struct bh_gpu_signs bh_gpu_signs_read(const char *root)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    bool hides_all = visible && (!*visible || *visible == '-');
    struct bh_gpu_signs signs = {
        /* The second is Jetson's, and the third is WSL's. */
        .has_cuda_driver =
            visible ? !hides_all
                    : exists(root, "/{dev/nvidiactl,dev/nvgpu,usr/lib/wsl/lib/libcuda.so.1}"),
        .has_vulkan_driver = getenv("VK_DRIVER_FILES") || getenv("VK_ICD_FILENAMES") ||
                             exists(root, "/dev/{dri/renderD*,nvidiactl,dxg,mali0}"),
        .cuda_is_restricted = visible,
    };
    glob_t devices = find(root, "/sys/bus/pci/devices/*");
    for (size_t at = 0; at < devices.gl_pathc; at++) {
        if (read_number(devices.gl_pathv[at], "class") >> 16 != DISPLAY_CLASS)
            continue;
        unsigned long vendor = read_number(devices.gl_pathv[at], "vendor");
        signs.has_nvidia_card |= vendor == VENDOR_NVIDIA && !hides_all;
        signs.has_amd_card |= vendor == VENDOR_AMD;
    }
    globfree(&devices);
    return signs;
}
