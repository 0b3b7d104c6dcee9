#include "cpu.h"

static void choose(const Routing *r, int token) {
    const RouterShape *shape = &r->shape;
    float keys[MAX_EXPERTS], group_keys[MAX_EXPERTS];
    for (int expert = 0; expert < shape->experts; expert++)
        keys[expert] = expert_key(r, token, expert);
    if (shape->groups > 1) {
        int size = shape->experts / shape->groups;
        for (int group = 0; group < shape->groups; group++)
            group_keys[group] = group_key(keys + group * size, size);
        for (int group = 0; group < shape->groups; group++)
            if (rank_among(group_keys, shape->groups, group) >= shape->groups_used)
                for (int i = 0; i < size; i++) keys[group * size + i] = -INFINITY;
    }
    for (int j = 0; j < shape->ways; j++) {
        int best = 0;
        float top = -INFINITY;
        for (int expert = 0; expert < shape->experts; expert++)
            if (keys[expert] > top) top = keys[best = expert];
        r->choices[token * shape->ways + j] = best;
        keys[best] = -INFINITY;
    }
    weigh_choices(r, token);
}

void cpu_route(Backend *backend, const Routing *r) {
    int counts[MAX_EXPERTS], firsts[MAX_EXPERTS], pairs = r->count * r->shape.ways, used = 0;
    (void)backend;
    for (int token = 0; token < r->count; token++) choose(r, token);

    memset(counts, 0, (size_t)r->shape.experts * sizeof *counts);
    memset(r->spans, 0, (size_t)span_count(r) * sizeof *r->spans);
    for (int pair = 0; pair < pairs; pair++) r->rows[pair] = counts[r->choices[pair]]++;
    for (int expert = 0, row = 0; expert < r->shape.experts; row += counts[expert++]) {
        firsts[expert] = row;
        if (counts[expert]) r->spans[used++] = (Span){expert, row, counts[expert]};
    }
    *r->uses += (uint32_t)used;
    for (int pair = 0; pair < pairs; pair++) {
        r->rows[pair] += firsts[r->choices[pair]];
        r->tokens[r->rows[pair]] = pair / r->shape.ways;
    }
}
