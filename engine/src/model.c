#include "model.h"

#include <stdlib.h>

enum { READ_BYTES = 1 << 17 }; /* small enough to be repacked while still in the CPU's cache */
enum { GLOBAL = -1 };
typedef enum { OPTIONAL, NEEDED } Presence;

Matrix matrix_like(const GgufTensor *tensor) {
    return (Matrix){.type = tensor->type, .rows = tensor->dims[1], .cols = tensor->dims[0]};
}

/* Where a matrix's rows lie in a tensor: `run` of them from `first` on, and so every `period`. */
typedef struct {
    int first, run, period;
} RowChoice;

static void read_rows(const Model *model, const Matrix *matrix, uint64_t offset, RowChoice rows) {
    size_t stride = row_bytes(matrix->type, (size_t)matrix->cols);
    int step = (int)MAX(READ_BYTES / stride / FILL_ROWS, 1) * FILL_ROWS;
    char *buffer = allocate((size_t)MIN(step, matrix->rows), stride);
    for (int first = 0; first < matrix->rows; first += step) {
        int end = MIN(first + step, matrix->rows);
        for (int row = first, count; row < end; row += count) {
            int source = rows.first + row / rows.run * rows.period + row % rows.run;
            count = MIN(end - row, rows.run - row % rows.run);
            gguf_read(model->gguf, offset + (size_t)source * stride, (size_t)count * stride,
                      buffer + (size_t)(row - first) * stride);
        }
        model->backend->fill(model->backend, matrix, first, end - first, buffer);
    }
    free(buffer);
}

void matrix_read(const Model *model, const Matrix *matrix, uint64_t offset) {
    read_rows(model, matrix, offset, (RowChoice){.run = matrix->rows});
}

static const GgufTensor *find(Model *model, int layer, const char *name, Presence presence,
                              int cols, int rows, int stacked) {
    char full[96];
    if (layer == GLOBAL) snprintf(full, sizeof full, "%s", name);
    else snprintf(full, sizeof full, "blk.%d.%s", layer, name);
    const GgufTensor *tensor = gguf_tensor(model->gguf, full);
    if (!tensor && presence == NEEDED) reject("%s lacks the tensor %s", model->gguf->path, full);
    const int expected[GGUF_MAX_DIMS] = {cols, rows, stacked, 1};
    if (tensor && memcmp(tensor->dims, expected, sizeof expected))
        reject("%s: tensor %s is %d x %d x %d, but the model's settings call for %d x %d x %d",
               model->gguf->path, full, tensor->dims[0], tensor->dims[1], tensor->dims[2], cols,
               rows, stacked);
    return tensor;
}

static void *reserve_dense(Model *model, size_t bytes) {
    void *memory = model->backend->reserve(model->backend, bytes);
    model->dense.tensors++;
    model->dense.bytes += bytes;
    if (model->backend->is_on_device(model->backend, memory)) {
        model->on_device.tensors++;
        model->on_device.bytes += bytes;
    }
    return memory;
}

static void read_floats(const Model *model, const GgufTensor *tensor, float *out) {
    void *raw = allocate(tensor->bytes, 1);
    gguf_read(model->gguf, tensor->offset, tensor->bytes, raw);
    for (int i = 0; i < tensor->dims[0]; i++) out[i] = weight_at(tensor->type, raw, i);
    free(raw);
}

static const float *load_vector(Model *model, int layer, const char *name, Presence presence,
                                int length) {
    const GgufTensor *tensor = find(model, layer, name, presence, length, 1, 1);
    if (!tensor) return NULL;
    size_t bytes = (size_t)length * sizeof(float);
    float *host = allocate(bytes, 1), *vector = reserve_dense(model, bytes);
    read_floats(model, tensor, host);
    model->backend->upload(model->backend, vector, host, bytes);
    free(host);
    return vector;
}

static Matrix load_rows(Model *model, const GgufTensor *tensor, int count, RowChoice rows) {
    Matrix matrix = matrix_like(tensor);
    matrix.rows = count;
    matrix.data = reserve_dense(model, model->backend->matrix_bytes(&matrix));
    read_rows(model, &matrix, tensor->offset, rows);
    return matrix;
}

static Matrix load_range(Model *model, const GgufTensor *tensor, int first, int count) {
    return load_rows(model, tensor, count, (RowChoice){first, .run = count});
}

static Matrix load_matrix(Model *model, int layer, const char *name, int cols, int rows) {
    return load_range(model, find(model, layer, name, NEEDED, cols, rows, 1), 0, rows);
}

