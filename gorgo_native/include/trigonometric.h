/* Template for f32 and f64: the circular functions and their inverses. */

/* -pi/2 as a sum. Without FMA the leading parts are short, so that their products with the count
   of quarter turns are exact. Angles from ANGLE_LIMIT up need more digits, and go to libm. */
#if GG_HAS_FMA && GG_BITS == 32
#define QUARTER_TURN -0x1.921fb6p+0, 0x1.777a5cp-25, 0x1.ee59dap-50
#define ANGLE_LIMIT 1e5f
#elif GG_HAS_FMA
#define QUARTER_TURN -0x1.921fb54442d18p+0, -0x1.1a62633145c07p-54, 0x1.f1976b7ed8fbcp-110
#define ANGLE_LIMIT 1e9
#elif GG_BITS == 32
#define QUARTER_TURN -0x1.922p+0, 0x1.2aeep-18, 0x1.e974p-35, -0x1.1a6264p-54
#define ANGLE_LIMIT 400.0f
#else
#define QUARTER_TURN -0x1.921fb544p+0, -0x1.0b4611a6p-34, -0x1.3198a2ep-69, -0x1.b839a252049c1p-104
#define ANGLE_LIMIT 1e6
#endif

/* What rounding pi/2 leaves out. */
#define RIGHT_ANGLE_LOW BY_WIDTH(-4.371139e-8f, 6.123233995736766e-17)

/* sin(a + shift pi/2) for 0 <= a < ANGLE_LIMIT. All but the last two lines are the same for any
   shift, so a kernel that needs both sin and cos of one angle pays for little more than one. */
GG_INLINE V HELPER(sine)(V a, SU shift) {
    const S parts[] = {QUARTER_TURN};
    const S rounder = (S)1.5 * INTEGRAL;
    V rounded = FMA(a, K(2 / GG_PI), K(rounder)), turns = rounded - rounder, r = a;
    GG_UNROLL
    for (size_t i = 0; i < sizeof parts / sizeof(S); i++)
        r = FMA(turns, K(parts[i]), r);
    V z = r * r;
    U sine = TO_BITS(FMA(r * z, POLYNOMIAL(sin_p, z), r));
    U cosine = TO_BITS(FMA(z, POLYNOMIAL(cos_p, z), K(1)));
    U quadrant = TO_BITS(rounded) + shift;
    return FROM_BITS(sine ^ ((sine ^ cosine) & -(quadrant & 1)) ^ (quadrant >> 1 << (GG_BITS - 1)));
}

GG_STATIC V HELPER(libm_sin)(V x) { RETURN_LANEWISE(LIBM(sin)(LANE(x))); }
GG_STATIC V HELPER(libm_cos)(V x) { RETURN_LANEWISE(LIBM(cos)(LANE(x))); }
GG_STATIC V HELPER(libm_tan)(V x) { RETURN_LANEWISE(LIBM(tan)(LANE(x))); }

GG_INLINE V FN(sin)(V x) {
    V a = FN(abs)(x), y = FROM_BITS(TO_BITS(HELPER(sine)(a, 0)) ^ (TO_BITS(x) & SIGN_BIT));
    if (GG_UNLIKELY(FN(any)(a >= ANGLE_LIMIT)))
        y = SELECT(a >= ANGLE_LIMIT, HELPER(libm_sin)(x), y);
    return y;
}

GG_INLINE V FN(cos)(V x) {
    V a = FN(abs)(x), y = HELPER(sine)(a, 1);
    if (GG_UNLIKELY(FN(any)(a >= ANGLE_LIMIT)))
        y = SELECT(a >= ANGLE_LIMIT, HELPER(libm_cos)(x), y);
    return y;
}

/* As `sine`, but tan magnifies errors, so what the reduction loses to rounding is kept. In odd
   quadrants the result is -1 / tan(r), where a step of Newton's method takes in what tan(r) lost. */
