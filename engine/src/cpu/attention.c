/* Attention as two matrix products. The cache is laid out as float panels, so the matrix kernel
 * does the work: keys with a row for each position, values with a row for each dimension. */
#include "cpu.h"

enum { HEADS_AT_ONCE = 6 };

typedef struct {
    const Kernels *kernels;
    const Attention *attention;
    float *scores; /* [thread][HEADS_AT_ONCE][score_stride] */
    size_t score_stride;
} Job;

static size_t padded(int count) { return (size_t)CEIL_DIV(count, PANEL) * PANEL; }

/* The floats that one head's keys take, and its values too. */
static size_t head_cells(const AttentionShape *shape) {
    return padded(shape->context) * padded(shape->head_dim);
}

size_t cpu_cache_bytes(const AttentionShape *shape) {
    return 2 * (size_t)shape->kv_heads * head_cells(shape) * sizeof(float);
}

/* [dimension][PANEL], for the panel of positions that holds `position` */
static float *key_panel(const Attention *a, int head, int position) {
    return a->cache + 2 * (size_t)head * head_cells(&a->shape) +
           (size_t)(position / PANEL) * PANEL * (size_t)a->shape.head_dim;
}

/* [position][PANEL] from `position` on, for the panel of dimensions that starts at `dim` */
static float *value_panel(const Attention *a, int head, int dim, int position) {
    return a->cache + (2 * (size_t)head + 1) * head_cells(&a->shape) +
           (size_t)dim * padded(a->shape.context) + (size_t)position * PANEL;
}

static float *head_of(float *rows, const Attention *a, int heads, int token, int head) {
    return rows + ((size_t)token * (size_t)heads + (size_t)head) * (size_t)a->shape.head_dim;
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
    const float *rotations = job->attention->rotations + (size_t)position * (size_t)shape->head_dim;
    int pairs = shape->head_dim / 2;
    if (norm) job->kernels->rmsnorm(x, norm, shape->head_dim, shape->norm_epsilon, x);
    if (shape->split_pairs) rotate_pairs(x, rotations, pairs, 1, pairs);
    else rotate_pairs(x, rotations, pairs, 2, 1);
}

/* In both tasks, `index` counts the tokens of one key head, then those of the next. */
static void append(const void *argument, int index, int thread) {
    const Job *job = argument;
    const Attention *a = job->attention;
    int head = index / a->count, token = index % a->count, position = a->position + token;
    int head_dim = a->shape.head_dim;
    float *key = head_of(a->k, a, a->shape.kv_heads, token, head);
    const float *value = head_of(a->v, a, a->shape.kv_heads, token, head);
    (void)thread;
    encode_position(job, key, a->k_norm, position);
    float *column = key_panel(a, head, position) + position % PANEL;
    for (int d = 0; d < head_dim; d++) column[d * PANEL] = key[d];
    for (int d = 0; d < head_dim; d += PANEL)
        memcpy(value_panel(a, head, d, position), value + d,
               (size_t)MIN(PANEL, head_dim - d) * sizeof(float));
}

/* `count` query heads from `first` on, which all read the key head `head`. */
static void attend_heads(const Job *job, int token, int head, int first, int count, float *scores) {
    const Attention *a = job->attention;
    const AttentionShape *shape = &a->shape;
    PanelProduct *product = job->kernels->product[TYPE_F32];
    int head_dim = shape->head_dim, end = a->position + token + 1;
    int start = MAX(end - shape->window, 0);
    size_t stride = job->score_stride;
    _Alignas(CACHE_LINE) float tile[HEADS_AT_ONCE][PANEL];
    float sums[HEADS_AT_ONCE];

    float *queries = head_of(a->q, a, shape->heads, token, first);
    for (int h = 0; h < count; h++)
        encode_position(job, queries + h * head_dim, a->q_norm, end - 1);
    for (int at = start / PANEL * PANEL; at < end; at += PANEL) {
        product(key_panel(a, head, at), head_dim, queries, (size_t)head_dim * sizeof(float), count,
                tile);
        for (int h = 0; h < count; h++)
            memcpy(scores + (size_t)h * stride + at, tile[h], sizeof *tile);
    }
    scores += start;
    for (int h = 0; h < count; h++)
        sums[h] =
            job->kernels->exponentiate(scores + (size_t)h * stride, end - start, shape->scale);
    for (int d = 0; d < head_dim; d += PANEL) {
        product(value_panel(a, head, d, start), end - start, scores, stride * sizeof(float), count,
                tile);
        for (int h = 0; h < count; h++) {
            float *out = head_of(a->out, a, shape->heads, token, first + h) + d;
            float inverse = 1 / sums[h];
            for (int i = 0; i < MIN(PANEL, head_dim - d); i++) out[i] = tile[h][i] * inverse;
        }
    }
}

static void attend(const void *argument, int index, int thread) {
    const Job *job = argument;
    const Attention *a = job->attention;
    int head = index / a->count, group = a->shape.heads / a->shape.kv_heads;
    if (a->count == 1) append(job, index, thread); /* a lone token needs no pass of its own */
    for (int done = 0; done < group; done += HEADS_AT_ONCE)
        attend_heads(job, index % a->count, head, head * group + done,
                     MIN(HEADS_AT_ONCE, group - done),
                     job->scores + (size_t)thread * HEADS_AT_ONCE * job->score_stride);
}

void cpu_attend(Backend *backend, const Attention *a) {
    Cpu *cpu = (Cpu *)backend;
    Job job = {cpu->kernels, a, .score_stride = padded(a->shape.context) + PANEL};
    size_t score_rows = (size_t)backend->threads * HEADS_AT_ONCE;
    job.scores = cpu_scratch(cpu, score_rows * job.score_stride * sizeof(float));
    int tasks = a->count * a->shape.kv_heads;
    size_t cells = (size_t)a->count * (size_t)a->shape.heads * (size_t)a->shape.head_dim;
    if (a->count > 1) cpu_for(cpu, append, &job, tasks, cells * 8);
    cpu_for(cpu, attend, &job, tasks, cells * padded(a->position + a->count) * 4);
}
