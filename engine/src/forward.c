#include "forward.h"

#include <math.h>
#include <stdlib.h>

#include "routing.h"

struct Session {
    const Model *model;
    Backend *backend;
    ExpertCache *experts;
    Profile *profile;
    Attention attention; /* holds the buffers for q, k, v and its output */
    float **caches;      /* [layer] */
    int32_t *ids;        /* [batch] */
    float *residual;     /* [batch][dim] */
    float *normed;       /* [batch][dim] */
    float *hidden;       /* [batch or pairs][hidden] */
    float *logits;       /* [MAX_LOGIT_ROWS][vocab] */
    float *host_logits;  /* the same, on the host */

    /* A pair is a token and one of its experts. */
    Routing routing;
    Product *products; /* [experts], on the host */
    float *scores;     /* [batch][experts] */
    int32_t *rows;     /* [pairs] */
    float *weights;    /* [pairs] */
    float *routed;     /* [pairs][dim]: the experts' input, then their output */
};

void profile_start(Profile *profile) { *profile = (Profile){.charged_until = seconds_now()}; }

void profile_charge(Profile *profile, Activity activity) {
    double now = seconds_now();
    profile->seconds[activity] += now - profile->charged_until;
    profile->charged_until = now;
}

static void charge(Session *s, Activity activity) {
    s->backend->finish(s->backend);
    profile_charge(s->profile, activity);
}

static void normalise(Session *s, const float *weight, int first, int count) {
    const Config *config = &s->model->config;
    s->backend->rmsnorm(s->backend, s->residual + (size_t)first * (size_t)config->dim, weight,
                        count, config->dim, config->attention.norm_epsilon, s->normed);
    charge(s, TIME_OTHER);
}

static Product product(const Matrix *weights, const float *bias, int count, float *out) {
    return (Product){.weights = weights, .bias = bias, .count = count, .scale = 1, .out = out};
}

static void add_to_residual(Session *s, const Matrix *weights, const float *bias, const float *x,
                            int count) {
    Product projection = product(weights, bias, count, s->residual);
    projection.scale = s->model->config.residual_scale;
    projection.accumulate = true;
    s->backend->multiply(s->backend, x, &projection, 1);
    charge(s, TIME_DENSE_MATMUL);
}

static void attention_block(Session *s, const Layer *layer, float *cache, int count) {
    Attention *attention = &s->attention;
    normalise(s, layer->attention_norm, 0, count);
    Product qkv[] = {
        product(&layer->q, layer->q_bias, count, attention->q),
        product(&layer->k, layer->k_bias, count, attention->k),
        product(&layer->v, layer->v_bias, count, attention->v),
    };
    s->backend->multiply(s->backend, s->normed, qkv, COUNT_OF(qkv));
    charge(s, TIME_DENSE_MATMUL);

    attention->q_norm = layer->q_norm;
    attention->k_norm = layer->k_norm;
    attention->cache = cache;
    s->backend->attend(s->backend, attention);
    charge(s, TIME_ATTENTION);
    add_to_residual(s, &layer->out, layer->out_bias, attention->out, count);
}

static void dense_block(Session *s, const Layer *layer, int count) {
    Product up = product(&layer->ffn[UP], NULL, count, s->hidden);
    up.gate = &layer->ffn[GATE];
    s->backend->multiply(s->backend, s->normed, &up, 1);
    add_to_residual(s, &layer->ffn[DOWN], NULL, s->hidden, count);
}

/* One matrix of each expert, on that expert's own rows. */
static void multiply_experts(Session *s, const Expert *experts, int count, int part,
                             const float *x, float *out) {
    for (int i = 0; i < count; i++) {
        const Expert *expert = &experts[i];
        s->products[i] = product(&expert->ffn[part], NULL, s->routing.count[expert->id], out);
        s->products[i].first = s->routing.first[expert->id];
        if (part == UP) s->products[i].gate = &expert->ffn[GATE];
    }
    s->backend->multiply(s->backend, x, s->products, count);
}

/* Experts run in the order that they arrive, but each writes its own rows and mix() sums those in
 * the router's order. That is why the size of the cache cannot change a bit of the result. */
static void routed_block(Session *s, int layer, int count) {
    const Config *config = &s->model->config;
    Backend *backend = s->backend;
    Routing *routing = &s->routing;
    int pairs = count * config->experts_used;

    Product router = product(&s->model->layers[layer].router, NULL, count, s->scores);
    backend->multiply(backend, s->normed, &router, 1);
    charge(s, TIME_DENSE_MATMUL);
    backend->download(backend, routing->scores, s->scores,
                      (size_t)(count * config->experts) * sizeof(float));
    route(routing, config, count);
    experts_request(s->experts, layer, routing->active, routing->active_count,
                    &s->profile->experts);
    backend->upload(backend, s->rows, routing->tokens, (size_t)pairs * sizeof(int32_t));
    backend->gather(backend, s->normed, s->rows, pairs, config->dim, s->routed);
    charge(s, TIME_OTHER);

    const Expert *ready;
    for (int n; (n = experts_next(s->experts, &ready));) {
        charge(s, TIME_DISK_WAIT);
        multiply_experts(s, ready, n, UP, s->routed, s->hidden);
        multiply_experts(s, ready, n, DOWN, s->hidden, s->routed);
        charge(s, TIME_EXPERT_MATMUL); /* also finishes with the slots, which may now be reused */
    }
    backend->upload(backend, s->rows, routing->rows, (size_t)pairs * sizeof(int32_t));
    backend->upload(backend, s->weights, routing->weights, (size_t)pairs * sizeof(float));
    backend->mix(backend, s->routed, s->rows, s->weights, count, config->experts_used, config->dim,
                 s->residual);
}