/* One matrix for each head, end to end. Returns the first. */
static Matrix load_heads(Model *model, int layer, const char *name, int cols, int rows) {
    size_t heads = (size_t)model->config.attention.heads;
    const GgufTensor *tensor = find(model, layer, name, NEEDED, cols, rows, (int)heads);
    Matrix first = matrix_like(tensor), next = first;
    size_t bytes = model->backend->matrix_bytes(&first);
    first.data = reserve_dense(model, heads * bytes);
    for (size_t head = 0; head < heads; head++) {
        next.data = (char *)first.data + head * bytes;
        matrix_read(model, &next, tensor->offset + head * (tensor->bytes / heads));
    }
    return first;
}

static void load_attention(Model *model, int i) {
    const Architecture *architecture = model->config.architecture;
    const AttentionShape *shape = &model->config.attention;
    int dim = model->config.dim;
    int q_dim = shape->heads * shape->head_dim, kv_dim = shape->kv_heads * shape->head_dim;
    Layer *layer = &model->layers[i];
    layer->q_bias = load_vector(model, i, "attn_q.bias", OPTIONAL, q_dim);
    layer->k_bias = load_vector(model, i, "attn_k.bias", OPTIONAL, kv_dim);
    layer->v_bias = load_vector(model, i, "attn_v.bias", OPTIONAL, kv_dim);
    layer->out_bias = load_vector(model, i, "attn_output.bias", OPTIONAL, dim);
    if (architecture->head_norms) {
        layer->q_norm = load_vector(model, i, "attn_q_norm.weight", NEEDED, shape->head_dim);
        layer->k_norm = load_vector(model, i, "attn_k_norm.weight", NEEDED, shape->head_dim);
    }
    if (architecture->fused) {
        const GgufTensor *qkv =
            find(model, i, "attn_qkv.weight", NEEDED, dim, q_dim + 2 * kv_dim, 1);
        layer->q = load_range(model, qkv, 0, q_dim);
        layer->k = load_range(model, qkv, q_dim, kv_dim);
        layer->v = load_range(model, qkv, q_dim + kv_dim, kv_dim);
    } else {
        layer->q = load_matrix(model, i, "attn_q.weight", dim, q_dim);
        layer->k = load_matrix(model, i, "attn_k.weight", dim, kv_dim);
        layer->v = load_matrix(model, i, "attn_v.weight", dim, kv_dim);
    }
    layer->out = load_matrix(model, i, "attn_output.weight", q_dim, dim);
}

/* In the file, RoPE's rows follow the others: those of each head's query, and of the latent. */
static void load_latent_attention(Model *model, int i) {
    const Config *config = &model->config;
    int dim = config->dim, heads = config->attention.heads, rotary = config->attention.head_dim;
    int rank = config->attention.value_dim, q_rank = config->latent.q_rank;
    int plain = config->latent.plain_dim, value_dim = config->latent.value_dim;
    Layer *layer = &model->layers[i];
    LatentWeights *latent = &layer->latent;
    const GgufTensor *kv = find(model, i, "attn_kv_a_mqa.weight", NEEDED, dim, rank + rotary, 1);
    layer->k = load_range(model, kv, rank, rotary);
    layer->v = load_range(model, kv, 0, rank);
    if (q_rank) {
        latent->q_down = load_matrix(model, i, "attn_q_a.weight", dim, q_rank);
        latent->q_norm = load_vector(model, i, "attn_q_a_norm.weight", NEEDED, q_rank);
    }
    const GgufTensor *q = find(model, i, q_rank ? "attn_q_b.weight" : "attn_q.weight", NEEDED,
                               q_rank ? q_rank : dim, heads * (plain + rotary), 1);
    layer->q = load_rows(model, q, heads * rotary, (RowChoice){plain, rotary, plain + rotary});
    latent->q_plain = load_rows(model, q, heads * plain, (RowChoice){0, plain, plain + rotary});
    latent->absorb = load_heads(model, i, "attn_k_b.weight", plain, rank);
    latent->v_norm = load_vector(model, i, "attn_kv_a_norm.weight", NEEDED, rank);
    latent->expand = load_heads(model, i, "attn_v_b.weight", rank, value_dim);
    layer->out = load_matrix(model, i, "attn_output.weight", heads * value_dim, dim);
}

/* The tensors named ffn_gate, ffn_up and ffn_down, each with `suffix`. */
static void find_ffn(Model *model, int i, const char *suffix, int hidden, int stacked,
                     const GgufTensor **found) {
    static const char *const PARTS[] = {[GATE] = "gate", [UP] = "up", [DOWN] = "down"};
    int dim = model->config.dim;
    for (int part = 0; part < FFN_PARTS; part++) {
        char name[32];
        snprintf(name, sizeof name, "ffn_%s%s.weight", PARTS[part], suffix);
        found[part] = find(model, i, name, NEEDED, part == DOWN ? hidden : dim,
                           part == DOWN ? dim : hidden, stacked);
    }
    if (found[GATE]->type != found[UP]->type)
        reject("%s: layer %d has ffn_gate in %s but ffn_up in %s, which is unsupported",
               model->gguf->path, i, type_name(found[GATE]->type), type_name(found[UP]->type));
}

