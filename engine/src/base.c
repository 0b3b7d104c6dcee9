#include "base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const char *unfinished_file;

void delete_on_failure(const char *path) { unfinished_file = path; }

void print_text_field(const char *key, const char *value) {
    printf(",\"%s\":\"", key);
    for (const unsigned char *c = (const unsigned char *)value; *c; c++)
        printf(*c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    putchar('"');
}

void fail(Failure failure, const char *remedy, const char *format, ...) {
    static const char *const KINDS[] = {
        [BAD_INPUT] = "bad-input", [NO_BACKEND] = "no-backend", [DEVICE_FULL] = "device-full"};
    char cause[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    flockfile(stdout); /* for good: the first thread to fail has the last word */
    fprintf(stderr, "gpuready-engine: %s%s%s\n", cause, remedy ? "; " : "", remedy ? remedy : "");
    if (unfinished_file) remove(unfinished_file);
    if (getenv("GPUREADY_ERROR_EVENTS")) {
        printf("{\"schema\":%d,\"event\":\"error\"", SCHEMA);
        print_text_field("kind", KINDS[failure]);
        print_text_field("cause", cause);
        if (remedy) print_text_field("remedy", remedy);
        puts("}");
    }
    fflush(stdout);
    _Exit(failure == BAD_INPUT ? 1 : 2); /* not exit(): other threads may still be running */
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), MAX(size, 1));
    if (!memory)
        reject_with("use a smaller quantization or expert cache", "out of memory for %.0f MB",
                    (double)count * (double)size / 1e6);
    return memory;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double random_unit(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return (double)((z ^ (z >> 31)) >> 11) * 0x1p-53;
}
