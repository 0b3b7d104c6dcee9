/* What every file needs: fatal errors, checked allocation and a clock. */
#ifndef GPUREADY_BASE_H
#define GPUREADY_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))

enum { CACHE_LINE = 64 };

typedef enum { EXIT_BAD_INPUT = 1, EXIT_NO_BACKEND = 2 } ExitCode;

/* One process does one job, so an error is a line on stderr and an exit, from any thread. */
__attribute__((noreturn, format(printf, 2, 3))) void fail(ExitCode code, const char *format, ...);
#define reject(...) fail(EXIT_BAD_INPUT, __VA_ARGS__)

/* Names a half-written file for fail() to delete; NULL forgets it. */
void delete_on_failure(const char *path);

/* Zeroed memory, never NULL. */
void *allocate(size_t count, size_t size);
#define NEW(type, count) ((type *)allocate(count, sizeof(type)))

double seconds_now(void);
size_t peak_memory_bytes(void);
size_t available_memory_bytes(void);
int available_cores(void);

/* SplitMix64: the same stream on every platform. */
double random_unit(uint64_t *state);

#endif
