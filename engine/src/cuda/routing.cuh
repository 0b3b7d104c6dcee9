/* Routing. A thread finds an expert's place by counting those before it, all at once. */
#ifndef GPUREADY_ROUTING_CUH
#define GPUREADY_ROUTING_CUH

#include "device.cuh"

#define EACH_EXPERT                                                                               \
    for (int expert = threadIdx.x; expert < r.shape.experts; expert += blockDim.x)

/* A block for each token. */
static __global__ void choose_experts(Routing r) {
    __shared__ float keys[MAX_EXPERTS], group_keys[MAX_EXPERTS];
    int token = blockIdx.x, groups = r.shape.groups, size = r.shape.experts / groups;
    EACH_EXPERT keys[expert] = expert_key(&r, token, expert);
    __syncthreads(); /* every key is there */
    if (groups > 1) {
        for (int group = threadIdx.x; group < groups; group += blockDim.x)
            group_keys[group] = group_key(keys + group * size, size);
        __syncthreads(); /* and every group's */
        EACH_EXPERT {
            if (rank_among(group_keys, groups, expert / size) >= r.shape.groups_used)
                keys[expert] = -INFINITY;
        }
        __syncthreads(); /* the other groups are out */
    }
    EACH_EXPERT {
        int rank = rank_among(keys, r.shape.experts, expert);
        if (rank < r.shape.ways) r.choices[token * r.shape.ways + rank] = expert;
    }
    __syncthreads(); /* the choices are made */
    if (threadIdx.x == 0) weigh_choices(&r, token);
}

/* One block. */
static __global__ void sort_pairs(Routing r) {
    __shared__ int counts[MAX_EXPERTS];
    int pairs = r.count * r.shape.ways;
    EACH_EXPERT {
        int count = 0;
        for (int pair = 0; pair < pairs; pair++) count += r.choices[pair] == expert;
        counts[expert] = count;
    }
    __syncthreads(); /* every expert is counted */
    EACH_EXPERT {
        int row = 0, place = 0, used = 0;
        for (int other = 0; other < r.shape.experts; other++) {
            row += other < expert ? counts[other] : 0;
            place += other < expert && counts[other];
            used += counts[other] > 0;
        }
        if (expert == 0) *r.uses += used;
        if (expert >= used && expert < span_count(&r)) r.spans[expert] = Span{0, 0, 0};
        if (!counts[expert]) continue;
        r.spans[place] = Span{expert, row, counts[expert]};
        for (int pair = 0; pair < pairs; pair++) {
            if (r.choices[pair] != expert) continue;
            r.rows[pair] = row;
            r.tokens[row++] = pair / r.shape.ways;
        }
    }
}

#endif
