/* libcuda and NVML in one library, describing whatever the STANDIN_* variables say. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HANG = -1, CRASH = -2, NOT_SUPPORTED = 3, TIMEOUT = 10, MIB = 1 << 20 };
typedef unsigned long long bytes;

static const char *text(const char *name, long gpu) {
    char variable[64];
    snprintf(variable, sizeof variable, gpu < 0 ? "STANDIN_%s" : "STANDIN_%s_%ld", name, gpu);
    return getenv(variable);
}

static long setting(const char *name, long gpu) { return text(name, gpu) ? atol(text(name, gpu)) : 0; }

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
int cuDeviceGetName(char *name, int size, int gpu) {
    const char *given = text("NAME", gpu);
    snprintf(name, size, "%s", given ? given : "Stand-in");
    return 0;
}
int cuDeviceTotalMem_v2(size_t *total, int gpu) { *total = setting("MIB", gpu) * MIB; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    long sm = setting("SM", gpu);
    *value = attribute == 75 ? sm / 10 : attribute == 76 ? sm % 10 : setting("INTEGRATED", gpu);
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
int nvmlDeviceGetName(long handle, char *name, unsigned size) { return cuDeviceGetName(name, size, handle - 1); }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%08lx-0000-0000-0000-000000000000", handle - 1);
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    return cuDeviceGetAttribute(major, 75, handle - 1) + cuDeviceGetAttribute(minor, 76, handle - 1);
}
int nvmlDeviceGetMemoryInfo(long handle, bytes *memory) {
    if (setting("INTEGRATED", handle - 1)) return NOT_SUPPORTED;
    memory[0] = setting("MIB", handle - 1) * MIB;
    memory[2] = setting("USED", handle - 1) * MIB;
    return 0;
}
int nvmlDeviceGetMemoryInfo_v2(long handle, bytes *memory) { /* total, reserved, free, used */
    if (!text("RESERVED", handle - 1)) return NOT_SUPPORTED;
    memory[1] = setting("MIB", handle - 1) * MIB;
    memory[2] = setting("RESERVED", handle - 1) * MIB;
    memory[4] = setting("USED", handle - 1) * MIB;
    memory[3] = memory[1] - memory[2] - memory[4];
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
    return setting("THROTTLE_ERROR", handle - 1);
}

/* These are supported only where their variable is set. */
#define READING(call, name, scale) \
    int nvmlDeviceGet##call(long handle, unsigned *value) { \
        *value = setting(name, handle - 1) * scale; \
        return text(name, handle - 1) ? 0 : NOT_SUPPORTED; \
    }
READING(EnforcedPowerLimit, "WATTS", 1000)
READING(PowerManagementDefaultLimit, "DEFAULT_WATTS", 1000)
READING(MaxPcieLinkWidth, "SLOT", 1)
READING(CurrPcieLinkWidth, "LANES", 1)
READING(UtilizationRates, "UTILIZATION", 1)
int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *degrees) {
    *degrees = setting("DEGREES", handle - 1);
    return *degrees ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetPcieReplayCounter(long handle, unsigned *count) {
    static unsigned calls;
    *count = 5000 + setting("REPLAYS", handle - 1) * calls++;
    return 0;
}
typedef struct { unsigned id, scope; long long time, latency; int type, status; bytes value; } Field;
int nvmlDeviceGetFieldValues(long handle, int count, Field *field) {
    field->type = 1, field->value = setting("RECOVERY", handle - 1);
    field->status = field->id == 230 && text("RECOVERY", handle - 1) ? 0 : NOT_SUPPORTED;
    return 0;
}

/* Each GPU with an XID raises it once. */
typedef struct { long handle; bytes type, xid; } Event;
int nvmlEventSetCreate(long *set) { *set = 1; return 0; }
int nvmlDeviceRegisterEvents(long handle, bytes types, long set) {
    return types == 8 && !setting("DEAF", handle - 1) ? 0 : NOT_SUPPORTED;
}
int nvmlEventSetWait_v2(long set, Event *event, unsigned milliseconds) {
    static long gpu;
    for (; gpu < setting("COUNT", -1); gpu++)
        if (setting("XID", gpu)) {
            *event = (Event){gpu + 1, 8, setting("XID", gpu)};
            gpu++;
            return 0;
        }
    usleep(milliseconds * 1000);
    return TIMEOUT;
}
