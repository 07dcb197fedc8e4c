/* What generated kernels and the runtime agree on. */
#pragma once

#include "base.h"

/* Runs tasks begin..end of one instruction. Its operands are the registers r[o[0]], r[o[1]], ...:
   addresses and sizes. `scratch` is this thread's own, aligned to 64 bytes, and at least that long. */
typedef int (*GgKernel)(const i64 *r, const i32 *o, i64 begin, i64 end, char *scratch);

enum { GG_DONE, GG_BAD_INDEX, GG_RAISED, GG_BAD_SIZES, GG_NO_MEMORY, GG_FORKED };

/* The first registers hold a function that says whether to stop, and its argument. */
enum { GG_POLL, GG_POLL_ARGUMENT, GG_RESERVED_REGISTERS };

typedef struct {
    i64 site, index, length;
} GgFault;

#define GG_POINTER(word) ((void *)(intptr_t)(word))
#define GG_UNUSED __attribute__((unused))

#ifdef __clang__
#define GG_OUTLINED __attribute__((noinline, unused))
#define GG_SHUFFLE(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define GG_OUTLINED __attribute__((noinline, noclone, unused))
#define GG_SHUFFLE(type, a, b, ...) __builtin_shuffle(a, b, (gg_mask_##type){__VA_ARGS__})
#endif

GG_INLINE i64 gg_least(i64 a, i64 b) { return a < b ? a : b; }

GG_INLINE int gg_bad_index(char *scratch, i64 site, i64 index, i64 length) {
    *(GgFault *)scratch = (GgFault){site, index, length};
    return GG_BAD_INDEX;
}

/* Whether a signal handler has raised or another task has failed. If so, the kernel should return
   GG_RAISED at once. Any thread that runs a task may ask. */
GG_INLINE int gg_interrupted(const i64 *r) {
    return ((int (*)(void *))(intptr_t)r[GG_POLL])(GG_POINTER(r[GG_POLL_ARGUMENT]));
}
