/* Template for f32 and f64: log and the functions built on it.

   Each writes x = 2^k (1 + f) with -1/4 <= f < 1/2, so that log(x) = k log(2) + log(1 + f). */

/* log(1 + f) - f. */
GG_INLINE V HELPER(log_tail)(V f) {
#if GG_BITS == 32
    return f * f * POLYNOMIAL(log_p, f);
#else
    /* A division saves 13 terms: log(1 + f) = 2 atanh(s), and 2 s = f - s f. */
    V s = f / (2 + f), z = s * s;
    return s * FMA(z, POLYNOMIAL(atanh_p, z), -f);
#endif
}

GG_INLINE V HELPER(log_combine)(V k, V f) { return FMA(k, K(GG_LN2), f + HELPER(log_tail)(f)); }

/* The bits of 2^k, for a positive normal x. */
GG_INLINE U HELPER(log_power)(V x) {
    return (TO_BITS(x) + ((SU)1 << (MANTISSA_BITS - 1))) & INF_BITS;
}

/* k, from the bits of 2^k. Before AVX-512, x86 cannot convert 64-bit integer vectors. */
GG_INLINE V HELPER(log_exponent)(U power) {
    return FROM_BITS(power >> MANTISSA_BITS | TO_BITS(K(INTEGRAL))) - (INTEGRAL + EXPONENT_BIAS);
}

/* Returns f and sets k. Where log(x) is not finite, k is log(x) or f is NaN. */
GG_INLINE V HELPER(log_split)(V x, V *k) {
#if ON_AVX512
    V m = AVX512(getmant, x, 15, x, -1); /* 15: in [3/4, 3/2), and NaN for negative x */
    *k = AVX512(getexp, x, x, -1) - AVX512(getexp, m, m, -1);
    return m - 1;
#else
    const S least = BY_WIDTH(0x1p-126f, 0x1p-1022);
    V offset = K(0);
    if (GG_UNLIKELY(FN(any)(((x >= least) & (x < (S)GG_INF)) == 0))) {
        M regular = (x > 0) & (x < (S)GG_INF);
        V limit = SELECT(x == 0, K(-GG_INF), SELECT(x < 0, K(GG_NAN), x));
        offset = SELECT(regular, SELECT(x < least, K(-MANTISSA_BITS), K(0)), limit);
        x = SELECT(regular, x * SELECT(x < least, K(INTEGRAL), K(1)), K(1));
    }
    U power = HELPER(log_power)(x);
    *k = HELPER(log_exponent)(power) + offset;
    return FROM_BITS(TO_BITS(x) - power + ONE_BITS) - 1;
#endif
}

GG_INLINE V FN(log)(V x) {
    V k, f = HELPER(log_split)(x, &k);
    return HELPER(log_combine)(k, f);
}

/* log(1 + f) (high + low) + rest, with the largest term last. */
GG_INLINE V HELPER(log_rebase)(V f, S high, S low, V rest) {
    return FMA(f, K(high), FMA(HELPER(log_tail)(f), K(high), FMA(f, K(low), rest)));
}

GG_INLINE V FN(log2)(V x) {
    V k, f = HELPER(log_split)(x, &k);
    return k + HELPER(log_rebase)(f, GG_LOG2E, BY_WIDTH(1.925963e-8, 2.0355273740931033e-17), K(0));
}

GG_INLINE V FN(log10)(V x) {
    /* log10(2) in two parts. Both are positive, so that an infinite k stays infinite. */
    const S high = BY_WIDTH(0x1.344p-2, 0x1.34413509f7p-2);
    const S low = BY_WIDTH(4.605038981195214e-06, 1.42050232272661e-13);
    V k, f = HELPER(log_split)(x, &k);
    V y = HELPER(log_rebase)(f, GG_LOG10E, BY_WIDTH(-1.010305e-8, 1.098319650216765e-17), k * low);
    return FMA(k, K(high), y);
}

/* k comes from the rounded sum 1 + x, but f from x itself, so the rounding does no harm. */
GG_INLINE V FN(log1p)(V x) {
    V sum = 1 + x;
    U power = HELPER(log_power)(sum);
    V inverse = FROM_BITS(2 * ONE_BITS - power);
    V y = HELPER(log_combine)(HELPER(log_exponent)(power), FMA(x, inverse, inverse - 1));
    M unusual = ((sum > 0) & (sum < (S)0x1p100)) == 0;
    if (GG_UNLIKELY(FN(any)(unusual)))
        y = SELECT(unusual, FN(log)(sum), y);
    return FN(copysign)(y, x);
}

/* log(1 + exp(-a)) for a >= 0. */
GG_INLINE V HELPER(log1p_exp)(V a) {
    V e = HELPER(exp_bounded)(-a);
    V halved = FMA(e, K(0.5), K(-0.5));
    M upper = e > (S)0.5;
    return HELPER(log_combine)(SELECT(upper, K(1), K(0)), SELECT(upper, halved, e));
}

GG_INLINE V FN(softplus)(V x) { return HELPER(larger)(K(0), x) + HELPER(log1p_exp)(FN(abs)(x)); }

/* log(1 - exp(x)). Whichever of exp(x) and 1 - exp(x) is the smaller keeps its digits. */
GG_STATIC V FN(log1mexp)(V x) {
    return SELECT(x > (S)-GG_LN2, FN(log)(0 - FN(expm1)(x)), FN(log1p)(-FN(exp)(x)));
}

GG_INLINE V FN(logaddexp)(V a, V b) {
    V gap = SELECT(a == b, K(0), FN(abs)(a - b)); /* equal infinities are 0 apart */
    return HELPER(larger)(a, b) + HELPER(log1p_exp)(gap);
}

GG_INLINE V FN(xlogy)(V x, V y) { return SELECT((x == 0) & (y == y), K(0), x * FN(log)(y)); }
