/* A pool of threads that share out the tasks of one kernel. */
#pragma once

#include "kernel.h"

#define POOL_MAX_THREADS 256

typedef struct {
    GgKernel kernel;
    const i64 *registers;
    const i32 *operands;
    char *scratch; /* thread t has the bytes from t * scratch_bytes on */
    i64 scratch_bytes;
    i64 tasks;
} Job;

/* Runs every task once, on at most `threads` threads, of which the caller is one. If a task fails,
   others may be skipped; the result is then its status, and its report starts the scratch memory.
   While another caller has the pool, or if no thread can be started, the caller works alone. */
int pool_run(const Job *job, int threads);

i64 now_ns(void);
