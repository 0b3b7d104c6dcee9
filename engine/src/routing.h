/* Chooses each token's experts, and sorts the (token, expert) pairs into one run an expert. */
#ifndef GPUREADY_ROUTING_H
#define GPUREADY_ROUTING_H

#include "config.h"

/* All on the host. A "row" is a place in the sorted order. */
typedef struct {
    float *scores;      /* [token][expert]: the input, which route() overwrites */
    int *choices;       /* [token][choice]: the expert */
    float *weights;     /* [token][choice]: its share of the residual */
    int32_t *rows;      /* [token][choice]: its row */
    int32_t *tokens;    /* [row]: the token */
    int *first, *count; /* [expert]: its run of rows */
    int *active, active_count;
} Routing;

Routing routing_new(const Config *config, int max_tokens);
void routing_free(Routing *routing);
void route(Routing *routing, const Config *config, int tokens);

#endif
