#include "tape.h"

#include <string.h>

#include "pool.h"

#define CYCLES_PER_THREAD 6000 /* less work than this does not pay for handing it over */
#define CYCLES_PER_POLL 1000000

static i64 floor_quotient(i64 top, i64 bottom) {
    if (bottom == 0 || bottom == -1)
        return (i64)((u64)top * (u64)bottom);
    return top / bottom - (top % bottom != 0 && (top < 0) != (bottom < 0));
}

static i64 floor_root(i64 square) {
    i64 root = 0;
    for (i64 bit = (i64)1 << 31; bit; bit >>= 1)
        root += root + bit <= square / (root + bit) ? bit : 0;
    return root;
}

static int run_kernel(const Machine *machine, const Instruction *step) {
    const i64 *r = machine->registers, tasks = r[step->b], cycles = r[step->c];
    GgKernel kernel = (GgKernel)(intptr_t)r[step->a];
    const i32 *operands = machine->operands + step->target;
    if (tasks < 2 || cycles < 2 * CYCLES_PER_THREAD)
        return kernel(r, operands, 0, tasks, machine->scratch);
    Job job = {kernel, r, operands, machine->scratch, machine->scratch_bytes, tasks};
    return pool_run(&job, (int)gg_least(machine->threads, cycles / CYCLES_PER_THREAD));
}

int tape_run(Machine *machine, int start) {
    i64 *r = machine->registers, until_poll = CYCLES_PER_POLL;
    i64 clock = machine->nanoseconds ? now_ns() : 0;
    machine->committed = 0;
    for (int next = start, depth = 0;;) {
        const int at = next++;
        /* A subroutine's place says nothing of when it runs. */
        if (at >= machine->commit_at && (!depth || at == machine->commit_at))
            machine->committed = 1;
        const Instruction *step = &machine->code[at];
        int status = GG_DONE;
        i64 held;
        switch (step->op) {
        case OP_END:
            return GG_DONE;
        case OP_ADD:
            if (__builtin_add_overflow(r[step->b], r[step->c], &r[step->a]))
                status = GG_BAD_SIZES;
            break;
        case OP_MULTIPLY:
            if (__builtin_mul_overflow(r[step->b], r[step->c], &r[step->a]))
                status = GG_BAD_SIZES;
            break;
        case OP_DIVIDE:
            r[step->a] = floor_quotient(r[step->b], r[step->c]);
            break;
        case OP_MAXIMUM:
            r[step->a] = r[step->b] > r[step->c] ? r[step->b] : r[step->c];
            break;
        case OP_REQUIRE:
            status = r[step->a] < 0 ? GG_BAD_SIZES : GG_DONE;
            break;
        case OP_SWAP:
            held = r[step->a], r[step->a] = r[step->b], r[step->b] = held;
            break;
        case OP_COPY:
            memcpy(GG_POINTER(r[step->a]), GG_POINTER(r[step->b]), (size_t)r[step->c]);
            break;
        case OP_LOAD:
            r[step->a] = *(const u8 *)GG_POINTER(r[step->b]);
            break;
        case OP_SKIP:
            next = r[step->a] ? next : step->target;
            break;
        case OP_REPEAT:
            next = step->target;
            if ((until_poll -= r[step->a]) < 0) {
                until_poll = CYCLES_PER_POLL;
                status = gg_interrupted(r) ? GG_RAISED : GG_DONE;
            }
            break;
        case OP_KERNEL:
            status = run_kernel(machine, step);
            break;
        case OP_HOST:
            status = machine->host(machine, step->target);
            break;
        case OP_CALL:
            r[step->a] = next, next = step->target, depth++;
            break;
        case OP_RETURN:
            next = (int)r[step->a], depth--;
            break;
        case OP_ROOT:
            r[step->a] = floor_root(r[step->b]);
            break;
        }
        if (GG_UNLIKELY(status != GG_DONE)) {
            machine->failed_at = at;
            return status;
        }
        if (GG_UNLIKELY(machine->nanoseconds)) {
            held = clock, clock = now_ns();
            machine->nanoseconds[at] += clock - held;
        }
    }
}
