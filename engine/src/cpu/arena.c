#include "arena.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "../base.h"

#ifdef __SANITIZE_ADDRESS__ /* one allocation each, so that an overrun is seen */
enum { PAGE = CACHE_LINE, CHUNK_BYTES = 0 };
#else
enum { PAGE = 2 << 20, CHUNK_BYTES = 64 << 20 };
#endif

struct Chunk {
    Chunk *earlier;
};

void *arena_take(Arena *arena, size_t bytes) {
    bytes = CEIL_DIV(bytes, CACHE_LINE) * CACHE_LINE;
    if (bytes > arena->left) {
        arena->left = MAX(bytes, (size_t)CHUNK_BYTES);
        Chunk *chunk = allocate(arena->left + PAGE, 1);
        chunk->earlier = arena->chunks;
        arena->chunks = chunk;
        arena->next = (char *)chunk + (PAGE - (uintptr_t)chunk % PAGE);
#ifdef MADV_HUGEPAGE
        madvise(arena->next, arena->left, MADV_HUGEPAGE); /* a hint: refusal only costs speed */
#endif
    }
    arena->next += bytes;
    arena->left -= bytes;
    return arena->next - bytes;
}

void arena_free(Arena *arena) {
    for (Chunk *chunk; (chunk = arena->chunks); free(chunk)) arena->chunks = chunk->earlier;
}
