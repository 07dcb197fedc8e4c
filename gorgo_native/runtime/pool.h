/* A pool of threads that share out the tasks of one kernel. */
#pragma once

#include <stdatomic.h>

#include "kernel.h"

#define POOL_MAX_THREADS 256

typedef struct {
    GgKernel kernel;
    const i64 *registers;
    const i32 *operands;
    char *scratch; /* thread t has the bytes from t * scratch_bytes on */
    i64 scratch_bytes;
    i64 tasks;
    i64 most;         /* the most tasks that a thread runs between two polls */
    atomic_int *stop; /* what `gg_interrupted` reads; the first task to fail leaves its status here */
} Job;

/* Runs every task once, on at most `threads` threads, of which the caller is one. If a task fails or
   a poll says to stop, others may be skipped; the result is then the status of the first failure,
   and its report starts the scratch memory. No thread is still at work when this returns.
   While another caller has the pool, or if no thread can be started, the caller works alone. */
int pool_run(const Job *job, int threads);

int pool_is_worker(void);
