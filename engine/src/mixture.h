/* The forward pass of a mixture of experts. */
#ifndef GPUREADY_MIXTURE_H
#define GPUREADY_MIXTURE_H

#include "experts.h"

typedef struct Mixture Mixture; /* released with free() */

/* For at most `batch` tokens at a time. */
Mixture *mixture_open(const Model *model, int batch);
void mixture_use_experts(Mixture *mixture, ExpertCache *experts);

/* Chooses the experts for x[count][dim], and starts to read those that are missing. */
void mixture_route(Mixture *mixture, int layer, const float *x, int count);
/* Then adds what they make of that same x to `residual`. */
void mixture_add(Mixture *mixture, int layer, const float *x, float *residual);

/* Those since the last call. */
ExpertCounts mixture_take_counts(Mixture *mixture);

#endif
