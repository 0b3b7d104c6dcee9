/* The command line and the token ids that it points to. */
#ifndef GPUREADY_OPTIONS_H
#define GPUREADY_OPTIONS_H

#include "base.h"

enum { MAX_STOPS = 16 };

typedef enum { MODE_GENERATE, MODE_REPLAY, MODE_TEACHER, MODE_HELP, MODE_VERSION } Mode;
extern const char *const MODE_NAMES[], USAGE[];

typedef struct {
    Mode mode;
    const char *model, *ids, *logits, *backend, *kernels;
    int threads, device, expert_slots, expert_mb;
    int tokens, stops[MAX_STOPS], stop_count;
    double temperature, top_p;
    uint64_t seed;
    int prompt_length, repeat, every;
} Options;

Options options_parse(int argc, char **argv);

typedef struct {
    int32_t *ids;
    int count;
} Tokens;

/* Decimal ids between white space, from a file or "-" for stdin. Never empty.
 * `limit` says what sets the context. */
Tokens tokens_read(const char *path, int vocab, int context, const char *limit);

#endif
