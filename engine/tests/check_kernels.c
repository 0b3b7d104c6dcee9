/* Checks a back end's operations one by one, on awkward shapes, against their definitions worked
 * out in double precision. Holding every back end to one definition also holds them to each other.
 *
 *     check-kernels BACKEND [KERNELS]
 *
 * Prints a JSON line for each operation, and exits 1 if any is wrong. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "../src/backend.h"
#include "../src/cpu/arena.h"
#include "../src/gguf.h"

enum { THREADS = 3, ROUNDED_STEPS = 127 };
static const double TOLERANCE = 1e-9; /* normalised squared error; float sums give about 1e-13 */

static Backend *backend;
static Arena host;
static uint64_t seed = 1;
static double worst; /* over the cases of the operation in hand */
static char worst_case[96];

#define HOST(type, count) ((type *)arena_take(&host, (size_t)(count) * sizeof(type)))

static int random_below(int limit) { return (int)(random_unit(&seed) * limit); }

static float *random_floats(int count) {
    float *values = HOST(float, count);
    for (int i = 0; i < count; i++) values[i] = (float)(random_unit(&seed) * 2 - 1);
    return values;
}

/* Inputs that rounding to bytes leaves as they are, so that integer kernels can be held to the
 * same tolerance as float ones. */
static float *roundable_floats(int count) {
    float *values = HOST(float, count);
    for (int i = 0; i < count; i++) {
        int step = random_below(2 * ROUNDED_STEPS + 1) - ROUNDED_STEPS;
        if (i % BLOCK == i / BLOCK % BLOCK) step = i % 2 ? ROUNDED_STEPS : -ROUNDED_STEPS;
        values[i] = (float)(step * (1 + i / BLOCK % 3)) / 256;
    }
    return values;
}

/* For floats or ids. */
static void *to_backend(const void *values, int count) {
    void *memory = backend->reserve(backend, (size_t)count * sizeof(float));
    backend->upload(backend, memory, values, (size_t)count * sizeof(float));
    return memory;
}

static float *from_backend(const float *memory, int count) {
    float *values = HOST(float, count);
    backend->download(backend, values, memory, (size_t)count * sizeof(float));
    return values;
}

static void record(double error, const char *label) {
    if (error <= worst) return;
    worst = isfinite(error) ? error : 1e30; /* so that a NaN cannot slip through a comparison */
    snprintf(worst_case, sizeof worst_case, "%s", label);
}

static void compare(const float *memory, const double *expected, int count, const char *label) {
    const float *found = from_backend(memory, count);
    double error = 0, energy = 0;
    for (int i = 0; i < count; i++) {
        error += (found[i] - expected[i]) * (found[i] - expected[i]);
        energy += expected[i] * expected[i];
    }
    record(error / energy, label);
}

typedef struct {
    Matrix matrix;
    char *raw;
} Weights;

static uint16_t random_f16(int exponent) {
    return (uint16_t)(random_below(2) << 15 | (15 + exponent) << 10 | random_below(2048));
}

/* Random bytes reach every quant, -128 included; only the scales have to be sane. */
static Weights random_weights(TensorType type, int rows, int cols) {
    size_t bytes = (size_t)rows * row_bytes(type, (size_t)cols);
    Weights w = {{type, rows, cols, NULL}, HOST(char, bytes)};
    void *raw = w.raw;
    for (size_t i = 0; i < bytes; i++) w.raw[i] = (char)random_below(256);
    for (int i = 0; i < rows * cols / block_length(type); i++) {
        if (type == TYPE_F32) ((float *)raw)[i] = (float)(random_unit(&seed) - 0.5);
        if (type == TYPE_F16) ((uint16_t *)raw)[i] = random_f16(i % 7 ? -3 : -15);
        if (type == TYPE_BF16) ((uint16_t *)raw)[i] = (((uint16_t *)raw)[i] & 0x80ff) | 0x3e00;
        if (type == TYPE_Q8_0) ((BlockQ8 *)raw)[i].scale = random_f16(-9);
        if (type == TYPE_Q4_0) ((BlockQ4 *)raw)[i].scale = random_f16(-5);
        if (type == TYPE_Q6_K) ((BlockQ6 *)raw)[i].scale = random_f16(-15); /* often denormal */
    }
    w.matrix.data = backend->reserve(backend, backend->matrix_bytes(&w.matrix));
    for (int first = 0; first < rows; first += FILL_ROWS)
        backend->fill(backend, &w.matrix, first, MIN(FILL_ROWS, rows - first),
                      w.raw + (size_t)first * row_bytes(type, (size_t)cols));
    return w;
}

