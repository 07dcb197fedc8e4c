/* Template for c64 and c128 in one lane: the arithmetic. It uses no operator on complex
   numbers but + and -, so that it serves GPUs too. */

#define R BY_WIDTH(f32, f64)
#define RE GG_REAL
#define IM GG_IMAG
#define PRODUCT HELPER(product)

GG_INLINE V FN(make)(R re, R im) {
    V z;
    RE(z) = re;
    IM(z) = im;
    return z;
}

GG_INLINE R FN(real)(V z) { return RE(z); }
GG_INLINE R FN(imag)(V z) { return IM(z); }
GG_INLINE R FN(abs)(V z) { return LIBM(hypot)(RE(z), IM(z)); }
GG_INLINE R FN(angle)(V z) { return LIBM(atan2)(IM(z), RE(z)); }
GG_INLINE V FN(conj)(V z) { return FN(make)(RE(z), -IM(z)); }
GG_INLINE V FN(rint)(V z) { return FN(make)(LIBM(rint)(RE(z)), LIBM(rint)(IM(z))); }

GG_INLINE M HELPER(infinite)(R part) { return LIBM(fabs)(part) == GG_INF; }
GG_INLINE M FN(iszero)(V z) { return RE(z) == 0 && IM(z) == 0; }
GG_INLINE M FN(isnan)(V z) { return RE(z) != RE(z) || IM(z) != IM(z); }
GG_INLINE M FN(isinf)(V z) { return HELPER(infinite)(RE(z)) || HELPER(infinite)(IM(z)); }
GG_INLINE M FN(isfinite)(V z) { return !FN(isnan)(z) && !FN(isinf)(z); }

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
    return FN(make)(PRODUCT(RE(a), RE(b)) - PRODUCT(IM(a), IM(b)),
                    PRODUCT(RE(a), IM(b)) + PRODUCT(IM(a), RE(b)));
}

GG_INLINE V FN(fma)(V a, V b, V c) { return FN(mul)(a, b) + c; }
GG_INLINE V FN(axpy)(S a, V x, V y) { return FN(fma)(a, x, y); }
GG_INLINE int FN(has_nan)(V z) { return FN(isnan)(z); }

/* Smith's method: dividing through by b's larger part keeps |b|^2 from overflowing. */
GG_STATIC V FN(div)(V a, V b) {
    if (FN(iszero)(b))
        return FN(make)(RE(a) / (R)0, IM(a) / (R)0);
    if (LIBM(fabs)(RE(b)) >= LIBM(fabs)(IM(b))) {
        R ratio = IM(b) / RE(b), scale = 1 / (RE(b) + IM(b) * ratio);
        return FN(make)((RE(a) + PRODUCT(IM(a), ratio)) * scale,
                        (IM(a) - PRODUCT(RE(a), ratio)) * scale);
    }
    R ratio = RE(b) / IM(b), scale = 1 / (IM(b) + RE(b) * ratio);
    return FN(make)((PRODUCT(RE(a), ratio) + IM(a)) * scale, (PRODUCT(IM(a), ratio) - RE(a)) * scale);
}

GG_INLINE V FN(div_no_nan)(V a, V b) { return FN(iszero)(b) ? FN(make)(0, 0) : FN(div)(a, b); }

/* z / |z|. One infinite part gives the direction of its axis; two give none. */
GG_STATIC V FN(sign)(V z) {
    R size = FN(abs)(z);
    if (size == 0)
        return FN(make)(0, 0);
    if (!HELPER(infinite)(size))
        return FN(make)(RE(z) / size, IM(z) / size);
    if (!HELPER(infinite)(RE(z)))
        return FN(make)(0, LIBM(copysign)((R)1, IM(z)));
    if (!HELPER(infinite)(IM(z)))
        return FN(make)(LIBM(copysign)((R)1, RE(z)), 0);
    return FN(make)(GG_NAN, GG_NAN);
}

#undef R
#undef RE
#undef IM
#undef PRODUCT
