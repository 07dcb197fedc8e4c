/* What the code below takes for granted, whatever options it is built with. */

#if defined(__cplusplus)
#error "This file is C. Compile it with a C compiler; its header serves C++ too."
#elif !defined(__GNUC__) && !defined(__clang__)
#error "This file needs the vector extensions of gcc or clang."
#elif defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) ||           \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "-ffast-math, -Ofast and their parts would give wrong numbers. Add -fno-fast-math."
#elif __FLT_EVAL_METHOD__ == 1 || __FLT_EVAL_METHOD__ == 2
#error "Excess precision would give wrong numbers. On 32-bit x86, add -msse2 -mfpmath=sse."
#elif __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The numbers in this file are stored for little-endian processors."
#endif

/* No product is fused with a sum unless the code says so, integers wrap, and memory that held one
   type may next hold another. Clang lacks pragmas for the last two, so the code itself sees to them. */
#ifdef __clang__
#pragma clang fp contract(off)
#define GG_ANY_TYPE __attribute__((may_alias))
#else
#pragma GCC optimize("fp-contract=off", "wrapv", "no-strict-aliasing")
#pragma GCC optimize("no-predictive-commoning") /* which mistakes vectors that overlap */
#define GG_ANY_TYPE
#if defined(__x86_64__) || defined(__i386__)
#pragma GCC optimize("no-tree-vectorize") /* which fuses complex products in spite of the above */
#endif
#endif

/* Generated code has unused names, comparisons that are settled, and paths that no size takes. */
#pragma GCC diagnostic ignored "-Wpedantic"
#pragma GCC diagnostic ignored "-Woverlength-strings"
#pragma GCC diagnostic ignored "-Wshadow"
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wsign-conversion"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wall"
#pragma clang diagnostic ignored "-Wextra"
#pragma clang diagnostic ignored "-Wtautological-compare"
#else
#pragma GCC diagnostic ignored "-Wpragmas" /* an older gcc lacks some of these warnings */
#pragma GCC diagnostic ignored "-Wunused-const-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-parameter"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Waggressive-loop-optimizations"
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wbool-compare"
#pragma GCC diagnostic ignored "-Wdiv-by-zero"
#pragma GCC diagnostic ignored "-Wfloat-conversion"
#pragma GCC diagnostic ignored "-Wint-in-bool-context"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wmisleading-indentation"
#pragma GCC diagnostic ignored "-Woverflow"
#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wrestrict"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#pragma GCC diagnostic ignored "-Wstringop-overread"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#endif
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
