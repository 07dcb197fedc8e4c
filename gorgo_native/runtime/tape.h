/* The tape loop: a small machine over 64-bit registers, which hold sizes and addresses. */
#pragma once

#include "kernel.h"

/* gorgo_native/machine.py lists these in the same order. `a` to `d` name registers. */
enum {
    OP_END,
    OP_ADD,      /* a = b + c; this and OP_MULTIPLY fail on overflow */
    OP_MULTIPLY, /* a = b * c */
    OP_DIVIDE,   /* a = floor(b / c), or 0 if c is 0 */
    OP_MAXIMUM,  /* a = max(b, c) */
    OP_REQUIRE,  /* fail unless a >= 0 */
    OP_SWAP,     /* exchange a and b */
    OP_COPY,     /* copy c bytes from the address b to the address a */
    OP_LOAD,     /* a = the byte at the address b */
    OP_SKIP,     /* go to `target` if a is 0 */
    OP_REPEAT,   /* go back to `target`, after about a cycles of work; a long loop polls here */
    OP_KERNEL,   /* run the function a for b tasks, of c cycles in all, on operands from `target` on */
    OP_HOST,     /* call the host with the number `target` */
    OP_CALL,     /* a = the place of the next instruction, and go to `target`; never recursive */
    OP_RETURN,   /* go to the place in a, which is the register that the OP_CALL set */
    OP_ROOT,     /* a = floor(sqrt(max(b, 0))) */
};

typedef struct {
    i32 op, a, b, c, target;
} Instruction;

typedef struct Machine {
    const Instruction *code;
    const i32 *operands;
    i64 *registers;
    char *scratch;
    i64 scratch_bytes; /* for each thread */
    int threads;
    int (*host)(struct Machine *, int number); /* returns GG_DONE or GG_RAISED */
    i64 *nanoseconds;                          /* if not null, each instruction's time is added */
    int commit_at; /* the first instruction that writes a Param */
    int committed; /* whether the run has got that far, and so must not be interrupted */
    int failed_at;
} Machine;

/* Runs from the instruction `start` to the next OP_END, or to the first that fails. */
int tape_run(Machine *machine, int start);
