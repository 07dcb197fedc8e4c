/* Template for the integers: NumPy's arithmetic, which wraps and never traps. */

GG_INLINE V FN(fma)(V a, V b, V c) { return a * b + c; }

#if GG_KIND == 'i'

GG_INLINE V FN(abs)(V x) { return SELECT(x < 0, (V)-(U)x, x); }
GG_INLINE V FN(sign)(V x) { return SELECT(x < 0, K(-1), SELECT(x > 0, K(1), x)); }

/* The processor traps on x / 0 and on the least integer / -1, so 1 stands in for both. */
GG_INLINE V HELPER(safe_divisor)(V b) { return SELECT((b == 0) | (b == -1), K(1), b); }

GG_INLINE V FN(fmod)(V a, V b) { return a % HELPER(safe_divisor)(b); }

GG_INLINE V FN(remainder)(V a, V b) {
    V rest = FN(fmod)(a, b);
    return SELECT((rest != 0) & ((rest ^ b) < 0), (V)((U)rest + (U)b), rest);
}

GG_INLINE V FN(floor_divide)(V a, V b) {
    V divisor = HELPER(safe_divisor)(b);
    V quotient = a / divisor, rest = a - quotient * divisor;
    quotient = SELECT((rest != 0) & ((rest ^ b) < 0), (V)((U)quotient - 1), quotient);
    return SELECT(divisor == b, quotient, SELECT(b == 0, b, (V)-(U)a)); /* b is 0 or -1 */
}

#else

GG_INLINE V FN(abs)(V x) { return x; }
GG_INLINE V FN(sign)(V x) { return SELECT(x > 0, K(1), x); }
GG_INLINE V HELPER(safe_divisor)(V b) { return SELECT(b == 0, K(1), b); }
GG_INLINE V FN(fmod)(V a, V b) { return a % HELPER(safe_divisor)(b); }
GG_INLINE V FN(remainder)(V a, V b) { return FN(fmod)(a, b); }
GG_INLINE V FN(floor_divide)(V a, V b) { return SELECT(b == 0, b, a / HELPER(safe_divisor)(b)); }

#endif

GG_INLINE V FN(div_no_nan)(V a, V b) { return FN(floor_divide)(a, b); }

GG_STATIC S HELPER(power)(S base, S exponent) {
#if GG_KIND == 'i'
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
#endif
    u64 result = 1, square = (u64)base;
    for (SU rest = (SU)exponent; rest; rest >>= 1, square *= square)
        if (rest & 1)
            result *= square;
    return (S)result;
}

GG_STATIC V FN(pow)(V a, V b) { RETURN_LANEWISE(HELPER(power)(LANE(a), LANE(b))); }

/* A count that is negative or too large shifts every bit out. */
GG_INLINE V FN(left_shift)(V a, V count) {
    return SELECT((U)count < GG_BITS, (V)((U)a << ((U)count & (GG_BITS - 1))), K(0));
}

GG_INLINE V FN(right_shift)(V a, V count) {
    return SELECT((U)count < GG_BITS, a >> (count & (GG_BITS - 1)), a >> (GG_BITS - 1) >> 1);
}
