/* Matrix products. One task takes one panel through all of its inputs, so that a prefill reads
 * each weight from memory once and from the core's own cache thereafter. */
#include "cpu.h"

enum { STRIP = 24 }; /* inputs a call to the kernel: a multiple of every set's tile */

typedef struct {
    const Kernels *kernels;
    const Product *products;
    TensorType type;
    int cols, panels, first; /* `first` is the first row that any product reads */
    const float *x;
    char *inputs; /* the rows from `first` on, as the kernel wants them */
    size_t stride;
} Job;

static int panel_count(const Product *product) { return CEIL_DIV(product->weights->rows, PANEL); }

static void quantize_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    (void)thread;
    job->kernels->quantize(job->x + (size_t)row * (size_t)job->cols, job->cols, job->type,
                           (Activations *)(job->inputs + (size_t)row * job->stride));
}

static void store_row(const Kernels *kernels, const Product *product, int panel, int row,
                      float *values) {
    int first = panel * PANEL, width = MIN(PANEL, product->weights->rows - first);
    float *out = product->out + (size_t)row * (size_t)product->weights->rows + first;
    if (product->accumulate) {
        kernels->add_scaled(out, values, product->scale, width);
        return;
    }
    for (int i = 0; i < PANEL; i++) values[i] *= product->scale;
    if (width == PANEL) memcpy(out, values, PANEL * sizeof *out); /* inlined, being constant */
    else memcpy(out, values, (size_t)width * sizeof *out);
}

static void multiply_panel(const void *argument, int panel, int thread) {
    const Job *job = argument;
    const Kernels *kernels = job->kernels;
    const Product *product = job->products;
    (void)thread;
    while (panel >= panel_count(product)) panel -= panel_count(product++);
    int width = MIN(PANEL, product->weights->rows - panel * PANEL);

    for (int done = 0; done < product->count; done += STRIP) {
        _Alignas(CACHE_LINE) float values[STRIP][PANEL], gates[STRIP][PANEL];
        int row = product->first + done, count = MIN(STRIP, product->count - done);
        const char *inputs = job->inputs + (size_t)(row - job->first) * job->stride;
        PanelProduct *kernel = kernels->product[job->type];
        kernel(panel_at(product->weights, panel), job->cols, inputs, job->stride, count, values);
        for (int t = 0; product->bias && t < count; t++)
            kernels->add_scaled(values[t], product->bias + panel * PANEL, 1, width);
        if (product->gate) {
            kernel(panel_at(product->gate, panel), job->cols, inputs, job->stride, count, gates);
            kernels->gate((float *)values, (float *)gates, count * PANEL);
        }
        for (int t = 0; t < count; t++) store_row(kernels, product, panel, row + t, values[t]);
    }
}

static void multiply_alike(Cpu *cpu, const float *x, const Product *products, int count) {
    const Matrix *weights = products->weights;
    Job job = {cpu->kernels, products, weights->type, .cols = weights->cols};
    size_t cols = (size_t)job.cols, work = 0;
    int end;
    product_span(products, count, &job.first, &end);
    job.x = x + (size_t)job.first * cols;
    if (is_quantized(job.type)) {
        size_t rows = (size_t)(end - job.first);
        job.stride = cols / BLOCK * sizeof(Activations);
        job.inputs = cpu_scratch(cpu, rows * job.stride);
        cpu_for(cpu, quantize_row, &job, (int)rows, rows * cols * 8);
    } else {
        job.stride = cols * sizeof(float);
        job.inputs = (char *)job.x;
    }
    for (const Product *product = products; product < products + count; product++) {
        job.panels += panel_count(product);
        work += (size_t)product->weights->rows * cols * (size_t)product->count;
    }
    cpu_for(cpu, multiply_panel, &job, job.panels, work);
}

/* Inputs are rounded for one type of weight, so products fuse as long as their type is the same. */
void cpu_multiply(Backend *backend, const float *x, const Product *products, int count) {
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && products[end].weights->type == products[first].weights->type) end++;
        multiply_alike((Cpu *)backend, x, products + first, end - first);
    }
}
