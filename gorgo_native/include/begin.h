/* Opens one variant: declares its types, and the short names that the templates are written in.
   end.h removes the names again.

   The includer defines GG_TAG, GG_LANES, GG_BITS (of one real element) and GG_KIND (the tag's first
   letter, as a character). FN(name) is a public function and HELPER(name) a private one. */

#define S GG_TAG                        /* one element */
#define V GG_JOIN(GG_TAG, x, GG_LANES, ) /* the variant's own type */
#define M GG_JOIN(gg_mask_, V, , )      /* what comparing two V gives */
#define U GG_JOIN(gg_bits_, V, , )      /* V's bits, unsigned */
#define SI GG_JOIN(i, GG_BITS, , )
#define SU GG_JOIN(u, GG_BITS, , )
#define BYTES (GG_LANES * GG_BITS / 8)
#define INDICES(k) GG_JOIN(GG_INDICES_, GG_LANES, , )(k)

#define FN(name) GG_PASTE_NAME(gg_##name##_, V)
#define HELPER(name) GG_PASTE_NAME(gg_helper_##name##_, V)
#define GG_PASTE_NAME(prefix, type) GG_PASTE(prefix, type, , )
#define SELECT FN(select)
#define FMA FN(fma)

#if GG_LANES == 1
typedef S V;
typedef int M;
typedef SU U;
#define K(x) ((S)(x))
#define LANE(v) (v)
#define TO_BITS(x) GG_REINTERPRET(S, U, x)
#define FROM_BITS(x) GG_REINTERPRET(U, S, x)
#elif GG_KIND == 'c'
typedef GG_JOIN(f, GG_BITS, , ) V __attribute__((vector_size(2 * BYTES)));
typedef SI M __attribute__((vector_size(BYTES)));
#else
typedef S V __attribute__((vector_size(BYTES)));
typedef SI M __attribute__((vector_size(BYTES)));
typedef SU U __attribute__((vector_size(BYTES)));
#define K(x) ((S)(x) - (V){0}) /* x - 0 is x even for -0.0; x + 0 is not */
#define LANE(v) (v)[lane]
#define TO_BITS(x) ((U)(x))
#define FROM_BITS(x) ((V)(x))
#endif

/* A function body that computes each lane from an expression in LANE(argument). */
#define RETURN_LANEWISE(expression)                                                                \
    V result = {0};                                                                                \
    for (int lane = 0; lane < GG_LANES; lane++)                                                    \
        LANE(result) = (expression);                                                               \
    return result

#if GG_BITS == 32
#define BY_WIDTH(narrow, wide) narrow
#define LIBM(name) GG_LIBM32(name)
#define X86_TYPE ps
#else
#define BY_WIDTH(narrow, wide) wide
#define LIBM(name) GG_LIBM64(name)
#define X86_TYPE pd
#endif

/* x86 builtins, for variants that fill a register. X86(op) is the SSE or AVX form. AVX512(op, ...)
   is the masked form, where only the 512-bit one takes a rounding mode (4 is the current one). */
#if defined(__SSE2__) && BYTES >= 16 && BYTES <= GG_VECTOR_BYTES
#define ON_X86 1
#else
#define ON_X86 0
#endif
#define ON_AVX512 (ON_X86 && GG_HAS_AVX512)

#if BYTES == 64
#define X86_WIDTH 512
#define AVX512(op, ...) GG_JOIN(__builtin_ia32_##op, X86_TYPE, 512, _mask)(__VA_ARGS__, 4)
#elif BYTES == 32
#define X86_WIDTH 256
#define X86(op) GG_JOIN(__builtin_ia32_##op, X86_TYPE, 256, )
#define AVX512(op, ...) GG_JOIN(__builtin_ia32_##op, X86_TYPE, 256, _mask)(__VA_ARGS__)
#else
#define X86_WIDTH 128
#define X86(op) GG_JOIN(__builtin_ia32_##op, X86_TYPE, , )
#define AVX512(op, ...) GG_JOIN(__builtin_ia32_##op, X86_TYPE, 128, _mask)(__VA_ARGS__)
#endif

/* A NEON instruction on a whole register of reals, as in NEON("fsqrt"). It is inline assembly
   because gcc's builtins change their names between versions, and arm_neon.h is slow to parse. */
#if defined(__aarch64__) && defined(__ARM_NEON) && BYTES == 16 && GG_LANES > 1
#define ON_NEON 1
#else
#define ON_NEON 0
#endif
#define NEON_REGISTER(number) "%" #number BY_WIDTH(".4s", ".2d")
#define NEON(op) op " " NEON_REGISTER(0) ", " NEON_REGISTER(1)

/* The floating-point format. */
#define MANTISSA_BITS BY_WIDTH(23, 52)
#define EXPONENT_BIAS BY_WIDTH(127, 1023)
#define SIGN_BIT ((SU)1 << (GG_BITS - 1))
#define ONE_BITS ((SU)EXPONENT_BIAS << MANTISSA_BITS)
#define INF_BITS ((SU)(2 * EXPONENT_BIAS + 1) << MANTISSA_BITS)
#define INTEGRAL BY_WIDTH(0x1p23f, 0x1p52) /* every number from here up is an integer */

/* For exp. Adding this rounds to an integer n, and leaves n + 2 * bias in the sum's low bits. */
#define ROUNDER ((S)1.5 * INTEGRAL + 2 * EXPONENT_BIAS)

/* The high part is short enough for its product with any n to be exact. */
#define LN2_HIGH BY_WIDTH(0x1.62e4p-1, 0x1.62e42fefa38p-1)
#define LN2_LOW BY_WIDTH(1.4286068203094173e-06, 5.497923018708371e-14)

#define EXP_LOWEST BY_WIDTH(-104.0f, -745.25) /* below this exp is 0 */
#define EXP_HIGHEST BY_WIDTH(89.0f, 710.0)    /* and from here up, infinite */

/* A polynomial from coefficients.h. */
#define POLYNOMIAL(name, x) POLYNOMIAL_OF(GG_JOIN(gg_##name##_, GG_TAG, , ), x)
#define POLYNOMIAL_OF(table, x) HELPER(polynomial)(x, table, sizeof table / sizeof(S))
