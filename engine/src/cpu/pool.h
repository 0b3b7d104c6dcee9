/* A persistent pool of threads for short parallel loops. */
#ifndef GPUREADY_POOL_H
#define GPUREADY_POOL_H

typedef struct Pool Pool;

/* `thread` is below the pool's size, for indexing scratch memory. */
typedef void Task(const void *job, int index, int thread);

/* The caller is one of the `threads`. */
Pool *pool_open(int threads);
void pool_close(Pool *pool);

/* Runs task(job, i, ...) for every i below `count`, and returns when all are done. */
void pool_run(Pool *pool, Task *task, const void *job, int count);

#endif
