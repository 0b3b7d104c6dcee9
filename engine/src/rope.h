/* The angles of rotary position embedding (RoPE). */
#ifndef GPUREADY_ROPE_H
#define GPUREADY_ROPE_H

typedef struct {
    float base;
    float factor;    /* by which positions are compressed, or 1 */
    float magnitude; /* of the turned pairs, or 1 */
    /* YaRN compresses a wave only if it turns few times in the context that was trained. */
    int yarn_context; /* 0 to compress them all */
    float fast_turns, slow_turns;
} Rope;

/* A new host table: [context][dim / 2] of (cos, sin). Pair i is slowed by divisors[i]. */
float *rope_table(const Rope *rope, const float *divisors, int dim, int context);

#endif
