/* Scalar types, and what the target can do. Every other maths header is a template that
   gorgo_native.library.preamble includes once for each (tag, lanes), between begin.h and end.h. */
#pragma once

/* gcc's predictive commoning keeps a stored vector in a register although a later store overlaps
   it, which gives wrong sums. Clang refuses the flag, so it is a pragma. In some versions of gcc a
   pragma turns on again whatever the -O level implies, so those flags are repeated here. */
#ifndef __clang__
#pragma GCC optimize("no-predictive-commoning", "no-strict-aliasing")
#ifdef __FMA__
#pragma GCC optimize("no-tree-vectorize")
#endif
#endif

#include <stddef.h>
#include <stdint.h>

#include "common.h"

typedef float f32;
typedef double f64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float _Complex c64;
typedef double _Complex c128;

/* GG_INLINE is for short or hot functions; the compiler decides about GG_STATIC ones. */
#define GG_STATIC static inline __attribute__((unused))
#define GG_INLINE static inline __attribute__((unused, always_inline))
#define GG_TABLE static const /* a GPU keeps tables in a memory of their own */
#define GG_IN_TABLE const
#define GG_LIKELY(x) __builtin_expect(!!(x), 1)
#define GG_UNLIKELY(x) __builtin_expect(!!(x), 0)

#define GG_INF __builtin_inff()
#define GG_NAN __builtin_nanf("")
#define GG_LIBM32(name) __builtin_##name##f
#define GG_LIBM64(name) __builtin_##name
#define GG_REINTERPRET(from, to, x) ((union { from old; to fresh; }){.old = (x)}.fresh)
#define GG_REAL(z) __real__(z)
#define GG_IMAG(z) __imag__(z)

#ifdef __clang__
#define GG_CLANG_HAS(builtin) __has_builtin(builtin)
#define GG_UNROLL
#define GG_UNROLL_BY_4
#define GG_UNROLL_BY_8
#else
#define GG_CLANG_HAS(builtin) 0
#define GG_UNROLL _Pragma("GCC unroll 64")
#define GG_UNROLL_BY_4 _Pragma("GCC unroll 4")
#define GG_UNROLL_BY_8 _Pragma("GCC unroll 8")
#endif

#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define GG_HAS_AVX512 1
#define GG_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define GG_HAS_AVX512 0
#define GG_VECTOR_BYTES 32
#else
#define GG_HAS_AVX512 0
#define GG_VECTOR_BYTES 16
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)
#define GG_HAS_FMA 1
#else
#define GG_HAS_FMA 0
#endif

/* GG_INDICES_n(k) is the list 0 ^ k, 1 ^ k, ..., (n - 1) ^ k. */
#define GG_INDICES_1(k) (k)
#define GG_INDICES_2(k) GG_INDICES_1(k), GG_INDICES_1(k ^ 1)
#define GG_INDICES_4(k) GG_INDICES_2(k), GG_INDICES_2(k ^ 2)
#define GG_INDICES_8(k) GG_INDICES_4(k), GG_INDICES_4(k ^ 4)
#define GG_INDICES_16(k) GG_INDICES_8(k), GG_INDICES_8(k ^ 8)
#define GG_INDICES_32(k) GG_INDICES_16(k), GG_INDICES_16(k ^ 16)
#define GG_INDICES_64(k) GG_INDICES_32(k), GG_INDICES_32(k ^ 32)

/* GG_TREE_n(combine, v) reduces the n lanes of v in place; ordered.h supplies SWAPPED. */
#define GG_TREE_2(combine, v) v = combine(v, SWAPPED(v, 1))
#define GG_TREE_4(combine, v) v = combine(v, SWAPPED(v, 2)), GG_TREE_2(combine, v)
#define GG_TREE_8(combine, v) v = combine(v, SWAPPED(v, 4)), GG_TREE_4(combine, v)
#define GG_TREE_16(combine, v) v = combine(v, SWAPPED(v, 8)), GG_TREE_8(combine, v)
#define GG_TREE_32(combine, v) v = combine(v, SWAPPED(v, 16)), GG_TREE_16(combine, v)
#define GG_TREE_64(combine, v) v = combine(v, SWAPPED(v, 32)), GG_TREE_32(combine, v)
