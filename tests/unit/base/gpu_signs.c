/* What made-up machines tell of their GPUs. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/gpu_signs.h"
#include "tests/unit/base/scratch.h"

static void a_servers_display_and_a_network_card_are_no_gpus(void **state)
{
    (void)state;
    write_file("dev/dri/card0", "");
    write_file("sys/bus/pci/devices/a/class", "0x030000\n");
    write_file("sys/bus/pci/devices/a/vendor", "0x1a03\n");
    write_file("sys/bus/pci/devices/b/class", "0x020000\n");
    write_file("sys/bus/pci/devices/b/vendor", "0x10de\n");
    struct bh_gpu_signs signs = bh_gpu_signs_read(".");
    assert_false(bh_gpu_signs_any(&signs));
    write_file("dev/dri/renderD129", "");
    assert_true(bh_gpu_signs_read(".").has_vulkan_driver);
}

static void a_card_shows_without_its_driver_unless_it_is_hidden(void **state)
{
    (void)state;
    write_file("sys/bus/pci/devices/a/class", "0x030200\n");
    write_file("sys/bus/pci/devices/a/vendor", "0x10de\n");
    struct bh_gpu_signs signs = bh_gpu_signs_read(".");
    assert_true(signs.has_nvidia_card && !signs.has_cuda_driver && !signs.has_amd_card);
    write_file("dev/nvidiactl", "");
    assert_true(bh_gpu_signs_read(".").has_cuda_driver);
    setenv("CUDA_VISIBLE_DEVICES", "-1", true);
    signs = bh_gpu_signs_read(".");
    unsetenv("CUDA_VISIBLE_DEVICES");
    assert_true(!signs.has_nvidia_card && !signs.has_cuda_driver && signs.cuda_is_restricted);
}

int main(void)
{
    unsetenv("CUDA_VISIBLE_DEVICES");
    unsetenv("VK_DRIVER_FILES");
    unsetenv("VK_ICD_FILENAMES");
    const struct CMUnitTest tests[] = {
        IN_SCRATCH(a_servers_display_and_a_network_card_are_no_gpus),
        IN_SCRATCH(a_card_shows_without_its_driver_unless_it_is_hidden),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
