/* Template for c64 and c128, which have one lane. Branch cuts and infinities follow C99's libm. */

#define R BY_WIDTH(f32, f64)
#define RE __real__
#define IM __imag__
#define PRODUCT HELPER(product)

GG_INLINE V FN(make)(R re, R im) {
    V z;
    RE z = re;
    IM z = im;
    return z;
}

GG_INLINE R FN(real)(V z) { return RE z; }
GG_INLINE R FN(imag)(V z) { return IM z; }
GG_INLINE R FN(abs)(V z) { return LIBM(hypot)(RE z, IM z); }
GG_INLINE R FN(angle)(V z) { return LIBM(atan2)(IM z, RE z); }
GG_INLINE V FN(conj)(V z) { return FN(make)(RE z, -IM z); }
GG_INLINE V FN(rint)(V z) { return FN(make)(LIBM(rint)(RE z), LIBM(rint)(IM z)); }

GG_INLINE M FN(isnan)(V z) { return __builtin_isnan(RE z) || __builtin_isnan(IM z); }
GG_INLINE M FN(isinf)(V z) { return __builtin_isinf(RE z) || __builtin_isinf(IM z); }
GG_INLINE M FN(isfinite)(V z) { return __builtin_isfinite(RE z) && __builtin_isfinite(IM z); }

/* A product that is rounded before it is used. GCC 12's vectoriser fuses a sum and a difference of
   products into one instruction, even under -ffp-contract=off, unless it cannot see the product. */
GG_INLINE R HELPER(product)(R a, R b) {
    R product = a * b;
#if !defined(__clang__) && defined(__FMA__)
    __asm__("" : "+x"(product));
#elif !defined(__clang__) && defined(__aarch64__)
    __asm__("" : "+w"(product));
#endif
    return product;
}

/* C's own product calls a library routine to rescue infinities; NumPy's does not. */
GG_INLINE V FN(mul)(V a, V b) {
    return FN(make)(PRODUCT(RE a, RE b) - PRODUCT(IM a, IM b),
                    PRODUCT(RE a, IM b) + PRODUCT(IM a, RE b));
}

GG_INLINE V FN(fma)(V a, V b, V c) { return FN(mul)(a, b) + c; }

/* Smith's method: dividing through by b's larger part keeps |b|^2 from overflowing. */
GG_STATIC V FN(div)(V a, V b) {
    if (b == 0)
        return FN(make)(RE a / (R)0, IM a / (R)0);
    if (LIBM(fabs)(RE b) >= LIBM(fabs)(IM b)) {
        R ratio = IM b / RE b, scale = 1 / (RE b + IM b * ratio);
        return FN(make)((RE a + PRODUCT(IM a, ratio)) * scale,
                        (IM a - PRODUCT(RE a, ratio)) * scale);
    }
    R ratio = RE b / IM b, scale = 1 / (IM b + RE b * ratio);
    return FN(make)((PRODUCT(RE a, ratio) + IM a) * scale, (PRODUCT(IM a, ratio) - RE a) * scale);
}

GG_INLINE V FN(div_no_nan)(V a, V b) { return b == 0 ? 0 : FN(div)(a, b); }

/* z / |z|. One infinite part gives the direction of its axis; two give none. */
GG_STATIC V FN(sign)(V z) {
    R size = FN(abs)(z);
    if (size == 0)
        return 0;
    if (!__builtin_isinf(size))
        return FN(make)(RE z / size, IM z / size);
    if (!__builtin_isinf(RE z))
        return FN(make)(0, LIBM(copysign)(1, IM z));
    return __builtin_isinf(IM z) ? FN(make)(GG_NAN, GG_NAN) : FN(make)(LIBM(copysign)(1, RE z), 0);
}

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

GG_INLINE V HELPER(times)(V z, R factor) { return FN(make)(RE z * factor, IM z * factor); }

GG_INLINE V FN(exp2)(V z) { return FN(exp)(HELPER(times)(z, GG_LN2)); }
GG_INLINE V FN(log2)(V z) { return HELPER(times)(FN(log)(z), GG_LOG2E); }
GG_INLINE V FN(log10)(V z) { return HELPER(times)(FN(log)(z), GG_LOG10E); }

/* The real part is exp(x) cos(y) - 1, arranged so that a small z does not cancel. */
GG_STATIC V FN(expm1)(V z) {
    R half = LIBM(sin)(IM z / 2);
    return FN(make)(LIBM(expm1)(RE z) * LIBM(cos)(IM z) - 2 * half * half,
                    LIBM(exp)(RE z) * LIBM(sin)(IM z));
}

/* For a small z, |1 + z|^2 - 1 is expanded so that the 1 never absorbs it. */
GG_STATIC V FN(log1p)(V z) {
    V sum = FN(make)(1 + RE z, IM z);
    if (LIBM(fabs)(RE z) < (R)0.5 && LIBM(fabs)(IM z) < (R)0.5)
        return FN(make)(LIBM(log1p)(RE z * (2 + RE z) + IM z * IM z) / 2, FN(angle)(sum));
    return FN(log)(sum);
}

GG_STATIC V FN(sigmoid)(V z) {
    V e = FN(exp)(RE z < 0 ? z : -z);
    return FN(div)(RE z < 0 ? e : 1, 1 + e);
}

/* As in NumPy, small whole powers are products, so (1 + i)^2 is exactly 2i. */
GG_STATIC V FN(pow)(V a, V b) {
    if (b == 0)
        return 1;
    if (a == 0)
        return RE b > 0 ? 0 : FN(make)(GG_NAN, GG_NAN);
    if (!(IM b == 0 && LIBM(fabs)(RE b) < 100 && RE b == (int)RE b))
        return LIBM(cpow)(a, b);
    int rest = (int)LIBM(fabs)(RE b);
    for (; rest % 2 == 0; rest /= 2)
        a = FN(mul)(a, a);
    V product = a;
    while (rest /= 2) {
        a = FN(mul)(a, a);
        if (rest % 2)
            product = FN(mul)(product, a);
    }
    return RE b < 0 ? FN(div)(1, product) : product;
}

#undef R
#undef RE
#undef IM
#undef PRODUCT
