/* Picks the next token from logits. */
#ifndef GPUREADY_SAMPLER_H
#define GPUREADY_SAMPLER_H

#include "base.h"

typedef struct {
    double temperature; /* 0 is greedy */
    double top_p;
    uint64_t state; /* starts as the seed */
} Sampler;

/* Refuses logits that are not finite: any token drawn from them would be a lie. */
int sample(Sampler *sampler, const float *logits, int vocab);

#endif
