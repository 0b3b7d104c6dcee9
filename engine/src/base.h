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

enum { SCHEMA = 1 }; /* of every JSON line */

typedef enum { BAD_INPUT, NO_BACKEND, DEVICE_FULL } Failure;

/* One process does one job, so an error is a line on stderr and an exit, from any thread.
 * With GPUREADY_ERROR_EVENTS set it is an event on stdout too. `remedy` may be NULL. */
__attribute__((noreturn, format(printf, 3, 4))) void fail(Failure failure, const char *remedy,
                                                          const char *format, ...);
#define reject(...) fail(BAD_INPUT, NULL, __VA_ARGS__)
#define reject_with(remedy, ...) fail(BAD_INPUT, remedy, __VA_ARGS__)

/* Prints ,"key":"value" on stdout. */
void print_text_field(const char *key, const char *value);

/* Names a half-written file for fail() to delete; NULL forgets it. */
void delete_on_failure(const char *path);

/* Zeroed memory, never NULL. */
void *allocate(size_t count, size_t size);
#define NEW(type, count) ((type *)allocate(count, sizeof(type)))

double seconds_now(void);

/* SplitMix64: the same stream on every platform. */
double random_unit(uint64_t *state);

#endif
