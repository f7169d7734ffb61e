#include "pool.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "system.h"

/* Long enough to bridge the Python between two ops or two tokens; then a thread sleeps. */
#define SPIN_SECONDS 500e-6

/* Tasks are numbered on from job to job. So starting a job writes one cache line and resets
 * nothing, however many threads there are, and a thread that wakes late finds its job's tasks all
 * taken.
 *
 * Each thread starts on a contiguous share of the tasks, so that it streams through memory, and
 * then helps with the others' shares. So a slow core does fewer. */
typedef struct {
    _Atomic int64_t next; /* or less, if none of this job's is taken yet */
    Thread thread;
    Pool *pool;
    char own_cache_line[128];
} Share;

struct Pool {
    int threads;
    /* The job. It is written in this order and read in the other, so a mix of two has no tasks. */
    _Atomic int64_t first;
    _Atomic(Task *) task;
    _Atomic(void *) job;
    _Atomic int64_t end; /* -1 to stop */
    atomic_int asleep;
    char apart[128];
    _Atomic int64_t done;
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

static void work(Pool *pool, int thread, int64_t end) {
    void *job = pool->job;
    Task *task = pool->task;
    int64_t first = pool->first, count = end - first;
    for (int i = 0; count > 0 && i < pool->threads && pool->end == end; i++) {
        int owner = (thread + i) % pool->threads;
        int64_t start = first + count * owner / pool->threads, ran = 0;
        int64_t stop = first + count * (owner + 1) / pool->threads;
        _Atomic int64_t *next = &pool->shares[owner].next;
        for (int64_t seen = *next, at; (at = seen > start ? seen : start) < stop;)
            if (atomic_compare_exchange_weak(next, &seen, at + 1)) {
                task(job, (int)(at - first), thread);
                seen = at + 1, ran++;
            }
        if (ran) pool->done += ran;
    }
}

static void await_job(Pool *pool, int64_t seen) {
    double deadline = wall_seconds() + SPIN_SECONDS;
    for (unsigned spins = 1; spins % 64 || wall_seconds() < deadline; spins++) {
        if (pool->end != seen) return;
        relax(spins);
    }
    lock_take(&pool->lock);
    pool->asleep++;
    while (pool->end == seen) signal_await(&pool->wake, &pool->lock);
    pool->asleep--;
    lock_give(&pool->lock);
}

static void announce(Pool *pool, int64_t end) {
    pool->end = end;
    if (!pool->asleep) return;
    lock_take(&pool->lock);
    signal_all(&pool->wake);
    lock_give(&pool->lock);
}

static void serve(void *argument) {
    Share *share = argument;
    Pool *pool = share->pool;
    for (int64_t seen = 0; seen >= 0;) {
        await_job(pool, seen);
        seen = pool->end;
        work(pool, (int)(share - pool->shares), seen);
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
    announce(pool, -1);
    for (int i = 1; i < pool->threads; i++) thread_join(&pool->shares[i].thread);
    signal_free(&pool->wake);
    lock_free(&pool->lock);
    free(pool);
}

void pool_run(Pool *pool, int count, Task *task, void *job) {
    if (pool->threads == 1 || count <= 1) {
        for (int i = 0; i < count; i++) task(job, i, 0);
        return;
    }
    int64_t first = pool->end, end = first + count;
    atomic_store_explicit(&pool->first, first, memory_order_release);
    atomic_store_explicit(&pool->task, task, memory_order_release);
    atomic_store_explicit(&pool->job, job, memory_order_release);
    announce(pool, end);
    work(pool, 0, end);
    for (unsigned spins = 1; pool->done < end; spins++) relax(spins);
}
