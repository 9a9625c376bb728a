/* The NUMA nodes that this process may run on. With one node, none of these does anything. */
#ifndef ATTN_NUMA_H
#define ATTN_NUMA_H

#include "core/base/base.h"

enum { MOST_NODES = 16 }; /* further nodes are joined with these */

int numa_nodes(void);

/* Where thread `index` of `count` belongs. Nodes get threads in proportion to their CPUs. */
int numa_home(int index, int count);

/* Keeps the calling thread on a node's CPUs. */
void numa_settle(int node);

/* The node that the calling thread is on now. */
int numa_here(void);

/* Spreads untouched memory over the nodes, unless the user has set a memory policy. */
void numa_interleave(void *memory, size_t bytes);

#endif
