#define _GNU_SOURCE
#include "system.h"

#include <stdatomic.h>
#include <stdlib.h>

#define STACK_BYTES (8 << 20)
#define NS_PER_SECOND 1000000000

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

void sleeper_open(Sleeper *self) { *self = (Sleeper){0}; }

void sleeper_wait(Sleeper *self, _Atomic u64 *word, u64 seen) {
    AcquireSRWLockExclusive((PSRWLOCK)&self->lock);
    while (atomic_load(word) == seen)
        SleepConditionVariableSRW((PCONDITION_VARIABLE)&self->wake, (PSRWLOCK)&self->lock, INFINITE, 0);
    ReleaseSRWLockExclusive((PSRWLOCK)&self->lock);
}

void sleeper_wake(Sleeper *self) {
    AcquireSRWLockExclusive((PSRWLOCK)&self->lock);
    WakeConditionVariable((PCONDITION_VARIABLE)&self->wake);
    ReleaseSRWLockExclusive((PSRWLOCK)&self->lock);
}

/* The two types of function differ only in their result, and the thread never returns one. */
int start_thread(void *(*run)(void *), void *argument) {
    HANDLE thread = CreateThread(NULL, STACK_BYTES, (LPTHREAD_START_ROUTINE)(void (*)(void))run,
                                 argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread && (CloseHandle(thread), 1);
}

void yield_thread(void) { SwitchToThread(); }

void at_fork(void (*before)(void), void (*in_child)(void)) { (void)before, (void)in_child; }

void *allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
void free_aligned(void *memory) { _aligned_free(memory); }

i64 now_ns(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * NS_PER_SECOND +
           ticks.QuadPart % rate.QuadPart * NS_PER_SECOND / rate.QuadPart;
}

#else

#include <sched.h>
#include <signal.h>
#include <time.h>

void sleeper_open(Sleeper *self) {
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->wake, NULL);
}

void sleeper_wait(Sleeper *self, _Atomic u64 *word, u64 seen) {
    pthread_mutex_lock(&self->lock);
    while (atomic_load(word) == seen)
        pthread_cond_wait(&self->wake, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

void sleeper_wake(Sleeper *self) {
    pthread_mutex_lock(&self->lock);
    pthread_cond_signal(&self->wake);
    pthread_mutex_unlock(&self->lock);
}

int start_thread(void *(*run)(void *), void *argument) {
    sigset_t all, old; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    const int failed = pthread_create(&thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return !failed;
}

void yield_thread(void) { sched_yield(); }

void at_fork(void (*before)(void), void (*in_child)(void)) { pthread_atfork(before, NULL, in_child); }

void *allocate_aligned(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

void free_aligned(void *memory) { free(memory); }

i64 now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (i64)NS_PER_SECOND + time.tv_nsec;
}

#endif
