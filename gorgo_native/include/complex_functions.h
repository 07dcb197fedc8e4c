/* Template for c64 and c128 on processors. Branch cuts and infinities follow C99's libm. */

#define R BY_WIDTH(f32, f64)
#define RE GG_REAL
#define IM GG_IMAG

GG_INLINE V FN(sqrt)(V z) { return LIBM(csqrt)(z); }
GG_INLINE V FN(exp)(V z) { return LIBM(cexp)(z); }
GG_INLINE V FN(log)(V z) { return LIBM(clog)(z); }
GG_INLINE V FN(sin)(V z) { return LIBM(csin)(z); }
GG_INLINE V FN(cos)(V z) { return LIBM(ccos)(z); }
GG_INLINE V FN(tan)(V z) { return LIBM(ctan)(z); }
GG_INLINE V FN(asin)(V z) { return LIBM(casin)(z); }
GG_INLINE V FN(acos)(V z) { return LIBM(cacos)(z); }
GG_INLINE V FN(atan)(V z) { return LIBM(catan)(z); }
GG_INLINE V FN(sinh)(V z) { return LIBM(csinh)(z); }
GG_INLINE V FN(cosh)(V z) { return LIBM(ccosh)(z); }
GG_INLINE V FN(tanh)(V z) { return LIBM(ctanh)(z); }
GG_INLINE V FN(asinh)(V z) { return LIBM(casinh)(z); }
GG_INLINE V FN(acosh)(V z) { return LIBM(cacosh)(z); }
GG_INLINE V FN(atanh)(V z) { return LIBM(catanh)(z); }

GG_INLINE V HELPER(times)(V z, R factor) { return FN(make)(RE(z) * factor, IM(z) * factor); }

GG_INLINE V FN(exp2)(V z) { return FN(exp)(HELPER(times)(z, GG_LN2)); }
GG_INLINE V FN(log2)(V z) { return HELPER(times)(FN(log)(z), GG_LOG2E); }
GG_INLINE V FN(log10)(V z) { return HELPER(times)(FN(log)(z), GG_LOG10E); }

/* The real part is exp(x) cos(y) - 1, arranged so that a small z does not cancel. */
GG_STATIC V FN(expm1)(V z) {
    R half = LIBM(sin)(IM(z) / 2);
    return FN(make)(LIBM(expm1)(RE(z)) * LIBM(cos)(IM(z)) - 2 * half * half,
                    LIBM(exp)(RE(z)) * LIBM(sin)(IM(z)));
}

/* For a small z, |1 + z|^2 - 1 is expanded so that the 1 never absorbs it. */
GG_STATIC V FN(log1p)(V z) {
    V sum = FN(make)(1 + RE(z), IM(z));
    if (LIBM(fabs)(RE(z)) < (R)0.5 && LIBM(fabs)(IM(z)) < (R)0.5)
        return FN(make)(LIBM(log1p)(RE(z) * (2 + RE(z)) + IM(z) * IM(z)) / 2, FN(angle)(sum));
    return FN(log)(sum);
}

GG_STATIC V FN(sigmoid)(V z) {
    V e = FN(exp)(RE(z) < 0 ? z : -z);
    return FN(div)(RE(z) < 0 ? e : 1, 1 + e);
}

/* As in NumPy, small whole powers are products, so (1 + i)^2 is exactly 2i. */
GG_STATIC V FN(pow)(V a, V b) {
    if (b == 0)
        return 1;
    if (a == 0)
        return RE(b) > 0 ? 0 : FN(make)(GG_NAN, GG_NAN);
    if (!(IM(b) == 0 && LIBM(fabs)(RE(b)) < 100 && RE(b) == (int)RE(b)))
        return LIBM(cpow)(a, b);
    int rest = (int)LIBM(fabs)(RE(b));
    for (; rest % 2 == 0; rest /= 2)
        a = FN(mul)(a, a);
    V product = a;
    while (rest /= 2) {
        a = FN(mul)(a, a);
        if (rest % 2)
            product = FN(mul)(product, a);
    }
    return RE(b) < 0 ? FN(div)(1, product) : product;
}

#undef R
#undef RE
#undef IM
