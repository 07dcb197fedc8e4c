/* Template for f32 and f64: signs, classes, rounding and arithmetic. */

#include "coefficients.h"

#if GG_LANES == 1
GG_INLINE V FN(abs)(V x) { return LIBM(fabs)(x); }
GG_INLINE V FN(copysign)(V x, V sign) { return LIBM(copysign)(x, sign); }
GG_INLINE M FN(signbit)(V x) { return (SI)TO_BITS(x) < 0; }
#else
GG_INLINE V FN(abs)(V x) { return (V)((U)x & ~SIGN_BIT); }
GG_INLINE V FN(copysign)(V x, V sign) { return (V)(((U)x & ~SIGN_BIT) | ((U)sign & SIGN_BIT)); }
GG_INLINE M FN(signbit)(V x) { return (M)x < 0; }
#endif

GG_INLINE M FN(isnan)(V x) { return x != x; }
GG_INLINE M FN(isinf)(V x) { return FN(abs)(x) == (S)GG_INF; }
GG_INLINE M FN(isfinite)(V x) { return FN(abs)(x) < (S)GG_INF; }

/* The sign of -0.0 is 0.0, as in NumPy. */
GG_INLINE V FN(sign)(V x) { return SELECT(x < 0, K(-1), SELECT(x > 0, K(1), FN(abs)(x))); }

GG_INLINE V FN(fma)(V a, V b, V c) {
#if !GG_HAS_FMA
    return a * b + c;
#elif GG_CLANG_HAS(__builtin_elementwise_fma)
    return __builtin_elementwise_fma(a, b, c);
#elif ON_X86 && BYTES == 64
    return AVX512(vfmadd, a, b, c, -1);
#elif ON_X86
    return X86(vfmadd)(a, b, c);
#elif ON_NEON
    __asm__(NEON("fmla") ", " NEON_REGISTER(2) : "+w"(c) : "w"(a), "w"(b));
    return c;
#elif GG_LANES == 1
    return LIBM(fma)(a, b, c);
#else
    GG_UNROLL
    for (int lane = 0; lane < GG_LANES; lane++)
        c[lane] = LIBM(fma)(a[lane], b[lane], c[lane]);
    return c;
#endif
}

GG_INLINE V FN(axpy)(S a, V x, V y) { return FMA(K(a), x, y); }
GG_INLINE M FN(iszero)(V x) { return x == 0; }
GG_INLINE int FN(has_nan)(V x) { return FN(any)(x != x); }

GG_INLINE V FN(sqrt)(V x) {
#if GG_CLANG_HAS(__builtin_elementwise_sqrt)
    return __builtin_elementwise_sqrt(x);
#elif ON_X86 && BYTES == 64 && defined(__clang__)
    return GG_JOIN(__builtin_ia32_sqrt, X86_TYPE, 512, )(x, 4);
#elif ON_X86 && BYTES == 64
    return AVX512(sqrt, x, x, -1);
#elif ON_X86
    return X86(sqrt)(x);
#elif ON_NEON
    __asm__(NEON("fsqrt") : "=w"(x) : "w"(x));
    return x;
#else
    RETURN_LANEWISE(LIBM(sqrt)(LANE(x)));
#endif
}

#if defined(__SSE2__) && !defined(__SSE4_1__)

/* SSE2 has no rounding instruction, but adding INTEGRAL pushes the fraction out. */
GG_INLINE V FN(rint)(V x) {
    V a = FN(abs)(x);
    return SELECT(a < INTEGRAL, FN(copysign)((a + INTEGRAL) - INTEGRAL, x), x);
}

GG_INLINE V FN(floor)(V x) {
    V nearest = FN(rint)(x);
    return nearest - SELECT(nearest > x, K(1), K(0));
}

GG_INLINE V FN(ceil)(V x) { return -FN(floor)(-x); }
GG_INLINE V FN(trunc)(V x) { return FN(copysign)(FN(floor)(FN(abs)(x)), x); }

#else

/* The mode is x86's: 8 (raise no flag) plus the direction. */
#if ON_X86 && BYTES == 64
#define RETURN_ROUNDED(name, mode, neon)                                                           \
    return GG_JOIN(__builtin_ia32_rndscale, X86_TYPE, _mask, )(x, mode, x, -1, 4)
