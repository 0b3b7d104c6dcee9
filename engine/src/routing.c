#include "routing.h"

#include <math.h>
#include <stdlib.h>

Routing routing_new(const Config *config, int max_tokens) {
    size_t experts = (size_t)config->experts, pairs = (size_t)(max_tokens * config->experts_used);
    return (Routing){
        .scores = NEW(float, (size_t)max_tokens * experts),
        .choices = NEW(int, pairs),
        .weights = NEW(float, pairs),
        .rows = NEW(int32_t, pairs),
        .tokens = NEW(int32_t, pairs),
        .first = NEW(int, experts),
        .count = NEW(int, experts),
        .active = NEW(int, experts),
    };
}

void routing_free(Routing *routing) {
    void *arrays[] = {routing->scores, routing->choices, routing->weights, routing->rows,
                      routing->tokens, routing->first,   routing->count,   routing->active};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
}

/* The best scores, then a softmax over those alone. */
static void choose(const Config *config, float *scores, int *choices, float *weights) {
    float top = 0, sum = 0;
    for (int j = 0; j < config->experts_used; j++) {
        int best = 0;
        for (int expert = 1; expert < config->experts; expert++)
            if (scores[expert] > scores[best]) best = expert;
        if (j == 0) top = scores[best];
        choices[j] = best;
        sum += weights[j] = expf(scores[best] - top);
        scores[best] = -INFINITY;
    }
    for (int j = 0; j < config->experts_used; j++) weights[j] *= config->residual_scale / sum;
}

void route(Routing *r, const Config *config, int tokens) {
    int ways = config->experts_used;
    for (int t = 0; t < tokens; t++)
        choose(config, r->scores + t * config->experts, r->choices + t * ways,
               r->weights + t * ways);

    memset(r->count, 0, (size_t)config->experts * sizeof *r->count);
    for (int pair = 0; pair < tokens * ways; pair++) r->rows[pair] = r->count[r->choices[pair]]++;
    r->active_count = 0;
    for (int expert = 0, row = 0; expert < config->experts; row += r->count[expert++]) {
        r->first[expert] = row;
        if (r->count[expert]) r->active[r->active_count++] = expert;
    }
    for (int pair = 0; pair < tokens * ways; pair++) {
        r->rows[pair] += r->first[r->choices[pair]];
        r->tokens[r->rows[pair]] = pair / ways;
    }
}
