#include "system.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <winsock2.h> /* which brings in windows.h */

_Static_assert(sizeof(Lock) == sizeof(SRWLOCK) && sizeof(Signal) == sizeof(CONDITION_VARIABLE),
               "system.h keeps windows.h out of the other files");

static unsigned __stdcall enter(void *argument) {
    Thread *thread = argument;
    thread->run(thread->argument);
    return 0;
}

bool thread_start(Thread *thread, void (*run)(void *), void *argument) {
    *thread = (Thread){.run = run, .argument = argument};
    return (thread->id = (HANDLE)_beginthreadex(NULL, 0, enter, thread, 0, NULL)) != NULL;
}
void thread_join(Thread *thread) {
    WaitForSingleObject(thread->id, INFINITE);
    CloseHandle(thread->id);
}
void thread_yield(void) { SwitchToThread(); }

void lock_init(Lock *lock) { InitializeSRWLock((SRWLOCK *)lock); }
void lock_free(Lock *lock) { (void)lock; }
void lock_take(Lock *lock) { AcquireSRWLockExclusive((SRWLOCK *)lock); }
void lock_give(Lock *lock) { ReleaseSRWLockExclusive((SRWLOCK *)lock); }

void signal_init(Signal *signal) { InitializeConditionVariable((CONDITION_VARIABLE *)signal); }
void signal_free(Signal *signal) { (void)signal; }
void signal_await(Signal *signal, Lock *lock) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)signal, (SRWLOCK *)lock, INFINITE, 0);
}
void signal_one(Signal *signal) { WakeConditionVariable((CONDITION_VARIABLE *)signal); }
void signal_all(Signal *signal) { WakeAllConditionVariable((CONDITION_VARIABLE *)signal); }

double wall_seconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (double)now.QuadPart / (double)rate.QuadPart;
}

static double seconds(FILETIME time) {
    return 1e-7 * (double)((uint64_t)time.dwHighDateTime << 32 | time.dwLowDateTime);
}

double thread_seconds(void) {
    FILETIME created, ended, kernel, user;
    if (!GetThreadTimes(GetCurrentThread(), &created, &ended, &kernel, &user)) return 0;
    return seconds(kernel) + seconds(user);
}

void *aligned_new(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
void aligned_free(void *memory) { _aligned_free(memory); }

int64_t file_read(File file, void *into, size_t bytes, int64_t offset) {
    OVERLAPPED at = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD got = 0;
    if (ReadFile((HANDLE)file, into, (DWORD)bytes, &got, &at)) return got;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : -1;
}

static int64_t moved(int bytes) {
    if (bytes > 0) return bytes;
    return bytes < 0 && WSAGetLastError() == WSAEWOULDBLOCK ? 0 : -1;
}

static int capped(size_t bytes) { return bytes < 1 << 24 ? (int)bytes : 1 << 24; }

int64_t socket_send(Socket socket, const void *from, size_t bytes) {
    return moved(send(socket, from, capped(bytes), 0));
}
int64_t socket_receive(Socket socket, void *into, size_t bytes) {
    return moved(recv(socket, into, capped(bytes), 0));
}

void socket_await(const Socket *reader, const Socket writers[], int count, double seconds) {
    WSAPOLLFD all[65];
    for (int i = 0; i < count; i++) all[i] = (WSAPOLLFD){writers[i], POLLOUT, 0};
    if (reader) all[count++] = (WSAPOLLFD){*reader, POLLIN, 0};
    WSAPoll(all, (ULONG)count, (int)(seconds * 1000) + 1);
}
#endif
