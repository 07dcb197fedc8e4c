/* Each thread starts on its own share of the tasks, so that it meets the same data in every kernel,
   and then takes from the others'. The caller never waits for a worker that has not joined the job:
   a sleeping or descheduled worker costs only its help, and a slow core simply takes fewer tasks.
   Each worker has its own bell, so those that a job does not need stay asleep. */
#include "pool.h"

#include <string.h>

#include "system.h"

#define SPIN_NS 200000  /* how long an idle worker stays awake */
#define SPINS_PER_YIELD 128
#define TAKES_PER_SHARE 8

/* The gate is one word: the job's number, whether workers may join, and how many are inside. */
#define INSIDE 0xffffull
#define OPEN 0x10000ull
#define NEXT_JOB 0x20000ull
#define JOB_OF(gate) ((gate) / NEXT_JOB)

typedef struct {
    _Alignas(128) _Atomic i64 next;
    i64 end;
} Share;

typedef struct {
    _Alignas(128) _Atomic u64 bell; /* the number of the last job that it was asked to join */
    atomic_int asleep;
    Sleeper sleeper;
} Worker;

static struct {
    _Alignas(128) _Atomic u64 gate;
    Job job;
    int threads;
    i64 take;
    _Alignas(128) GgFault fault;
    _Alignas(128) atomic_flag taken;
    int started;
    Share shares[POOL_MAX_THREADS];
    Worker workers[POOL_MAX_THREADS]; /* by thread; the caller is thread 0 */
} pool = {.taken = ATOMIC_FLAG_INIT};

/* Waits a moment. Now and then it gives the core away, in case whoever we wait for needs it. */
static int relax(unsigned *spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (++*spins % SPINS_PER_YIELD)
        return 0;
    yield_thread();
    return 1;
}

static _Thread_local int is_worker;

int pool_is_worker(void) { return is_worker; }

static int work_alone(const Job *job) {
    for (i64 begin = 0;; begin += job->most) {
        const i64 end = begin + gg_least(job->most, job->tasks - begin);
        const int status = job->kernel(job->registers, job->operands, begin, end, job->scratch);
        if (status != GG_DONE || end == job->tasks)
            return status;
        if (gg_interrupted(job->registers))
            return GG_RAISED;
    }
}

static void work(const Job *job, int thread) {
    char *scratch = job->scratch + thread * job->scratch_bytes;
    for (int turn = 0; turn < pool.threads; turn++) {
        Share *share = &pool.shares[(thread + turn) % pool.threads];
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
            i64 begin = atomic_fetch_add_explicit(&share->next, pool.take, memory_order_relaxed);
            if (begin >= share->end)
                break;
            i64 end = gg_least(begin + pool.take, share->end);
            int status = job->kernel(job->registers, job->operands, begin, end, scratch);
            int fine = GG_DONE;
            if (status != GG_DONE) {
                if (atomic_compare_exchange_strong(job->stop, &fine, status))
                    memcpy(&pool.fault, scratch, sizeof pool.fault);
                return;
            }
            if (job->most < job->tasks && gg_interrupted(job->registers))
                return;
        }
    }
}

static u64 await_bell(Worker *self, u64 seen) {
    unsigned spins = 0;
    i64 deadline = 0;
    u64 job;
    while ((job = atomic_load(&self->bell)) == seen) {
        if (!relax(&spins))
            continue;
        if (!deadline)
            deadline = now_ns() + SPIN_NS;
        if (now_ns() < deadline)
            continue;
        atomic_store(&self->asleep, 1);
        sleeper_wait(&self->sleeper, &self->bell, seen);
        atomic_store(&self->asleep, 0);
    }
    return job;
}

/* Waking a thread takes a system call, so the threads form a binary tree and each wakes only two. */
static void wake_children(int thread, u64 job) {
    for (int child = 2 * thread + 1; child <= 2 * thread + 2 && child < POOL_MAX_THREADS; child++) {
        Worker *other = &pool.workers[child];
        if (atomic_load(&other->asleep) && atomic_load(&other->bell) >= job)
            sleeper_wake(&other->sleeper);
    }
}

static void *worker(void *argument) {
    const int thread = (int)(intptr_t)argument;
    is_worker = 1;
    for (u64 seen = 0;;) {
        wake_children(thread, seen = await_bell(&pool.workers[thread], seen));
        u64 gate = atomic_load(&pool.gate);
        while ((gate & OPEN) && !atomic_compare_exchange_weak(&pool.gate, &gate, gate + 1)) {}
        if (!(gate & OPEN))
            continue;
        if (thread < pool.threads)
            work(&pool.job, thread);
        atomic_fetch_sub(&pool.gate, 1);
    }
    return NULL;
}

/* A child of fork has none of the workers, and none of the callers that held the pool, unless a
   caller's own signal handler has forked. That caller's job has lost what the workers had taken. */
static void forget_workers(void) {
    if (atomic_load(&pool.gate) & (OPEN | INSIDE))
        atomic_store(pool.job.stop, GG_FORKED);
    pool.started = 0;
    memset(pool.workers, 0, sizeof pool.workers);
    atomic_store(&pool.gate, 0);
    atomic_flag_clear(&pool.taken);
}

__attribute__((constructor)) static void watch_for_forks(void) { at_fork(NULL, forget_workers); }

static void start_workers(int count) {
    for (; pool.started < count; pool.started++) {
        sleeper_open(&pool.workers[pool.started + 1].sleeper);
        if (!start_thread(worker, (void *)(intptr_t)(pool.started + 1)))
            break;
    }
}

int pool_run(const Job *job, int threads) {
    threads = (int)gg_least(gg_least(threads, POOL_MAX_THREADS), job->tasks);
    if (threads < 2 || atomic_flag_test_and_set(&pool.taken))
        return work_alone(job);
    if (pool.started < threads - 1)
        start_workers(threads - 1);
    pool.job = *job;
    pool.threads = threads;
    pool.take = gg_least(1 + job->tasks / threads / (TAKES_PER_SHARE + 1), job->most);
    for (int thread = 0; thread < threads; thread++) {
        i64 each = job->tasks / threads, spare = job->tasks % threads;
        i64 begin = thread * each + gg_least(thread, spare);
        atomic_store_explicit(&pool.shares[thread].next, begin, memory_order_relaxed);
        pool.shares[thread].end = begin + each + (thread < spare);
    }
    const u64 number = JOB_OF(atomic_fetch_add(&pool.gate, NEXT_JOB + OPEN)) + 1;
    for (int thread = threads - 1; thread > 0; thread--) /* children before their parents */
        atomic_store_explicit(&pool.workers[thread].bell, number, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    wake_children(0, number);
    work(job, 0);
    unsigned spins = 0;
    atomic_fetch_and(&pool.gate, ~OPEN);
    while (atomic_load(&pool.gate) & INSIDE)
        if (relax(&spins))
            gg_interrupted(job->registers); /* only this thread can hear of a signal */
    const int status = atomic_load(job->stop);
    if (status == GG_BAD_INDEX)
        memcpy(job->scratch, &pool.fault, sizeof pool.fault);
    atomic_flag_clear(&pool.taken);
    return status;
}
