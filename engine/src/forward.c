#include "forward.h"

#include <stdlib.h>

#include "mixture.h"

/* transformers builds these norms without the config's epsilon. */
static const float LATENT_EPSILON = 1e-6f;

struct Session {
    const Model *model;
    Backend *backend;
    int context, position, count; /* the last two are of the batch in hand */
    int32_t *ids;                 /* [batch] */
    float *residual;              /* [batch][dim] */
    float *normed;                /* [batch][dim]: the input of the next block, or of the head */
    float *output;                /* [batch][dim]: a block's, while it awaits its post-norm */
    float *hidden;                /* [batch][hidden or shared_hidden] */
    float *logits, *host_logits;  /* [MAX_LOGIT_ROWS][vocab] */

    Attention attention;                       /* holds the buffers for q, k, v and its output */
    const float *rotations, *window_rotations; /* see Attention */
    float **caches;                            /* [layer] */

    /* Latent attention's. */
    float *q_down;    /* [batch][q_rank] */
    float *q_plain;   /* [batch][heads][plain_dim] */
    float *values;    /* [batch][heads][value_dim] */
    Span *head_spans; /* [heads] */

    Mixture *mixture;
};

static void charge(Session *s, Activity activity) { s->backend->charge(s->backend, activity); }

static Product product(const Matrix *weights, const float *bias, float *out) {
    return (Product){.weights = weights, .bias = bias, .scale = 1, .out = out};
}

static void multiply(Session *s, const float *x, const Product *products, int count) {
    s->backend->multiply(s->backend, x, s->count, products, count);
}

/* Ends one block and begins the next. Only with a `post_norm` is its output still to be added. */
static void normalise(Session *s, const float *post_norm, const float *weight) {
    const Config *config = &s->model->config;
    Norm norm = {s->count, config->dim, config->attention.norm_epsilon, weight, post_norm,
                 .addend = post_norm ? s->output : NULL, .x = s->residual, .out = s->normed};
    s->backend->rmsnorm(s->backend, &norm);
    charge(s, TIME_OTHER);
}

/* The last product of a block. */
static void project(Session *s, const Matrix *weights, const float *bias, const float *x) {
    bool post_norms = s->model->config.architecture->post_norms;
    Product projection = product(weights, bias, post_norms ? s->output : s->residual);
    projection.scale = s->model->config.residual_scale;
    projection.accumulate = !post_norms;
    multiply(s, x, &projection, 1);
    charge(s, TIME_DENSE_MATMUL);
}

static bool is_every(int period, int layer) { return period && (layer + 1) % period == 0; }

static void attend(Session *s, int layer) {
    const Config *config = &s->model->config;
    Attention attention = s->attention;
    charge(s, TIME_DENSE_MATMUL);
    attention.position = s->position;
    attention.count = s->count;
    attention.q_norm = s->model->layers[layer].q_norm;
    attention.k_norm = s->model->layers[layer].k_norm;
    attention.cache = s->caches[layer];
    attention.rotations = s->rotations;
    if (is_every(config->full_period, layer)) attention.shape.window = s->context;
    else if (config->full_period) attention.rotations = s->window_rotations;
    if (is_every(config->no_rope_period, layer)) attention.shape.rotary_dim = 0;
    s->backend->attend(s->backend, &attention);
    charge(s, TIME_ATTENTION);
}

static void attention_block(Session *s, int index) {
    const Layer *layer = &s->model->layers[index];
    Product qkv[] = {
        product(&layer->q, layer->q_bias, s->attention.q),
        product(&layer->k, layer->k_bias, s->attention.k),
        product(&layer->v, layer->v_bias, s->attention.v),
    };
    multiply(s, s->normed, qkv, COUNT_OF(qkv));
    attend(s, index);
    project(s, &layer->out, layer->out_bias, s->attention.out);
}

