/* The program: it works out the sizes, lays out the workspace, and calls the kernels in turn. */

enum { GG_EXIT_OK, GG_EXIT_BAD_INDEX, GG_EXIT_BAD_SIZES, GG_EXIT_NULL };
enum { GG_LINE = 64 };

GG_INLINE int gg_add_overflows(i64 a, i64 b, i64 *sum) { return __builtin_add_overflow(a, b, sum); }

GG_INLINE int gg_multiply_overflows(i64 a, i64 b, i64 *product) {
    return __builtin_mul_overflow(a, b, product);
}

#include "sizes.h"

GG_INLINE i64 gg_most(i64 a, i64 b) { return a > b ? a : b; }
GG_INLINE int gg_fits(i64 bytes) { return bytes <= PTRDIFF_MAX - GG_LINE; }

/* An empty array may be null, but C allows no arithmetic on that, so it gets a spare address. */
GG_INLINE int gg_bind(i64 *address, const void *array, i64 bytes, const void *spare) {
    *address = (intptr_t)(array ? array : spare);
    return array || !bytes;
}

/* A kernel counts its checks of indices from 0, and `first_site` others come before them. */
static const i32 gg_in_order[] = {$order};
#define GG_CALL(kernel, tasks, first_site, ...)                                                    \
    do {                                                                                           \
        const i64 operands[] = {__VA_ARGS__};                                                      \
        if (kernel(operands, gg_in_order, 0, tasks, scratch) != GG_DONE)                           \
            return ((GgFault *)scratch)->site += first_site, GG_EXIT_BAD_INDEX;                    \
    } while (0)

/* Fills n with each size and offset, and gives the workspace's bytes; or gives 0. */
static size_t gg_measure(const i64 *dimensions, i64 *n) {
    $sizing
    if (!($fitting && gg_fits($working)))
        return 0;
    return (size_t)$working + GG_LINE;
}

static size_t gg_workspace(const i64 *dimensions) {
    i64 n[$sizes];
    return gg_measure(dimensions, n);
}

static int gg_run(const i64 *dimensions, const void *const *arrays, void *workspace) {
    i64 n[$sizes], a[$ports];
    if (!gg_measure(dimensions, n))
        return GG_EXIT_BAD_SIZES;
    if (!workspace)
        return GG_EXIT_NULL;
    char *const scratch = (char *)workspace + (0 - (uintptr_t)workspace) % GG_LINE;
    const i64 arena = (i64)(intptr_t)scratch + $scratch;
    $binding
    $running
    return GG_EXIT_OK;
}
