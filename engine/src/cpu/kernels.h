/* The inner loops, compiled once for each instruction set and chosen at run time. */
#ifndef GPUREADY_KERNELS_H
#define GPUREADY_KERNELS_H

#include "../panels.h"

/* 32 activations rounded to bytes, for integer dot products with one type of weight. */
typedef struct {
    int8_t quants[BLOCK];
    float scale;
    /* What to add because the weights are taken as unsigned, or in Q4_K and Q5_K what each unit of
     * their minimum adds. Q6_K has one for each half. */
    float offsets[2];
    uint32_t correction; /* see winograd.h */
} Activations;

INLINE const Activations *input_at(const void *inputs, size_t stride, int index) {
    return (const Activations *)((const char *)inputs + (size_t)index * stride);
}

/* out[t][r] = row r of the panel times input t. Inputs lie `stride` bytes apart, as Activations
 * for a quantized panel and as floats otherwise. */
typedef void PanelProduct(const void *panel, int cols, const void *inputs, size_t stride, int count,
                          float (*out)[PANEL]);

/* out[s] = panel s times input s, with the same bits. The panels are read in turns, because on
 * some CPUs one stream of reads leaves half of a core's bandwidth unused. */
enum { MAX_STREAMS = 5 };
typedef void StreamsProduct(const char *const *panels, int cols, const char *const *inputs,
                            int streams, float (*out)[PANEL]);

typedef struct {
    const char *name;
    PanelProduct *product[TYPE_COUNT];
    StreamsProduct *streams[TYPE_COUNT]; /* or NULL, in a set that reads one panel at a time */
    void (*quantize)(const float *x, int cols, TensorType weights, Activations *out);
    void (*rmsnorm)(const float *x, const float *weight, int dim, float epsilon, float *out);
    /* x *= activation(gate), for a multiple of PANEL values */
    void (*gate)(float *x, const float *gate, int count, Activation activation);
    /* x = exp(scale * (x - max)), and returns the sum. Overwrites PANEL values past the end. */
    float (*exponentiate)(float *x, int count, float scale);
    /* out += scale * x */
    void (*add_scaled)(float *out, const float *x, float scale, int count);
} Kernels;

extern const Kernels KERNELS_AVX512, KERNELS_AVX2, KERNELS_PORTABLE;

/* The sets that this CPU can run, best first; NULL past the last. */
const Kernels *usable_kernels(int rank);

#endif