static void normalise_latent(Session *s, float *x, const float *weight, int dim) {
    Norm norm = {s->count, dim, LATENT_EPSILON, weight, .x = x, .out = x};
    s->backend->rmsnorm(s->backend, &norm);
}

/* x is [count][heads][cols], and each head has a matrix of its own. */
static void multiply_heads(Session *s, const Matrix *first, const float *x, float *out) {
    int heads = s->attention.shape.heads;
    Product each = product(first, NULL, out);
    Stack stack = {s->backend->matrix_bytes(first), s->head_spans, heads,
                   .step = heads, .rows = s->count * heads, .longest = s->count};
    s->backend->multiply_stack(s->backend, x, &each, &stack);
}

/* No head's key or value is ever made. Its key's matrix is absorbed into the query, all heads
 * attend to the one latent, and its value's matrix expands the result. */
static void latent_block(Session *s, int index) {
    const Layer *layer = &s->model->layers[index];
    const LatentWeights *latent = &layer->latent;
    const Attention *a = &s->attention;
    int q_rank = latent->q_down.rows;
    Product down[] = {product(&layer->k, NULL, a->k), product(&layer->v, NULL, a->v),
                      product(&latent->q_down, NULL, s->q_down)};
    multiply(s, s->normed, down, q_rank ? 3 : 2);
    if (q_rank) normalise_latent(s, s->q_down, latent->q_norm, q_rank);
    Product q[] = {product(&layer->q, NULL, a->q), product(&latent->q_plain, NULL, s->q_plain)};
    multiply(s, q_rank ? s->q_down : s->normed, q, COUNT_OF(q));
    multiply_heads(s, &latent->absorb, s->q_plain, a->q_latent);
    normalise_latent(s, a->v, latent->v_norm, a->shape.value_dim);
    attend(s, index);
    multiply_heads(s, &latent->expand, a->out, s->values);
    project(s, &layer->out, NULL, s->values);
}

static void dense_block(Session *s, const Layer *layer) {
    Product up = product(&layer->ffn[UP], NULL, s->hidden);
    up.gate = &layer->ffn[GATE];
    up.activation = s->model->config.architecture->activation;
    multiply(s, s->normed, &up, 1);
    project(s, &layer->ffn[DOWN], NULL, s->hidden);
}

/* Shared experts run while the routed ones are read. */
static void ffn_block(Session *s, int index) {
    const Layer *layer = &s->model->layers[index];
    if (layer->router.rows) mixture_route(s->mixture, index, s->normed, s->count);
    if (layer->ffn[UP].rows) dense_block(s, layer);
    if (layer->router.rows) mixture_add(s->mixture, index, s->normed, s->residual);
}

static void span_heads(Session *s, int count) {
    Span spans[MAX_HEADS];
    int heads = s->attention.shape.heads;
    for (int head = 0; head < heads; head++) spans[head] = (Span){head, head, count};
    s->backend->upload(s->backend, s->head_spans, spans, (size_t)heads * sizeof *spans);
}

void session_forward(Session *s, const int32_t *ids, int count, int position) {
    const Model *model = s->model;
    Backend *backend = s->backend;
    bool latent = s->attention.shape.latent;
    if (latent && count != s->count) span_heads(s, count);
    s->position = position;
    s->count = count;
    backend->upload(backend, s->ids, ids, (size_t)count * sizeof *ids);
    backend->embed(backend, &model->embeddings, s->ids, count, model->config.embedding_scale,
                   s->residual);
    const float *post_norm = NULL;
    for (int i = 0; i < model->config.layers; i++) {
        const Layer *layer = &model->layers[i];
        normalise(s, post_norm, layer->attention_norm);
        if (latent) latent_block(s, i);
        else attention_block(s, i);
        normalise(s, layer->post_attention_norm, layer->ffn_norm);
        ffn_block(s, i);
        post_norm = layer->post_ffn_norm;
    }
    normalise(s, post_norm, model->final_norm);
}

