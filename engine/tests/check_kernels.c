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

static double *widen(const float *values, int count) {
    double *wide = HOST(double, count);
    for (int i = 0; i < count; i++) wide[i] = values[i];
    return wide;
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

static void random_k_scales(ScalesK *scales) {
    scales->scale = random_f16(-11);
    scales->min = random_f16(-8);
}

/* Random bytes reach every quant, -128 included; only the scales have to be sane. */
static Weights random_weights_at(void *memory, TensorType type, int rows, int cols) {
    size_t bytes = (size_t)rows * row_bytes(type, (size_t)cols);
    Weights w = {{type, rows, cols, NULL}, HOST(char, bytes)};
    void *raw = w.raw;
    for (size_t i = 0; i < bytes; i++) w.raw[i] = (char)random_below(256);
    for (int i = 0; i < rows * cols / block_length(type); i++) {
        switch (type) {
        case TYPE_F32: ((float *)raw)[i] = (float)(random_unit(&seed) - 0.5); break;
        case TYPE_F16: ((uint16_t *)raw)[i] = random_f16(i % 7 ? -3 : -15); break;
        case TYPE_BF16: ((uint16_t *)raw)[i] = (((uint16_t *)raw)[i] & 0x80ff) | 0x3e00; break;
        case TYPE_Q8_0: ((BlockQ8 *)raw)[i].scale = random_f16(-9); break;
        case TYPE_Q4_0: ((BlockQ4 *)raw)[i].scale = random_f16(-5); break;
        case TYPE_Q5_0: ((BlockQ5 *)raw)[i].scale = random_f16(-6); break;
        case TYPE_Q4_K: random_k_scales(&((BlockQ4K *)raw)[i].scales); break;
        case TYPE_Q5_K: random_k_scales(&((BlockQ5K *)raw)[i].scales); break;
        case TYPE_Q6_K: ((BlockQ6 *)raw)[i].scale = random_f16(-15); break; /* often denormal */
        }
    }
    w.matrix.data = memory ? memory : backend->reserve(backend, backend->matrix_bytes(&w.matrix));
    for (int first = 0; first < rows; first += 2 * FILL_ROWS)
        backend->fill(backend, &w.matrix, first, MIN(2 * FILL_ROWS, rows - first),
                      w.raw + (size_t)first * row_bytes(type, (size_t)cols));
    return w;
}

static Weights random_weights(TensorType type, int rows, int cols) {
    return random_weights_at(NULL, type, rows, cols);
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

static double activate(Activation activation, double g) {
    if (activation == SILU) return g / (1 + exp(-g));
    return g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)));
}

/* Three products in one call: a plain one, one with every option, and one of another type. */
static void check_products(TensorType type, int rows, int cols, int count) {
    char label[96];
    snprintf(label, sizeof label, "%d x %d, %d inputs", rows, cols, count);
    Weights up = random_weights(type, rows, cols), gate = random_weights(type, rows, cols);
    Weights other = random_weights(cols % BLOCK ? TYPE_F16 : TYPE_Q4_0, rows, cols);
    float *x = roundable_floats(count * cols), *bias = random_floats(rows);
    float *before = random_floats(count * rows);
    Activation activation = count % 3 ? SILU : GELU;
    Product products[] = {
        {.weights = &up.matrix, .scale = 1},
        {&up.matrix, &gate.matrix, to_backend(bias, rows), activation, 0.5f, true, NULL},
        {.weights = &other.matrix, .scale = 2},
    };
    for (int p = 0; p < 3; p++) products[p].out = to_backend(before, count * rows);
    backend->multiply(backend, to_backend(x, count * cols), count, products, 3);

    double *plain = HOST(double, count * rows), *full = HOST(double, count * rows);
    double *mixed = HOST(double, count * rows);
    for (int i = 0; i < count * rows; i++) {
        const float *input = x + i / rows * cols;
        double opening = activate(activation, dot(&gate, i % rows, input));
        plain[i] = dot(&up, i % rows, input);
        mixed[i] = 2 * dot(&other, i % rows, input);
        full[i] = before[i] + 0.5 * (plain[i] + bias[i % rows]) * opening;
    }
    compare(products[0].out, plain, count * rows, label);
    compare(products[1].out, full, count * rows, label);
    compare(products[2].out, mixed, count * rows, label);

    const float *together = from_backend(products[0].out, count * rows) + (count - 1) * rows;
    backend->multiply(backend, to_backend(x + (count - 1) * cols, cols), 1, products, 1);
    if (memcmp(together, from_backend(products[0].out, rows), (size_t)rows * sizeof(float)))
        record(INFINITY, "an input has other bits alone than in a batch");

    x[cols - 1] = NAN;
    backend->multiply(backend, to_backend(x, cols), 1, products, 1);
    if (!isnan(*from_backend(products[0].out, 1))) record(INFINITY, "a NaN input was lost");
}

