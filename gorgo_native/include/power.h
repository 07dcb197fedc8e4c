/* Template for f32 and f64: x^y = exp(y log(x)).

   exp magnifies the error of its argument by up to 745, so the logarithm and its product with y are
   each carried as a sum of two numbers. For a moderate y the error before the last rounding is then
   under half an ulp, so a power that the type can hold, such as 10^3, is exact. */

/* log(x) = the result + *low, for a finite x > 0. */
GG_INLINE V HELPER(long_log)(V x, V *low) {
    const S twelfth = 1. / 12, twelfth_low = BY_WIDTH(-2.483527e-9, 4.625929269271485e-18);
    V k, f = HELPER(log_split)(x, &k);
    /* log(1 + f) = u + u^3 / 12 + u^5 P(u^2), where u = f / (1 + f / 2). */
    V g = f * (S)0.5, inverse = 1 / (1 + g), u = f * inverse;
    V u_low = HELPER(residue)(-u, g, f - u) * inverse;
    V z = u * u, cube = z * u;
    V cube_low = FMA(HELPER(residue)(u, u, -z), u, HELPER(residue)(z, u, -cube));
    V lead = FMA(cube, K(twelfth), u), sum = FMA(k, K(LN2_HIGH), lead);
    V rest = HELPER(residue)(cube, K(twelfth), u - lead) + (FMA(k, K(LN2_HIGH), -sum) + lead);
    rest = FMA(u_low, FMA(z, FMA(z, K(0.0625), K(0.25)), K(1)), FMA(k, K(LN2_LOW), rest));
    rest = FMA(cube_low, K(twelfth), rest);
    rest = FMA(cube, FMA(z, POLYNOMIAL(long_log_p, z), K(twelfth_low)), rest);
    V high = sum + rest;
    *low = (sum - high) + rest;
    return high;
}

/* exp(t + low). Where exp(t) is out of range, `low` may be anything. */
GG_INLINE V HELPER(long_exp)(V t, V low) {
    low = SELECT(t < EXP_HIGHEST, low, K(0));
    t = HELPER(smaller)(K(EXP_HIGHEST), t);
    V rounded = HELPER(exp_round)(t), n = rounded - ROUNDER;
    V lead = FMA(n, K(-LN2_HIGH), t), tail = FMA(n, K(-LN2_LOW), low), r = lead + tail;
    V sum = 1 + r, lost = ((1 - sum) + lead) + tail;
    return HELPER(scale)(sum + FMA(r * r, POLYNOMIAL(exp_p, r), lost), rounded, t, EXP_LOWEST);
}

/* x^y for finite x and y, given `size`, which is |x|^y. */
GG_INLINE V HELPER(pow_signed)(V x, V y, V size) {
    V halved = y * (S)0.5;
    V whole = SELECT(FN(rint)(halved) == halved, size, FN(copysign)(size, x));
    return SELECT(FN(rint)(y) == y, whole, SELECT((x < 0) & FN(isfinite)(x), K(GG_NAN), size));
}

/* x^y by C's rules for signs, zeros, infinities and NaN, given `size`, which is |x|^y elsewhere. */
GG_STATIC V HELPER(pow_edges)(V x, V y, V size) {
    V a = FN(abs)(x);
    V limit = SELECT(a == 1, a, SELECT((a > 1) ^ (y > 0), K(0), K(GG_INF)));
    size = SELECT((a == 0) | FN(isinf)(x) | FN(isinf)(y), limit, size);
    V result = SELECT((x != x) | (y != y), x + y, HELPER(pow_signed)(x, y, size));
    return SELECT((y == 0) | (x == 1), K(1), result);
}

/* It is inlined so that a loop over the exponent takes the logarithm only once. */
GG_INLINE V FN(pow)(V x, V y) {
    V low, high = HELPER(long_log)(FN(abs)(x), &low), t = y * high;
    V result = HELPER(long_exp)(t, FMA(y, low, HELPER(residue)(y, high, -t)));
    /* t is NaN if x is 0 or not finite. */
    if (GG_UNLIKELY(FN(any)(FN(isfinite)(t) == 0)))
        return HELPER(pow_edges)(x, y, result);
    if (FN(any)(x < 0))
        return HELPER(pow_signed)(x, y, result);
    return result;
}
