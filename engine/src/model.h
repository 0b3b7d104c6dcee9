/* A model's dense weights in a back end's memory, and where its experts lie in the file. */
#ifndef GPUREADY_MODEL_H
#define GPUREADY_MODEL_H

#include "config.h"

enum { GATE, UP, DOWN, FFN_PARTS };

typedef struct {
    const float *attention_norm, *ffn_norm;
    const float *q_bias, *k_bias, *v_bias, *out_bias, *q_norm, *k_norm; /* each may be NULL */
    Matrix q, k, v, out;
    Matrix ffn[FFN_PARTS];                /* in a dense model */
    Matrix router;                        /* in a routed one, */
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
    Matrix embeddings, head;
    const float *final_norm;
    float rope_divisors[MAX_HEAD_DIM / 2];
    Layer *layers;
    Tally dense, on_device; /* all that was loaded, and the part that the driver says is in VRAM */
} Model;

Model *model_load(Gguf *gguf, const Config *config, Backend *backend);
void model_free(Model *model);

/* An unfilled matrix for a tensor, or for one expert's part of it. Reserves no memory. */
Matrix matrix_like(const GgufTensor *tensor);
/* Fills it from the file. */
void matrix_read(const Model *model, const Matrix *matrix, uint64_t offset);

#endif
