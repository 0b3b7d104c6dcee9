/* The three modes: generate, replay and teacher forcing. */
#include <stdlib.h>

#include "logits_file.h"
#include "options.h"
#include "sampler.h"
#include "telemetry.h"

typedef struct {
    const Options *options;
    const Model *model;
    Tokens input;
    int context;
    Session *session;
    LogitsFile *logits;
    Stage stage;
    double stage_start, *latencies;
} Run;

static void begin_stage(Run *run, const char *name) {
    Backend *backend = run->model->backend;
    run->stage = (Stage){.name = name, .profile = &backend->profile};
    backend->finish(backend);
    run->stage_start = seconds_now();
    backend->settle(backend);
    backend->profile = (Profile){0};
}

static void end_stage(Run *run) {
    run->stage.experts = session_take_counts(run->session);
    run->model->backend->settle(run->model->backend);
    run->stage.seconds = seconds_now() - run->stage_start;
    if (run->stage.tokens) report_stage(&run->stage);
}

static const float *take_logits(Run *run, int first, int count) {
    const float *logits = session_logits(run->session, first, count);
    logits_append(run->logits, logits, count);
    return logits;
}

/* Runs the first `count` ids in batches. Teacher forcing takes the logits after each of them; the
 * other modes take only those after the last, which are returned. */
static const float *prefill(Run *run, int count) {
    bool teacher = run->options->mode == MODE_TEACHER;
    int every = run->options->every, rows = every == 1 ? MAX_LOGIT_ROWS : 1;
    const float *logits = NULL;
    begin_stage(run, "prefill");
    for (int position = 0; position < count; position += MAX_BATCH) {
        int batch = MIN(MAX_BATCH, count - position);
        session_forward(run->session, run->input.ids + position, batch, position);
        for (int row = (count - 1 - position) % every; teacher && row < batch; row += every * rows)
            take_logits(run, row, MIN(rows, batch - row));
        if (!teacher && position + batch == count) logits = take_logits(run, batch - 1, 1);
    }
    run->stage.tokens = count;
    end_stage(run);
    return logits;
}

static const float *decode(Run *run, int32_t id, int position) {
    double start = seconds_now();
    session_forward(run->session, &id, 1, position);
    const float *logits = take_logits(run, 0, 1);
    run->stage.latencies = run->latencies;
    run->latencies[run->stage.tokens++] = seconds_now() - start;
    return logits;
}

static bool is_stop(const Run *run, int id) {
    const Options *options = run->options;
    for (int i = 0; i < options->stop_count; i++)
        if (id == options->stops[i]) return true;
    return !options->stop_count && id == run->model->config.end_token;
}

static const char *generate(Run *run) {
    const Options *options = run->options;
    Sampler sampler = {options->temperature, options->top_p, options->seed};
    const float *logits = prefill(run, run->input.count);
    const char *reason = NULL;
    begin_stage(run, "decode");
    for (int made = 1, position = run->input.count; !reason; made++, position++) {
        int id = sample(&sampler, logits, run->model->config.vocab);
        report_token(id);
        if (is_stop(run, id)) reason = "stop";
        else if (made == options->tokens) reason = "length";
        else if (position == run->context) reason = "context";
        else logits = decode(run, id, position);
    }
    end_stage(run);
    return reason;
}

static void replay(Run *run) {
    int prompt_length = run->options->prompt_length;
    if (prompt_length > run->input.count)
        reject("--prompt-length is %d, but there are only %d ids", prompt_length, run->input.count);
    for (int i = 0; i < run->options->repeat; i++) {
        prefill(run, prompt_length);
        begin_stage(run, "decode");
        for (int position = prompt_length; position < run->input.count; position++)
            decode(run, run->input.ids[position], position);
        end_stage(run);
    }
}

static int choose_expert_slots(const Model *model, const Options *options) {
    size_t experts = (size_t)model->config.router.experts;
    if (!model->routed_layers) return 0;
    if (options->expert_slots) return (int)MIN((size_t)options->expert_slots, experts);
    size_t budget = options->expert_mb ? (size_t)options->expert_mb * 1000000
                                       : model->backend->free_bytes(model->backend) / 4 * 3;
    size_t slot_bytes = experts_slot_bytes(model);
    if (budget < slot_bytes)
        reject_with("raise --expert-mb or free some memory",
                    "the expert cache has %zu MB, but one expert for each layer takes %zu MB",
                    budget / 1000000, CEIL_DIV(slot_bytes, 1000000));
    return (int)MIN(budget / slot_bytes, experts);
}

static void run_model(const Options *options) {
    double start = seconds_now();
    Backend *backend =
        backend_open(options->backend, options->kernels, options->threads, options->device);
    Gguf *gguf = gguf_open(options->model);
    Config config = config_read(gguf);
    Run run = {.options = options};
    run.input = tokens_read(options->ids, config.vocab, config.attention.context,
                            config.context_limit);
    int to_come = options->mode == MODE_GENERATE ? options->tokens - 1 : 0;
    run.context = MIN(run.input.count + to_come, config.attention.context);
    run.latencies = NEW(double, (size_t)run.context);
    run.logits = logits_open(options->logits, config.vocab);

    Model *model = model_load(gguf, &config, backend);
    run.model = model;
    run.session = session_open(model, run.context);
    /* Last, because the experts can make do with what the KV cache leaves. */
    int slots = choose_expert_slots(model, options);
    ExpertCache *experts = slots ? experts_open(model, slots) : NULL;
    if (experts) session_use_experts(run.session, experts);
    report_start(MODE_NAMES[options->mode], model, slots, seconds_now() - start);

    const char *reason = "done";
    if (options->mode == MODE_GENERATE) reason = generate(&run);
    else if (options->mode == MODE_REPLAY) replay(&run);
    else prefill(&run, run.input.count);
    logits_close(run.logits);

    session_close(run.session);
    if (experts) experts_close(experts);
    model_free(model);
    gguf_close(gguf);
    backend->close(backend);
    free(run.input.ids);
    free(run.latencies);
    report_end(reason);
}

int main(int argc, char **argv) {
    Options options = options_parse(argc, argv);
    if (options.mode == MODE_HELP) fputs(USAGE, stdout);
    else if (options.mode == MODE_VERSION) report_version();
    else run_model(&options);
    return 0;
}