static void load_dense_ffn(Model *model, int i, const char *suffix, int hidden) {
    Matrix *ffn = model->layers[i].ffn;
    int dim = model->config.dim;
    if (model->config.architecture->fused) {
        const GgufTensor *both = find(model, i, "ffn_up.weight", NEEDED, dim, 2 * hidden, 1);
        ffn[GATE] = load_range(model, both, 0, hidden);
        ffn[UP] = load_range(model, both, hidden, hidden);
        ffn[DOWN] = load_matrix(model, i, "ffn_down.weight", hidden, dim);
        return;
    }
    const GgufTensor *parts[FFN_PARTS];
    find_ffn(model, i, suffix, hidden, 1, parts);
    for (int part = 0; part < FFN_PARTS; part++)
        ffn[part] = load_range(model, parts[part], 0, parts[part]->dims[1]);
}

static void load_ffn(Model *model, int i) {
    const Config *config = &model->config;
    int experts = config->router.experts;
    Layer *layer = &model->layers[i];
    const GgufTensor *router =
        experts ? find(model, i, "ffn_gate_inp.weight", OPTIONAL, config->dim, experts, 1) : NULL;
    if (!router) {
        load_dense_ffn(model, i, "", config->hidden);
        return;
    }
    model->routed_layers++;
    layer->router = load_range(model, router, 0, experts);
    if (config->router.sigmoid)
        layer->router_bias = load_vector(model, i, "exp_probs_b.bias", OPTIONAL, experts);
    find_ffn(model, i, "_exps", config->expert_hidden, experts, layer->experts);
    if (config->shared_hidden) load_dense_ffn(model, i, "_shexp", config->shared_hidden);
}

static void load_layer(Model *model, int i) {
    const Architecture *architecture = model->config.architecture;
    Layer *layer = &model->layers[i];
    int dim = model->config.dim;
    layer->attention_norm = load_vector(model, i, "attn_norm.weight", NEEDED, dim);
    if (architecture->latent) load_latent_attention(model, i);
    else load_attention(model, i);
    layer->ffn_norm = load_vector(model, i, "ffn_norm.weight", NEEDED, dim);
    load_ffn(model, i);
    if (!architecture->post_norms) return;
    layer->post_attention_norm = load_vector(model, i, "post_attention_norm.weight", NEEDED, dim);
    layer->post_ffn_norm = load_vector(model, i, "post_ffw_norm.weight", NEEDED, dim);
}

static void load_rope_divisors(Model *model) {
    int pairs = model->config.attention.rotary_dim / 2;
    const GgufTensor *tensor = find(model, GLOBAL, "rope_freqs.weight", OPTIONAL, pairs, 1, 1);
    if (!tensor) tensor = find(model, GLOBAL, "rope_factors_short.weight", OPTIONAL, pairs, 1, 1);
    for (int i = 0; i < pairs; i++) model->rope_divisors[i] = 1;
    if (tensor) read_floats(model, tensor, model->rope_divisors);
}

/* Within the context that config.c allows, an indexer would select every position. */
static bool is_idle(const Config *config, const GgufTensor *tensor) {
    return config->architecture->indexer && strstr(tensor->name, ".indexer.");
}

Model *model_load(Gguf *gguf, const Config *config, Backend *backend) {
    Model *model = NEW(Model, 1);
    *model = (Model){.config = *config, .gguf = gguf, .backend = backend};
    model->layers = NEW(Layer, (size_t)config->layers);
    model->embeddings = load_matrix(model, GLOBAL, "token_embd.weight", config->dim, config->vocab);
    for (int i = 0; i < config->layers; i++) load_layer(model, i);
    model->final_norm = load_vector(model, GLOBAL, "output_norm.weight", NEEDED, config->dim);
    model->head = gguf_tensor(gguf, "output.weight")
                      ? load_matrix(model, GLOBAL, "output.weight", config->dim, config->vocab)
                      : model->embeddings;
    load_rope_divisors(model);

    /* A tensor that nothing asked for is a feature that would be left out of the result. */
    for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->tensor_count; t++)
        if (!t->used && !is_idle(config, t))
            reject("%s: tensor %.80s is unsupported in a %s model", gguf->path, t->name,
                   config->architecture->name);
    return model;
}

void model_free(Model *model) {
    free(model->layers);
    free(model);
}
