/* The physical cores and NUMA nodes that this process may use, and their division among workers. */
#pragma once

#include <sched.h>
#include <stdint.h>

#include "base/memory.h"

struct bh_core {
    cpu_set_t cpus; /* those of its hardware threads that are allowed */
    int node;
};

/* Cores are in the order of their nodes. Release with free(topology.cores.items). */
struct bh_topology {
    BH_LIST(struct bh_core) cores;
};

/* One worker's part of the machine. All zeros is no part in particular. */
struct bh_seat {
    cpu_set_t cpus;
    int cores;      /* that it has to itself: 0 if there are too few, and it shares a node's */
    uint64_t nodes; /* a bit for each */
};

/* /sys is looked for under `root`. What it does not tell is one core to a CPU, on node 0. */
struct bh_topology bh_topology_read(const char *root, const cpu_set_t *allowed);

/* Seat `index` of `count`. No node is divided unless there are more seats than nodes, and then no
 * seat spans two. Seats on the same nodes are consecutive. */
struct bh_seat bh_topology_seat(const struct bh_topology *topology, size_t index, size_t count);

/* Spreads the pages that a memfd is yet to get, up to `bytes`, over these nodes. It does nothing
 * where the process has a memory policy, as under numactl, or may not set one. */
void bh_topology_spread(int descriptor, size_t bytes, uint64_t nodes);
