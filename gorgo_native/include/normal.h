/* Template for f32 and f64: the error function and the normal distribution. */

#define ERFC_LIMIT BY_WIDTH(10.2f, 27.4) /* from here up the upper tail rounds to 0 */
#define NDTR_LIMIT BY_WIDTH(14.4f, 38.7)

GG_INLINE V FN(erf)(V x) {
    V a = HELPER(smaller)(K(BY_WIDTH(4, 6)), FN(abs)(x)); /* beyond that it rounds to 1 */
    V near = FMA(a, POLYNOMIAL(erf_near_p, a * a), a);
    V far = 1 - HELPER(exp_normal)(POLYNOMIAL(erf_far_p, a - 1));
    return FN(copysign)(SELECT(a > 1, far, near), x);
}

/* A tail is a Gaussian over a nearly straight line. Only the bend is fitted, and it is at most a
   fifth of the divisor, so its rounding errors count for a fifth. */
GG_INLINE V HELPER(erfc_divisor)(V a) {
    return FMA(a, K(1.5), FMA(a, POLYNOMIAL(erfc_p, a) / POLYNOMIAL(erfc_q, a), K(1)));
}

GG_INLINE V HELPER(ndtr_divisor)(V a) {
    return FMA(a, K(2), FMA(a, POLYNOMIAL(ndtr_p, a) / POLYNOMIAL(ndtr_q, a), K(2)));
}

GG_INLINE V FN(erfc)(V x) {
    V rounded, a = FN(abs)(x);
    V tail = HELPER(gaussian)(a, 1, &rounded) / HELPER(erfc_divisor)(a);
    tail = HELPER(scale)(tail, rounded, -a, -ERFC_LIMIT);
    return SELECT(x < 0, 2 - tail, tail);
}

/* exp(x^2) erfc(x). Left of 0 it is 2 exp(x^2) - erfcx(-x). */
GG_STATIC V FN(erfcx)(V x) {
    V a = FN(abs)(x), y = 1 / HELPER(erfc_divisor)(a);
    if (GG_UNLIKELY(FN(any)(a > ERFC_LIMIT))) {
        /* The asymptotic series. The first term left out is below 1e-17, or 1e-11 for f32. */
        V z = (S)-0.5 / a / a, lead = (S)0.5641895835477563 / a;
        V series = z * (1 + z * (3 + z * (15 + z * (105 + z * (945 + z * 10395)))));
        y = SELECT(a > ERFC_LIMIT, FMA(lead, series, lead), y);
    }
    V rounded, capped = HELPER(smaller)(K(BY_WIDTH(9.5, 27)), a); /* it has overflowed by then */
    V twice = 2 * HELPER(gaussian)(capped, -1, &rounded);
    return SELECT(x < 0, HELPER(scale)(twice, rounded, a, 0) - y, y);
}

GG_INLINE V FN(ndtr)(V x) {
    V rounded, a = FN(abs)(x);
    V tail = HELPER(gaussian)(a, 0.5, &rounded) / HELPER(ndtr_divisor)(a);
    tail = HELPER(scale)(tail, rounded, -a, -NDTR_LIMIT);
    return SELECT(x < 0, tail, 1 - tail);
}

GG_STATIC V FN(log_ndtr)(V x) {
    V a = FN(abs)(x), divisor = HELPER(ndtr_divisor)(a);
    if (GG_UNLIKELY(FN(any)(a > NDTR_LIMIT))) {
        /* Laplace's continued fraction, times sqrt(2 pi). The cap keeps the product finite. */
        V b = HELPER(smaller)(K(0x1p100), a), fraction = b + 1 / (b + 2 / (b + 3 / (b + 4 / b)));
        divisor = SELECT(a > NDTR_LIMIT, fraction * (S)2.5066282746310005, divisor);
    }
    return SELECT(x < 0, FMA(a * (S)-0.5, a, -FN(log)(divisor)), FN(log1p)(-FN(ndtr)(-a)));
}

#undef ERFC_LIMIT
#undef NDTR_LIMIT
