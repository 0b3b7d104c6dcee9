/* Prints how many GB/s THREADS threads can read from memory: the ceiling on decoding.
 * It reads one word of each cache line, from huge pages, so that no arithmetic holds it back. It
 * keeps the best of several ways, so that the engine is not flattered. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../src/base.h"
#include "../src/cpu/arena.h"
#include "../src/cpu/pool.h"

enum { TASKS = 256, TASK_BYTES = 4 << 20, PASSES = 2, MAX_STREAMS = 8 };
static const size_t AHEAD[] = {0, 512, 4096}; /* how far to prefetch */

typedef struct {
    const char *memory;
    size_t streams, ahead;
    uint64_t *sums; /* kept, so that the reads cannot be optimised away */
} Job;

static void read_part(const void *argument, int index, int thread) {
    const Job *job = argument;
    const char *part = job->memory + (size_t)index * TASK_BYTES;
    size_t each = TASK_BYTES / job->streams;
    uint64_t sum = 0;
    (void)thread;
    for (size_t i = 0; i < each; i += CACHE_LINE)
        for (size_t at = i; at < TASK_BYTES; at += each) {
            if (job->ahead) __builtin_prefetch(part + at + job->ahead, 0, 2);
            sum ^= *(const uint64_t *)(part + at);
        }
    job->sums[index] = sum;
}

int main(int argc, char **argv) {
    int threads = argc == 2 ? atoi(argv[1]) : 0;
    if (threads < 1) reject("usage: bandwidth THREADS");
    size_t bytes = (size_t)TASKS * TASK_BYTES;
    Arena arena = {0};
    uint64_t sums[TASKS] = {0};
    Job job = {memset(arena_take(&arena, bytes + TASK_BYTES), 1, bytes), .sums = sums};
    Pool *pool = pool_open(threads);
    double best = 0;
    for (job.streams = 1; job.streams <= MAX_STREAMS; job.streams *= 2)
        for (size_t pass = 0; pass < PASSES * COUNT_OF(AHEAD); pass++) {
            job.ahead = AHEAD[pass / PASSES];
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
