/* Reads affinity and cgroup limits. A limit may stand on the process's own group or on any group
 * above it, in the unified hierarchy or in version 1's. */
#include "host.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Word 0 or 1 of a file as a positive number. Infinity for "max", -1 or no such file. */
static double read_limit(const char *group, const char *file, int word)
{
    char path[PATH_MAX + 32], text[64] = "", *rest;
    snprintf(path, sizeof path, "%s/%s", group, file);
    FILE *stream = fopen(path, "re");
    if (!stream)
        return INFINITY;
    bool read = fgets(text, sizeof text, stream);
    fclose(stream);
    double first = strtod(text, &rest), value = word ? strtod(rest, NULL) : first;
    return read && value > 0 ? value : INFINITY;
}

/* fmin ignores the NaN that infinity over infinity gives. */
static double cpu_limit(const char *group)
{
    return fmin(read_limit(group, "cpu.max", 0) / read_limit(group, "cpu.max", 1),
                read_limit(group, "cpu.cfs_quota_us", 0) /
                    read_limit(group, "cpu.cfs_period_us", 0));
}

static double memory_limit(const char *group)
{
    /* Past memory.high the kernel throttles the process, which is as good as a limit. */
    return fmin(fmin(read_limit(group, "memory.max", 0), read_limit(group, "memory.high", 0)),
                read_limit(group, "memory.limit_in_bytes", 0));
}

static double tightest(const char *root, double (*limit_of)(const char *group), double limit)
{
    char line[PATH_MAX], group[PATH_MAX];
    snprintf(group, sizeof group, "%s/proc/self/cgroup", root);
    FILE *stream = fopen(group, "re");
    if (!stream)
        return limit;
    while (fgets(line, sizeof line, stream)) { /* number:controllers:path */
        char *path = line;
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        if (!path)
            continue;
        size_t mount = strlen(root) + strlen("/sys/fs/cgroup/") + strlen(controllers);
        if (snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s%s", root, controllers,
                     strsep(&path, "\n")) >= (int)sizeof group)
            continue;
        for (char *end = group + strlen(group); end && end >= group + mount;
             end = strrchr(group, '/')) {
            *end = '\0';
            limit = fmin(limit, limit_of(group));
        }
    }
    fclose(stream);
    return limit;
}

int64_t host_cpus(const char *root)
{
    cpu_set_t allowed;
    double cpus =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
    return (int64_t)ceil(tightest(root, cpu_limit, cpus));
}

int64_t host_memory(const char *root)
{
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (int64_t)tightest(root, memory_limit, installed);
}

int64_t attn_host_cpus(void)
{
    return host_cpus("");
}
int64_t attn_host_memory(void)
{
    return host_memory("");
}