void session_forward(Session *s, const int32_t *ids, int count, int position) {
    const Model *model = s->model;
    Backend *backend = s->backend;
    s->attention.position = position;
    s->attention.count = count;
    backend->upload(backend, s->ids, ids, (size_t)count * sizeof *ids);
    backend->embed(backend, &model->embeddings, s->ids, count, model->config.embedding_scale,
                   s->residual);
    for (int i = 0; i < model->config.layers; i++) {
        attention_block(s, &model->layers[i], s->caches[i], count);
        normalise(s, model->layers[i].ffn_norm, 0, count);
        if (s->experts) routed_block(s, i, count);
        else dense_block(s, &model->layers[i], count);
    }
}

const float *session_logits(Session *s, int first, int count) {
    const Model *model = s->model;
    normalise(s, model->final_norm, first, count);
    Product head = product(&model->head, NULL, count, s->logits);
    head.scale = model->config.logit_scale;
    s->backend->multiply(s->backend, s->normed, &head, 1);
    s->backend->download(s->backend, s->host_logits, s->logits,
                         (size_t)count * (size_t)model->config.vocab * sizeof(float));
    charge(s, TIME_HEAD);
    return s->host_logits;
}

/* Four-byte cells: floats or ids. */
static void *reserve_cells(Session *s, int rows, int cols) {
    return s->backend->reserve(s->backend, (size_t)rows * (size_t)cols * sizeof(float));
}

/* The angle is rounded to a float as transformers rounds it: at long positions that shows. */
static const float *make_rotations(Session *s, int context) {
    const Config *config = &s->model->config;
    int head_dim = config->attention.head_dim;
    size_t cells = (size_t)context * (size_t)head_dim;
    float *host = NEW(float, cells), *rotations = reserve_cells(s, context, head_dim);
    for (int i = 0; i < head_dim; i += 2) {
        float frequency = 1 / powf(config->rope_base, (float)i / (float)head_dim);
        frequency /= s->model->rope_divisors[i / 2];
        for (int position = 0; position < context; position++) {
            float angle = (float)position * frequency;
            float *pair = host + (size_t)position * (size_t)head_dim + i;
            pair[0] = cosf(angle);
            pair[1] = sinf(angle);
        }
    }
    s->backend->upload(s->backend, rotations, host, cells * sizeof(float));
    free(host);
    return rotations;
}

static void reserve_attention(Session *s, int context, int batch) {
    const Config *config = &s->model->config;
    Attention *attention = &s->attention;
    AttentionShape *shape = &attention->shape;
    *shape = config->attention;
    shape->context = context;
    attention->rotations = make_rotations(s, context);
    attention->q = reserve_cells(s, batch, shape->heads * shape->head_dim);
    attention->k = reserve_cells(s, batch, shape->kv_heads * shape->head_dim);
    attention->v = reserve_cells(s, batch, shape->kv_heads * shape->head_dim);
    attention->out = reserve_cells(s, batch, shape->heads * shape->head_dim);
    s->caches = NEW(float *, (size_t)config->layers);
    for (int i = 0; i < config->layers; i++)
        s->caches[i] = s->backend->reserve(s->backend, s->backend->cache_bytes(shape));
}

Session *session_open(const Model *model, int context, Profile *profile) {
    const Config *config = &model->config;
    int batch = MIN(context, MAX_BATCH), pairs = batch * config->experts_used;
    int logit_rows = MIN(context, MAX_LOGIT_ROWS);
    Session *s = NEW(Session, 1);
    *s = (Session){.model = model, .backend = model->backend, .profile = profile};
    reserve_attention(s, context, batch);
    s->ids = reserve_cells(s, batch, 1);
    s->residual = reserve_cells(s, batch, config->dim);
    s->normed = reserve_cells(s, batch, config->dim);
    s->hidden = reserve_cells(s, MAX(batch, pairs), config->hidden);
    s->logits = reserve_cells(s, logit_rows, config->vocab);
    s->host_logits = NEW(float, (size_t)logit_rows * (size_t)config->vocab);
    if (config->experts) {
        s->routing = routing_new(config, batch);
        s->products = NEW(Product, (size_t)config->experts);
        s->scores = reserve_cells(s, batch, config->experts);
        s->rows = reserve_cells(s, pairs, 1);
        s->weights = reserve_cells(s, pairs, 1);
        s->routed = reserve_cells(s, pairs, config->dim);
    }
    return s;
}

void session_use_experts(Session *s, ExpertCache *experts) { s->experts = experts; }

void session_close(Session *s) {
    routing_free(&s->routing);
    free(s->products);
    free(s->caches);
    free(s->host_logits);
    free(s);
}
