/* Reads a GGUF file, trusting nothing in it. */
#ifndef GPUREADY_GGUF_H
#define GPUREADY_GGUF_H

#include <stdio.h>

#include "base.h"
#include "formats.h"

enum { GGUF_MAX_DIMS = 4 };

typedef struct {
    char *key;
    enum { VALUE_NUMBER, VALUE_TEXT, VALUE_ARRAY } kind; /* arrays are skipped, not kept */
    double number;
    char *text;
    bool used;
} GgufValue;

typedef struct {
    char *name;
    TensorType type;
    int dims[GGUF_MAX_DIMS]; /* columns first; 1 where absent */
    uint64_t offset, bytes;  /* checked to lie inside the file */
    bool used;
} GgufTensor;

typedef struct {
    const char *path;
    FILE *file;
    uint64_t size, position;
    GgufValue *values;
    GgufTensor *tensors;
    size_t value_count, tensor_count;
} Gguf;

Gguf *gguf_open(const char *path);
void gguf_close(Gguf *gguf);

/* NULL where absent. Both mark what they find as used, so that leftovers can be refused. */
const GgufValue *gguf_value(Gguf *gguf, const char *key);
const GgufTensor *gguf_tensor(Gguf *gguf, const char *name);

/* Safe from any thread. */
void gguf_read(const Gguf *gguf, uint64_t offset, size_t bytes, void *out);
void gguf_read_ahead(const Gguf *gguf, uint64_t offset, size_t bytes);

const char *type_name(TensorType type);

#endif
