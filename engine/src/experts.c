#include "experts.h"

#include <pthread.h>
#include <stdlib.h>

enum { NONE = -1 };

typedef struct {
    int expert;
    uint64_t last_use;
    Matrix ffn[FFN_PARTS];
    size_t bytes;
} Slot;

/* A request is planned at once, as a queue that moves through three marks:
 *     released <= handed_out <= loaded <= count
 * One with more experts than slots uses a slot twice, and `after` holds the second read back. */
struct ExpertCache {
    const Model *model;
    int slots_per_layer;
    Slot *slots;
    uint64_t clock; /* ticks once for each expert queued */

    pthread_t reader;
    pthread_mutex_t lock; /* guards everything below */
    pthread_cond_t may_read, has_read;
    int layer, released, handed_out, loaded, count;
    Expert *queue;
    int *after; /* how many entries must be released before this one is read */
    bool closing;
};

static size_t part_bytes(const GgufTensor *stack) { return stack->bytes / (size_t)stack->dims[2]; }

static uint64_t part_offset(const GgufTensor *stack, int expert) {
    return stack->offset + (size_t)expert * part_bytes(stack);
}

static Slot *layer_slots(const ExpertCache *cache, int layer) {
    return cache->slots + layer * cache->slots_per_layer;
}

const Matrix *experts_first_slot(const ExpertCache *cache, int layer) {
    return layer_slots(cache, layer)->ffn;
}

size_t experts_slot_stride(const ExpertCache *cache, int layer) {
    return layer_slots(cache, layer)->bytes;
}

bool experts_are_resident(const ExpertCache *cache) {
    return cache->slots_per_layer == cache->model->config.router.experts;
}

static void read_expert(const ExpertCache *cache, int layer, Expert expert) {
    for (int part = 0; part < FFN_PARTS; part++)
        matrix_read(cache->model, &layer_slots(cache, layer)[expert.slot].ffn[part],
                    part_offset(cache->model->layers[layer].experts[part], expert.id));
}

static bool can_read(const ExpertCache *cache) {
    return cache->loaded < cache->count && cache->after[cache->loaded] <= cache->released;
}

static void *read_misses(void *argument) {
    ExpertCache *cache = argument;
    pthread_mutex_lock(&cache->lock);
    while (!cache->closing) {
        if (!can_read(cache)) {
            pthread_cond_wait(&cache->may_read, &cache->lock);
            continue;
        }
        int layer = cache->layer;
        Expert expert = cache->queue[cache->loaded];
        pthread_mutex_unlock(&cache->lock);
        read_expert(cache, layer, expert);
        pthread_mutex_lock(&cache->lock);
        cache->loaded++;
        pthread_cond_signal(&cache->has_read);
    }
    pthread_mutex_unlock(&cache->lock);
    return NULL;
}

static Slot *slot_holding(const ExpertCache *cache, int expert) {
    Slot *slots = layer_slots(cache, cache->layer);
    for (int i = 0; i < cache->slots_per_layer; i++)
        if (slots[i].expert == expert) return &slots[i];
    return NULL;
}

static Slot *least_recent(const ExpertCache *cache) {
    Slot *slots = layer_slots(cache, cache->layer), *oldest = slots;
    for (int i = 1; i < cache->slots_per_layer; i++)
        if (slots[i].last_use < oldest->last_use) oldest = &slots[i];
    return oldest;
}

static void enqueue(ExpertCache *cache, Slot *slot, int expert) {
    uint64_t request_start = cache->clock - (uint64_t)cache->count;
    cache->after[cache->count] = (int)(MAX(slot->last_use, request_start) - request_start);
    cache->queue[cache->count++] = (Expert){expert, (int)(slot - layer_slots(cache, cache->layer))};
    slot->expert = expert;
    slot->last_use = ++cache->clock;
}

static bool is_hit(const ExpertCache *cache, int expert) {
    for (int i = 0; i < cache->loaded; i++)
        if (cache->queue[i].id == expert) return true;
    return false;
}

