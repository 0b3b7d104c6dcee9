#include "mixture.h"

/* A pair is a token and one of its experts. */
struct Mixture {
    const Model *model;
    Backend *backend;
    ExpertCache *experts;
    bool on_device; /* every expert is there, so the host need not learn which were chosen */
    ExpertCounts counts;
    Routing routing;
    Span span_of[MAX_EXPERTS]; /* [expert], on the host */
    Span *ready;               /* [experts]: the spans whose experts have arrived, by slot */
    float *routed;             /* [pairs][dim]: the experts' input, then their output */
    float *hidden;             /* [pairs][expert_hidden] */
};

static void request_experts(Mixture *m, int layer) {
    Span spans[MAX_EXPERTS];
    int ids[MAX_EXPERTS], count = 0, most = span_count(&m->routing);
    m->backend->download(m->backend, spans, m->routing.spans, (size_t)most * sizeof *spans);
    for (; count < most && spans[count].count; count++) {
        ids[count] = spans[count].matrix;
        m->span_of[ids[count]] = spans[count];
    }
    experts_request(m->experts, layer, ids, count, &m->counts);
}

void mixture_route(Mixture *m, int layer, const float *x, int count) {
    const Layer *weights = &m->model->layers[layer];
    Backend *backend = m->backend;
    Product router = {.weights = &weights->router, .scale = 1, .out = m->routing.logits};
    backend->multiply(backend, x, count, &router, 1);
    backend->charge(backend, TIME_DENSE_MATMUL);
    m->routing.count = count;
    m->routing.bias = weights->router_bias;
    backend->route(backend, &m->routing);
    if (!m->on_device) request_experts(m, layer);
    if (weights->ffn[UP].rows) backend->charge(backend, TIME_OTHER); /* shared experts are next */
}

static void run_experts(Mixture *m, int layer, const Span *spans, int count) {
    Backend *backend = m->backend;
    const Matrix *ffn = experts_first_slot(m->experts, layer);
    int tokens = m->routing.count;
    Stack stack = {experts_slot_stride(m->experts, layer), spans, count,
                   .step = 1, .rows = tokens * m->routing.shape.ways, .longest = tokens};
    Product up = {&ffn[UP], &ffn[GATE], .activation = m->model->config.architecture->activation,
                  .scale = 1, .out = m->hidden};
    Product down = {&ffn[DOWN], .scale = 1, .out = m->routed};
    backend->multiply_stack(backend, m->routed, &up, &stack);
    backend->multiply_stack(backend, m->hidden, &down, &stack);
    backend->charge(backend, TIME_EXPERT_MATMUL);
}

/* Experts run in the order that they arrive, but each writes its own rows and mix() sums those in
 * the router's order. That is why the size of the cache cannot change a bit of the result. */
static void stream_experts(Mixture *m, int layer) {
    Backend *backend = m->backend;
    const Expert *ready;
    for (int count; (count = experts_next(m->experts, &ready));) {
        Span spans[MAX_EXPERTS];
        backend->charge(backend, TIME_DISK_WAIT);
        for (int i = 0; i < count; i++) {
            spans[i] = m->span_of[ready[i].id];
            spans[i].matrix = ready[i].slot;
        }
        backend->upload(backend, m->ready, spans, (size_t)count * sizeof *spans);
        run_experts(m, layer, m->ready, count);
        backend->finish(backend); /* with the slots, which may now be reused */
    }
}

void mixture_add(Mixture *m, int layer, const float *x, float *residual) {
    const Routing *r = &m->routing;
    Backend *backend = m->backend;
    int dim = m->model->config.dim;
    backend->gather(backend, x, r->tokens, r->count * r->shape.ways, dim, m->routed);
    backend->charge(backend, TIME_OTHER);
    if (m->on_device) run_experts(m, layer, r->spans, span_count(r));
    else stream_experts(m, layer);
    backend->mix(backend, m->routed, r->rows, r->weights, r->count, r->shape.ways, dim, residual);
}

static void forget_counts(Mixture *m) {
    const uint32_t none = 0;
    m->backend->upload(m->backend, m->routing.uses, &none, sizeof none);
    m->counts = (ExpertCounts){0};
}

ExpertCounts mixture_take_counts(Mixture *m) {
    ExpertCounts counts = m->counts;
    if (m->on_device) {
        uint32_t uses;
        m->backend->download(m->backend, &uses, m->routing.uses, sizeof uses);
        counts.hits = uses;
    }
    forget_counts(m);
    return counts;
}

Mixture *mixture_open(const Model *model, int batch) {
    const Config *config = &model->config;
    Backend *backend = model->backend;
    size_t span_bytes = (size_t)config->router.experts * sizeof(Span);
    int pairs = batch * config->router.ways;
    Mixture *m = NEW(Mixture, 1);
    m->model = model;
    m->backend = backend;
    m->routing.shape = config->router;
    m->routing.logits = reserve_cells(backend, batch, config->router.experts);
    m->routing.choices = reserve_cells(backend, pairs, 1);
    m->routing.weights = reserve_cells(backend, pairs, 1);
    m->routing.rows = reserve_cells(backend, pairs, 1);
    m->routing.tokens = reserve_cells(backend, pairs, 1);
    m->routing.spans = backend->reserve(backend, span_bytes);
    m->routing.uses = reserve_cells(backend, 1, 1);
    m->ready = backend->reserve(backend, span_bytes);
    m->routed = reserve_cells(backend, pairs, config->dim);
    m->hidden = reserve_cells(backend, pairs, config->expert_hidden);
    forget_counts(m);
    return m;
}

void mixture_use_experts(Mixture *m, ExpertCache *experts) {
    m->experts = experts;
    m->on_device = *m->backend->device && experts_are_resident(experts);
}
