/* All that the kernels need of the operating system: threads, clocks, memory, reads and sockets. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
typedef struct {
    void *state;
} Lock, Signal;
typedef void *ThreadId;
#else
#include <pthread.h>
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Signal;
typedef pthread_t ThreadId;
#endif

/* It must stay where it is until it is joined. */
typedef struct {
    ThreadId id;
    void (*run)(void *);
    void *argument;
} Thread;

bool thread_start(Thread *thread, void (*run)(void *), void *argument);
void thread_join(Thread *thread);
void thread_yield(void);

void lock_init(Lock *lock);
void lock_free(Lock *lock);
void lock_take(Lock *lock);
void lock_give(Lock *lock);

void signal_init(Signal *signal);
void signal_free(Signal *signal);
void signal_await(Signal *signal, Lock *lock); /* may also return for no reason */
void signal_one(Signal *signal);
void signal_all(Signal *signal);

double wall_seconds(void);
double thread_seconds(void); /* that the calling thread has run */

enum { HUGE_PAGE = 2 << 20 };
/* `bytes` is a multiple of `alignment`. Aligned to a huge page, it is on such pages if they exist.
 */
void *aligned_new(size_t alignment, size_t bytes);
void aligned_free(void *memory);

typedef intptr_t File; /* a descriptor, or on Windows a handle */
/* The bytes that came, or -1. Any threads may read one file at once. */
int64_t file_read(File file, void *into, size_t bytes, int64_t offset);

typedef uintptr_t Socket; /* connected, and not blocking */
/* The bytes that went or came: 0 if that would have to wait, and -1 once the connection is over. */
int64_t socket_send(Socket socket, const void *from, size_t bytes);
int64_t socket_receive(Socket socket, void *into, size_t bytes);
/* Sleeps until `reader`, unless it is NULL, has bytes, or one of up to 64 writers has room. */
void socket_await(const Socket *reader, const Socket writers[], int count, double seconds);
