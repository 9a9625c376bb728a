/* Placement is only ever an aid to speed, so a call that hwloc or the system refuses is ignored. */
#include "numa.h"

#include <hwloc.h>
#include <pthread.h>
#include <sched.h>

static struct {
    hwloc_topology_t topology;
    int nodes;
    hwloc_cpuset_t cpus[MOST_NODES];
    hwloc_nodeset_t memory;
} machine;

/* A node without CPUs of its own, such as HBM or CXL memory, is left out. */
static void add_node(hwloc_obj_t node, hwloc_cpuset_t unclaimed, int index)
{
    hwloc_cpuset_t *cpus = &machine.cpus[index % MOST_NODES];
    if (!*cpus && !(*cpus = hwloc_bitmap_alloc()))
        return;
    for (int cpu = -1; (cpu = hwloc_bitmap_next(node->cpuset, cpu)) >= 0;)
        if (hwloc_bitmap_isset(unclaimed, (unsigned)cpu))
            hwloc_bitmap_set(*cpus, (unsigned)cpu);
    hwloc_bitmap_andnot(unclaimed, unclaimed, node->cpuset);
    hwloc_bitmap_or(machine.memory, machine.memory, node->nodeset);
    machine.nodes = (int)min64(index + 1, MOST_NODES);
}

static void survey(void)
{
    if (hwloc_topology_init(&machine.topology) != 0)
        return;
    /* That component would move this thread to each CPU in turn. */
    hwloc_topology_set_components(machine.topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                  "x86");
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    machine.memory = hwloc_bitmap_alloc();
    if (allowed && machine.memory && hwloc_topology_load(machine.topology) == 0 &&
        hwloc_get_cpubind(machine.topology, allowed, HWLOC_CPUBIND_PROCESS) == 0) {
        hwloc_obj_t node = NULL;
        for (int i = 0;
             (node = hwloc_get_next_obj_by_type(machine.topology, HWLOC_OBJ_NUMANODE, node));)
            if (hwloc_bitmap_intersects(node->cpuset, allowed))
                add_node(node, allowed, i++);
        hwloc_membind_policy_t policy;
        if (hwloc_get_membind(machine.topology, allowed, &policy, 0) != 0 ||
            policy != HWLOC_MEMBIND_FIRSTTOUCH)
            hwloc_bitmap_zero(machine.memory);
    }
    hwloc_bitmap_free(allowed);
}

int numa_nodes(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, survey);
    return (int)max64(machine.nodes, 1);
}

int numa_home(int index, int count)
{
    int64_t cpus = 0;
    for (int node = 0; numa_nodes() > 1 && node < machine.nodes; node++)
        cpus += hwloc_bitmap_weight(machine.cpus[node]);
    int64_t place = index * cpus / count;
    int node = 0;
    while (node + 1 < numa_nodes() && (place -= hwloc_bitmap_weight(machine.cpus[node])) >= 0)
        node++;
    return node;
}

void numa_settle(int node)
{
    if (numa_nodes() > 1)
        hwloc_set_cpubind(machine.topology, machine.cpus[node], HWLOC_CPUBIND_THREAD);
}

int numa_here(void)
{
    int node = numa_nodes() - 1;
    while (node > 0 && !hwloc_bitmap_isset(machine.cpus[node], (unsigned)sched_getcpu()))
        node--;
    return node;
}

void numa_interleave(void *memory, size_t bytes)
{
    if (numa_nodes() > 1 && !hwloc_bitmap_iszero(machine.memory))
        hwloc_set_area_membind(machine.topology, memory, bytes, machine.memory,
                               HWLOC_MEMBIND_INTERLEAVE, HWLOC_MEMBIND_BYNODESET);
}
