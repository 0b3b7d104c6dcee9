#include "rope.h"

#include <math.h>

#include "base.h"

/* The pair that makes this many turns in the trained context. */
static double pair_with_turns(const Rope *rope, int dim, double turns) {
    return dim * log(rope->yarn_context / (turns * 2 * M_PI)) / (2 * log(rope->base));
}

/* From 0, for a pair that keeps its frequency, to 1. */
static float compression(const Rope *rope, int dim, int pair) {
    if (!rope->yarn_context) return 1;
    double low = fmax(floor(pair_with_turns(rope, dim, rope->fast_turns)), 0);
    double high = fmin(ceil(pair_with_turns(rope, dim, rope->slow_turns)), dim - 1);
    return (float)fmin(fmax((pair - low) / (high == low ? 0.001 : high - low), 0), 1);
}

/* The angle is rounded to a float as transformers rounds it: at long positions that shows. */
float *rope_table(const Rope *rope, const float *divisors, int dim, int context) {
    float *table = NEW(float, (size_t)context * (size_t)dim);
    for (int i = 0; i < dim; i += 2) {
        float frequency = 1 / powf(rope->base, (float)i / (float)dim) / divisors[i / 2];
        float share = compression(rope, dim, i / 2);
        frequency = frequency / rope->factor * share + frequency * (1 - share);
        for (int position = 0; position < context; position++) {
            float angle = (float)position * frequency;
            float *pair = table + (size_t)position * (size_t)dim + i;
            pair[0] = cosf(angle) * rope->magnitude;
            pair[1] = sinf(angle) * rope->magnitude;
        }
    }
    return table;
}
