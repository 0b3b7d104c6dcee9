/* A model's shape and settings, from GGUF metadata. */
#ifndef GPUREADY_CONFIG_H
#define GPUREADY_CONFIG_H

#include "backend.h"
#include "gguf.h"
#include "rope.h"

/* What a family's files do not say about it. tooling/gpuready/engine/families.py writes them. */
typedef struct {
    const char *name;
    bool split_pairs;       /* see AttentionShape */
    bool head_norms;        /* q and k are normalised per head */
    bool post_norms;        /* and so is each block's output, before it joins the residual */
    bool fused;             /* q, k and v are one tensor, and so are gate and up */
    bool scaled_embeddings; /* by the root of their width */
    bool partial_rope;      /* RoPE may leave the end of a head alone */
    bool latent;            /* multi-head latent attention */
    bool indexer;           /* picks the positions to attend to, once there are too many */
    bool routed;            /* layers that have a router are mixtures of experts */
    bool sigmoid, normalise; /* the router's defaults: see RouterShape */
    Activation activation;
    int full_period;          /* every nth layer has no sliding window, and a RoPE of its own */
    int no_rope_period;       /* every nth layer has no RoPE */
    int unscaled_head_layers; /* a model this deep scales its scores by dim / heads */
    const char *rope_scaling; /* the one rope.scaling.type that it may have */
} Architecture;

/* Latent attention caches one vector a token, from which each head's key and value follow. */
typedef struct {
    int q_rank;    /* the width that queries pass through, or 0 */
    int plain_dim; /* the part of a head's query and key that RoPE leaves alone */
    int value_dim; /* of a head */
} LatentShape;

typedef struct {
    const Architecture *architecture;
    int layers, dim, vocab;
    int hidden, expert_hidden, shared_hidden; /* of a dense FFN, one expert, the shared experts */
    int end_token;                            /* -1 if the file names none */
    AttentionShape attention;                 /* its `context` is the most that the model allows */
    const char *context_limit;                /* what sets that, in words */
    int full_period, no_rope_period;          /* 0 for none */
    LatentShape latent;
    RouterShape router; /* with no experts in a dense model */
    Rope rope, window_rope;
    float embedding_scale, residual_scale, logit_scale;
} Config;

/* Refuses, by name, any architecture or setting that would not be honoured. */
Config config_read(Gguf *gguf);

#endif
