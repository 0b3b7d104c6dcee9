/* Keeps some of each layer's experts in memory, and reads the rest from disk on a second thread.
 *
 * Each layer has its own LRU list. Layers run in a cycle, so one list for all of them would evict
 * every expert just before its turn as soon as a token's experts outnumbered the slots. */
#ifndef GPUREADY_EXPERTS_H
#define GPUREADY_EXPERTS_H

#include "model.h"

typedef struct {
    int id, slot;
} Expert;

typedef struct {
    uint64_t hits, misses, bytes_read;
} ExpertCounts;

typedef struct ExpertCache ExpertCache;

/* The memory taken by one slot in every layer. */
size_t experts_slot_bytes(const Model *model);

/* With a slot for every expert, they are all read now, expert i to slot i, and nothing misses. */
ExpertCache *experts_open(const Model *model, int slots_per_layer);
void experts_close(ExpertCache *cache);

bool experts_are_resident(const ExpertCache *cache);
/* FFN_PARTS matrices, and the bytes from one slot of that layer to the next. */
const Matrix *experts_first_slot(const ExpertCache *cache, int layer);
size_t experts_slot_stride(const ExpertCache *cache, int layer);

/* Asks for distinct experts of one layer. The counts do not depend on timing. */
void experts_request(ExpertCache *cache, int layer, const int *ids, int count,
                     ExpertCounts *counts);

/* Gives up the experts of the call before, waits for at least one more, and returns all that are
 * ready: cached ones first, so that the reads overlap their use. Returns 0 after the last. */
int experts_next(ExpertCache *cache, const Expert **ready);

#endif
