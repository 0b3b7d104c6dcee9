/* What this process may use of the machine. A container or a Slurm job sees all of it, but its
 * cgroup allows only a share. */
#ifndef GPUREADY_HOST_H
#define GPUREADY_HOST_H

#include <stddef.h>

size_t peak_memory_bytes(void);
size_t available_memory_bytes(void);
int available_cores(void);

#endif
