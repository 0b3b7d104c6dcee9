/* Prints how many GB/s THREADS threads can read from memory: the ceiling on decoding.
 * It reads as the engine does, from huge pages with prefetching, and keeps the best of several
 * ways, so that the ceiling is not flattered. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../src/base.h"
#include "../src/cpu/arena.h"
#include "../src/cpu/pool.h"

enum { TASKS = 256, TASK_BYTES = 4 << 20, PASSES = 4, MAX_STREAMS = 4, AHEAD = 32 };

typedef uint64_t Line __attribute__((vector_size(64)));

typedef struct {
    const Line *lines;
    int streams;
    uint64_t *sums; /* kept, so that the reads cannot be optimised away */
} Job;

static void read_part(const void *argument, int index, int thread) {
    const Job *job = argument;
    size_t lines = TASK_BYTES / sizeof(Line), each = lines / (size_t)job->streams;
    const Line *part = job->lines + (size_t)index * lines;
    Line sum = {0};
    (void)thread;
    for (size_t i = 0; i < each; i++)
        for (size_t at = i; at < lines; at += each) {
            __builtin_prefetch(part + at + AHEAD, 0, 2);
            sum ^= part[at];
        }
    for (int i = 0; i < 8; i++) job->sums[index] ^= sum[i];
}

int main(int argc, char **argv) {
    int threads = argc == 2 ? atoi(argv[1]) : 0;
    if (threads < 1) reject("usage: bandwidth THREADS");
    size_t bytes = (size_t)TASKS * TASK_BYTES;
    Arena arena = {0};
    uint64_t sums[TASKS] = {0};
    Job job = {memset(arena_take(&arena, bytes + AHEAD * sizeof(Line)), 1, bytes), .sums = sums};
    Pool *pool = pool_open(threads);
    double best = 0;
    for (job.streams = 1; job.streams <= MAX_STREAMS; job.streams *= 2)
        for (int pass = 0; pass < PASSES; pass++) {
            double start = seconds_now();
            pool_run(pool, read_part, &job, TASKS);
            double rate = (double)bytes / (seconds_now() - start) / 1e9;
            best = MAX(best, rate);
        }
    printf("%.1f\n", best);
    pool_close(pool);
    arena_free(&arena);
    return 0;
}
