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

/* Above 1, atan(a) = pi/2 - atan(1 / a). `lost` is what rounding pi/2 leaves out. */
GG_INLINE V FN(atan)(V x) {
    const S lost = BY_WIDTH(-4.371139e-8, 6.123233995736766e-17);
    V a = FN(abs)(x), r = SELECT(a > 1, -1 / a, a), z = r * r;
    V y = FMA(r * z, POLYNOMIAL(atan_p, z), SELECT(a > 1, K(lost), K(0)));
    return FN(copysign)(SELECT(a > 1, (S)(GG_PI / 2) + (r + y), r + y), x);
}

GG_STATIC V FN(tan)(V x) { RETURN_LANEWISE(LIBM(tan)(LANE(x))); }
GG_STATIC V FN(asin)(V x) { RETURN_LANEWISE(LIBM(asin)(LANE(x))); }
GG_STATIC V FN(acos)(V x) { RETURN_LANEWISE(LIBM(acos)(LANE(x))); }
GG_STATIC V FN(atan2)(V y, V x) { RETURN_LANEWISE(LIBM(atan2)(LANE(y), LANE(x))); }

#undef QUARTER_TURN
#undef ANGLE_LIMIT