void experts_request(ExpertCache *cache, int layer, const int *ids, int count,
                     ExpertCounts *counts) {
    pthread_mutex_lock(&cache->lock);
    cache->layer = layer;
    cache->released = cache->handed_out = cache->count = 0;
    for (int i = 0; i < count; i++) {
        Slot *slot = slot_holding(cache, ids[i]);
        if (slot) enqueue(cache, slot, ids[i]);
    }
    cache->loaded = cache->count;
    counts->hits += (uint64_t)cache->count;
    for (int i = 0; i < count; i++) {
        if (is_hit(cache, ids[i])) continue;
        enqueue(cache, least_recent(cache), ids[i]);
        counts->misses++;
        for (int part = 0; part < FFN_PARTS; part++) {
            /* Told of every read at once, the kernel can keep a fast disk busy. */
            const GgufTensor *stack = cache->model->layers[layer].experts[part];
            gguf_read_ahead(cache->model->gguf, part_offset(stack, ids[i]), part_bytes(stack));
            counts->bytes_read += part_bytes(stack);
        }
    }
    pthread_mutex_unlock(&cache->lock);
}

int experts_next(ExpertCache *cache, const Expert **ready) {
    pthread_mutex_lock(&cache->lock);
    cache->released = cache->handed_out;
    if (can_read(cache)) pthread_cond_signal(&cache->may_read);
    while (cache->loaded == cache->released && cache->loaded < cache->count)
        pthread_cond_wait(&cache->has_read, &cache->lock);
    cache->handed_out = cache->loaded;
    *ready = cache->queue + cache->released;
    int count = cache->handed_out - cache->released;
    pthread_mutex_unlock(&cache->lock);
    return count;
}

static size_t expert_bytes(const Model *model, int layer) {
    size_t bytes = 0;
    for (int part = 0; model->layers[layer].router.rows && part < FFN_PARTS; part++) {
        Matrix matrix = matrix_like(model->layers[layer].experts[part]);
        bytes += model->backend->matrix_bytes(&matrix);
    }
    return bytes;
}

size_t experts_slot_bytes(const Model *model) {
    size_t bytes = 0;
    for (int layer = 0; layer < model->config.layers; layer++) bytes += expert_bytes(model, layer);
    return bytes;
}

static void place_slot(const Model *model, int layer, Slot *slot, char **memory) {
    slot->bytes = expert_bytes(model, layer);
    for (int part = 0; part < FFN_PARTS; part++) {
        Matrix *matrix = &slot->ffn[part];
        *matrix = matrix_like(model->layers[layer].experts[part]);
        matrix->data = *memory;
        *memory += model->backend->matrix_bytes(matrix);
    }
}

ExpertCache *experts_open(const Model *model, int slots_per_layer) {
    const Config *config = &model->config;
    ExpertCache *cache = NEW(ExpertCache, 1);
    cache->model = model;
    cache->slots_per_layer = slots_per_layer;
    cache->slots = NEW(Slot, (size_t)(config->layers * slots_per_layer));
    cache->queue = NEW(Expert, (size_t)config->router.experts);
    cache->after = NEW(int, (size_t)config->router.experts);
    /* In one piece: a GPU's driver rounds each up to its pages, which could double the budget. */
    char *memory = model->backend->reserve(model->backend,
                                           (size_t)slots_per_layer * experts_slot_bytes(model));
    bool resident = experts_are_resident(cache);
    for (int layer = 0; layer < config->layers; layer++)
        for (int i = 0; model->layers[layer].router.rows && i < slots_per_layer; i++) {
            Slot *slot = layer_slots(cache, layer) + i;
            place_slot(model, layer, slot, &memory);
            slot->expert = resident ? i : NONE;
            if (resident) read_expert(cache, layer, (Expert){i, i});
        }
    pthread_mutex_init(&cache->lock, NULL);
    pthread_cond_init(&cache->may_read, NULL);
    pthread_cond_init(&cache->has_read, NULL);
    if (pthread_create(&cache->reader, NULL, read_misses, cache))
        reject_with("raise the limit on processes", "cannot start the thread that reads experts");
    return cache;
}

void experts_close(ExpertCache *cache) {
    pthread_mutex_lock(&cache->lock);
    cache->closing = true;
    pthread_cond_signal(&cache->may_read);
    pthread_mutex_unlock(&cache->lock);
    pthread_join(cache->reader, NULL);
    free(cache->slots);
    free(cache->queue);
    free(cache->after);
    free(cache);
}
