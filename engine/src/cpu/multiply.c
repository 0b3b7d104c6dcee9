/* Matrix products. One task takes one panel through all of its inputs, so that a prefill reads
 * each weight from memory once and from the core's own cache thereafter. */
#include "cpu.h"

enum { STRIP = 24 }; /* inputs a call to the kernel: a multiple of every set's tile */

typedef struct {
    const Kernels *kernels;
    const Product *products;
    const Stack *stack;
    int panels; /* of all the products, for one span */
    size_t panel_bytes;
    TensorType type;
    int cols, first; /* `first` is the first row that any span reads */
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
    if (product->scale != 1)
        for (int i = 0; i < PANEL; i++) values[i] *= product->scale;
    if (width == PANEL) memcpy(out, values, PANEL * sizeof *out); /* inlined, being constant */
    else memcpy(out, values, (size_t)width * sizeof *out);
}

static void multiply_panel(const void *argument, int index, int thread) {
    const Job *job = argument;
    const Kernels *kernels = job->kernels;
    const Product *product = job->products;
    int place = index < job->panels ? 0 : index / job->panels; /* most tasks need no division */
    int panel = index - place * job->panels, step = job->stack->step;
    Span span = job->stack->spans[place];
    (void)thread;
    while (panel >= panel_count(product)) panel -= panel_count(product++);
    int width = MIN(PANEL, product->weights->rows - panel * PANEL);
    size_t offset = (size_t)span.matrix * job->stack->stride + (size_t)panel * job->panel_bytes;
    size_t stride = (size_t)step * job->stride;
    PanelProduct *kernel = kernels->product[job->type];

    for (int done = 0; done < span.count; done += STRIP) {
        _Alignas(CACHE_LINE) float values[STRIP][PANEL], gates[STRIP][PANEL];
        int row = span.first + done * step, count = MIN(STRIP, span.count - done);
        const char *inputs = job->inputs + (size_t)(row - job->first) * job->stride;
        kernel((char *)product->weights->data + offset, job->cols, inputs, stride, count, values);
        for (int t = 0; product->bias && t < count; t++)
            kernels->add_scaled(values[t], product->bias + panel * PANEL, 1, width);
        if (product->gate) {
            kernel((char *)product->gate->data + offset, job->cols, inputs, stride, count, gates);
            kernels->gate((float *)values, (float *)gates, count * PANEL, product->activation);
        }
        for (int t = 0; t < count; t++)
            store_row(kernels, product, panel, row + t * step, values[t]);
    }
}

static void multiply_alike(Cpu *cpu, const float *x, const Product *products, int count,
                           const Stack *stack) {
    const Matrix *weights = products->weights;
    Job job = {cpu->kernels, products, stack, .type = weights->type, .cols = weights->cols};
    size_t cols = (size_t)job.cols, inputs = 0;
    int last = 0;
    job.first = stack->rows;
    job.panel_bytes = panel_bytes(job.type, job.cols);
    for (const Span *span = stack->spans; span < stack->spans + stack->span_count; span++) {
        job.first = MIN(job.first, span->first);
        last = MAX(last, span->first + (span->count - 1) * stack->step);
        inputs += (size_t)span->count;
    }
    job.x = x + (size_t)job.first * cols;
    if (is_quantized(job.type)) {
        size_t rows = (size_t)(last + 1 - job.first);
        job.stride = cols / BLOCK * sizeof(Activations);
        job.inputs = cpu_scratch(cpu, rows * job.stride);
        cpu_for(cpu, quantize_row, &job, (int)rows, rows * cols * 8);
    } else {
        job.stride = cols * sizeof(float);
        job.inputs = (char *)job.x;
    }
    for (int i = 0; i < count; i++) job.panels += panel_count(&products[i]);
    cpu_for(cpu, multiply_panel, &job, job.panels * stack->span_count,
            (size_t)job.panels * PANEL * cols * inputs);
}

/* Inputs are rounded for one type of weight, so products fuse as long as their type is the same. */
void cpu_multiply(Backend *backend, const float *x, int rows, const Product *products, int count) {
    Span all = {.count = rows};
    Stack single = {.spans = &all, .span_count = 1, .step = 1, .rows = rows};
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && products[end].weights->type == products[first].weights->type) end++;
        multiply_alike((Cpu *)backend, x, products + first, end - first, &single);
    }
}

void cpu_multiply_stack(Backend *backend, const float *x, const Product *product,
                        const Stack *stack) {
    multiply_alike((Cpu *)backend, x, product, 1, stack);
}