/* Three matrices, for rows that are `step` apart. The last row of the input is in no span. */
static void check_stack(TensorType type, int cols, int count, int step) {
    enum { MATRICES = 3, ROWS = 37 };
    Matrix shape = {type, ROWS, cols, NULL};
    Span spans[MATRICES + 1] = {{0}};
    Stack stack = {backend->matrix_bytes(&shape) + CACHE_LINE, .span_count = COUNT_OF(spans),
                   .step = step, .rows = MATRICES * count + 1, .longest = count};
    char *memory = backend->reserve(backend, MATRICES * stack.stride);
    float *x = roundable_floats(stack.rows * cols), *before = random_floats(stack.rows * ROWS);
    double *expected = widen(before, stack.rows * ROWS);
    for (int i = 0; i < MATRICES; i++) {
        Span *span = &spans[i];
        *span = (Span){(i + 1) % MATRICES, step == 1 ? i * count : i, count};
        Weights w = random_weights_at(memory + span->matrix * stack.stride, type, ROWS, cols);
        for (int t = 0, input = span->first; t < count; t++, input += step)
            for (int row = 0; row < ROWS; row++)
                expected[input * ROWS + row] = dot(&w, row, x + input * cols);
    }
    shape.data = memory;
    stack.spans = to_backend(spans, 3 * COUNT_OF(spans));
    Product product = {&shape, .scale = 1, .out = to_backend(before, stack.rows * ROWS)};
    backend->multiply_stack(backend, to_backend(x, stack.rows * cols), &product, &stack);
    compare(product.out, expected, stack.rows * ROWS, "a stack");
}

static void check_multiply(TensorType type) {
    int unit = is_quantized(type) ? block_length(type) : 37;
    for (int count = 1; count <= 7; count++)
        check_products(type, 5 + 14 * (count % 3), unit * (1 + count % 2), count);
    check_products(type, 67, unit * CEIL_DIV(1100, unit), 9);
    check_products(type, 33, unit, 131);
    check_products(type, 13 * FILL_ROWS + 5, unit, 2); /* more panels than threads */
    check_stack(type, unit, 1, 1);
    check_stack(type, unit, type == TYPE_Q8_0 ? 130 : 26, 3);
}

