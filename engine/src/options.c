#include "options.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

/* Decoding is bound by memory, which a few cores saturate. */
enum { DEFAULT_THREAD_LIMIT = 8, MAX_THREADS = 256, MAX_COUNT = 1 << 30 };

#define SEE_HELP "see --help"

const char *const MODE_NAMES[] = {"generate", "replay", "teacher", "--help", "--version"};

const char USAGE[] =
    "usage: gpuready-engine generate|replay|teacher --model FILE.gguf [OPTION VALUE]...\n"
    "       gpuready-engine --version\n"
    "Reads token ids, and writes JSON lines to stdout.\n"
    "\n"
    "  --ids FILE          token ids between white space (default: stdin)\n"
    "  --logits FILE       write the logits, as a NumPy .npy file\n"
    "  --backend NAME      cpu (default), cuda or emulated\n"
    "  --kernels NAME      avx512, avx2 or portable (default: the best that this CPU runs)\n"
    "  --threads N         default: one a core, 8 at most\n"
    "  --device N          which GPU (default 0)\n"
    "  --expert-slots N    experts cached for each layer\n"
    "  --expert-mb N       the same, as megabytes in all (default: 3/4 of free memory)\n"
    "generate: continue the ids\n"
    "  --tokens N          at most this many (default 64)\n"
    "  --temperature T     default 0, which is greedy\n"
    "  --top-p P           default 1\n"
    "  --seed N            default 0\n"
    "  --stop ID           stop here, in place of the model's end token; may be repeated\n"
    "replay: time the given ids\n"
    "  --prompt-length N   prefill this many (default 0), then decode the rest one by one\n"
    "  --repeat N          default 1\n"
    "teacher: compute the logits after every id, in batches\n"
    "  --every N           only after the last id and every Nth before it\n"
    "\n"
    "Exits 0, 1 for bad input, or 2 when the back end asked for is unavailable.\n";

static double number(const char *what, const char *text, double low, double high) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= low && value <= high))
        reject("%s must be a number from %.16g to %.16g, not '%s'", what, low, high, text);
    return value;
}

static int64_t whole(const char *what, const char *text, double low, double high) {
    double value = number(what, text, low, high);
    if (value != floor(value)) reject("%s must be a whole number, not '%s'", what, text);
    return (int64_t)value;
}

static bool set_common(Options *o, const char *flag, const char *value) {
    if (!strcmp(flag, "--model")) o->model = value;
    else if (!strcmp(flag, "--ids")) o->ids = value;
    else if (!strcmp(flag, "--logits")) o->logits = value;
    else if (!strcmp(flag, "--backend")) o->backend = value;
    else if (!strcmp(flag, "--kernels")) o->kernels = value;
    else if (!strcmp(flag, "--threads")) o->threads = (int)whole(flag, value, 1, MAX_THREADS);
    else if (!strcmp(flag, "--device")) o->device = (int)whole(flag, value, 0, MAX_COUNT);
    else if (!strcmp(flag, "--expert-slots"))
        o->expert_slots = (int)whole(flag, value, 1, MAX_COUNT);
    else if (!strcmp(flag, "--expert-mb")) o->expert_mb = (int)whole(flag, value, 1, MAX_COUNT);
    else return false;
    return true;
}

static bool set_generate(Options *o, const char *flag, const char *value) {
    if (!strcmp(flag, "--tokens")) o->tokens = (int)whole(flag, value, 1, MAX_COUNT);
    else if (!strcmp(flag, "--temperature")) o->temperature = number(flag, value, 0, 100);
    else if (!strcmp(flag, "--top-p")) o->top_p = number(flag, value, 1e-6, 1);
    else if (!strcmp(flag, "--seed")) o->seed = (uint64_t)whole(flag, value, 0, 0x1p53);
    else if (strcmp(flag, "--stop")) return false;
    else if (o->stop_count == MAX_STOPS) reject("--stop may be given %d times at most", MAX_STOPS);
    else o->stops[o->stop_count++] = (int)whole(flag, value, -1, MAX_COUNT);
    return true;
}

static bool set_replay(Options *o, const char *flag, const char *value) {
    if (!strcmp(flag, "--prompt-length")) o->prompt_length = (int)whole(flag, value, 0, MAX_COUNT);
    else if (!strcmp(flag, "--repeat")) o->repeat = (int)whole(flag, value, 1, MAX_COUNT);
    else return false;
    return true;
}

static bool set_teacher(Options *o, const char *flag, const char *value) {
    if (strcmp(flag, "--every")) return false;
    o->every = (int)whole(flag, value, 1, MAX_COUNT);
    return true;
}

static Mode find_mode(const char *name) {
    for (Mode mode = 0; mode < COUNT_OF(MODE_NAMES); mode++)
        if (!strcmp(name, MODE_NAMES[mode])) return mode;
    reject_with(SEE_HELP, "the first argument is generate, replay or teacher, not '%s'", name);
}

Options options_parse(int argc, char **argv) {
    Options o = {.ids = "-", .backend = "cpu", .tokens = 64, .top_p = 1, .repeat = 1, .every = 1};
    o.mode = find_mode(argc > 1 ? argv[1] : "");
    o.threads = MIN(available_cores(), DEFAULT_THREAD_LIMIT);
    if (o.mode == MODE_HELP || o.mode == MODE_VERSION) return o;
    for (int i = 2; i < argc; i += 2) {
        const char *flag = argv[i], *value = argv[i + 1];
        if (!value) reject_with(SEE_HELP, "%s needs a value", flag);
        if (!set_common(&o, flag, value) &&
            !(o.mode == MODE_GENERATE && set_generate(&o, flag, value)) &&
            !(o.mode == MODE_REPLAY && set_replay(&o, flag, value)) &&
            !(o.mode == MODE_TEACHER && set_teacher(&o, flag, value)))
            reject_with(SEE_HELP, "%s is not an option of %s", flag, argv[1]);
    }
    if (!o.model) reject_with(SEE_HELP, "--model is required");
    if (o.expert_slots && o.expert_mb) reject("give --expert-slots or --expert-mb, not both");
    return o;
}

Tokens tokens_read(const char *path, int vocab, int context, const char *limit) {
    FILE *file = strcmp(path, "-") ? fopen(path, "r") : stdin;
    if (!file) reject("cannot open the token ids %s: %s", path, strerror(errno));
    Tokens tokens = {0};
    char word[64], what[48];
    for (size_t room = 0; fscanf(file, "%63s", word) == 1; tokens.count++) {
        if (tokens.count == context)
            reject_with("shorten it", "the prompt is longer than %s of %d tokens", limit, context);
        if ((size_t)tokens.count == room) {
            room = room * 2 + 256;
            if (!(tokens.ids = realloc(tokens.ids, room * sizeof *tokens.ids)))
                reject("out of memory for the token ids");
        }
        snprintf(what, sizeof what, "the token id at position %d", tokens.count);
        tokens.ids[tokens.count] = (int32_t)whole(what, word, 0, vocab - 1);
    }
    if (!tokens.count) reject("no token ids in %s", file == stdin ? "standard input" : path);
    if (file != stdin) fclose(file);
    return tokens;
}
