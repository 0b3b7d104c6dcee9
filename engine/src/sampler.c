#include "sampler.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    float weight;
    int id;
} Candidate;

/* Ties go to the lower id, so that the order does not depend on the C library's sort. */
static int likeliest_first(const void *a, const void *b) {
    const Candidate *left = a, *right = b;
    if (left->weight != right->weight) return left->weight < right->weight ? 1 : -1;
    return left->id - right->id;
}

/* Keeps the fewest candidates that hold `top_p` of the total, and returns their own total. */
static double keep_nucleus(Candidate *candidates, int *count, double total, double top_p) {
    /* Tokens below this cannot together fill what is cut off, so they need no sorting. */
    double negligible = (1 - top_p) * total / *count, kept = 0;
    int likely = 0;
    for (int i = 0; i < *count; i++)
        if (candidates[i].weight >= negligible) candidates[likely++] = candidates[i];
    qsort(candidates, (size_t)likely, sizeof *candidates, likeliest_first);
    for (*count = 0; *count < likely && kept < top_p * total; ++*count)
        kept += candidates[*count].weight;
    return kept;
}

int sample(Sampler *sampler, const float *logits, int vocab) {
    int best = 0;
    float top = -INFINITY;
    for (int id = 0; id < vocab; id++) {
        if (!isfinite(logits[id]))
            reject_with("`gpuready regress` tells whether the weights or a kernel are faulty",
                        "the logit of token %d is %g", id, logits[id]);
        if (logits[id] > top) top = logits[best = id];
    }
    if (sampler->temperature == 0) return best;

    Candidate *candidates = NEW(Candidate, (size_t)vocab);
    double total = 0;
    for (int id = 0; id < vocab; id++) {
        candidates[id] = (Candidate){(float)exp((logits[id] - top) / sampler->temperature), id};
        total += candidates[id].weight;
    }
    int count = vocab;
    if (sampler->top_p < 1) total = keep_nucleus(candidates, &count, total, sampler->top_p);
    double left = random_unit(&sampler->state) * total;
    int chosen = best; /* if rounding leaves something over */
    for (int i = 0; i < count && left >= 0; i++)
        if ((left -= candidates[i].weight) < 0) chosen = candidates[i].id;
    free(candidates);
    return chosen;
}