static double weight(const Weights *w, int row, int col) {
    const Matrix *m = &w->matrix;
    return weight_at(m->type, w->raw + (size_t)row * row_bytes(m->type, (size_t)m->cols), col);
}

static double dot(const Weights *w, int row, const float *x) {
    double sum = 0;
    for (int col = 0; col < w->matrix.cols; col++) sum += weight(w, row, col) * x[col];
    return sum;
}

/* Three products in one call: a plain one, one with every option on all but the first input, and
 * one of another type. */
static void check_products(TensorType type, int rows, int cols, int count) {
    char label[96];
    snprintf(label, sizeof label, "%d x %d, %d inputs", rows, cols, count);
    Weights up = random_weights(type, rows, cols), gate = random_weights(type, rows, cols);
    Weights other = random_weights(cols % BLOCK ? TYPE_F16 : TYPE_Q4_0, rows, cols);
    float *x = roundable_floats(count * cols), *bias = random_floats(rows);
    float *before = random_floats(count * rows);
    int skipped = count > 1;
    Product products[] = {
        {.weights = &up.matrix, .count = count, .scale = 1},
        {&up.matrix, &gate.matrix, to_backend(bias, rows), skipped, count - skipped, 0.5f, true, 0},
        {.weights = &other.matrix, .count = count, .scale = 2},
    };
    for (int p = 0; p < 3; p++) products[p].out = to_backend(before, count * rows);
    backend->multiply(backend, to_backend(x, count * cols), products, 3);

    double *plain = HOST(double, count * rows), *full = HOST(double, count * rows);
    double *mixed = HOST(double, count * rows);
    for (int i = 0; i < count * rows; i++) {
        const float *input = x + i / rows * cols;
        double g = dot(&gate, i % rows, input);
        plain[i] = dot(&up, i % rows, input);
        mixed[i] = 2 * dot(&other, i % rows, input);
        full[i] = before[i];
        if (i / rows >= skipped) full[i] += 0.5 * (plain[i] + bias[i % rows]) * g / (1 + exp(-g));
    }
    compare(products[0].out, plain, count * rows, label);
    compare(products[1].out, full, count * rows, label);
    compare(products[2].out, mixed, count * rows, label);

    x[cols - 1] = NAN;
    backend->multiply(backend, to_backend(x, count * cols), products, 1);
    if (!isnan(*from_backend(products[0].out, 1))) record(INFINITY, "a NaN input was lost");
}

static void check_multiply(TensorType type) {
    int unit = is_quantized(type) ? block_length(type) : 37;
    for (int count = 1; count <= 7; count++)
        check_products(type, 5 + 14 * (count % 3), unit * (1 + count % 2), count);
    check_products(type, 67, unit * (type == TYPE_Q6_K ? 3 : 11), 29);
}

static void check_embed(void) {
    const int32_t ids[] = {34, 0, 31, 32, 0};
    int count = COUNT_OF(ids), dim = 2 * SUPERBLOCK;
    for (TensorType type = 0; (int)type < TYPE_COUNT; type++) {
        Weights table = random_weights(type, 35, dim);
        float *out = to_backend(random_floats(count * dim), count * dim);
        double *expected = HOST(double, count * dim);
        backend->embed(backend, &table.matrix, to_backend(ids, count), count, 3, out);
        for (int i = 0; i < count * dim; i++)
            expected[i] = 3 * weight(&table, ids[i / dim], i % dim);
        compare(out, expected, count * dim, type_name(type));
    }
}

