/* Kernels that compilers and their options have got wrong. gorgo_native/selftest.py holds their
   inputs and results, and defines WIDE as the target's vector of f64. */

#include <fenv.h>

#define CALL(name, type) GG_JOIN(gg_##name##_, type, , )
#define LANES ((i64)(sizeof(WIDE) / sizeof(f64)))
#define KERNEL(name) void selftest_##name(const f64 *restrict x, f64 *restrict y, i64 n GG_UNUSED)

/* Linking with -ffast-math adds a constructor that makes the thread flush subnormal numbers. This
   one runs before it, so that the kernels see its effect and no other library's, and the caller
   can undo it. */
static fenv_t environment;

__attribute__((constructor(101))) static void save_environment(void) {
    fegetenv(&environment);
    fesetenv(FE_DFL_ENV);
}

void restore_environment(void) { fesetenv(&environment); }

/* This and floor_divide end in a select that clang would merge into vpternlog; see lanes.h. */
KERNEL(sinh) {
    for (i64 i = 0; i < n; i += LANES)
        CALL(store, WIDE)(y + i, CALL(sinh, WIDE)(CALL(load, WIDE)(x + i)));
}

static GG_OUTLINED void divide_pairs(const f32 *a, const f32 *b, f32 *quotients, i64 n) {
    for (i64 i = 0; i < n; i += 2)
        gg_store_f32x2(quotients + i,
                       gg_floor_divide_f32x2(gg_load_f32x2(a + i), gg_load_f32x2(b + i)));
}

KERNEL(floor_divide) {
    f32 operands[8], quotients[4] = {0};
    for (int i = 0; i < 8; i++)
        operands[i] = (f32)x[i];
    divide_pairs(operands, operands + 4, quotients, n / 2);
    for (int i = 0; i < 4; i++)
        y[i] = quotients[i];
}

/* Row i of y, which has 8 elements, gets the first i + 1 elements of x + 1. */
KERNEL(masked_tails) {
    for (i64 row = 0; row < n; row++)
        for (i64 i = 0; i <= row; i += LANES) {
            i64 count = gg_least(LANES, row + 1 - i);
            CALL(store_n, WIDE)(y + 8 * row + i, CALL(load_n, WIDE)(x + i, count) + 1, count);
        }
}

/* Predictive commoning would keep the second pair in a register; see base.h. */
KERNEL(overlapping_stores) {
    typedef f64 pair __attribute__((vector_size(16), aligned(8), may_alias));
    for (i64 i = 0; i < n - 3; i++) {
        *(pair *)(y + i) += *(const pair *)(x + i);
        *(pair *)(y + i + 2) += *(const pair *)(x + i);
    }
}

KERNEL(complex_product) {
    y[0] = x[0] * x[2] - x[1] * x[3];
    y[1] = x[0] * x[3] + x[1] * x[2];
}

KERNEL(rounding) {
    y[0] = x[0] * x[1] - 1;
    y[1] = (x[0] + 0x1p60) - 0x1p60;
    y[2] = x[2] / 10;
    y[3] = x[2] * 0.1;
}

KERNEL(special_values) {
    y[0] = x[0] != x[0];
    y[1] = x[1] - x[1] == 0;
    y[2] = x[2] + 0.0;
}

KERNEL(subnormals) {
    volatile f64 subnormal = x[0] * 0x1p-60;
    y[0] = subnormal * 0x1p60;
}

KERNEL(integer_overflow) {
    i32 largest = (i32)x[0];
    y[0] = largest + 1 < largest;
}
