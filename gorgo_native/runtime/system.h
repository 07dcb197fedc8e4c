/* What the runtime needs of the operating system, on POSIX and on Windows. */
#pragma once

#include "base.h"

/* A place where one thread sleeps. It is used only after `sleeper_open`. */
#ifdef _WIN32
typedef struct {
    void *lock, *wake; /* an SRWLOCK and a CONDITION_VARIABLE, without all of windows.h */
} Sleeper;
#else
#include <pthread.h>
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Sleeper;
#endif

void sleeper_open(Sleeper *self);

/* Sleeps until `word` is no longer `seen`. Whoever changes it then calls `sleeper_wake`. */
void sleeper_wait(Sleeper *self, _Atomic u64 *word, u64 seen);
void sleeper_wake(Sleeper *self);

/* Starts a thread that never ends and hears no signals. Returns whether it did. */
int start_thread(void *(*run)(void *), void *argument);
void yield_thread(void);

/* Has these called before each fork, and after it in the child. Either may be null. */
void at_fork(void (*before)(void), void (*in_child)(void));

/* Memory that `free_aligned` gives back, or null. */
void *allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(void *memory);

i64 now_ns(void);