GG_STATIC V FN(tan)(V x) {
    const S parts[] = {QUARTER_TURN};
    const S rounder = (S)1.5 * INTEGRAL;
    V a = FN(abs)(x), rounded = FMA(a, K(2 / GG_PI), K(rounder)), turns = rounded - rounder;
    V r = FMA(turns, K(parts[0]), a), lost = K(0);
    GG_UNROLL
    for (size_t i = 1; i < sizeof parts / sizeof(S); i++) {
        V step = turns * parts[i], next = r + step;
        lost += ((r - next) + step) + FMA(turns, K(parts[i]), -step);
        r = next;
    }
    V z = r * r;
    V tail = FMA(r * z, POLYNOMIAL(tan_p, z), FMA(lost, z, lost)), t = r + tail, q = -1 / t;
    U even = TO_BITS(t);
    U odd = TO_BITS(FMA(q, FMA(q, (r - t) + tail, HELPER(residue)(q, t, K(1))), q));
    V y = FROM_BITS(even ^ ((even ^ odd) & -(TO_BITS(rounded) & 1)) ^ (TO_BITS(x) & SIGN_BIT));
    if (GG_UNLIKELY(FN(any)(a >= ANGLE_LIMIT)))
        y = SELECT(a >= ANGLE_LIMIT, HELPER(libm_tan)(x), y);
    return y;
}

/* turns pi/2 + atan(r), for |r| <= 1 and 0, 1 or 2 turns. */
GG_INLINE V HELPER(arctangent)(V r, V turns) {
    V z = r * r, tail = FMA(r * z, POLYNOMIAL(atan_p, z), turns * RIGHT_ANGLE_LOW);
    return FMA(turns, K(GG_PI / 2), r + tail);
}

GG_INLINE V FN(atan)(V x) {
    V a = FN(abs)(x);
    return FN(copysign)(HELPER(arctangent)(SELECT(a > 1, -1 / a, a), SELECT(a > 1, K(1), K(0))), x);
}

GG_STATIC V FN(atan2)(V y, V x) {
    V a = FN(abs)(y), b = FN(abs)(x), r = SELECT(a > b, -b, a) / SELECT(a > b, a, b);
    r = SELECT(a == b, SELECT(a == 0, K(0), K(1)), r); /* two zeros, or two infinities */
    V turns = SELECT(a > b, K(1), 1 - FN(copysign)(K(1), x));
    r = FROM_BITS(TO_BITS(r) ^ (TO_BITS(x) & SIGN_BIT));
    return FN(copysign)(HELPER(arctangent)(r, turns), y);
}

/* Returns s, and sets *tail to asin(s) - s. Up to 1/2, s is a; above, asin(a) = pi/2 - 2 asin(s). */
GG_INLINE V HELPER(arcsine)(V a, V *tail) {
    V z = SELECT(a > (S)0.5, FMA(a, K(-0.5), K(0.5)), a * a);
    V s = SELECT(a > (S)0.5, FN(sqrt)(z), a);
    *tail = s * z * POLYNOMIAL(asin_p, z);
    return s;
}

GG_INLINE V FN(asin)(V x) {
    V a = FN(abs)(x), tail, s = HELPER(arcsine)(a, &tail);
    V far = FMA(s, K(-2), K(GG_PI / 2)) + FMA(tail, K(-2), K(RIGHT_ANGLE_LOW));
    return FN(copysign)(SELECT(a > (S)0.5, far, s + tail), x);
}

GG_INLINE V FN(acos)(V x) {
    V a = FN(abs)(x), tail, s = HELPER(arcsine)(a, &tail), sign = FN(copysign)(K(1), x);
    V turns = SELECT(a > (S)0.5, 1 - sign, K(1)), factor = SELECT(a > (S)0.5, sign + sign, -sign);
    return FMA(turns, K(GG_PI / 2), FMA(factor, s, FMA(factor, tail, turns * RIGHT_ANGLE_LOW)));
}

#undef RIGHT_ANGLE_LOW
#undef QUARTER_TURN
#undef ANGLE_LIMIT
