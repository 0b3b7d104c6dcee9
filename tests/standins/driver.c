/* libcuda and NVML in one library, describing whatever the STANDIN_* variables say. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HANG = -1, CRASH = -2, NOT_SUPPORTED = 3, MIB = 1 << 20 };
typedef unsigned long long bytes;

static long setting(const char *name, long gpu) {
    char variable[64];
    snprintf(variable, sizeof variable, gpu < 0 ? "STANDIN_%s" : "STANDIN_%s_%ld", name, gpu);
    const char *value = getenv(variable);
    return value ? atol(value) : 0;
}

static int outcome(const char *name) {
    long code = setting(name, -1);
    if (code == HANG) sleep(60);
    if (code == CRASH) abort();
    return (int)code;
}

/* The GPU at a place in CUDA's list, or -1 past its end. */
static long offered(int place) {
    long count = setting("COUNT", -1), gpu = -1;
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    if (!mask) return place < count ? place : -1;
    for (int i = 0; i <= place; i++) {
        int by_uuid = !strncmp(mask, "GPU-", 4);
        char *end;
        gpu = strtol(mask + 4 * by_uuid, &end, 10);
        if (end == mask || gpu < 0 || gpu >= count) return -1;
        mask = end + (*end == ',');
    }
    return gpu;
}

int cuInit(unsigned flags) {
    int code = outcome("CUDA_ERROR");
    return code ? code : offered(0) < 0 ? 100 : 0;
}
int cuDriverGetVersion(int *version) { *version = setting("CUDA", -1); return 0; }
int cuDeviceGetCount(int *count) { for (*count = 0; offered(*count) >= 0;) ++*count; return 0; }
int cuDeviceGet(int *device, int place) { *device = offered(place); return 0; }
int cuDeviceGetName(char *name, int size, int gpu) { snprintf(name, size, "Stand-in"); return 0; }
int cuDeviceTotalMem_v2(size_t *total, int gpu) { *total = setting("MIB", gpu) * MIB; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    *value = attribute == 75 ? setting("SM", gpu) / 10 : setting("SM", gpu) % 10;
    return 0;
}
int cuDeviceGetUuid(char *uuid, int gpu) { memset(uuid, 0, 16); uuid[3] = gpu; return 0; }

/* An NVML handle is the GPU's index plus one. */
int nvmlInitWithFlags(unsigned flags) { return outcome("NVML_ERROR"); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%s", getenv("STANDIN_DRIVER"));
    return 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) { *count = setting("COUNT", -1); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, long *handle) {
    *handle = gpu + 1;
    return setting("LOST", gpu) ? 15 : 0;
}
int nvmlDeviceGetName(long handle, char *name, unsigned size) { return cuDeviceGetName(name, size, 0); }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%08lx-0000-0000-0000-000000000000", handle - 1);
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    return cuDeviceGetAttribute(major, 75, handle - 1) + cuDeviceGetAttribute(minor, 76, handle - 1);
}
int nvmlDeviceGetMemoryInfo(long handle, bytes *memory) {
    memory[0] = setting("MIB", handle - 1) * MIB;
    memory[2] = setting("USED", handle - 1) * MIB;
    return 0;
}
int nvmlDeviceGetComputeMode(long handle, int *mode) { *mode = setting("MODE", handle - 1); return 0; }
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *next) {
    *now = *next = setting("MIG", handle - 1);
    return 0;
}
int nvmlDeviceGetTotalEccErrors(long handle, int kind, int counter, bytes *errors) {
    *errors = setting("ECC", handle - 1);
    return *errors ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, bytes *reasons) {
    *reasons = setting("THROTTLE", handle - 1);
    return 0;
}
