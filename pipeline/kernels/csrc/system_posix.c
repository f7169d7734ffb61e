#include "system.h"

#ifndef _WIN32
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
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

static int64_t moved(ssize_t bytes) {
    if (bytes > 0) return bytes;
    return bytes < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : -1;
}

/* Python ignores SIGPIPE. */
int64_t socket_send(Socket socket, const void *from, size_t bytes) {
    return moved(send((int)socket, from, bytes, 0));
}
int64_t socket_receive(Socket socket, void *into, size_t bytes) {
    return moved(recv((int)socket, into, bytes, 0));
}

void socket_await(const Socket *reader, const Socket writers[], int count, double seconds) {
    struct pollfd all[65];
    for (int i = 0; i < count; i++) all[i] = (struct pollfd){(int)writers[i], POLLOUT, 0};
    if (reader) all[count++] = (struct pollfd){(int)*reader, POLLIN, 0};
    poll(all, (nfds_t)count, (int)(seconds * 1000) + 1);
}
#endif