static void check_embed(void) {
    const int32_t ids[] = {34, 0, 31, 32, 0};
    int count = COUNT_OF(ids);
    for (TensorType type = 0; (int)type < TYPE_COUNT; type++) {
        int dim = is_quantized(type) ? 5 * SUPERBLOCK : 301;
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

static void check_rmsnorm(void) {
    for (int dim = 1, count = 3; dim < 2000; dim = dim * 3 + 2) {
        char label[32];
        snprintf(label, sizeof label, "width %d", dim);
        float *x = random_floats(count * dim), *weights = random_floats(dim);
        float *addend = random_floats(count * dim), *addend_weights = random_floats(dim);
        double *expected = widen(x, count * dim), *sums = widen(addend, count * dim);
        Norm norm = {count, dim, 0.01f, to_backend(weights, dim), .x = to_backend(x, count * dim),
                     .out = to_backend(x, count * dim)};
        backend->rmsnorm(backend, &norm);
        for (int t = 0; t < count; t++) normalise(expected + t * dim, weights, dim, 0.01f);
        compare(norm.out, expected, count * dim, label);

        norm.addend = to_backend(addend, count * dim);
        norm.addend_weight = to_backend(addend_weights, dim);
        backend->rmsnorm(backend, &norm);
        for (int t = 0; t < count; t++) normalise(sums + t * dim, addend_weights, dim, 0.01f);
        for (int i = 0; i < count * dim; i++) sums[i] += x[i];
        compare(norm.x, sums, count * dim, label);
        for (int t = 0; t < count; t++) normalise(sums + t * dim, weights, dim, 0.01f);
        compare(norm.out, sums, count * dim, label);
    }
}

/* A back end may round a norm's output for the next product as it writes it. */
static void check_norm_then_product(void) {
    enum { COUNT = 2, DIM = 260 * BLOCK, ROWS = 3 };
    Weights w = random_weights(TYPE_Q8_0, ROWS, DIM);
    float *x = to_backend(random_floats(COUNT * DIM), COUNT * DIM);
    Product product = {&w.matrix, .scale = 1, .out = reserve_cells(backend, COUNT, ROWS)};
    for (int count = 1; count <= COUNT; count++) {
        Norm norm = {count, DIM, 0, to_backend(random_floats(DIM), DIM), .x = x, .out = x};
        backend->rmsnorm(backend, &norm);
        backend->multiply(backend, x, COUNT, &product, 1);
        double *at_once = widen(from_backend(product.out, COUNT * ROWS), COUNT * ROWS);
        backend->multiply(backend, to_backend(from_backend(x, COUNT * DIM), COUNT * DIM), COUNT,
                          &product, 1);
        compare(product.out, at_once, COUNT * ROWS, "a product straight after a norm");
    }
}

static int take_best(double *keys, int count) {
    int best = 0;
    for (int i = 1; i < count; i++) best = keys[i] > keys[best] ? i : best;
    keys[best] = -INFINITY;
    return best;
}

static void route_by_definition(const RouterShape *s, const float *logits, const float *bias,
                                int *choices, double *weights) {
    double scores[MAX_EXPERTS], keys[MAX_EXPERTS], groups[MAX_EXPERTS], all = 0, chosen = 0;
    int size = s->experts / s->groups;
    for (int e = 0; e < s->experts; e++) all += exp(logits[e]);
    for (int e = 0; e < s->experts; e++) {
        scores[e] = s->sigmoid ? 1 / (1 + exp(-logits[e])) : exp(logits[e]) / all;
        keys[e] = scores[e] + (bias ? bias[e] : 0);
    }
    for (int g = 0; g < s->groups; g++) {
        double own[MAX_EXPERTS], *first = keys + g * size;
        memcpy(own, first, (size_t)size * sizeof *own);
        groups[g] = first[take_best(own, size)];
        groups[g] += first[take_best(own, size)];
    }
    for (int i = 0; i < s->groups_used; i++) take_best(groups, s->groups);
    for (int e = 0; e < s->experts; e++)
        if (isfinite(groups[e / size])) keys[e] = -INFINITY;
    for (int j = 0; j < s->ways; j++) chosen += scores[choices[j] = take_best(keys, s->experts)];
    for (int j = 0; j < s->ways; j++)
        weights[j] = s->scale * scores[choices[j]] / (s->normalise ? chosen : 1);
}

static int32_t *ids_from_backend(const void *memory, int count) {
    return (int32_t *)from_backend(memory, count);
}

static void check_router(RouterShape s, int count) {
    int pairs = count * s.ways, *choices = HOST(int, pairs), used = 0, wrong = 0;
    float *logits = random_floats(count * s.experts);
    float *bias = s.sigmoid ? random_floats(s.experts) : NULL;
    for (int e = 0; bias && e < s.experts; e++) bias[e] /= 8;
    for (int e = 0; !bias && e < s.experts; e++) logits[e] = (float)(e % 2); /* ties */
    double *weights = HOST(double, pairs);
    for (int t = 0; t < count; t++)
        route_by_definition(&s, logits + t * s.experts, bias, choices + t * s.ways,
                            weights + t * s.ways);
    Routing r = {s, count, to_backend(logits, count * s.experts),
                 bias ? to_backend(bias, s.experts) : NULL, .uses = to_backend(&(int){5}, 1)};
    r.choices = reserve_cells(backend, pairs, 1);
    r.weights = reserve_cells(backend, pairs, 1);
    r.rows = reserve_cells(backend, pairs, 1);
    r.tokens = reserve_cells(backend, pairs, 1);
    r.spans = to_backend(random_floats(3 * span_count(&r)), 3 * span_count(&r));
    backend->route(backend, &r);

    compare(r.weights, weights, pairs, "the weights");
    const int32_t *rows = ids_from_backend(r.rows, pairs);
    const int32_t *tokens = ids_from_backend(r.tokens, pairs);
    const Span *spans = (Span *)ids_from_backend(r.spans, 3 * span_count(&r));
    for (int expert = 0, row = 0; expert < s.experts; expert++) {
        Span span = {expert, row, 0};
        for (int pair = 0; pair < pairs; pair++) {
            if (choices[pair] != expert) continue;
            wrong += rows[pair] != row || tokens[row] != pair / s.ways;
            row++, span.count++;
        }
        if (span.count) wrong += memcmp(&spans[used++], &span, sizeof span) != 0;
    }
    for (int i = used; i < span_count(&r); i++) wrong += spans[i].count != 0;
    record(wrong + (*ids_from_backend(r.uses, 1) != 5 + used), "the sorted order");
}

static void check_routing(void) {
    check_router((RouterShape){7, 3, 1, 1, false, true, 0.7f}, 1);
    check_router((RouterShape){40, 2, 1, 1, false, false, 1}, 9);
    check_router((RouterShape){12, 4, 4, 2, true, false, 2.5f}, 33);
    check_router((RouterShape){600, 5, 300, 7, true, true, 2.5f}, 4);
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
    for (int h = 0, pairs = s->rotary_dim / 2; h < s->context * heads; h++) {
        double *x = all + h * s->head_dim;
        if (norm) normalise(x, norm, s->head_dim, s->norm_epsilon);
        for (int i = 0; i < pairs; i++) {
            const float *turn = rotations + h / heads * s->rotary_dim + 2 * i;
            double *a = x + (s->split_pairs ? i : 2 * i), *b = a + (s->split_pairs ? pairs : 1);
            double first = *a;
            *a = first * turn[0] - *b * turn[1];
            *b = first * turn[1] + *b * turn[0];
        }
    }
    return all;
}

static double *attention_by_definition(const AttentionShape *s, const double *q, const double *k,
                                       const float *v, const float *q_latent) {
    double *out = HOST(double, s->context * s->heads * s->value_dim);
    for (int h = 0; h < s->context * s->heads; h++) {
        int token = h / s->heads, kv_head = h % s->heads / (s->heads / s->kv_heads);
        double total = 0, *sums = out + h * s->value_dim;
        for (int seen = MAX(token + 1 - s->window, 0); seen <= token; seen++) {
            const double *key = k + (seen * s->kv_heads + kv_head) * s->head_dim;
            const float *value = v + (seen * s->kv_heads + kv_head) * s->value_dim;
            double score = 0;
            for (int d = 0; d < s->head_dim; d++) score += q[h * s->head_dim + d] * key[d];
            for (int d = 0; s->latent && d < s->value_dim; d++)
                score += q_latent[h * s->value_dim + d] * value[d];
            double share = exp(score * s->scale);
            total += share;
            for (int d = 0; d < s->value_dim; d++) sums[d] += share * value[d];
        }
        for (int d = 0; d < s->value_dim; d++) sums[d] /= total;
    }
    return out;
}

/* The context arrives as a batch, a second batch and then a lone token. */
static void check_attention_shape(AttentionShape s, bool with_norms) {
    char label[96];
    snprintf(label, sizeof label, "%d/%d heads of %d, context %d, window %d", s.heads, s.kv_heads,
             s.head_dim, s.context, s.window);
    int q_dim = s.heads * s.head_dim, k_dim = s.kv_heads * s.head_dim, n = s.context;
    int v_dim = s.kv_heads * s.value_dim, out_dim = s.heads * s.value_dim;
    float *q = random_floats(n * q_dim), *k = random_floats(n * k_dim);
    float *v = random_floats(n * v_dim), *rotations = random_floats(n * s.rotary_dim);
    float *q_latent = random_floats(n * out_dim), *out = to_backend(q_latent, n * out_dim);
    float *q_norm = with_norms ? random_floats(s.head_dim) : NULL;
    float *k_norm = with_norms ? random_floats(s.head_dim) : NULL;
    Attention a = {s, .rotations = to_backend(rotations, n * s.rotary_dim)};
    a.cache = backend->reserve(backend, backend->cache_bytes(&s));
    a.q_norm = with_norms ? to_backend(q_norm, s.head_dim) : NULL;
    a.k_norm = with_norms ? to_backend(k_norm, s.head_dim) : NULL;
    const int cuts[] = {0, n / 3, n - 1, n};
    for (int i = 0; i < 3; i++) {
        a.position = cuts[i];
        a.count = cuts[i + 1] - cuts[i];
        a.q = to_backend(q + a.position * q_dim, a.count * q_dim);
        a.k = to_backend(k + a.position * k_dim, a.count * k_dim);
        a.v = to_backend(v + a.position * v_dim, a.count * v_dim);
        a.q_latent = to_backend(q_latent + a.position * out_dim, a.count * out_dim);
        a.out = out + a.position * out_dim;
        backend->attend(backend, &a);
    }
    double *expected =
        attention_by_definition(&s, encode(q, s.heads, &s, q_norm, rotations),
                                encode(k, s.kv_heads, &s, k_norm, rotations), v, q_latent);
    compare(out, expected, n * out_dim, label);
}

static void check_attention(void) {
    enum { HEAD = MAX_HEAD_DIM, LATENT = MAX_LATENT_DIM };
    /* Heads and key heads; the sizes of a key, a value and RoPE; the context and the window. */
    check_attention_shape((AttentionShape){1, 1, 2, 2, 2, 3, 3, false, false, 1, 0}, false);
    check_attention_shape((AttentionShape){14, 2, 40, 40, 24, 35, 35, true, false, .5f, .1f}, true);
    check_attention_shape((AttentionShape){2, 1, 64, 64, 64, 400, 135, false, false, 3, 0}, false);
    check_attention_shape((AttentionShape){2, 2, HEAD, HEAD, HEAD, 33, 5, true, false, 1, 0}, true);
    check_attention_shape((AttentionShape){7, 1, 6, LATENT, 6, 37, 37, false, true, .1f, 0}, false);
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
                  {"rounding", check_norm_then_product},
                  {"routing", check_routing},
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
