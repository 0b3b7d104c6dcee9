/* Zeroed memory that is freed all at once. Weights lie end to end on huge pages, in the order of
 * their use, so that a forward pass is one long read with few TLB misses. */
#ifndef GPUREADY_ARENA_H
#define GPUREADY_ARENA_H

#include <stddef.h>

typedef struct Chunk Chunk;

typedef struct {
    Chunk *chunks;
    char *next;
    size_t left;
} Arena;

/* Aligned to a cache line. */
void *arena_take(Arena *arena, size_t bytes);
void arena_free(Arena *arena);

#endif
