#include "system.h"

#ifndef _WIN32
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static void *enter(void *argument) {
    Thread *thread = argument;
    thread->run(thread->argument);
    return NULL;
}

bool thread_start(Thread *thread, void (*run)(void *), void *argument) {
    *thread = (Thread){.run = run, .argument = argument};
    return pthread_create(&thread->id, NULL, enter, thread) == 0;
}
void thread_join(Thread *thread) { pthread_join(thread->id, NULL); }
void thread_yield(void) { sched_yield(); }

void lock_init(Lock *lock) { pthread_mutex_init(lock, NULL); }
void lock_free(Lock *lock) { pthread_mutex_destroy(lock); }
void lock_take(Lock *lock) { pthread_mutex_lock(lock); }
void lock_give(Lock *lock) { pthread_mutex_unlock(lock); }

void signal_init(Signal *signal) { pthread_cond_init(signal, NULL); }
void signal_free(Signal *signal) { pthread_cond_destroy(signal); }
void signal_await(Signal *signal, Lock *lock) { pthread_cond_wait(signal, lock); }
void signal_one(Signal *signal) { pthread_cond_signal(signal); }
void signal_all(Signal *signal) { pthread_cond_broadcast(signal); }

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
double wall_seconds(void) { return seconds(CLOCK_MONOTONIC); }
double thread_seconds(void) { return seconds(CLOCK_THREAD_CPUTIME_ID); }

void *aligned_new(size_t alignment, size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, alignment, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}
void aligned_free(void *memory) { free(memory); }

int64_t file_read(File file, void *into, size_t bytes, int64_t offset) {
    ssize_t got;
    do got = pread((int)file, into, bytes, (off_t)offset);
    while (got < 0 && errno == EINTR);
    return got;
}
#endif
