/* A model's dense weights in a back end's memory, and where its experts lie in the file. */
#ifndef GPUREADY_MODEL_H
#define GPUREADY_MODEL_H

#include "config.h"

enum { GATE, UP, DOWN, FFN_PARTS };

/* What latent attention has besides q and k, which give RoPE's part, and v, the latent itself. */
typedef struct {
    Matrix q_down;                /* [q_rank][dim], if there is a q_rank */
    const float *q_norm, *v_norm; /* [q_rank] and [latent] */
    Matrix q_plain;               /* [heads * plain_dim][q_rank or dim] */
    Matrix absorb;                /* the first of [heads][latent][plain_dim] */
    Matrix expand;                /* the first of [heads][value_dim][latent] */
} LatentWeights;

/* A vector that a model lacks is NULL, and such a matrix has no rows. */
typedef struct {
    const float *attention_norm, *post_attention_norm, *ffn_norm, *post_ffn_norm; /* [dim] */
    const float *q_bias, *k_bias, *v_bias, *out_bias, *q_norm, *k_norm;
    Matrix q, k, v, out;
    LatentWeights latent;
    Matrix ffn[FFN_PARTS];                /* a dense layer's, or a routed one's shared experts */
    Matrix router;                        /* [experts][dim] */
    const float *router_bias;             /* [experts] */
    const GgufTensor *experts[FFN_PARTS]; /* with every expert's part stacked in one tensor */
} Layer;

typedef struct {
    int tensors;
    size_t bytes;
} Tally;

typedef struct {
    Config config;
    Gguf *gguf;
    Backend *backend;
    Matrix embeddings, head; /* [vocab][dim] */
    const float *final_norm; /* [dim] */
    float rope_divisors[MAX_HEAD_DIM / 2];
    Layer *layers;
    int routed_layers;
    Tally dense, on_device; /* all that was loaded, and the part that the driver says is in VRAM */
} Model;

Model *model_load(Gguf *gguf, const Config *config, Backend *backend);
void model_free(Model *model);

/* An unfilled matrix for a tensor, or for one expert's part of it. Reserves no memory. */
Matrix matrix_like(const GgufTensor *tensor);
/* Fills it from the file. */
void matrix_read(const Model *model, const Matrix *matrix, uint64_t offset);

#endif
