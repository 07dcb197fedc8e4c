/* Template for every tag: filling, loading, storing and selecting lanes. */

GG_INLINE V FN(splat)(S s) { return K(s); }

#if GG_LANES == 1

GG_INLINE V FN(load)(const S *p) { return *p; }
GG_INLINE void FN(store)(S *p, V v) { *p = v; }
GG_INLINE V FN(load_n)(const S *p, i64 n) { return (void)n, *p; }
GG_INLINE void FN(store_n)(S *p, V v, i64 n) { (void)n, *p = v; }
GG_INLINE V HELPER(blend)(M mask, V a, V b) { return mask ? a : b; }
GG_INLINE V FN(select)(M mask, V a, V b) { return mask ? a : b; }

#else

typedef V HELPER(unaligned) __attribute__((aligned(sizeof(S)), may_alias));

GG_INLINE V FN(load)(const S *p) { return *(const HELPER(unaligned) *)p; }
GG_INLINE void FN(store)(S *p, V v) { *(HELPER(unaligned) *)p = v; }

GG_INLINE V HELPER(blend)(M mask, V a, V b) { return (V)((M)b ^ (((M)a ^ (M)b) & mask)); }

GG_INLINE V FN(select)(M mask, V a, V b) {
#if defined(__AVX512F__) && GG_BITS >= 32 && defined(__clang__)
    /* Clang can mix up vpternlog's operands when it merges a select into one, as in sinh and in
       floor_divide on f32x2. Hiding where a and b come from prevents the merge. */
#if BYTES >= 16
    __asm__("" : "+v"(a));
    __asm__("" : "+v"(b));
#else
    union { V value; f64 whole; } first = {a}, second = {b};
    __asm__("" : "+v"(first.whole));
    __asm__("" : "+v"(second.whole));
    a = first.value, b = second.value;
#endif
#endif
    return HELPER(blend)(mask, a, b);
}

/* load_n and store_n take 1 <= n <= lanes, and touch no memory past the first n elements. */
#if GG_HAS_AVX512

/* Masking by byte serves every element size, and vectors narrower than a register. */
typedef char HELPER(bytes) __attribute__((vector_size(X86_WIDTH / 8)));
typedef union { HELPER(bytes) bytes; V value; } HELPER(widened);

GG_INLINE V FN(load_n)(const S *p, ptrdiff_t n) {
    HELPER(widened) wide = {GG_JOIN(__builtin_ia32_loaddquqi, X86_WIDTH, _mask, )(
        (const void *)p, (HELPER(bytes)){0}, ~0ull >> (64 - n * sizeof(S)))};
    return wide.value;
}

GG_INLINE void FN(store_n)(S *p, V v, ptrdiff_t n) {
    HELPER(widened) wide = {{0}};
    wide.value = v;
    GG_JOIN(__builtin_ia32_storedquqi, X86_WIDTH, _mask, )(
        (void *)p, wide.bytes, ~0ull >> (64 - n * sizeof(S)));
}

#elif ON_X86 && defined(__AVX2__) && GG_BITS >= 32

typedef BY_WIDTH(float, double) HELPER(floats) __attribute__((vector_size(BYTES)));
typedef BY_WIDTH(int, long long) HELPER(ints) __attribute__((vector_size(BYTES)));

GG_INLINE V FN(load_n)(const S *p, ptrdiff_t n) {
    return (V)X86(maskload)((const void *)p, (HELPER(ints))((M){INDICES(0)} < (SI)n));
}

GG_INLINE void FN(store_n)(S *p, V v, ptrdiff_t n) {
    X86(maskstore)((void *)p, (HELPER(ints))((M){INDICES(0)} < (SI)n), (HELPER(floats))v);
}

#else

GG_INLINE V FN(load_n)(const S *p, ptrdiff_t n) {
    V v = {0};
    GG_UNROLL
    for (int lane = 0; lane < GG_LANES; lane++)
        if (lane < n)
            v[lane] = p[lane];
    return v;
}

GG_INLINE void FN(store_n)(S *p, V v, ptrdiff_t n) {
    GG_UNROLL
    for (int lane = 0; lane < GG_LANES; lane++)
        if (lane < n)
            p[lane] = v[lane];
}

#endif
#endif
