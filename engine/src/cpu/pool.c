/* A loop is dealt out as one run of indices a thread, which suits the memory prefetcher. A thread
 * that finishes steals from the far end of the others' runs.
 *
 * There is no barrier. The caller waits for tasks that were begun, never for threads to show up,
 * so on a busy machine a worker that has no core costs nothing: its share is simply stolen. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "../base.h"

enum { SPINS_PER_CLOCK_READ = 64 };

/* Longer than the gaps within a forward pass, and far shorter than a time slice. */
static const double SPIN_SECONDS = 200e-6;
/* After this much spinning, the thread waited for may be queued behind the waiter on one core. */
static const double YIELD_SECONDS = 20e-6;

/* A number that threads wait on: spinning at first, then asleep. */
typedef struct {
    alignas(CACHE_LINE) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Signal;

typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t run; /* the next index, and above it the end */
    Pool *pool;
    pthread_t thread;
} Worker;

struct Pool {
    Signal started, finished; /* counts of loops and of tasks; both may wrap */
    alignas(CACHE_LINE) Task *task;
    const void *job;
    int threads;
    atomic_bool closing;
    Worker workers[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void signal_add(Signal *signal, unsigned amount) {
    signal->value += amount;
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->lock);
    pthread_mutex_unlock(&signal->lock); /* a sleeper is now either waiting or past its check */
    pthread_cond_broadcast(&signal->changed);
}

/* Returns the value once it differs from `seen`. */
static unsigned signal_wait(Signal *signal, unsigned seen) {
    unsigned value;
    double start = 0;
    for (int spins = 1; (value = signal->value) == seen; spins++) {
        relax();
        if (spins % SPINS_PER_CLOCK_READ) continue;
        double now = seconds_now();
        if (start == 0) start = now;
        if (now - start > YIELD_SECONDS) sched_yield();
        if (now - start < SPIN_SECONDS) continue;
        pthread_mutex_lock(&signal->lock);
        signal->sleepers++;
        while (signal->value == seen) pthread_cond_wait(&signal->changed, &signal->lock);
        signal->sleepers--;
        pthread_mutex_unlock(&signal->lock);
    }
    return value;
}

static bool claim(Worker *from, bool stealing, int *index) {
    uint64_t run = from->run;
    for (;;) {
        uint32_t next = (uint32_t)run, end = (uint32_t)(run >> 32);
        if (next == end) return false;
        *index = (int)(stealing ? end - 1 : next);
        if (atomic_compare_exchange_weak(&from->run, &run, stealing ? run - (1ull << 32) : run + 1))
            return true;
    }
}

/* The task and job are read only after a claim, and cannot change until it is counted as done. So
 * a worker that wakes late does no harm: it finds nothing, or joins the loop that is current. */
static void help(Pool *pool, int thread) {
    unsigned done = 0;
    for (int i = 0, index; i < pool->threads; i++)
        for (; claim(&pool->workers[(thread + i) % pool->threads], i > 0, &index); done++)
            pool->task(pool->job, index, thread);
    if (done) signal_add(&pool->finished, done);
}

static void *work(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (unsigned seen = 0; !pool->closing;) {
        seen = signal_wait(&pool->started, seen);
        help(pool, (int)(worker - pool->workers));
    }
    return NULL;
}

void pool_run(Pool *pool, Task *task, const void *job, int count) {
    if (count == 1 || pool->threads == 1) {
        for (int i = 0; i < count; i++) task(job, i, 0);
        return;
    }
    unsigned finished = pool->finished.value, goal = finished + (unsigned)count;
    pool->task = task;
    pool->job = job;
    for (uint64_t i = 0, threads = (uint64_t)pool->threads; i < threads; i++) {
        uint64_t first = CEIL_DIV((uint64_t)count * i, threads);
        uint64_t end = CEIL_DIV((uint64_t)count * (i + 1), threads);
        atomic_store_explicit(&pool->workers[i].run, first | end << 32, memory_order_release);
    }
    signal_add(&pool->started, 1);
    help(pool, 0);
    while (finished != goal) finished = signal_wait(&pool->finished, finished);
}

Pool *pool_open(int threads) {
    size_t bytes = sizeof(Pool) + (size_t)threads * sizeof(Worker);
    Pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) reject("out of memory for %d threads", threads);
    memset(pool, 0, bytes);
    pool->threads = threads;
    Signal *signals[] = {&pool->started, &pool->finished};
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        pthread_mutex_init(&signals[i]->lock, NULL);
        pthread_cond_init(&signals[i]->changed, NULL);
    }
    for (Worker *worker = pool->workers + 1; worker < pool->workers + threads; worker++) {
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, work, worker))
            reject_with("lower --threads", "cannot start %d threads", threads);
    }
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = true;
    signal_add(&pool->started, 1);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}
