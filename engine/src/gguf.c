#include "gguf.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "GGUF is read in place, which needs a little-endian machine"
#endif

enum { MAX_ENTRIES = 1 << 16, MAX_TEXT = 255, MAX_DIM = 1 << 22 };

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, VALUE_TYPE_COUNT };
static const uint8_t VALUE_BYTES[VALUE_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

#define FILE_ID(name, id) id,
#define SPACED_NAME(name, id) " " #name
static const uint32_t TYPE_IDS[TYPE_COUNT] = {TENSOR_TYPES(FILE_ID)};

/* Includes types that the engine lacks, to refuse them by name. */
static const char *const NAMES_BY_ID[] = {
    [0] = "F32",      [1] = "F16",     [2] = "Q4_0",     [3] = "Q4_1",    [6] = "Q5_0",
    [7] = "Q5_1",     [8] = "Q8_0",    [9] = "Q8_1",     [10] = "Q2_K",   [11] = "Q3_K",
    [12] = "Q4_K",    [13] = "Q5_K",   [14] = "Q6_K",    [15] = "Q8_K",   [16] = "IQ2_XXS",
    [17] = "IQ2_XS",  [18] = "IQ3_XXS", [19] = "IQ1_S",  [20] = "IQ4_NL", [21] = "IQ3_S",
    [22] = "IQ2_S",   [23] = "IQ4_XS", [24] = "I8",      [25] = "I16",    [26] = "I32",
    [27] = "I64",     [28] = "F64",    [29] = "IQ1_M",   [30] = "BF16",   [34] = "TQ1_0",
    [35] = "TQ2_0",   [39] = "MXFP4",
};

const char *type_name(TensorType type) { return NAMES_BY_ID[TYPE_IDS[type]]; }

#define FETCH_AGAIN "download or convert it again"

__attribute__((noreturn)) static void damaged(const Gguf *gguf, const char *what) {
    reject_with(FETCH_AGAIN, "%s is truncated or corrupt: %s (near byte %" PRIu64 ")",
                gguf->path, what, gguf->position);
}

/* Reads the next bytes of the header, or skips them if `out` is NULL. */
static void take(Gguf *gguf, void *out, uint64_t bytes) {
    if (bytes > gguf->size - gguf->position) damaged(gguf, "the header runs past the end");
    char ignored[4096];
    for (uint64_t left = bytes, step; left; left -= step) {
        step = out ? left : MIN(left, sizeof ignored);
        if (fread(out ? out : ignored, 1, step, gguf->file) != step) damaged(gguf, "a read failed");
    }
    gguf->position += bytes;
}

static uint64_t take_integer(Gguf *gguf, int bytes) {
    uint64_t value = 0;
    take(gguf, &value, (uint64_t)bytes);
    return value;
}

/* The engine only compares strings with short names and quotes them in messages, so it keeps no
 * more than a printable beginning. */
static char *take_text(Gguf *gguf) {
    uint64_t length = take_integer(gguf, 8), kept = MIN(length, MAX_TEXT);
    char *text = NEW(char, kept + 1);
    take(gguf, text, kept);
    take(gguf, NULL, length - kept);
    for (uint64_t i = 0; i < kept; i++)
        if (text[i] < ' ' || text[i] > '~') text[i] = '?';
    return text;
}

static int take_value_type(Gguf *gguf) {
    uint64_t type = take_integer(gguf, 4);
    if (type >= VALUE_TYPE_COUNT) damaged(gguf, "a value has an unknown type");
    return (int)type;
}

static double take_number(Gguf *gguf, int type) {
    uint64_t bits = take_integer(gguf, VALUE_BYTES[type]);
    double wide;
    switch (type) {
    case I8: return (int8_t)bits;
    case I16: return (int16_t)bits;
    case I32: return (int32_t)bits;
    case I64: return (double)(int64_t)bits;
    case F32: return float_from_bits((uint32_t)bits);
    case F64: memcpy(&wide, &bits, sizeof wide); return wide;
    default: return (double)bits;
    }
}

static void skip_array(Gguf *gguf) {
    int type = take_value_type(gguf);
    uint64_t count = take_integer(gguf, 8);
    if (type == ARRAY) damaged(gguf, "an array holds arrays");
    if (count > gguf->size) damaged(gguf, "an array is longer than the file");
    if (type != STRING) take(gguf, NULL, count * VALUE_BYTES[type]);
    for (uint64_t i = 0; type == STRING && i < count; i++) take(gguf, NULL, take_integer(gguf, 8));
}

static void take_value(Gguf *gguf, GgufValue *value) {
    value->key = take_text(gguf);
    int type = take_value_type(gguf);
    value->kind = type == ARRAY ? VALUE_ARRAY : type == STRING ? VALUE_TEXT : VALUE_NUMBER;
    if (type == ARRAY) skip_array(gguf);
    else if (type == STRING) value->text = take_text(gguf);
    else value->number = take_number(gguf, type);
}

static TensorType take_tensor_type(Gguf *gguf, const char *tensor) {
    uint64_t id = take_integer(gguf, 4);
    for (int type = 0; type < TYPE_COUNT; type++)
        if (TYPE_IDS[type] == id) return (TensorType)type;
    const char *name = id < COUNT_OF(NAMES_BY_ID) && NAMES_BY_ID[id] ? NAMES_BY_ID[id] : "unknown";
    reject_with("use a file whose tensors are each one of" TENSOR_TYPES(SPACED_NAME),
                "%s: tensor %.80s has the unsupported type %s (id %" PRIu64 ")",
                gguf->path, tensor, name, id);
}

static void take_tensor(Gguf *gguf, GgufTensor *tensor) {
    tensor->name = take_text(gguf);
    uint64_t rank = take_integer(gguf, 4);
    if (rank < 1 || rank > GGUF_MAX_DIMS) damaged(gguf, "a tensor has an impossible rank");
    for (uint64_t i = 0; i < GGUF_MAX_DIMS; i++) {
        uint64_t dim = i < rank ? take_integer(gguf, 8) : 1;
        if (dim < 1 || dim > MAX_DIM) damaged(gguf, "a tensor has an impossible size");
        tensor->dims[i] = (int)dim;
    }
    tensor->type = take_tensor_type(gguf, tensor->name);
    tensor->offset = take_integer(gguf, 8);
    if (tensor->dims[0] % block_length(tensor->type))
        damaged(gguf, "a quantized row is not a whole number of blocks");
    tensor->bytes = row_bytes(tensor->type, (size_t)tensor->dims[0]);
    for (int i = 1; i < GGUF_MAX_DIMS; i++)
        if (__builtin_mul_overflow(tensor->bytes, (uint64_t)tensor->dims[i], &tensor->bytes))
            damaged(gguf, "a tensor's size overflows");
}

static int by_offset(const void *a, const void *b) {
    uint64_t left = ((const GgufTensor *)a)->offset, right = ((const GgufTensor *)b)->offset;
    return (left > right) - (left < right);
}

/* Makes the offsets absolute. Tensors may not overlap, so the file's size bounds their total. */
static void place_tensors(Gguf *gguf) {
    const GgufValue *stated = gguf_value(gguf, "general.alignment");
    if (stated && !(stated->number >= 1 && stated->number <= MAX_DIM))
        damaged(gguf, "the alignment is impossible");
    uint64_t alignment = stated ? (uint64_t)stated->number : 32;
    uint64_t start = CEIL_DIV(gguf->position, alignment) * alignment;
    uint64_t room = gguf->size - MIN(start, gguf->size), end = 0;
    qsort(gguf->tensors, gguf->tensor_count, sizeof(GgufTensor), by_offset);
    for (GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->tensor_count; t++) {
        if (t->offset > room || t->bytes > room - t->offset)
            reject_with(FETCH_AGAIN,
                        "%s is truncated or corrupt: tensor %.80s ends past the end of the file",
                        gguf->path, t->name);
        if (t->offset < end || t->offset % alignment)
            damaged(gguf, "tensors overlap or are misaligned");
        end = t->offset + t->bytes;
        t->offset += start;
    }
}

Gguf *gguf_open(const char *path) {
    Gguf *gguf = NEW(Gguf, 1);
    struct stat status;
    gguf->path = path;
    if (stat(path, &status) || (S_ISREG(status.st_mode) && !(gguf->file = fopen(path, "rb"))))
        reject("cannot open the model %s: %s", path, strerror(errno));
    if (!gguf->file) reject_with("give a .gguf file", "the model %s is not a regular file", path);
    gguf->size = (uint64_t)status.st_size;

    char magic[4];
    take(gguf, magic, sizeof magic);
    if (memcmp(magic, "GGUF", sizeof magic))
        reject_with("`gpuready export` makes one", "%s is not a GGUF file", path);
    uint64_t version = take_integer(gguf, 4);
    if (version != 2 && version != 3)
        reject("%s has GGUF version %" PRIu64 ", and only 2 and 3 are read", path, version);
    gguf->tensor_count = take_integer(gguf, 8);
    gguf->value_count = take_integer(gguf, 8);
    if (gguf->tensor_count > MAX_ENTRIES || gguf->value_count > MAX_ENTRIES)
        damaged(gguf, "the header claims too many entries");

    gguf->values = NEW(GgufValue, gguf->value_count);
    gguf->tensors = NEW(GgufTensor, gguf->tensor_count);
    for (size_t i = 0; i < gguf->value_count; i++) take_value(gguf, &gguf->values[i]);
    for (size_t i = 0; i < gguf->tensor_count; i++) take_tensor(gguf, &gguf->tensors[i]);
    place_tensors(gguf);
    return gguf;
}

void gguf_close(Gguf *gguf) {
    for (size_t i = 0; i < gguf->value_count; i++) {
        free(gguf->values[i].key);
        free(gguf->values[i].text);
    }
    for (size_t i = 0; i < gguf->tensor_count; i++) free(gguf->tensors[i].name);
    fclose(gguf->file);
    free(gguf->values);
    free(gguf->tensors);
    free(gguf);
}

const GgufValue *gguf_value(Gguf *gguf, const char *key) {
    for (GgufValue *value = gguf->values; value < gguf->values + gguf->value_count; value++)
        if (!strcmp(value->key, key)) {
            value->used = true;
            return value;
        }
    return NULL;
}

const GgufTensor *gguf_tensor(Gguf *gguf, const char *name) {
    for (GgufTensor *tensor = gguf->tensors; tensor < gguf->tensors + gguf->tensor_count; tensor++)
        if (!strcmp(tensor->name, name)) {
            tensor->used = true;
            return tensor;
        }
    return NULL;
}

/* Not mmap: a file that shrinks gives a message instead of SIGBUS, and what is read once and
 * repacked does not stay in the process twice. */
void gguf_read(const Gguf *gguf, uint64_t offset, size_t bytes, void *out) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(fileno(gguf->file), (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0)
            reject("cannot read %s at byte %" PRIu64 ": %s", gguf->path, offset + done,
                   got ? strerror(errno) : "the file shrank while in use");
        done += (size_t)got;
    }
}

void gguf_read_ahead(const Gguf *gguf, uint64_t offset, size_t bytes) {
#ifdef POSIX_FADV_WILLNEED
    posix_fadvise(fileno(gguf->file), (off_t)offset, (off_t)bytes, POSIX_FADV_WILLNEED);
#else
    (void)gguf, (void)offset, (void)bytes;
#endif
}
