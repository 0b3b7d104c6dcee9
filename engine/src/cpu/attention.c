/* Attention as two matrix products. The cache is laid out as float panels, so the matrix kernel
 * does the work: keys with a row for each position, values with a row for each dimension. */
#include "cpu.h"

enum { HEADS_AT_ONCE = 6 };

typedef struct {
    const Kernels *kernels;
    const Attention *attention;
    int parts;     /* into which the query heads of one key head are divided */
    bool appended; /* else each task appends its own key and value */
    float *scores; /* [thread][HEADS_AT_ONCE][score_stride] */
    size_t score_stride;
} Job;

static size_t padded(int count) { return (size_t)CEIL_DIV(count, PANEL) * PANEL; }

static size_t key_cells(const AttentionShape *shape) {
    return padded(shape->context) * (size_t)key_dim(shape);
}

/* The floats of one head: its keys, then its values. */
static size_t head_cells(const AttentionShape *shape) {
    return key_cells(shape) + padded(shape->context) * padded(shape->value_dim);
}

size_t cpu_cache_bytes(const AttentionShape *shape) {
    return (size_t)shape->kv_heads * head_cells(shape) * sizeof(float);
}

/* [key_dim][PANEL], for the panel of positions that holds `position` */
static float *key_panel(const Attention *a, int head, int position) {
    return a->cache + (size_t)head * head_cells(&a->shape) +
           (size_t)(position / PANEL) * PANEL * (size_t)key_dim(&a->shape);
}

/* [position][PANEL] from `position` on, for the panel of dimensions that starts at `dim` */
static float *value_panel(const Attention *a, int head, int dim, int position) {
    return a->cache + (size_t)head * head_cells(&a->shape) + key_cells(&a->shape) +
           (size_t)dim * padded(a->shape.context) + (size_t)position * PANEL;
}

/* Of rows[token][heads][dim] */
static float *head_of(float *rows, int heads, int dim, int token, int head) {
    return rows + ((size_t)token * (size_t)heads + (size_t)head) * (size_t)dim;
}

static inline void rotate_pairs(float *restrict x, const float *restrict rotations, int pairs,
                                int step, int gap) {
    for (int i = 0; i < pairs; i++) {
        float cosine = rotations[2 * i], sine = rotations[2 * i + 1];
        float first = x[i * step], second = x[i * step + gap];
        x[i * step] = first * cosine - second * sine;
        x[i * step + gap] = first * sine + second * cosine;
    }
}

static void encode_position(const Job *job, float *x, const float *norm, int position) {
    const AttentionShape *shape = &job->attention->shape;
    const float *rotations =
        job->attention->rotations + (size_t)position * (size_t)shape->rotary_dim;
    int pairs = shape->rotary_dim / 2;
    if (norm) job->kernels->rmsnorm(x, norm, shape->head_dim, shape->norm_epsilon, x);
    if (shape->split_pairs) rotate_pairs(x, rotations, pairs, 1, pairs);
    else rotate_pairs(x, rotations, pairs, 2, 1);
}

/* `index` counts the tokens of one key head, then those of the next. */
static void append(const void *argument, int index, int thread) {
    const Job *job = argument;
    const Attention *a = job->attention;
    int head = index / a->count, token = index % a->count, position = a->position + token;
    int head_dim = a->shape.head_dim, value_dim = a->shape.value_dim;
    float *key = head_of(a->k, a->shape.kv_heads, head_dim, token, head);
    const float *value = head_of(a->v, a->shape.kv_heads, value_dim, token, head);
    (void)thread;
    encode_position(job, key, a->k_norm, position);
    float *column = key_panel(a, head, position) + position % PANEL;
    for (int d = 0; d < head_dim; d++) column[d * PANEL] = key[d];
    if (a->shape.latent)
        for (int d = 0; d < value_dim; d++) column[(head_dim + d) * PANEL] = value[d];
    for (int d = 0; d < value_dim; d += PANEL)
        memcpy(value_panel(a, head, d, position), value + d,
               (size_t)MIN(PANEL, value_dim - d) * sizeof(float));
}

