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

typedef BY_WIDTH(int, long long) HELPER(ints) __attribute__((vector_size(BYTES)));

/* A masked store is very slow on AMD's cores, and no later load can be forwarded from it. So a
   part of a vector goes in pieces of 16, 8 and 4 bytes, and a known part is loaded in the same. */
typedef i32 HELPER(words) __attribute__((vector_size(16), aligned(4), may_alias));
typedef i64 HELPER(pairs) __attribute__((vector_size(16)));
typedef i64 HELPER(pair) __attribute__((aligned(4), may_alias));
typedef union { V value; HELPER(words) halves[BYTES / 16]; } HELPER(halves);

GG_INLINE V FN(load_n)(const S *p, ptrdiff_t n) {
    if (!__builtin_constant_p(n))
        return (V)X86(maskload)((const void *)p, (HELPER(ints))((M){INDICES(0)} < (SI)n));
    const ptrdiff_t bytes = n * sizeof(S);
    if (bytes == BYTES)
        return FN(load)(p);
    const char *rest = (const char *)p + (bytes & 16);
    HELPER(words) last = {0};
    if (bytes & 8)
        last = (HELPER(words))(HELPER(pairs)){*(const HELPER(pair) *)rest, 0};
    if (GG_BITS == 32 && bytes & 4)
        last[(bytes & 8) / 4] = *(const i32 *)(rest + (bytes & 8));
#if BYTES == 32
    const HELPER(words) low = bytes & 16 ? *(const HELPER(words) *)p : last;
    const HELPER(words) high = bytes & 16 ? last : (HELPER(words)){0};
    typedef i32 Words __attribute__((vector_size(32)));
    const Words wide = __builtin_ia32_vinsertf128_si256((Words){0}, low, 0);
    return (V)(bytes > 16 ? __builtin_ia32_vinsertf128_si256(wide, high, 1) : wide);
#else
    return (V)last;
#endif
}

GG_INLINE void FN(store_n)(S *p, V v, ptrdiff_t n) {
    const ptrdiff_t bytes = n * sizeof(S);
    if (bytes == BYTES) {
        FN(store)(p, v);
        return;
    }
    __asm__("" : "+x"(v)); /* gcc 12 crashes if it sees pieces taken from a list of lanes */
    const HELPER(halves) whole = {v};
    HELPER(words) last = whole.halves[0];
    char *rest = (char *)p;
    if (BYTES == 32 && bytes & 16)
        *(HELPER(words) *)rest = last, last = whole.halves[BYTES / 32], rest += 16;
    if (bytes & 8)
        *(HELPER(pair) *)rest = ((HELPER(pairs))last)[0];
    if (GG_BITS == 32 && bytes & 4)
        *(i32 *)(rest + (bytes & 8)) = bytes & 8 ? last[2] : last[0];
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
