/* The CPU back end: its memory, its choice of kernels, and the operations that work row by row. */
#include <stdlib.h>

#include "../host.h"
#include "cpu.h"

enum { WORTH_SHARING = 1 << 16 };

const Kernels *usable_kernels(int rank) {
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && rank-- == 0) return &KERNELS_AVX512;
    if (avx2 && rank-- == 0) return &KERNELS_AVX2; /* every such CPU has F16C too */
#endif
    return rank == 0 ? &KERNELS_PORTABLE : NULL;
}

void *cpu_scratch(Cpu *cpu, size_t bytes) {
    if (bytes > cpu->scratch_bytes) {
        free(cpu->scratch);
        cpu->scratch = allocate(bytes, 1);
        cpu->scratch_bytes = bytes;
    }
    return cpu->scratch;
}

void cpu_for(Cpu *cpu, Task *task, const void *job, int count, size_t work) {
    if (work >= WORTH_SHARING) pool_run(cpu->pool, task, job, count);
    else
        for (int i = 0; i < count; i++) task(job, i, 0);
}

static void *reserve(Backend *backend, size_t bytes) {
    return arena_take(&((Cpu *)backend)->arena, bytes);
}

static size_t free_bytes(Backend *backend) {
    (void)backend;
    return available_memory_bytes();
}

static bool is_on_device(Backend *backend, const void *memory) {
    (void)backend, (void)memory;
    return false;
}

static void copy(Backend *backend, void *to, const void *from, size_t bytes) {
    (void)backend;
    memcpy(to, from, bytes);
}

static size_t matrix_bytes(const Matrix *matrix) {
    return (size_t)CEIL_DIV(matrix->rows, PANEL) * panel_bytes(matrix->type, matrix->cols);
}

static void *panel_of(const Matrix *matrix, int row) {
    return (char *)matrix->data + (size_t)(row / PANEL) * panel_bytes(matrix->type, matrix->cols);
}

static void fill(Backend *backend, const Matrix *matrix, int first, int count, const void *host) {
    size_t stride = row_bytes(matrix->type, (size_t)matrix->cols);
    (void)backend;
    for (int i = 0; i < count; i += PANEL)
        pack_panel(matrix->type, matrix->cols, panel_of(matrix, first + i),
                   (const char *)host + (size_t)i * stride, MIN(PANEL, count - i));
}

/* The arguments of whichever operation below is running, one output row a task. */
typedef struct {
    const Kernels *kernels;
    const Matrix *table;
    const Norm *norm;
    const float *x, *weights;
    const int32_t *rows;
    int dim, ways;
    float factor;
    float *out;
} RowJob;

static size_t row_start(const RowJob *job, int row) { return (size_t)row * (size_t)job->dim; }

static void for_rows(Backend *backend, Task *task, RowJob job, int count) {
    Cpu *cpu = (Cpu *)backend;
    job.kernels = cpu->kernels;
    cpu_for(cpu, task, &job, count, row_start(&job, count) * 4);
}

static void embed_row(const void *argument, int row, int thread) {
    const RowJob *job = argument;
    float *out = job->out + row_start(job, row);
    (void)thread;
    int id = job->rows[row];
    unpack_row(job->table->type, job->dim, panel_of(job->table, id), id % PANEL, out);
    for (int i = 0; i < job->dim; i++) out[i] *= job->factor;
}

static void embed(Backend *backend, const Matrix *table, const int32_t *ids, int count, float scale,
                  float *out) {
    RowJob job = {.table = table, .rows = ids, .dim = table->cols, .factor = scale, .out = out};
    for_rows(backend, embed_row, job, count);
}

static void rmsnorm_row(const void *argument, int row, int thread) {
    const RowJob *job = argument;
    const Norm *norm = job->norm;
    float *x = norm->x + row_start(job, row), *out = norm->out + row_start(job, row);
    (void)thread;
    if (norm->addend) {
        job->kernels->rmsnorm(norm->addend + row_start(job, row), norm->addend_weight, norm->dim,
                              norm->epsilon, out);
        job->kernels->add_scaled(x, out, 1, norm->dim);
    }
    job->kernels->rmsnorm(x, norm->weight, norm->dim, norm->epsilon, out);
}

static void rmsnorm(Backend *backend, const Norm *norm) {
    for_rows(backend, rmsnorm_row, (RowJob){.norm = norm, .dim = norm->dim}, norm->count);
}

static void gather_row(const void *argument, int row, int thread) {
    const RowJob *job = argument;
    (void)thread;
    memcpy(job->out + row_start(job, row), job->x + row_start(job, job->rows[row]),
           (size_t)job->dim * sizeof(float));
}

static void gather(Backend *backend, const float *x, const int32_t *rows, int count, int dim,
                   float *out) {
    for_rows(backend, gather_row, (RowJob){.x = x, .rows = rows, .dim = dim, .out = out}, count);
}

static void mix_row(const void *argument, int row, int thread) {
    const RowJob *job = argument;
    (void)thread;
    for (int i = row * job->ways; i < (row + 1) * job->ways; i++)
        job->kernels->add_scaled(job->out + row_start(job, row),
                                 job->x + row_start(job, job->rows[i]), job->weights[i], job->dim);
}

static void mix(Backend *backend, const float *x, const int32_t *rows, const float *weights,
                int count, int ways, int dim, float *out) {
    RowJob job = {.x = x, .rows = rows, .weights = weights, .ways = ways, .dim = dim, .out = out};
    for_rows(backend, mix_row, job, count);
}

static void charge(Backend *backend, Activity activity) {
    Cpu *cpu = (Cpu *)backend;
    double now = seconds_now();
    backend->profile.seconds[activity] += now - cpu->charged_until;
    cpu->charged_until = now;
}

static void settle(Backend *backend) { charge(backend, TIME_OTHER); }

static void finish(Backend *backend) { (void)backend; }

static void close_cpu(Backend *backend) {
    Cpu *cpu = (Cpu *)backend;
    pool_close(cpu->pool);
    arena_free(&cpu->arena);
    free(cpu->scratch);
    free(cpu);
}

static const Kernels *find_kernels(const char *name) {
    const Kernels *kernels;
    for (int rank = 0; (kernels = usable_kernels(rank)); rank++)
        if (!name || !strcmp(name, kernels->name)) return kernels;
    if (strcmp(name, "avx512") && strcmp(name, "avx2"))
        reject("--kernels is avx512, avx2 or portable, not '%s'", name);
    fail(NO_BACKEND, "leave --kernels out", "this CPU cannot run the %s kernels", name);
}

Backend *cpu_open(const char *kernels, int threads) {
    Cpu *cpu = NEW(Cpu, 1);
    cpu->kernels = find_kernels(kernels);
    cpu->pool = pool_open(threads);
    cpu->backend = (Backend){
        .name = "cpu",
        .kernels = cpu->kernels->name,
        .threads = threads,
        .reserve = reserve,
        .free_bytes = free_bytes,
        .is_on_device = is_on_device,
        .upload = copy,
        .download = copy,
        .cache_bytes = cpu_cache_bytes,
        .matrix_bytes = matrix_bytes,
        .fill = fill,
        .embed = embed,
        .rmsnorm = rmsnorm,
        .multiply = cpu_multiply,
        .multiply_stack = cpu_multiply_stack,
        .attend = cpu_attend,
        .route = cpu_route,
        .gather = gather,
        .mix = mix,
        .charge = charge,
        .settle = settle,
        .finish = finish,
        .close = close_cpu,
    };
    return &cpu->backend;
}
