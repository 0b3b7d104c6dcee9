/* What the files of the CPU back end share. */
#ifndef GPUREADY_CPU_H
#define GPUREADY_CPU_H

#include "arena.h"
#include "kernels.h"
#include "pool.h"

/* Which way of reading weights is faster in a decode, as timed on the first products of a type. */
typedef struct {
    unsigned calls;
    double bytes;
    double lead; /* of reading in turns: a sum of logarithms, so that one stall cannot decide it */
} Race;

typedef struct {
    Backend backend; /* first, so that a Backend pointer is a Cpu pointer */
    const Kernels *kernels;
    Pool *pool;
    Arena arena;
    void *scratch;
    size_t scratch_bytes;
    double charged_until;
    Race races[TYPE_COUNT];
} Cpu;

/* Memory for the length of one operation. */
void *cpu_scratch(Cpu *cpu, size_t bytes);

/* A parallel loop, unless its `work` (roughly, in multiply-adds) would not pay for the hand-off. */
void cpu_for(Cpu *cpu, Task *task, const void *job, int count, size_t work);

void cpu_multiply(Backend *backend, const float *x, int rows, const Product *products, int count);
void cpu_multiply_stack(Backend *backend, const float *x, const Product *product,
                        const Stack *stack);
void cpu_route(Backend *backend, const Routing *routing);
void cpu_attend(Backend *backend, const Attention *attention);
size_t cpu_cache_bytes(const AttentionShape *shape);

#endif
