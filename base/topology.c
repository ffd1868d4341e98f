/* Reads the lists of CPUs in /sys, and divides them. */
#include "base/topology.h"

#include <ctype.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/check.h"

enum {
    MOST_NODES = 64
};

struct node {
    size_t first_core;
    size_t cores;
    size_t seats;
};

/* Such as "0-3,8-11". Empty if the file is missing. */
static cpu_set_t read_cpus(const char *root, const char *format, int number)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, format, root, number);
    char line[4096] = "";
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = '\0';
        fclose(file);
    }
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (char *at = line; isdigit((unsigned char)*at); at += *at == ',') {
        long first = strtol(at, &at, 10);
        long last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, &cpus);
    }
    return cpus;
}

static void add_cores(struct bh_topology *topology, const char *root, int node, cpu_set_t left)
{
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &left))
            continue;
        cpu_set_t cpus =
            read_cpus(root, "%s/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        CPU_SET(cpu, &cpus);
        CPU_AND(&cpus, &cpus, &left);
        CPU_XOR(&left, &left, &cpus);
        BH_LIST_PUSH(&topology->cores, (struct bh_core){cpus, node});
    }
}

struct bh_topology bh_topology_read(const char *root, const cpu_set_t *allowed)
{
    cpu_set_t nodes[MOST_NODES];
    cpu_set_t left = *allowed;
    for (int node = 1; node < MOST_NODES; node++) {
        nodes[node] = read_cpus(root, "%s/sys/devices/system/node/node%d/cpulist", node);
        CPU_AND(&nodes[node], &nodes[node], &left);
        CPU_XOR(&left, &left, &nodes[node]);
    }
    nodes[0] = left;
    struct bh_topology topology = {0};
    for (int node = 0; node < MOST_NODES; node++)
        add_cores(&topology, root, node, nodes[node]);
    return topology;
}

static size_t find_nodes(const struct bh_topology *topology, struct node nodes[MOST_NODES])
{
    const struct bh_core *cores = topology->cores.items;
    size_t count = 0;
    for (size_t at = 0; at < topology->cores.count; at++) {
        if (at == 0 || cores[at].node != cores[at - 1].node)
            nodes[count++] = (struct node){.first_core = at, .seats = 1};
        nodes[count - 1].cores++;
    }
    return count;
}

static struct bh_seat seat_on(const struct bh_topology *topology, size_t first, size_t end)
{
    struct bh_seat seat = {.cores = (int)(end - first)};
    for (size_t at = first; at < end; at++) {
        CPU_OR(&seat.cpus, &seat.cpus, &topology->cores.items[at].cpus);
        seat.nodes |= (uint64_t)1 << topology->cores.items[at].node;
    }
    return seat;
}

struct bh_seat bh_topology_seat(const struct bh_topology *topology, size_t index, size_t count)
{
    struct node nodes[MOST_NODES];
    size_t node_count = find_nodes(topology, nodes);
    if (!node_count)
        return (struct bh_seat){0};
    if (count <= node_count) {
        const struct node *last = &nodes[bh_divide_up((index + 1) * node_count, count) - 1];
        return seat_on(topology, nodes[bh_divide_up(index * node_count, count)].first_core,
                       last->first_core + last->cores);
    }

    /* Each further seat goes where it gets the most cores. */
    for (size_t seated = node_count; seated < count; seated++) {
        struct node *best = nodes;
        for (struct node *node = nodes; node < nodes + node_count; node++)
            if (node->cores * (best->seats + 1) > best->cores * (node->seats + 1))
                best = node;
        best->seats++;
    }
    const struct node *node = nodes;
    for (; node < nodes + node_count - 1 && index >= node->seats; node++)
        index -= node->seats;
    if (node->seats <= node->cores)
        return seat_on(topology, node->first_core + bh_divide_up(index * node->cores, node->seats),
                       node->first_core + bh_divide_up((index + 1) * node->cores, node->seats));
    struct bh_seat shared = seat_on(topology, node->first_core, node->first_core + node->cores);
    shared.cores = 0;
    return shared;
}

/* The kernel keeps a policy for shared memory with the file, so it outlasts the mapping. */
void bh_topology_spread(int descriptor, size_t bytes, uint64_t nodes)
{
    int policy = MPOL_DEFAULT;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 || policy != MPOL_DEFAULT)
        return;
    void *range = mmap(NULL, bytes, PROT_NONE, MAP_SHARED, descriptor, 0);
    if (range == MAP_FAILED)
        return;
    syscall(SYS_mbind, range, bytes, (long)MPOL_INTERLEAVE, &nodes, MOST_NODES + 1UL, 0UL);
    munmap(range, bytes);
}