static void normalise(double *x, const float *weights, int dim, double epsilon) {
    double squares = 0;
    for (int i = 0; i < dim; i++) squares += x[i] * x[i];
    for (int i = 0; i < dim; i++) x[i] *= weights[i] / sqrt(squares / dim + epsilon);
}

static double *widen(const float *values, int count) {
    double *wide = HOST(double, count);
    for (int i = 0; i < count; i++) wide[i] = values[i];
    return wide;
}

static void check_rmsnorm(void) {
    for (int dim = 1, count = 3; dim < 2000; dim = dim * 3 + 2) {
        char label[32];
        snprintf(label, sizeof label, "width %d", dim);
        float *x = random_floats(count * dim), *weights = random_floats(dim);
        float *out = to_backend(x, count * dim);
        double *expected = widen(x, count * dim);
        backend->rmsnorm(backend, to_backend(x, count * dim), to_backend(weights, dim), count, dim,
                         0.01f, out);
        for (int t = 0; t < count; t++) normalise(expected + t * dim, weights, dim, 0.01f);
        compare(out, expected, count * dim, label);
    }
}

static void check_gather_and_mix(void) {
    enum { TOKENS = 2, WAYS = 3, PAIRS = TOKENS * WAYS, DIM = 133 };
    const int32_t rows[PAIRS] = {4, 0, 5, 2, 2, 1};
    float *x = random_floats(PAIRS * DIM), *weights = random_floats(PAIRS);
    float *gathered = to_backend(x, PAIRS * DIM), *mixed = to_backend(x, TOKENS * DIM);
    const float *input = to_backend(x, PAIRS * DIM);
    backend->gather(backend, input, to_backend(rows, PAIRS), PAIRS, DIM, gathered);
    backend->mix(backend, input, to_backend(rows, PAIRS), to_backend(weights, PAIRS), TOKENS, WAYS,
                 DIM, mixed);
    double *picked = HOST(double, PAIRS * DIM), *sums = widen(x, TOKENS * DIM);
    for (int i = 0; i < PAIRS * DIM; i++) {
        picked[i] = x[rows[i / DIM] * DIM + i % DIM];
        sums[i / DIM / WAYS * DIM + i % DIM] += weights[i / DIM] * picked[i];
    }
    compare(gathered, picked, PAIRS * DIM, "gather");
    compare(mixed, sums, TOKENS * DIM, "mix");
}

static double *encode(const float *values, int heads, const AttentionShape *s, const float *norm,
                      const float *rotations) {
    double *all = widen(values, s->context * heads * s->head_dim);
    for (int h = 0, pairs = s->head_dim / 2; h < s->context * heads; h++) {
        double *x = all + h * s->head_dim;
        if (norm) normalise(x, norm, s->head_dim, s->norm_epsilon);
        for (int i = 0; i < pairs; i++) {
            const float *turn = rotations + h / heads * s->head_dim + 2 * i;
            double *a = x + (s->split_pairs ? i : 2 * i), *b = a + (s->split_pairs ? pairs : 1);
            double first = *a;
            *a = first * turn[0] - *b * turn[1];
            *b = first * turn[1] + *b * turn[0];
        }
    }
    return all;
}

static double *attention_by_definition(const AttentionShape *s, const double *q, const double *k,
                                       const float *v) {
    double *out = HOST(double, s->context * s->heads * s->head_dim);
    for (int h = 0; h < s->context * s->heads; h++) {
        int token = h / s->heads, kv_head = h % s->heads / (s->heads / s->kv_heads);
        double total = 0, *sums = out + h * s->head_dim;
        for (int seen = MAX(token + 1 - s->window, 0); seen <= token; seen++) {
            int at = (seen * s->kv_heads + kv_head) * s->head_dim;
            double score = 0;
            for (int d = 0; d < s->head_dim; d++) score += q[h * s->head_dim + d] * k[at + d];
            double share = exp(score * s->scale);
            total += share;
            for (int d = 0; d < s->head_dim; d++) sums[d] += share * v[at + d];
        }
        for (int d = 0; d < s->head_dim; d++) sums[d] /= total;
    }
    return out;
}

