#include "telemetry.h"

#include <inttypes.h>
#include <stdlib.h>

#include "cpu/kernels.h"
#include "host.h"

static const char *const ACTIVITY_NAMES[TIME_COUNT] = {
    [TIME_DISK_WAIT] = "disk_wait",       [TIME_EXPERT_MATMUL] = "expert_matmul",
    [TIME_DENSE_MATMUL] = "dense_matmul", [TIME_ATTENTION] = "attention",
    [TIME_HEAD] = "head",                 [TIME_OTHER] = "other",
};

static void begin(const char *event) { printf("{\"schema\":%d,\"event\":\"%s\"", SCHEMA, event); }

static void end(void) {
    if (puts("}") == EOF || fflush(stdout)) reject("cannot write to standard output");
}

static void count(const char *key, uint64_t value) { printf(",\"%s\":%" PRIu64, key, value); }

static void real(const char *key, double value) { printf(",\"%s\":%.9g", key, value); }

void report_version(void) {
    begin("version");
    printf(",\"backends\":[");
    for (int i = 0; BACKEND_NAMES[i]; i++) printf("%s\"%s\"", i ? "," : "", BACKEND_NAMES[i]);
    printf("],\"kernels\":[");
    for (int i = 0; usable_kernels(i); i++)
        printf("%s\"%s\"", i ? "," : "", usable_kernels(i)->name);
    putchar(']');
    end();
}

void report_start(const char *mode, const Model *model, int expert_slots, double load_seconds) {
    const Backend *backend = model->backend;
    begin("start");
    print_text_field("mode", mode);
    print_text_field("backend", backend->name);
    print_text_field("kernels", backend->kernels);
    count("threads", (uint64_t)backend->threads);
    print_text_field("architecture", model->config.architecture->name);
    count("vocab", (uint64_t)model->config.vocab);
    count("layers", (uint64_t)model->config.layers);
    count("routed_layers", (uint64_t)model->routed_layers);
    count("experts", model->routed_layers ? (uint64_t)model->config.router.experts : 0);
    count("expert_slots", (uint64_t)expert_slots);
    count("expert_cache_bytes",
          expert_slots ? (size_t)expert_slots * experts_slot_bytes(model) : 0);
    count("dense_tensors", (uint64_t)model->dense.tensors);
    count("dense_bytes", model->dense.bytes);
    real("load_seconds", load_seconds);
    if (*backend->device) {
        print_text_field("device", backend->device);
        count("resident_tensors", (uint64_t)model->on_device.tensors);
        count("resident_bytes", model->on_device.bytes);
    }
    end();
}

void report_token(int id) {
    begin("token");
    count("id", (uint64_t)id);
    end();
}

static int ascending(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

static void report_latencies(double *latencies, int tokens) {
    static const int PERCENTILES[] = {50, 90, 99};
    qsort(latencies, (size_t)tokens, sizeof *latencies, ascending);
    printf(",\"latency_ms\":{");
    for (size_t i = 0; i < COUNT_OF(PERCENTILES); i++) {
        int64_t rank = CEIL_DIV((int64_t)tokens * PERCENTILES[i], 100);
        printf("\"p%d\":%.6g,", PERCENTILES[i], latencies[rank - 1] * 1e3);
    }
    printf("\"max\":%.6g}", latencies[tokens - 1] * 1e3);
}

void report_stage(const Stage *stage) {
    const Profile *profile = stage->profile;
    begin(stage->name);
    count("tokens", (uint64_t)stage->tokens);
    real("seconds", stage->seconds);
    real("tok_s", stage->tokens / MAX(stage->seconds, 1e-9));
    printf(",\"profile\":{");
    for (Activity activity = 0; activity < TIME_COUNT; activity++)
        printf("%s\"%s\":%.9g", activity ? "," : "", ACTIVITY_NAMES[activity],
               profile->seconds[activity]);
    putchar('}');
    if (stage->latencies) report_latencies(stage->latencies, stage->tokens);
    count("expert_hits", stage->experts.hits);
    count("expert_misses", stage->experts.misses);
    count("expert_bytes_read", stage->experts.bytes_read);
    count("launches", profile->launches);
    count("synchronizations", profile->synchronizations);
    end();
}

void report_end(const char *reason) {
    begin("end");
    print_text_field("reason", reason);
    count("peak_memory_bytes", peak_memory_bytes());
    end();
}
