/* The operations that the forward pass is written in. There is a CPU and a CUDA side.
 *
 * Pointers are to the back end's own memory unless marked "host". Activations are float rows, one
 * a token. No result may depend on the thread count, or on which other rows share a call. */
#ifndef GPUREADY_BACKEND_H
#define GPUREADY_BACKEND_H

#include "base.h"
#include "formats.h"

enum { MAX_HEAD_DIM = 256 };

typedef struct {
    TensorType type;
    int rows, cols;
    void *data; /* in the layout that the back end likes best */
} Matrix;

/* For each input row x in [first, first + count), that same row of `out` becomes
 *     scale * (weights x + bias) * silu(gate x),
 * added to what was there if `accumulate`. `bias` and `gate` may be NULL. */
typedef struct {
    const Matrix *weights, *gate; /* of one type and shape */
    const float *bias;
    int first, count;
    float scale;
    bool accumulate;
    float *out;
} Product;

typedef struct {
    int heads, kv_heads, head_dim;
    int context;      /* positions in the cache */
    int window;       /* how many positions a token sees, itself included */
    bool split_pairs; /* RoPE pairs i with i + head_dim / 2, not with its neighbour */
    float scale, norm_epsilon;
} AttentionShape;

/* Normalises and rotates q and k in place, appends k and v to the cache, then attends. */
typedef struct {
    AttentionShape shape;
    int position, count;          /* of the first token, and how many */
    const float *q_norm, *k_norm; /* [head_dim], or NULL */
    const float *rotations;       /* [context][head_dim / 2] of (cos, sin) */
    float *q, *out;               /* [count][heads][head_dim] */
    float *k, *v;                 /* [count][kv_heads][head_dim] */
    float *cache;                 /* cache_bytes(), in the back end's own layout */
} Attention;

typedef struct Backend Backend;
struct Backend {
    const char *name, *kernels;
    char device[256]; /* empty on the CPU */
    int threads;
    uint64_t launches;

    /* Memory lasts until close(). */
    void *(*reserve)(Backend *, size_t bytes);
    size_t (*free_bytes)(Backend *);
    bool (*is_on_device)(Backend *, const void *memory);
    void (*upload)(Backend *, void *to, const void *host, size_t bytes);
    void (*download)(Backend *, void *host, const void *from, size_t bytes);
    size_t (*cache_bytes)(const AttentionShape *);
    size_t (*matrix_bytes)(const Matrix *);
    /* Stores host rows in GGUF's layout; `first` is a multiple of FILL_ROWS. Alone among these it
     * may be called from a second thread, for a matrix that no unfinished operation uses. */
    void (*fill)(Backend *, const Matrix *, int first, int count, const void *host);

    void (*embed)(Backend *, const Matrix *, const int32_t *ids, int count, float scale,
                  float *out);
    void (*rmsnorm)(Backend *, const float *x, const float *weight, int count, int dim,
                    float epsilon, float *out);
    /* The products (a host array) have equal `cols`, and share one pass over `x`. */
    void (*multiply)(Backend *, const float *x, const Product *products, int count);
    void (*attend)(Backend *, const Attention *);
    /* out[i] = x[rows[i]] */
    void (*gather)(Backend *, const float *x, const int32_t *rows, int count, int dim, float *out);
    /* out[i] += the sum over j < ways, in that order, of weights[i][j] * x[rows[i][j]] */
    void (*mix)(Backend *, const float *x, const int32_t *rows, const float *weights, int count,
                int ways, int dim, float *out);

    void (*finish)(Backend *); /* waits for every operation so far */
    void (*close)(Backend *);
};

enum { FILL_ROWS = 32 };

/* Opens exactly what is named, or exits 2. `kernels` may be NULL for the best that the CPU runs. */
Backend *backend_open(const char *name, const char *kernels, int threads, int device);
/* The names compiled in, ending with NULL. */
extern const char *const BACKEND_NAMES[];

Backend *cpu_open(const char *kernels, int threads);
Backend *cuda_open(int device);

/* The input rows that a call to multiply() reads: [*first, *end). */
static inline void product_span(const Product *products, int count, int *first, int *end) {
    *first = products[0].first;
    *end = 0;
    for (int i = 0; i < count; i++) {
        *first = MIN(*first, products[i].first);
        *end = MAX(*end, products[i].first + products[i].count);
    }
}

#endif
