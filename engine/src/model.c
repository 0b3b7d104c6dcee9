#include "model.h"

#include <stdlib.h>

enum { READ_BYTES = 1 << 17 }; /* small enough to be repacked while still in the CPU's cache */
enum { GLOBAL = -1 };
typedef enum { OPTIONAL, NEEDED } Presence;

Matrix matrix_like(const GgufTensor *tensor) {
    return (Matrix){.type = tensor->type, .rows = tensor->dims[1], .cols = tensor->dims[0]};
}

void matrix_read(const Model *model, const Matrix *matrix, uint64_t offset) {
    size_t stride = row_bytes(matrix->type, (size_t)matrix->cols);
    int step = (int)MAX(READ_BYTES / stride / FILL_ROWS, 1) * FILL_ROWS;
    void *buffer = allocate((size_t)MIN(step, matrix->rows), stride);
    for (int first = 0; first < matrix->rows; first += step) {
        int count = MIN(step, matrix->rows - first);
        gguf_read(model->gguf, offset + (size_t)first * stride, (size_t)count * stride, buffer);
        model->backend->fill(model->backend, matrix, first, count, buffer);
    }
    free(buffer);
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

static Matrix load_matrix(Model *model, int layer, const char *name, int cols, int rows) {
    const GgufTensor *tensor = find(model, layer, name, NEEDED, cols, rows, 1);
    Matrix matrix = matrix_like(tensor);
    matrix.data = reserve_dense(model, model->backend->matrix_bytes(&matrix));
    matrix_read(model, &matrix, tensor->offset);
    return matrix;
}

static void load_attention(Model *model, int i) {
    const AttentionShape *shape = &model->config.attention;
    int dim = model->config.dim;
    int q_dim = shape->heads * shape->head_dim, kv_dim = shape->kv_heads * shape->head_dim;
    Layer *layer = &model->layers[i];
    layer->attention_norm = load_vector(model, i, "attn_norm.weight", NEEDED, dim);
    layer->q_bias = load_vector(model, i, "attn_q.bias", OPTIONAL, q_dim);
    layer->k_bias = load_vector(model, i, "attn_k.bias", OPTIONAL, kv_dim);
    layer->v_bias = load_vector(model, i, "attn_v.bias", OPTIONAL, kv_dim);
    layer->out_bias = load_vector(model, i, "attn_output.bias", OPTIONAL, dim);
    if (model->config.head_norms) {
        layer->q_norm = load_vector(model, i, "attn_q_norm.weight", NEEDED, shape->head_dim);
        layer->k_norm = load_vector(model, i, "attn_k_norm.weight", NEEDED, shape->head_dim);
    }
    layer->q = load_matrix(model, i, "attn_q.weight", dim, q_dim);
    layer->k = load_matrix(model, i, "attn_k.weight", dim, kv_dim);
    layer->v = load_matrix(model, i, "attn_v.weight", dim, kv_dim);
    layer->out = load_matrix(model, i, "attn_output.weight", q_dim, dim);
}

static void load_ffn(Model *model, int i) {
    int dim = model->config.dim, hidden = model->config.hidden, experts = model->config.experts;
    Layer *layer = &model->layers[i];
    layer->ffn_norm = load_vector(model, i, "ffn_norm.weight", NEEDED, dim);
    if (experts) {
        layer->router = load_matrix(model, i, "ffn_gate_inp.weight", dim, experts);
        layer->experts[GATE] = find(model, i, "ffn_gate_exps.weight", NEEDED, dim, hidden, experts);
        layer->experts[UP] = find(model, i, "ffn_up_exps.weight", NEEDED, dim, hidden, experts);
        layer->experts[DOWN] = find(model, i, "ffn_down_exps.weight", NEEDED, hidden, dim, experts);
    } else {
        layer->ffn[GATE] = load_matrix(model, i, "ffn_gate.weight", dim, hidden);
        layer->ffn[UP] = load_matrix(model, i, "ffn_up.weight", dim, hidden);
        layer->ffn[DOWN] = load_matrix(model, i, "ffn_down.weight", hidden, dim);
    }
    TensorType gate = experts ? layer->experts[GATE]->type : layer->ffn[GATE].type;
    TensorType up = experts ? layer->experts[UP]->type : layer->ffn[UP].type;
    if (gate != up)
        reject("%s: layer %d has ffn_gate in %s but ffn_up in %s, which is unsupported",
               model->gguf->path, i, type_name(gate), type_name(up));
}

static void load_rope_divisors(Model *model) {
    int pairs = model->config.attention.head_dim / 2;
    const GgufTensor *tensor = find(model, GLOBAL, "rope_freqs.weight", OPTIONAL, pairs, 1, 1);
    for (int i = 0; i < pairs; i++) model->rope_divisors[i] = 1;
    if (tensor) read_floats(model, tensor, model->rope_divisors);
}

Model *model_load(Gguf *gguf, const Config *config, Backend *backend) {
    Model *model = NEW(Model, 1);
    *model = (Model){.config = *config, .gguf = gguf, .backend = backend};
    model->layers = NEW(Layer, (size_t)config->layers);
    model->embeddings = load_matrix(model, GLOBAL, "token_embd.weight", config->dim, config->vocab);
    for (int i = 0; i < config->layers; i++) {
        load_attention(model, i);
        load_ffn(model, i);
    }
    model->final_norm = load_vector(model, GLOBAL, "output_norm.weight", NEEDED, config->dim);
    model->head = gguf_tensor(gguf, "output.weight")
                      ? load_matrix(model, GLOBAL, "output.weight", config->dim, config->vocab)
                      : model->embeddings;
    load_rope_divisors(model);

    /* A tensor that nothing asked for is a feature that would be left out of the result. */
    for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->tensor_count; t++)
        if (!t->used)
            reject("%s: tensor %.80s is unsupported in a %s model", gguf->path, t->name,
                   config->architecture);
    return model;
}

void model_free(Model *model) {
    free(model->layers);
    free(model);
}
