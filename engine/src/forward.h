/* The transformer's forward pass, written once for every back end. */
#ifndef GPUREADY_FORWARD_H
#define GPUREADY_FORWARD_H

#include "experts.h"

enum { MAX_BATCH = 256, MAX_LOGIT_ROWS = 32 };

typedef struct Session Session;

/* A routed model then needs session_use_experts(). */
Session *session_open(const Model *model, int context);
void session_use_experts(Session *session, ExpertCache *experts);
void session_close(Session *session);

/* Runs at most MAX_BATCH tokens, the first at `position`. What lay there or later is forgotten. */
void session_forward(Session *session, const int32_t *ids, int count, int position);

/* Host logits for at most MAX_LOGIT_ROWS tokens of the last batch, valid until the next call. */
const float *session_logits(Session *session, int first, int count);

/* Those since the last call. */
ExpertCounts session_take_counts(Session *session);

#endif