/* `count` query heads from `first` on, which all read the key head `head`. */
static void attend_heads(const Job *job, int token, int head, int first, int count, float *scores) {
    const Attention *a = job->attention;
    const AttentionShape *shape = &a->shape;
    PanelProduct *product = job->kernels->product[TYPE_F32];
    int head_dim = shape->head_dim, value_dim = shape->value_dim, end = a->position + token + 1;
    int start = MAX(end - shape->window, 0);
    size_t stride = job->score_stride;
    _Alignas(CACHE_LINE) float tile[HEADS_AT_ONCE][PANEL];
    float sums[HEADS_AT_ONCE];

    float *queries = head_of(a->q, shape->heads, head_dim, token, first);
    for (int h = 0; h < count; h++)
        encode_position(job, queries + h * head_dim, a->q_norm, end - 1);
    for (int at = start / PANEL * PANEL; at < end; at += PANEL) {
        const float *keys = key_panel(a, head, at);
        product(keys, head_dim, queries, (size_t)head_dim * sizeof(float), count, tile);
        for (int h = 0; h < count; h++)
            memcpy(scores + (size_t)h * stride + at, tile[h], sizeof *tile);
        if (!shape->latent) continue;
        product(keys + head_dim * PANEL, value_dim,
                head_of(a->q_latent, shape->heads, value_dim, token, first),
                (size_t)value_dim * sizeof(float), count, tile);
        for (int h = 0; h < count; h++)
            job->kernels->add_scaled(scores + (size_t)h * stride + at, tile[h], 1, PANEL);
    }
    scores += start;
    for (int h = 0; h < count; h++)
        sums[h] =
            job->kernels->exponentiate(scores + (size_t)h * stride, end - start, shape->scale);
    for (int d = 0; d < value_dim; d += PANEL) {
        product(value_panel(a, head, d, start), end - start, scores, stride * sizeof(float), count,
                tile);
        for (int h = 0; h < count; h++) {
            float *out = head_of(a->out, shape->heads, value_dim, token, first + h) + d;
            float inverse = 1 / sums[h];
            for (int i = 0; i < MIN(PANEL, value_dim - d); i++) out[i] = tile[h][i] * inverse;
        }
    }
}

static void attend(const void *argument, int task, int thread) {
    const Job *job = argument;
    const Attention *a = job->attention;
    int index = task / job->parts, done = task % job->parts * HEADS_AT_ONCE;
    int head = index / a->count, group = a->shape.heads / a->shape.kv_heads;
    if (!job->appended) append(job, index, thread);
    attend_heads(job, index % a->count, head, head * group + done, MIN(HEADS_AT_ONCE, group - done),
                 job->scores + (size_t)thread * HEADS_AT_ONCE * job->score_stride);
}

void cpu_attend(Backend *backend, const Attention *a) {
    Cpu *cpu = (Cpu *)backend;
    const AttentionShape *shape = &a->shape;
    Job job = {cpu->kernels, a, .parts = CEIL_DIV(shape->heads / shape->kv_heads, HEADS_AT_ONCE)};
    job.appended = a->count > 1 || job.parts > 1;
    job.score_stride = padded(shape->context) + PANEL;
    size_t score_rows = (size_t)backend->threads * HEADS_AT_ONCE;
    job.scores = cpu_scratch(cpu, score_rows * job.score_stride * sizeof(float));
    int keys = a->count * shape->kv_heads;
    size_t cells = (size_t)a->count * (size_t)shape->heads * (size_t)key_dim(shape);
    if (job.appended) cpu_for(cpu, append, &job, keys, cells * 8);
    cpu_for(cpu, attend, &job, keys * job.parts, cells * padded(a->position + a->count) * 4);
}
