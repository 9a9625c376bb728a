/* What the process may use of the machine. */
#ifndef ATTN_HOST_H
#define ATTN_HOST_H

#include "core/base/base.h"

/* The same as attn_host_cpus and attn_host_memory, with /proc and /sys under `root`. */
int64_t host_cpus(const char *root);
int64_t host_memory(const char *root);

#endif
