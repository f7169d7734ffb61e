#include "pool.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "system.h"

/* Long enough to bridge the Python between two ops or two tokens; then a thread sleeps. */
#define SPIN_SECONDS 500e-6

/* Each thread starts on a contiguous share of the tasks, so that it streams through memory, and
 * then helps with the others' shares. */
typedef struct {
    atomic_int next;
    int end;
    Thread thread;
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
    Lock lock;
    Signal wake;
    char own_cache_line[128];
    Share shares[];
};

static void relax(unsigned spins) {
    if (spins % 256 == 0) thread_yield(); /* there may be more threads than cores */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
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
    double deadline = wall_seconds() + SPIN_SECONDS;
    for (unsigned spins = 1; spins % 64 || wall_seconds() < deadline; spins++) {
        if (pool->generation != seen) return;
        relax(spins);
    }
    lock_take(&pool->lock);
    pool->asleep++;
    while (pool->generation == seen) signal_await(&pool->wake, &pool->lock);
    pool->asleep--;
    lock_give(&pool->lock);
}

static void announce(Pool *pool) {
    pool->generation++;
    if (!pool->asleep) return;
    lock_take(&pool->lock);
    signal_all(&pool->wake);
    lock_give(&pool->lock);
}

static void serve(void *argument) {
    Share *share = argument;
    Pool *pool = share->pool;
    for (unsigned seen = 0;;) {
        await_job(pool, seen);
        seen = pool->generation;
        if (pool->stopping) return;
        pool->inside++;
        if (pool->open) work(pool, (int)(share - pool->shares));
        pool->inside--;
    }
}

Pool *pool_new(int threads) {
    Pool *pool = calloc(1, sizeof(Pool) + (size_t)threads * sizeof(Share));
    if (!pool) return NULL;
    lock_init(&pool->lock);
    signal_init(&pool->wake);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Share *share = &pool->shares[pool->threads];
        share->pool = pool;
        if (!thread_start(&share->thread, serve, share)) {
            pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_free(Pool *pool) {
    pool->stopping = true;
    announce(pool);
    for (int i = 1; i < pool->threads; i++) thread_join(&pool->shares[i].thread);
    signal_free(&pool->wake);
    lock_free(&pool->lock);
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
