/* Template for integers and reals: masks, extrema and reductions across lanes. */

#if GG_LANES == 1

GG_INLINE V FN(iota)(void) { return 0; }
GG_INLINE M FN(first)(i64 n) { return n > 0; }
GG_INLINE int FN(any)(M mask) { return mask != 0; }

#else

GG_INLINE V FN(iota)(void) { return (V){INDICES(0)}; }

/* The mask of the first n lanes, for 0 <= n <= lanes. */
GG_INLINE M FN(first)(ptrdiff_t n) { return (M){INDICES(0)} < (SI)n; }

GG_INLINE int FN(any)(M mask) {
#if ON_X86 && BYTES == 64
    typedef char bytes __attribute__((vector_size(BYTES)));
    return __builtin_ia32_cvtb2mask512((bytes)mask) != 0;
#elif ON_X86
    typedef char bytes __attribute__((vector_size(BYTES)));
    return GG_JOIN(__builtin_ia32_pmovmskb, X86_WIDTH, , )((bytes)mask) != 0;
#else
    u64 words[(BYTES + 7) / 8] = {0}, all = 0;
    __builtin_memcpy(words, &mask, BYTES);
    for (int i = 0; i < (BYTES + 7) / 8; i++)
        all |= words[i];
    return all != 0;
#endif
}

#endif

/* larger and smaller give b on a tie or a NaN, which is one instruction on x86.
   Clang finds that instruction in the blend; GCC has to be told. */
#if GG_KIND == 'f' && ON_AVX512 && BYTES == 64 && !defined(__clang__)
GG_INLINE V HELPER(larger)(V a, V b) { return AVX512(max, a, b, a, -1); }
GG_INLINE V HELPER(smaller)(V a, V b) { return AVX512(min, a, b, a, -1); }
#elif GG_KIND == 'f' && ON_X86 && !defined(__clang__)
GG_INLINE V HELPER(larger)(V a, V b) { return X86(max)(a, b); }
GG_INLINE V HELPER(smaller)(V a, V b) { return X86(min)(a, b); }
#else
GG_INLINE V HELPER(larger)(V a, V b) { return HELPER(blend)(a > b, a, b); }
GG_INLINE V HELPER(smaller)(V a, V b) { return HELPER(blend)(a < b, a, b); }
#endif

/* Only a is tested for NaN (7 is x86's "ordered"), so an accumulator is quickest as b. */
#if GG_KIND != 'f'
GG_INLINE V FN(maximum)(V a, V b) { return HELPER(larger)(a, b); }
GG_INLINE V FN(minimum)(V a, V b) { return HELPER(smaller)(a, b); }
#elif ON_AVX512 && BYTES == 64 && !defined(__clang__)
GG_INLINE V FN(maximum)(V a, V b) { return AVX512(max, a, b, a, AVX512(cmp, a, a, 7, -1)); }
GG_INLINE V FN(minimum)(V a, V b) { return AVX512(min, a, b, a, AVX512(cmp, a, a, 7, -1)); }
#else
GG_INLINE V FN(maximum)(V a, V b) { return HELPER(blend)(a != a, a, HELPER(larger)(a, b)); }
GG_INLINE V FN(minimum)(V a, V b) { return HELPER(blend)(a != a, a, HELPER(smaller)(a, b)); }
#endif

GG_INLINE V HELPER(add)(V a, V b) { return a + b; }
GG_INLINE V HELPER(multiply)(V a, V b) { return a * b; }

/* Lane i of SWAPPED(v, distance) is lane i ^ distance of v. */
#ifdef __clang__
#define SWAPPED(v, distance) __builtin_shufflevector(v, v, INDICES(distance))
#else
#define SWAPPED(v, distance) __builtin_shuffle(v, (M){INDICES(0)} ^ distance)
#endif

/* A tree: each step combines the two halves of what is left. */
#if GG_LANES == 1
#define RETURN_REDUCED(combine, v) return v
#else
#define RETURN_REDUCED(combine, v) return GG_JOIN(GG_TREE_, GG_LANES, , )(combine, v), v[0]
#endif

GG_INLINE S FN(hsum)(V v) { RETURN_REDUCED(HELPER(add), v); }
GG_INLINE S FN(hprod)(V v) { RETURN_REDUCED(HELPER(multiply), v); }
GG_INLINE S FN(hmax)(V v) { RETURN_REDUCED(FN(maximum), v); }
GG_INLINE S FN(hmin)(V v) { RETURN_REDUCED(FN(minimum), v); }

#undef RETURN_REDUCED
#undef SWAPPED
