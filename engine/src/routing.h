/* Choosing each token's experts, and sorting the (token, expert) pairs into one span an expert.
 * The arithmetic is here, for host and device alike; each back end has its own search and sort. */
#ifndef GPUREADY_ROUTING_H
#define GPUREADY_ROUTING_H

#include <math.h>

#include "base.h"
#include "formats.h"

enum { MAX_EXPERTS = 1 << 10 };

/* The input rows of one matrix of a stack. */
typedef struct {
    int32_t matrix, first, count;
} Span;

typedef struct {
    int experts, ways;       /* in a layer, and for a token */
    int groups, groups_used; /* a token's experts all come from its best groups */
    bool sigmoid;            /* of each logit alone, rather than a softmax */
    bool normalise;          /* so that the weights of the chosen add up to `scale` */
    float scale;
} RouterShape;

/* A "row" is a pair's place in the sorted order. Of equal keys, the lower index is chosen. */
typedef struct {
    RouterShape shape;
    int count;         /* of tokens */
    float *logits;     /* [count][experts]: the input */
    const float *bias; /* [experts], or NULL: it sways the choice, but not the weights */
    int32_t *choices;  /* [count][ways]: the expert, best first */
    float *weights;    /* [count][ways]: its share of the residual */
    int32_t *rows;     /* [count][ways]: its row */
    int32_t *tokens;   /* [row]: the token */
    Span *spans;       /* [span_count()]: the chosen experts in order, then empty spans */
    uint32_t *uses;    /* [1]: grows by the number of experts chosen */
} Routing;

ANYWHERE int span_count(const Routing *r) {
    return MIN(r->count * r->shape.ways, r->shape.experts);
}

ANYWHERE float expert_score(const RouterShape *shape, float logit, float best_logit) {
    return shape->sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - best_logit);
}

/* Never NaN, so that keys always have an order. A NaN still reaches the weights. */
ANYWHERE float expert_key(const Routing *r, int token, int expert) {
    float key = r->logits[token * r->shape.experts + expert];
    if (r->shape.sigmoid) key = expert_score(&r->shape, key, 0);
    if (r->bias) key += r->bias[expert];
    return key > -1e30f ? MIN(key, 1e30f) : -1e30f;
}

/* The sum of a group's best two keys. */
ANYWHERE float group_key(const float *keys, int size) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < size; i++) {
        second = MAX(second, MIN(best, keys[i]));
        best = MAX(best, keys[i]);
    }
    return best + second;
}

/* How many keys come before keys[index]. */
ANYWHERE int rank_among(const float *keys, int count, int index) {
    int rank = 0;
    for (int i = 0; i < count; i++)
        rank += i < index ? keys[i] >= keys[index] : keys[i] > keys[index];
    return rank;
}

ANYWHERE void weigh_choices(const Routing *r, int token) {
    const RouterShape *shape = &r->shape;
    const float *logits = r->logits + token * shape->experts;
    const int32_t *choices = r->choices + token * shape->ways;
    float *weights = r->weights + token * shape->ways, best = logits[choices[0]], sum = 0;
    for (int j = 0; j < shape->ways; j++)
        sum += weights[j] = expert_score(shape, logits[choices[j]], best);
    if (!shape->normalise) {
        sum = shape->sigmoid;
        for (int expert = 0; !shape->sigmoid && expert < shape->experts; expert++)
            sum += expert_score(shape, logits[expert], best);
    }
    for (int j = 0; j < shape->ways; j++) weights[j] *= shape->scale / (sum + 1e-20f);
}

#endif
