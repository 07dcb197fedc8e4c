/* Template for f32 and f64: exp and the functions built on it.

   Each writes x = n log(2) + r with |r| <= log(2) / 2, so that exp(x) = 2^n (1 + expm1(r)). */

GG_INLINE V HELPER(exp_round)(V x) { return FMA(x, K(GG_LOG2E), K(ROUNDER)); }

GG_INLINE V HELPER(exp_reduce)(V x, V rounded) {
    V n = rounded - ROUNDER;
    return FMA(n, K(-LN2_LOW), FMA(n, K(-LN2_HIGH), x));
}

GG_INLINE V HELPER(exp_kernel)(V r) { return FMA(r * r, POLYNOMIAL(exp_p, r), r) + 1; }
GG_INLINE V HELPER(expm1_kernel)(V r) { return FMA(r * r, POLYNOMIAL(expm1_p, r), r); }

/* 2^(n + offset), which must be a normal number. */
GG_INLINE V HELPER(power_of_two)(V rounded, int offset) {
    return FROM_BITS((TO_BITS(rounded) - (SU)(EXPONENT_BIAS - offset)) << MANTISSA_BITS);
}

/* y 2^n with one rounding, or 0 where x < lowest. Those lanes are left out of the arithmetic,
   because a product that underflows takes a slow path on many processors. */
GG_INLINE V HELPER(scale)(V y, V rounded, V x, S lowest) {
#if ON_AVX512
    /* 21 is "not less than", which keeps a NaN. */
    return AVX512(scalef, y, rounded - ROUNDER, K(0), AVX512(cmp, x, K(lowest), 21, -1));
#else
    /* 2^n may be out of range, but its two halves are not. */
    U both = TO_BITS(SELECT(x < lowest, K(0), rounded)), part = both >> 1;
    y = SELECT(x < lowest, K(0), y);
    return y * FROM_BITS(part << MANTISSA_BITS) * FROM_BITS((both - part) << MANTISSA_BITS);
#endif
}

/* exp(x) for x where it is a normal number. */
GG_INLINE V HELPER(exp_normal)(V x) {
    V rounded = HELPER(exp_round)(x), y = HELPER(exp_kernel)(HELPER(exp_reduce)(x, rounded));
    return y * HELPER(power_of_two)(rounded, 0);
}

/* exp(x) for x <= EXP_HIGHEST. */
GG_INLINE V HELPER(exp_bounded)(V x) {
    V rounded = HELPER(exp_round)(x), y = HELPER(exp_kernel)(HELPER(exp_reduce)(x, rounded));
#if GG_LANES == 1
    if (GG_LIKELY(FN(abs)(x) < BY_WIDTH(87, 708)))
        return y * HELPER(power_of_two)(rounded, 0);
#endif
    return HELPER(scale)(y, rounded, x, EXP_LOWEST);
}

GG_INLINE V FN(exp)(V x) { return HELPER(exp_bounded)(HELPER(smaller)(K(EXP_HIGHEST), x)); }

GG_INLINE V FN(exp2)(V x) {
    x = HELPER(smaller)(K(EXPONENT_BIAS + 1), x);
    V rounded = x + ROUNDER, r = (x - (rounded - ROUNDER)) * (S)GG_LN2;
    return HELPER(scale)(HELPER(exp_kernel)(r), rounded, x, -EXPONENT_BIAS - MANTISSA_BITS);
}

GG_INLINE V FN(expm1)(V x) {
    V clamped = HELPER(larger)(K(-40), HELPER(smaller)(K(EXP_HIGHEST), x));
    V rounded = HELPER(exp_round)(clamped);
    V y = HELPER(expm1_kernel)(HELPER(exp_reduce)(clamped, rounded));
    V halved = HELPER(power_of_two)(rounded, -1); /* 2^n overflows before the result does */
    y = FMA(halved, y, halved - (S)0.5);
    return SELECT(FN(abs)(x) < (S)0x1p-60, x, y + y);
}

/* exp(x) - 1 - x. Where n is 0, it is the polynomial's part alone, so nothing cancels near 0. */
GG_INLINE V FN(expm1mx)(V x) {
    V clamped = HELPER(larger)(K(-40), HELPER(smaller)(K(EXP_HIGHEST), x));
    V rounded = HELPER(exp_round)(clamped), r = HELPER(exp_reduce)(clamped, rounded);
    V halved = HELPER(power_of_two)(rounded, -1), linear = HELPER(smaller)(K(EXP_HIGHEST), x);
    V y = FMA(halved, r, FMA(linear, K(-0.5), halved - (S)0.5));
    y = FMA(halved, r * r * POLYNOMIAL(expm1_p, r), y);
    return y + y;
}

/* tanh(a) = e / (e + 2) with e = expm1(2 a). It rounds to 1 before a reaches 20. */
GG_INLINE V FN(tanh)(V x) {
    V twice = HELPER(smaller)(K(40), FN(abs)(x + x));
    V rounded = HELPER(exp_round)(twice), power = HELPER(power_of_two)(rounded, 0);
    V e = FMA(power, HELPER(expm1_kernel)(HELPER(exp_reduce)(twice, rounded)), power - 1);
    return FN(copysign)(e / (e + 2), x);
}

GG_INLINE V FN(sigmoid)(V x) {
    V e = HELPER(exp_bounded)(-FN(abs)(x));
    /* The numerator is e for negative x and 1 otherwise; a scalar select would mispredict. */
    V numerator = GG_LANES == 1 ? HELPER(larger)(FN(copysign)(K(1), x), e) : SELECT(x < 0, e, K(1));
    return numerator / (1 + e);
}

/* 1 / cosh(x)^2 = 4 e / (1 + e)^2 with e = exp(-2 |x|). */
GG_INLINE V FN(sech_squared)(V x) {
    V e = HELPER(exp_bounded)(-FN(abs)(x + x));
    return e / FMA(e, FMA(e, K(0.25), K(0.5)), K(0.25));
}

/* exp(-rate a^2), as a factor that `scale` finishes, for rate 1, 1/2 or -1 and a below 40.
   a^2 is never rounded, since exp would magnify that error a^2 times. */
GG_INLINE V HELPER(gaussian)(V a, S rate, V *rounded) {
    V b = a * -rate;
    *rounded = HELPER(exp_round)(a * b);
    V n = *rounded - ROUNDER;
#if GG_HAS_FMA
    V r = FMA(n, K(-LN2_LOW), FMA(a, b, n * (S)-LN2_HIGH));
#else
    V high = FROM_BITS(TO_BITS(a) & ~(SU)0 << BY_WIDTH(12, 27)); /* its square is exact */
    V small = (a - high) * (a + high) * rate + n * (S)LN2_LOW;
    V r = (high * high * -rate - n * (S)LN2_HIGH) - small;
#endif
    return HELPER(exp_kernel)(r);
}
