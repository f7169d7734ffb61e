#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

/* Long enough to bridge the Python between two ops or two tokens; then a thread sleeps. */
#define SPIN_NANOSECONDS 500000

/* Each thread starts on a contiguous share of the tasks, so that it streams through memory, and
 * then helps with the others' shares. */
typedef struct {
    atomic_int next;
    int end;
    pthread_t handle;
    Pool *pool;
    char own_cache_line[128];
} Share;

struct Pool {
    int threads;
    Task *task;
    void *job;
    atomic_uint generation; /* grows with each job */
    atomic_bool open;       /* whether task, job and the shares may be read */
    atomic_bool stopping;
    atomic_int inside, asleep;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    char own_cache_line[128];
    Share shares[];
};

static void relax(unsigned spins) {
    if (spins % 256 == 0) sched_yield(); /* there may be more threads than cores */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void work(Pool *pool, int thread) {
    for (int i = 0; i < pool->threads; i++) {
        Share *share = &pool->shares[(thread + i) % pool->threads];
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
            int index = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
            if (index < share->end) pool->task(pool->job, index, thread);
        }
    }
}

static void await_job(Pool *pool, unsigned seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; spins % 64 || nanoseconds() < deadline; spins++) {
        if (pool->generation != seen) return;
        relax(spins);
    }
    pthread_mutex_lock(&pool->lock);
    pool->asleep++;
    while (pool->generation == seen) pthread_cond_wait(&pool->wake, &pool->lock);
    pool->asleep--;
    pthread_mutex_unlock(&pool->lock);
}

static void announce(Pool *pool) {
    pool->generation++;
    if (!pool->asleep) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument) {
    Share *share = argument;
    Pool *pool = share->pool;
    for (unsigned seen = 0;;) {
        await_job(pool, seen);
        seen = pool->generation;
        if (pool->stopping) return NULL;
        pool->inside++;
        if (pool->open) work(pool, (int)(share - pool->shares));
        pool->inside--;
    }
}

Pool *pool_new(int threads) {
    Pool *pool = calloc(1, sizeof(Pool) + (size_t)threads * sizeof(Share));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Share *share = &pool->shares[pool->threads];
        share->pool = pool;
        if (pthread_create(&share->handle, NULL, serve, share)) {
            pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_free(Pool *pool) {
    pool->stopping = true;
    announce(pool);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->shares[i].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void pool_run(Pool *pool, int count, Task *task, void *job) {
    if (pool->threads == 1 || count == 1) {
        for (int i = 0; i < count; i++) task(job, i, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    for (int i = 0; i < pool->threads; i++) {
        int start = (int)((int64_t)count * i / pool->threads);
        atomic_store_explicit(&pool->shares[i].next, start, memory_order_relaxed);
        pool->shares[i].end = (int)((int64_t)count * (i + 1) / pool->threads);
    }
    pool->open = true;
    announce(pool);
    work(pool, 0);
    /* Every task is taken. Wait only for threads that are in one, not for any still waking. */
    pool->open = false;
    for (unsigned spins = 1; pool->inside; spins++) relax(spins);
}
