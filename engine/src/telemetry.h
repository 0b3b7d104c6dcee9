/* Everything that the engine says on stdout: one JSON object a line, each with its schema. */
#ifndef GPUREADY_TELEMETRY_H
#define GPUREADY_TELEMETRY_H

#include "forward.h"

/* A prefill or a decode. `seconds` is timed apart from the profile, so each can check the other. */
typedef struct {
    const char *name;
    int tokens;
    double seconds;
    const Profile *profile;
    ExpertCounts experts;
    double *latencies; /* one for each token of a decode, else NULL; sorted by the report */
} Stage;

void report_version(void);
void report_start(const char *mode, const Model *model, int expert_slots, double load_seconds);
void report_token(int id);
void report_stage(const Stage *stage);
void report_end(const char *reason);

#endif
