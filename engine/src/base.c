#include "base.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const char *unfinished_file;

void delete_on_failure(const char *path) { unfinished_file = path; }

void fail(ExitCode code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("gpuready-engine: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    if (unfinished_file) remove(unfinished_file);
    fflush(stdout);
    _Exit(code); /* not exit(): other threads may still be running */
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), MAX(size, 1));
    if (!memory)
        reject("out of memory for %.0f MB; use a smaller quantization or expert cache",
               (double)count * (double)size / 1e6);
    return memory;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The number after `label` at the start of a line of a kernel file, or 0. */
static size_t kernel_figure(const char *path, const char *label) {
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    char line[256];
    size_t value = 0;
    while (!value && fgets(line, sizeof line, file))
        if (!strncmp(line, label, strlen(label))) value = strtoull(line + strlen(label), NULL, 10);
    fclose(file);
    return value;
}

/* Not getrusage(), whose peak survives exec and so may be the parent's. */
size_t peak_memory_bytes(void) { return kernel_figure("/proc/self/status", "VmHWM:") * 1024; }

size_t available_memory_bytes(void) {
    size_t bytes = kernel_figure("/proc/meminfo", "MemAvailable:") * 1024;
    if (!bytes) bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    /* A rented container sees the host's memory but may use only its share. */
    size_t limit = kernel_figure("/sys/fs/cgroup/memory.max", "");
    if (!limit) limit = kernel_figure("/sys/fs/cgroup/memory/memory.limit_in_bytes", "");
    return limit ? MIN(bytes, limit - MIN(limit, peak_memory_bytes())) : bytes;
}

/* A container's share of the time, in cores and rounded up, or 0 if it has no limit. */
static size_t core_quota(void) {
    size_t quota = 0, period = 0;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "r");
    if (file) {
        if (fscanf(file, "%zu %zu", &quota, &period) != 2) period = 0;
        fclose(file);
    } else {
        quota = kernel_figure("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "");
        period = kernel_figure("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "");
    }
    bool unlimited = !period || !quota || quota == SIZE_MAX; /* cgroup v1 writes -1 */
    return unlimited ? 0 : CEIL_DIV(quota, period);
}

int available_cores(void) {
    size_t cores = (size_t)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1), quota = core_quota();
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) cores = (size_t)CPU_COUNT(&allowed);
#endif
    return (int)(quota ? MIN(cores, quota) : cores);
}

double random_unit(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return (double)((z ^ (z >> 31)) >> 11) * 0x1p-53;
}