const float *session_logits(Session *s, int first, int count) {
    const Config *config = &s->model->config;
    Product head = product(&s->model->head, NULL, s->logits);
    head.scale = config->logit_scale;
    s->backend->multiply(s->backend, s->normed + (size_t)first * (size_t)config->dim, count, &head,
                         1);
    charge(s, TIME_HEAD);
    s->backend->download(s->backend, s->host_logits, s->logits,
                         (size_t)count * (size_t)config->vocab * sizeof(float));
    return s->host_logits;
}

static const float *make_rotations(Session *s, const Rope *rope) {
    int dim = s->attention.shape.rotary_dim;
    float *host = rope_table(rope, s->model->rope_divisors, dim, s->context);
    float *rotations = reserve_cells(s->backend, s->context, dim);
    s->backend->upload(s->backend, rotations, host,
                       (size_t)s->context * (size_t)dim * sizeof(float));
    free(host);
    return rotations;
}

static void reserve_attention(Session *s, int batch) {
    const Config *config = &s->model->config;
    Backend *backend = s->backend;
    Attention *attention = &s->attention;
    AttentionShape *shape = &attention->shape;
    *shape = config->attention;
    shape->context = s->context;
    s->rotations = make_rotations(s, &config->rope);
    if (config->full_period) s->window_rotations = make_rotations(s, &config->window_rope);
    attention->q = reserve_cells(backend, batch, shape->heads * shape->head_dim);
    attention->k = reserve_cells(backend, batch, shape->kv_heads * shape->head_dim);
    attention->v = reserve_cells(backend, batch, shape->kv_heads * shape->value_dim);
    attention->out = reserve_cells(backend, batch, shape->heads * shape->value_dim);
    s->caches = NEW(float *, (size_t)config->layers);
    for (int i = 0; i < config->layers; i++)
        s->caches[i] = backend->reserve(backend, backend->cache_bytes(shape));
    if (!shape->latent) return;
    attention->q_latent = reserve_cells(backend, batch, shape->heads * shape->value_dim);
    if (config->latent.q_rank) s->q_down = reserve_cells(backend, batch, config->latent.q_rank);
    s->q_plain = reserve_cells(backend, batch, shape->heads * config->latent.plain_dim);
    s->values = reserve_cells(backend, batch, shape->heads * config->latent.value_dim);
    s->head_spans = backend->reserve(backend, (size_t)shape->heads * sizeof(Span));
}

Session *session_open(const Model *model, int context) {
    const Config *config = &model->config;
    Backend *backend = model->backend;
    int batch = MIN(context, MAX_BATCH), logit_rows = MIN(context, MAX_LOGIT_ROWS), hidden = 1;
    for (int i = 0; i < config->layers; i++) hidden = MAX(hidden, model->layers[i].ffn[UP].rows);
    Session *s = NEW(Session, 1);
    *s = (Session){.model = model, .backend = backend, .context = context};
    reserve_attention(s, batch);
    s->ids = reserve_cells(backend, batch, 1);
    s->residual = reserve_cells(backend, batch, config->dim);
    s->normed = reserve_cells(backend, batch, config->dim);
    if (config->architecture->post_norms) s->output = reserve_cells(backend, batch, config->dim);
    s->hidden = reserve_cells(backend, batch, hidden);
    s->logits = reserve_cells(backend, logit_rows, config->vocab);
    s->host_logits = NEW(float, (size_t)logit_rows * (size_t)config->vocab);
    if (model->routed_layers) s->mixture = mixture_open(model, batch);
    return s;
}

void session_use_experts(Session *s, ExpertCache *experts) {
    mixture_use_experts(s->mixture, experts);
}

ExpertCounts session_take_counts(Session *s) {
    return s->mixture ? mixture_take_counts(s->mixture) : (ExpertCounts){0};
}

void session_close(Session *s) {
    free(s->mixture);
    free(s->caches);
    free(s->host_logits);
    free(s);
}
