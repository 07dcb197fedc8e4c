/* Template for f32 and f64: sinh, cosh and the inverse hyperbolic functions. */

/* (exp(a) + sign exp(-a)) / 2 for a >= 0. With a = n log(2) + r, the addition theorem gives it from
   cosh(r) and sinh(r), with no division and nothing to cancel near 0. */
GG_INLINE V HELPER(hyperbolic)(V a, S sign) {
    a = HELPER(smaller)(K(BY_WIDTH(89.5, 710.5)), a); /* the result has overflowed by then */
    V rounded = HELPER(exp_round)(a), r = HELPER(exp_reduce)(a, rounded), z = r * r;
    /* Both are half their due, since 2^(n - 1) overflows before the result does. */
    V up = HELPER(power_of_two)(rounded, -2);
    V negated = 2 * ROUNDER - HELPER(smaller)(K(ROUNDER + 40), rounded); /* -min(n, 40) */
    V down = sign * HELPER(power_of_two)(negated, -2);
    V even = up + down, odd = up - down, lost = (up - even) + down;
    V bend = FMA(odd * r, POLYNOMIAL(sinh_p, z), even * POLYNOMIAL(cosh_p, z));
    return 2 * (even + FMA(odd, r, FMA(z, bend, lost)));
}

GG_INLINE V FN(sinh)(V x) {
    V a = FN(abs)(x);
    return SELECT(a < (S)0x1p-60, x, FN(copysign)(HELPER(hyperbolic)(a, -1), x));
}

GG_INLINE V FN(cosh)(V x) { return HELPER(hyperbolic)(FN(abs)(x), 1); }

/* log(1 + a + b) for a >= b >= 0, with a below 2^100. It makes up for the rounding of a + b. */
GG_INLINE V HELPER(log1p_sum)(V a, V b) {
    V sum = a + b, lost = (a - sum) + b;
    U power = HELPER(log_power)(1 + sum);
    V inverse = FROM_BITS(2 * ONE_BITS - power), f = FMA(sum, inverse, inverse - 1);
    V tail = FMA(lost * inverse, 1 - f, HELPER(log_tail)(f));
    return FMA(HELPER(log_exponent)(power), K(GG_LN2), f + tail);
}

/* y, except where a is so large that asinh(a) and acosh(a) are both log(2 a). */
GG_INLINE V HELPER(or_log_of_twice)(V y, V a) {
    if (GG_UNLIKELY(FN(any)(a > (S)0x1p30))) {
        V k, f = HELPER(log_split)(a, &k);
        y = SELECT(a > (S)0x1p30, HELPER(log_combine)(k + 1, f), y);
    }
    return y;
}

GG_STATIC V FN(asinh)(V x) {
    V a = FN(abs)(x), y = HELPER(log1p_sum)(a, a * a / (1 + FN(sqrt)(FMA(a, a, K(1)))));
    return FN(copysign)(HELPER(or_log_of_twice)(y, a), x);
}

GG_STATIC V FN(acosh)(V x) {
    V t = SELECT(x < 1, K(GG_NAN), x - 1);
    return HELPER(or_log_of_twice)(HELPER(log1p_sum)(FN(sqrt)(FMA(t, t, t + t)), t), x);
}

/* (1 + a) / (1 - a) = 1 + 2 a + 2 a^2 / (1 - a). */
GG_STATIC V FN(atanh)(V x) {
    V a = FN(abs)(x), twice = a + a, rest = twice * a / (1 - a);
    V y = (S)0.5 * HELPER(log1p_sum)(HELPER(larger)(twice, rest), HELPER(smaller)(twice, rest));
    return FN(copysign)(SELECT(a < 1, y, SELECT(a == 1, K(GG_INF), K(GG_NAN))), x);
}
