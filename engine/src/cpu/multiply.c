/* Matrix products. In a prefill, one task takes one panel through all of its inputs, so that each
 * weight is read from memory once. In a decode, one task may take several panels at once. */
#include <math.h>

#include "cpu.h"

enum { STRIP = 66 }; /* inputs a call to the kernel: a multiple of every set's tile */

typedef struct {
    const Kernels *kernels;
    const Product *products;
    const Stack *stack;
    int panels;        /* of all the products, for one span */
    int pieces, tasks; /* of all the spans */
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

/* One panel of one product, for one span. */
typedef struct {
    const Product *product;
    int panel;
    Span span;
    const char *weights, *gate, *inputs;
} Piece;

static Piece piece_at(const Job *job, int index) {
    const Product *product = job->products;
    int place = index < job->panels ? 0 : index / job->panels; /* most tasks need no division */
    int panel = index - place * job->panels;
    Span span = job->stack->spans[place];
    while (panel >= panel_count(product)) panel -= panel_count(product++);
    size_t offset = (size_t)span.matrix * job->stack->stride + (size_t)panel * job->panel_bytes;
    return (Piece){product, panel, span, (char *)product->weights->data + offset,
                   product->gate ? (char *)product->gate->data + offset : NULL,
                   job->inputs + (size_t)(span.first - job->first) * job->stride};
}

static void store_row(const Kernels *kernels, const Product *product, float *values, int width,
                      float *out) {
    if (product->accumulate) {
        kernels->add_scaled(out, values, product->scale, width);
        return;
    }
    if (product->scale != 1)
        for (int i = 0; i < PANEL; i++) values[i] *= product->scale;
    if (width == PANEL) memcpy(out, values, PANEL * sizeof *out); /* inlined, being constant */
    else memcpy(out, values, (size_t)width * sizeof *out);
}

/* Applies the bias and the gate to `count` of the span's rows, from `first` on, and stores them. */
static void finish_rows(const Job *job, const Piece *piece, int first, int count,
                        float (*values)[PANEL], float (*gates)[PANEL]) {
    const Kernels *kernels = job->kernels;
    const Product *product = piece->product;
    int column = piece->panel * PANEL, width = MIN(PANEL, product->weights->rows - column);
    for (int t = 0; product->bias && t < count; t++)
        kernels->add_scaled(values[t], product->bias + column, 1, width);
    if (product->gate) kernels->gate(*values, *gates, count * PANEL, product->activation);
    for (int t = 0; t < count; t++) {
        size_t row = (size_t)(piece->span.first + (first + t) * job->stack->step);
        store_row(kernels, product, values[t], width,
                  product->out + row * (size_t)product->weights->rows + column);
    }
}

static void multiply_panel(const void *argument, int index, int thread) {
    const Job *job = argument;
    Piece piece = piece_at(job, index);
    size_t stride = (size_t)job->stack->step * job->stride;
    PanelProduct *kernel = job->kernels->product[job->type];
    (void)thread;
    for (int done = 0; done < piece.span.count; done += STRIP) {
        _Alignas(CACHE_LINE) float values[STRIP][PANEL], gates[STRIP][PANEL];
        int count = MIN(STRIP, piece.span.count - done);
        const char *inputs = piece.inputs + (size_t)done * stride;
        kernel(piece.weights, job->cols, inputs, stride, count, values);
        if (piece.gate) kernel(piece.gate, job->cols, inputs, stride, count, gates);
        finish_rows(job, &piece, done, count, values, gates);
    }
}

/* A task's pieces lie far apart, so that the thread's next task goes on with the same streams. */
static void multiply_streams(const void *argument, int task, int thread) {
    const Job *job = argument;
    StreamsProduct *kernel = job->kernels->streams[job->type];
    Piece pieces[MAX_STREAMS];
    const char *weights[MAX_STREAMS] = {0}, *gate_weights[MAX_STREAMS] = {0};
    const char *inputs[MAX_STREAMS] = {0};
    _Alignas(CACHE_LINE) float values[MAX_STREAMS][PANEL], gates[MAX_STREAMS][PANEL];
    int count = 0;
    bool gated = false;
    (void)thread;
    for (int index = task; index < job->pieces; index += job->tasks, count++) {
        Piece piece = pieces[count] = piece_at(job, index);
        weights[count] = piece.weights;
        gate_weights[count] = piece.gate ? piece.gate : piece.weights; /* then not used */
        inputs[count] = piece.inputs;
        gated |= piece.gate != NULL;
    }
    kernel(weights, job->cols, inputs, count, values);
    if (gated) kernel(gate_weights, job->cols, inputs, count, gates);
    for (int s = 0; s < count; s++)
        finish_rows(job, &pieces[s], 0, pieces[s].span.count, values + s, gates + s);
}

static void run_job(Cpu *cpu, Job *job, bool in_turns, size_t work) {
    int threads = cpu->backend.threads; /* in turns, each gets the same number of tasks */
    int fewer = CEIL_DIV(job->pieces, threads * MAX_STREAMS) * threads;
    job->tasks = in_turns ? MIN(job->pieces, fewer) : job->pieces;
    cpu_for(cpu, in_turns ? multiply_streams : multiply_panel, job, job->tasks, work);
}

/* Reading in turns doubles a decode's speed on Zen 2 and halves it on Zen 5, and the bits are the
 * same. So the first products go both ways, in an order that no model's layers repeat. */
static void run_faster_way(Cpu *cpu, Job *job, size_t work) {
    enum { ROUND = 8, MOST_CALLS = 128, MOST_BYTES = 1 << 30 };
    Race *race = &cpu->races[job->type];
    if (race->calls == MOST_CALLS || (race->calls % ROUND == 0 && race->bytes > MOST_BYTES)) {
        run_job(cpu, job, race->lead > 0, work);
        return;
    }
    bool in_turns = !__builtin_parity(race->calls++);
    double bytes = (double)job->panel_bytes * job->pieces * (job->products->gate ? 2 : 1);
    double start = seconds_now();
    run_job(cpu, job, in_turns, work);
    double speed = log(bytes / fmax(seconds_now() - start, 1e-9));
    race->lead += in_turns ? speed : -speed;
    race->bytes += bytes;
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
        /* An odd number of lines, so that the rows do not compete for one set of the cache. */
        job.stride = (CEIL_DIV(cols / BLOCK * sizeof(Activations), CACHE_LINE) | 1) * CACHE_LINE;
        job.inputs = cpu_scratch(cpu, rows * job.stride);
        cpu_for(cpu, quantize_row, &job, (int)rows, rows * cols * 8);
    } else {
        job.stride = cols * sizeof(float);
        job.inputs = (char *)job.x;
    }
    for (int i = 0; i < count; i++) job.panels += panel_count(&products[i]);
    job.pieces = job.panels * stack->span_count;
    size_t work = (size_t)job.panels * PANEL * cols * inputs;
    if (stack->longest == 1 && cpu->kernels->streams[job.type]) run_faster_way(cpu, &job, work);
    else run_job(cpu, &job, false, work);
}

/* Inputs are rounded for one type of weight, so products fuse as long as their type is the same. */
void cpu_multiply(Backend *backend, const float *x, int rows, const Product *products, int count) {
    Span all = {.count = rows};
    Stack single = {.spans = &all, .span_count = 1, .step = 1, .rows = rows, .longest = rows};
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && products[end].weights->type == products[first].weights->type) end++;
        multiply_alike((Cpu *)backend, x, products + first, end - first, &single);
    }
}

void cpu_multiply_stack(Backend *backend, const float *x, const Product *product,
                        const Stack *stack) {
    multiply_alike((Cpu *)backend, x, product, 1, stack);
}