#elif ON_X86
#define RETURN_ROUNDED(name, mode, neon) return X86(round)(x, mode)
#elif ON_NEON
#define RETURN_ROUNDED(name, mode, neon) __asm__(NEON(neon) : "=w"(x) : "w"(x)); return x
#else
#define RETURN_ROUNDED(name, mode, neon) RETURN_LANEWISE(LIBM(name)(LANE(x)))
#endif
GG_INLINE V FN(rint)(V x) { RETURN_ROUNDED(rint, 8, "frintn"); }
GG_INLINE V FN(floor)(V x) { RETURN_ROUNDED(floor, 9, "frintm"); }
GG_INLINE V FN(ceil)(V x) { RETURN_ROUNDED(ceil, 10, "frintp"); }
GG_INLINE V FN(trunc)(V x) { RETURN_ROUNDED(trunc, 11, "frintz"); }
#undef RETURN_ROUNDED

#endif

GG_INLINE V FN(div_no_nan)(V a, V b) { return SELECT(b == 0, K(0), a / b); }

/* a b + c, where the two nearly cancel. Even with no FMA, a b is not rounded first. */
GG_INLINE V HELPER(residue)(V a, V b, V c) {
#if GG_HAS_FMA
    return FMA(a, b, c);
#else
    const SU leading = ~(SU)0 << BY_WIDTH(12, 27);
    V a1 = FROM_BITS(TO_BITS(a) & leading), a2 = a - a1;
    V b1 = FROM_BITS(TO_BITS(b) & leading), b2 = b - b1;
    return a1 * b1 + c + a1 * b2 + a2 * b1 + a2 * b2;
#endif
}

GG_STATIC V HELPER(libm_fmod)(V a, V b) { RETURN_LANEWISE(LIBM(fmod)(LANE(a), LANE(b))); }

/* The rest is exact if the quotient is short and was not rounded past a whole number. */
GG_STATIC V FN(fmod)(V a, V b) {
    const S longest = GG_HAS_FMA ? INTEGRAL : BY_WIDTH(0x1p11f, 0x1p25);
    V top = FN(abs)(a), bottom = FN(abs)(b), count = FN(trunc)(top / bottom);
    V rest = HELPER(residue)(-count, bottom, top);
    if (GG_UNLIKELY(FN(any)(((count < longest) & (rest >= 0) & (rest < bottom)) == 0)))
        return HELPER(libm_fmod)(a, b);
    return FN(copysign)(rest, a);
}

/* Scaling by a power of two keeps the squares in range, and is exact. */
GG_INLINE V FN(hypot)(V x, V y) {
    const S edge = BY_WIDTH(0x1p45f, 0x1p300), up = edge * edge, down = 1 / up;
    V a = FN(abs)(x), b = FN(abs)(y), most = HELPER(larger)(a, b), least = HELPER(smaller)(b, a);
    V scale = SELECT(most > edge, K(down), SELECT(most < 1 / edge, K(up), K(1)));
    most *= scale, least *= scale;
    V length = FN(sqrt)(FMA(most, most, least * least)) * FROM_BITS(2 * ONE_BITS - TO_BITS(scale));
    return SELECT(FN(isinf)(x) | FN(isinf)(y), K(GG_INF), length);
}

/* Whether fmod's result, which has the dividend's sign, is on the wrong side of 0 for b. */
GG_INLINE M HELPER(opposed)(V rest, V b) { return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)); }

GG_STATIC V FN(remainder)(V a, V b) {
    V rest = FN(fmod)(a, b);
    return FN(copysign)(SELECT(HELPER(opposed)(rest, b), rest + b, rest), b);
}

/* floor(a / b) can be 1 too large, as for 1 // 0.1, so the exact remainder goes first. */
GG_STATIC V FN(floor_divide)(V a, V b) {
    V rest = FN(fmod)(a, b);
    V quotient = (a - rest) / b - SELECT(HELPER(opposed)(rest, b), K(1), K(0));
    V whole = FN(floor)(quotient);
    whole = SELECT(quotient - whole > (S)0.5, whole + 1, whole);
    return SELECT(b == 0, a / b, FN(copysign)(whole, a / b));
}

/* Horner's rule in x^2 over pairs of terms: one more instruction, and half the latency. */
GG_INLINE V HELPER(polynomial)(V x, GG_IN_TABLE S *c, int count) {
    int top = (count - 1) & ~1;
    V square = x * x, sum = K(c[count - 1]);
    if (count % 2 == 0)
        sum = FMA(sum, x, K(c[top]));
    GG_UNROLL
    for (int i = top - 2; i >= 0; i -= 2)
        sum = FMA(sum, square, FMA(K(c[i + 1]), x, K(c[i])));
    return sum;
}
