/* The one C file that differs between builds: DEVICE_BACKEND is "cuda", "emulated" or unset. */
#include "backend.h"

#include <stdio.h>

const char *const BACKEND_NAMES[] = {
    "cpu",
#ifdef DEVICE_BACKEND
    DEVICE_BACKEND,
#endif
    NULL,
};

Backend *backend_open(const char *name, const char *kernels, int threads, int device) {
    if (!strcmp(name, "cpu")) return cpu_open(kernels, threads);
#ifdef DEVICE_BACKEND
    if (!strcmp(name, DEVICE_BACKEND)) return cuda_open(device);
#endif
    (void)device;
    if (strcmp(name, "cuda") && strcmp(name, "emulated"))
        reject("--backend is cpu, cuda or emulated, not '%s'", name);
    char remedy[64];
    snprintf(remedy, sizeof remedy, "build one with `gpuready build --backend %.8s`", name);
    fail(NO_BACKEND, remedy, "this binary has no %s back end", name);
}
