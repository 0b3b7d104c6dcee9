/* A model's shape and settings, from GGUF metadata. */
#ifndef GPUREADY_CONFIG_H
#define GPUREADY_CONFIG_H

#include "backend.h"
#include "gguf.h"

typedef struct {
    const char *architecture;
    int layers, dim, hidden, vocab;
    int experts, experts_used; /* 0 in a dense model */
    int end_token;             /* -1 if the file names none */
    bool head_norms;           /* q and k are normalised per head */
    AttentionShape attention;  /* its `context` is the most that the model allows */
    float rope_base, embedding_scale, residual_scale, logit_scale;
} Config;

/* Refuses, by name, any architecture or setting that would not be honoured. */
Config config_read(Gguf *gguf);

#endif