/* The context arrives as a batch, a second batch and then a lone token. */
static void check_attention_shape(AttentionShape s, bool with_norms) {
    char label[96];
    snprintf(label, sizeof label, "%d/%d heads of %d, context %d, window %d", s.heads, s.kv_heads,
             s.head_dim, s.context, s.window);
    int q_dim = s.heads * s.head_dim, kv_dim = s.kv_heads * s.head_dim, n = s.context;
    float *q = random_floats(n * q_dim), *k = random_floats(n * kv_dim);
    float *v = random_floats(n * kv_dim), *rotations = random_floats(n * s.head_dim);
    float *q_norm = with_norms ? random_floats(s.head_dim) : NULL;
    float *k_norm = with_norms ? random_floats(s.head_dim) : NULL;
    float *out = to_backend(q, n * q_dim);
    Attention a = {s, .rotations = to_backend(rotations, n * s.head_dim)};
    a.cache = backend->reserve(backend, backend->cache_bytes(&s));
    a.q_norm = with_norms ? to_backend(q_norm, s.head_dim) : NULL;
    a.k_norm = with_norms ? to_backend(k_norm, s.head_dim) : NULL;
    const int cuts[] = {0, n / 3, n - 1, n};
    for (int i = 0; i < 3; i++) {
        a.position = cuts[i];
        a.count = cuts[i + 1] - cuts[i];
        a.q = to_backend(q + a.position * q_dim, a.count * q_dim);
        a.k = to_backend(k + a.position * kv_dim, a.count * kv_dim);
        a.v = to_backend(v + a.position * kv_dim, a.count * kv_dim);
        a.out = out + a.position * q_dim;
        backend->attend(backend, &a);
    }
    double *expected = attention_by_definition(&s, encode(q, s.heads, &s, q_norm, rotations),
                                               encode(k, s.kv_heads, &s, k_norm, rotations), v);
    compare(out, expected, n * q_dim, label);
}

static void check_attention(void) {
    check_attention_shape((AttentionShape){1, 1, 2, 3, 3, false, 1, 0}, false);
    check_attention_shape((AttentionShape){14, 2, 40, 35, 35, true, 0.5f, 1e-3f}, true);
    check_attention_shape((AttentionShape){2, 1, 64, 270, 135, false, 0.7f, 0}, false);
    check_attention_shape((AttentionShape){2, 2, MAX_HEAD_DIM, 33, 5, true, 0.2f, 0}, false);
}

static bool report(const char *operation, const char *type) {
    bool passed = worst <= TOLERANCE;
    printf("{\"schema\":1,\"operation\":\"%s%s\",\"passed\":%s,\"error\":%.3g,\"case\":\"%s\"}\n",
           operation, type, passed ? "true" : "false", worst, worst_case);
    fflush(stdout);
    worst = worst_case[0] = 0;
    return passed;
}

int main(int argc, char **argv) {
    if (argc < 2) reject("usage: check-kernels BACKEND [KERNELS]");
    backend = backend_open(argv[1], argv[2], THREADS, 0);
    bool passed = true;
    for (TensorType type = 0; (int)type < TYPE_COUNT; type++) {
        check_multiply(type);
        passed &= report("multiply ", type_name(type));
    }
    const struct {
        const char *name;
        void (*run)(void);
    } others[] = {{"embed", check_embed},
                  {"rmsnorm", check_rmsnorm},
                  {"gather and mix", check_gather_and_mix},
                  {"attention", check_attention}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        others[i].run();
        passed &= report(others[i].name, "");
    }
    backend->close(backend);
    arena_free(&host);
    return passed ? 0 : 1;
}
