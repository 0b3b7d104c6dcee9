#include "host.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base.h"

enum { PATH_BYTES = 4096 };
#define UNLIMITED SIZE_MAX

/* From the line of a kernel file that starts with `label`: the number after `skipped` others. */
static size_t kernel_figure(const char *folder, const char *name, const char *label, int skipped) {
    char path[2 * PATH_BYTES], line[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    size_t value = 0;
    while (!value && fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label))) continue;
        char *next = line + strlen(label);
        for (int i = 0; i <= skipped; i++) value = strtoull(next, &next, 10);
    }
    fclose(file);
    return value;
}

/* This process's place under a cgroup v1 controller, or under "" for v2. Empty if unknown. */
static void find_cgroup(const char *controller, char place[PATH_BYTES]) {
    char line[PATH_BYTES], wanted[32], listed[PATH_BYTES + 2];
    snprintf(wanted, sizeof wanted, ",%s,", controller);
    *place = 0;
    FILE *file = fopen("/proc/self/cgroup", "r");
    while (file && fgets(line, sizeof line, file)) { /* number:controllers:path */
        char *names = strchr(line, ':'), *path = names ? strchr(names + 1, ':') : NULL;
        if (!path) continue;
        snprintf(listed, sizeof listed, ",%.*s,", (int)(path - names - 1), names + 1);
        if (strstr(listed, wanted))
            snprintf(place, PATH_BYTES, "%.*s", (int)strcspn(path + 1, "\n"), path + 1);
    }
    if (file) fclose(file);
}

/* The least that `limit` finds in this process's cgroup or any above it. */
static size_t tightest(const char *controller, size_t (*limit)(const char *folder)) {
    char place[PATH_BYTES], folder[PATH_BYTES + 64];
    size_t least = UNLIMITED;
    find_cgroup(controller, place);
    for (char *end = place + strlen(place); end; end = strrchr(place, '/')) {
        *end = 0;
        snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s", controller, place);
        size_t found = limit(folder);
        if (found) least = MIN(least, found);
    }
    return least;
}

static size_t memory_limit(const char *folder) {
    return kernel_figure(folder, "memory.max", "", 0) +
           kernel_figure(folder, "memory.limit_in_bytes", "", 0);
}

/* In cores, rounded up. For no limit, v2 writes "max" and v1 writes -1. */
static size_t core_limit(const char *folder) {
    size_t quota = kernel_figure(folder, "cpu.max", "", 0);
    size_t period = kernel_figure(folder, "cpu.max", "", 1);
    if (!quota) {
        quota = kernel_figure(folder, "cpu.cfs_quota_us", "", 0);
        period = kernel_figure(folder, "cpu.cfs_period_us", "", 0);
    }
    return period && quota != UNLIMITED ? CEIL_DIV(quota, period) : 0;
}

/* Not getrusage(), whose peak survives exec and so may be the parent's. */
size_t peak_memory_bytes(void) { return kernel_figure("/proc/self", "status", "VmHWM:", 0) * 1024; }

size_t available_memory_bytes(void) {
    size_t bytes = kernel_figure("/proc", "meminfo", "MemAvailable:", 0) * 1024;
    if (!bytes) bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t v2 = tightest("", memory_limit), v1 = tightest("memory", memory_limit);
    size_t limit = MIN(v1, v2), used = peak_memory_bytes();
    return MIN(bytes, limit - MIN(limit, used));
}

int available_cores(void) {
    size_t cores = (size_t)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
    size_t v2 = tightest("", core_limit), v1 = tightest("cpu", core_limit);
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) cores = (size_t)CPU_COUNT(&allowed);
#endif
    return (int)MIN(cores, MIN(v1, v2));
}
