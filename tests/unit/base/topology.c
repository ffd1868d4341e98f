/* The division of made-up machines among workers. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/topology.h"
#include "tests/unit/base/scratch.h"

static void write_list(const char *format, int number, int first, int last, int offset)
{
    char *path = bh_format(format, number);
    char *list = bh_format("%d-%d,%d-%d\n", first, last, first + offset, last + offset);
    write_file(path, list);
    free(path);
    free(list);
}

/* As Linux numbers them: all first threads, and then all second ones. Only the first `allowed`
 * cores may be used. */
static struct bh_topology machine(int nodes, int cores_each, int allowed)
{
    int cores = nodes * cores_each;
    for (int node = 0; node < nodes; node++)
        write_list("sys/devices/system/node/node%d/cpulist", node, node * cores_each,
                   (node + 1) * cores_each - 1, cores);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (int cpu = 0; cpu < 2 * cores; cpu++) {
        write_list("sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu, cpu % cores,
                   cpu % cores, cores);
        if (cpu % cores < allowed)
            CPU_SET(cpu, &cpus);
    }
    return bh_topology_read(".", &cpus);
}

static void expect(const struct bh_topology *topology, size_t index, size_t count, int cores,
                   uint64_t nodes)
{
    struct bh_seat seat = bh_topology_seat(topology, index, count);
    assert_int_equal(seat.cores, cores);
    assert_int_equal(seat.nodes, nodes);
}

static void seats_are_whole_cores_that_cover_the_machine_once(void **state)
{
    (void)state;
    struct bh_topology topology = machine(3, 4, 12);
    for (size_t count = 1; count <= 12; count++) {
        int users[24] = {0};
        for (size_t index = 0; index < count; index++) {
            struct bh_seat seat = bh_topology_seat(&topology, index, count);
            assert_true(seat.cores > 0 && CPU_COUNT(&seat.cpus) == 2 * seat.cores);
            assert_true(count < 3 || __builtin_popcountll(seat.nodes) == 1);
            for (int cpu = 0; cpu < 24; cpu++) {
                users[cpu] += CPU_ISSET(cpu, &seat.cpus);
                assert_int_equal(CPU_ISSET(cpu, &seat.cpus), CPU_ISSET(cpu % 12, &seat.cpus));
            }
        }
        for (int cpu = 0; cpu < 24; cpu++)
            assert_int_equal(users[cpu], 1);
    }
    expect(&topology, 0, 2, 8, 0x3);
    expect(&topology, 1, 2, 4, 0x4);
    free(topology.cores.items);
}

static void a_larger_node_gets_more_seats(void **state)
{
    (void)state;
    struct bh_topology topology = machine(2, 6, 8);
    for (size_t index = 0; index < 4; index++)
        expect(&topology, index, 4, 2, index < 3 ? 0x1 : 0x2);
    free(topology.cores.items);
}

static void with_too_few_cores_seats_share_a_node(void **state)
{
    (void)state;
    struct bh_topology topology = machine(2, 2, 4);
    expect(&topology, 0, 8, 0, 0x1);
    expect(&topology, 7, 8, 0, 0x2);
    struct bh_seat seat = bh_topology_seat(&topology, 7, 8);
    assert_int_equal(CPU_COUNT(&seat.cpus), 4);
    free(topology.cores.items);
}

static void without_sys_each_cpu_is_a_core(void **state)
{
    (void)state;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (int cpu = 5; cpu < 8; cpu++)
        CPU_SET(cpu, &cpus);
    struct bh_topology topology = bh_topology_read(".", &cpus);
    expect(&topology, 0, 2, 2, 0x1);
    expect(&topology, 1, 2, 1, 0x1);
    free(topology.cores.items);
}

static void a_region_keeps_its_policy_for_whoever_fills_it(void **state)
{
    (void)state;
    int policy = -1;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 || policy != MPOL_DEFAULT)
        skip();
    int region = memfd_create("region", 0);
    bh_topology_spread(region, 1 << 20, 0x1);
    assert_int_equal(ftruncate(region, 1 << 16), 0);
    void *bytes = mmap(NULL, 1 << 16, PROT_READ, MAP_SHARED, region, 0);
    syscall(SYS_get_mempolicy, &policy, NULL, 0UL, bytes, (long)MPOL_F_ADDR);
    assert_int_equal(policy, MPOL_INTERLEAVE);
    munmap(bytes, 1 << 16);
    close(region);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_SCRATCH(seats_are_whole_cores_that_cover_the_machine_once),
        IN_SCRATCH(a_larger_node_gets_more_seats),
        IN_SCRATCH(with_too_few_cores_seats_share_a_node),
        IN_SCRATCH(without_sys_each_cpu_is_a_core),
        cmocka_unit_test(a_region_keeps_its_policy_for_whoever_fills_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
