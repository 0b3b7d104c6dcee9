/* The operations that the forward pass is written in. There is a CPU and a CUDA side.
 *
 * Pointers are to the back end's own memory unless marked "host". Activations are float rows, one
 * a token. No result may depend on the thread count, or on which other rows share a call. */
#ifndef GPUREADY_BACKEND_H
#define GPUREADY_BACKEND_H

#include "base.h"
#include "formats.h"
#include "routing.h"

enum { MAX_HEADS = 1 << 10, MAX_HEAD_DIM = 256, MAX_LATENT_DIM = 512 };
enum { MAX_FUSED = 3, FILL_ROWS = 32 };

typedef struct {
    TensorType type;
    int rows, cols;
    void *data; /* in the layout that the back end likes best */
} Matrix;

typedef enum { SILU, GELU } Activation;

/* GELU's tanh form is g * sigmoid(g * (GELU_LINEAR + GELU_CUBIC * g * g)). */
#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC 0.0713548163f

/* For each input row x, that same row of `out` becomes
 *     scale * (weights x + bias) * activation(gate x),
 * added to what was there if `accumulate`. `bias` and `gate` may be NULL. */
typedef struct {
    const Matrix *weights, *gate; /* of one type and shape */
    const float *bias;            /* [weights->rows] */
    Activation activation;
    float scale;
    bool accumulate;
    float *out; /* [input row][weights->rows] */
} Product;

/* Matrices of one shape, each for input rows of its own: a layer's experts, or its heads. */
typedef struct {
    size_t stride;     /* bytes from one matrix to the next */
    const Span *spans; /* [span_count] */
    int span_count;
    int step;          /* from one row of a span to its next */
    int rows, longest; /* of the whole input, and the most that one span may have */
} Stack;

/* out = rmsnorm(x) * weight. With an `addend`, first x += rmsnorm(addend) * addend_weight. */
typedef struct {
    int count, dim;
    float epsilon;
    const float *weight, *addend_weight; /* [dim] */
    const float *addend;                 /* [count][dim], or NULL */
    float *x, *out;                      /* [count][dim]; without an addend they may be one */
} Norm;

typedef struct {
    int heads, kv_heads, head_dim, value_dim;
    int rotary_dim;   /* how many of a head's first dimensions RoPE turns */
    int context;      /* positions in the cache */
    int window;       /* how many positions a token sees, itself included */
    bool split_pairs; /* RoPE pairs i with i + rotary_dim / 2, not with its neighbour */
    bool latent;      /* the values are keys too: a score is q . k + q_latent . v */
    float scale, norm_epsilon;
} AttentionShape;

/* Normalises and rotates q and k, appends k and v to the cache, then attends. */
typedef struct {
    AttentionShape shape;
    int position, count;          /* of the first token, and how many */
    const float *q_norm, *k_norm; /* [head_dim], or NULL */
    const float *rotations;       /* [context][rotary_dim / 2] of (cos, sin) */
    float *q;                     /* [count][heads][head_dim], overwritten */
    float *k;                     /* [count][kv_heads][head_dim], overwritten */
    float *v;                     /* [count][kv_heads][value_dim] */
    float *q_latent, *out;        /* [count][heads][value_dim] */
    float *cache;                 /* cache_bytes(), in the back end's own layout */
} Attention;

ANYWHERE int key_dim(const AttentionShape *shape) {
    return shape->head_dim + (shape->latent ? shape->value_dim : 0);
}

typedef enum {
    TIME_DISK_WAIT,
    TIME_EXPERT_MATMUL,
    TIME_DENSE_MATMUL,
    TIME_ATTENTION,
    TIME_HEAD,
    TIME_OTHER,
    TIME_COUNT
} Activity;

typedef struct {
    double seconds[TIME_COUNT]; /* up to date only after settle() */
    uint64_t launches, synchronizations;
} Profile;

typedef struct Backend Backend;
struct Backend {
    const char *name, *kernels;
    char device[256]; /* empty on the CPU */
    int threads;
    Profile profile;

    /* Memory lasts until close(). */
    void *(*reserve)(Backend *, size_t bytes);
    size_t (*free_bytes)(Backend *);
    bool (*is_on_device)(Backend *, const void *memory);
    void (*upload)(Backend *, void *to, const void *host, size_t bytes);
    void (*download)(Backend *, void *host, const void *from, size_t bytes); /* waits */
    size_t (*cache_bytes)(const AttentionShape *);
    size_t (*matrix_bytes)(const Matrix *); /* a multiple of CACHE_LINE */
    /* Stores host rows in GGUF's layout; `first` is a multiple of FILL_ROWS. Alone among these it
     * may be called from a second thread, for a matrix that no unfinished operation uses. */
    void (*fill)(Backend *, const Matrix *, int first, int count, const void *host);

    void (*embed)(Backend *, const Matrix *, const int32_t *ids, int count, float scale,
                  float *out);
    void (*rmsnorm)(Backend *, const Norm *);
    /* At most MAX_FUSED products (a host array) with equal `cols`, in one pass over `x`. */
    void (*multiply)(Backend *, const float *x, int rows, const Product *products, int count);
    /* The product's matrices are the first of their stacks. Rows in no span are left alone. */
    void (*multiply_stack)(Backend *, const float *x, const Product *, const Stack *);
    void (*attend)(Backend *, const Attention *);
    void (*route)(Backend *, const Routing *);
    /* out[i] = x[rows[i]] */
    void (*gather)(Backend *, const float *x, const int32_t *rows, int count, int dim, float *out);
    /* out[i] += the sum over j < ways, in that order, of weights[i][j] * x[rows[i][j]] */
    void (*mix)(Backend *, const float *x, const int32_t *rows, const float *weights, int count,
                int ways, int dim, float *out);

    /* Gives the time since the last charge to an activity, without waiting for the device. */
    void (*charge)(Backend *, Activity);
    void (*settle)(Backend *); /* brings the profile up to now */
    void (*finish)(Backend *); /* waits for every operation so far */
    void (*close)(Backend *);
};

/* Four-byte cells: floats or ids. */
static inline void *reserve_cells(Backend *backend, int rows, int cols) {
    return backend->reserve(backend, (size_t)rows * (size_t)cols * sizeof(float));
}

/* Opens exactly what is named, or exits 2. `kernels` may be NULL for the best that the CPU runs. */
Backend *backend_open(const char *name, const char *kernels, int threads, int device);
/* The names compiled in, ending with NULL. */
extern const char *const BACKEND_NAMES[];

Backend *cpu_open(const char *kernels, int threads);
Backend *cuda_open(int device);

#endif
