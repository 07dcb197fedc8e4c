/* Template for vectors of complex numbers, whose parts alternate as they do in memory. The scalar
   variant, and the real ones with as many and with twice as many lanes, come before it. */

#if GG_LANES == 2
#define PARTS 4
#define EACH(f) f(0), f(1)
#elif GG_LANES == 4
#define PARTS 8
#define EACH(f) f(0), f(1), f(2), f(3)
#else
#define PARTS 16
#define EACH(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#endif
#define R BY_WIDTH(f32, f64)
#define HALF GG_JOIN(R, x, GG_LANES, )
#define WIDE GG_JOIN(R, x, PARTS, )
#define ON_PARTS(name) GG_PASTE_NAME(gg_##name##_, WIDE)
#define ON_HALVES(name) GG_PASTE_NAME(gg_##name##_, HALF)
#define ON_SCALARS(name) GG_PASTE_NAME(gg_##name##_, GG_JOIN(GG_TAG, x1, , ))
#ifdef __clang__
#define PICK(z, f) __builtin_shufflevector(z, z, EACH(f))
#else
#define PICK(z, f) __builtin_shuffle(z, (GG_JOIN(gg_mask_, WIDE, , )){EACH(f)})
#endif

#define OF_SCALAR(l) GG_REAL(s), GG_IMAG(s)
#define OF_PARTS(l) re[l], im[l]
#define OF_MASK(l) mask[l], mask[l]
#define REAL_PART(l) z[2 * l]
#define IMAG_PART(l) z[2 * l + 1]
#define REALS(l) 2 * l, 2 * l
#define IMAGS(l) 2 * l + 1, 2 * l + 1
#define SWAPPED(l) 2 * l + 1, 2 * l
#define SIGNS(l) -1, 1

GG_INLINE V FN(splat)(S s) { return (V){EACH(OF_SCALAR)}; }
GG_INLINE V FN(make)(HALF re, HALF im) { return (V){EACH(OF_PARTS)}; }
GG_INLINE HALF FN(real)(V z) { return (HALF){EACH(REAL_PART)}; }
GG_INLINE HALF FN(imag)(V z) { return (HALF){EACH(IMAG_PART)}; }
GG_INLINE S FN(lane)(V z, int l) { return ON_SCALARS(make)(REAL_PART(l), IMAG_PART(l)); }
GG_INLINE void FN(set_lane)(V *z, int l, S s) { (*z)[2 * l] = GG_REAL(s), (*z)[2 * l + 1] = GG_IMAG(s); }

GG_INLINE V FN(load)(const S *p) { return ON_PARTS(load)((const R *)p); }
GG_INLINE void FN(store)(S *p, V z) { ON_PARTS(store)((R *)p, z); }
GG_INLINE V FN(load_n)(const S *p, ptrdiff_t n) { return ON_PARTS(load_n)((const R *)p, 2 * n); }
GG_INLINE void FN(store_n)(S *p, V z, ptrdiff_t n) { ON_PARTS(store_n)((R *)p, z, 2 * n); }

GG_INLINE M FN(first)(ptrdiff_t n) { return (M){INDICES(0)} < (SI)n; }
GG_INLINE M FN(iszero)(V z) { return (M)(FN(real)(z) == 0) & (M)(FN(imag)(z) == 0); }
GG_INLINE int FN(has_nan)(V z) { return ON_PARTS(has_nan)(z); }
GG_INLINE V FN(select)(M mask, V a, V b) {
    return ON_PARTS(select)((GG_JOIN(gg_mask_, WIDE, , )){EACH(OF_MASK)}, a, b);
}

GG_INLINE V FN(conj)(V z) { return -z * (V){EACH(SIGNS)}; }
GG_INLINE V HELPER(times_i)(V z) { return PICK(z, SWAPPED) * (V){EACH(SIGNS)}; }
GG_INLINE V FN(mul)(V a, V b) { return PICK(a, REALS) * b + PICK(a, IMAGS) * HELPER(times_i)(b); }

/* Smith's method, as in the scalar variant. */
GG_INLINE V FN(div)(V a, V b) {
    const V re = PICK(b, REALS), im = PICK(b, IMAGS), turned = -HELPER(times_i)(a);
    const GG_JOIN(gg_mask_, WIDE, , ) flat = ON_PARTS(abs)(re) >= ON_PARTS(abs)(im);
    const V large = ON_PARTS(select)(flat, re, im), small = ON_PARTS(select)(flat, im, re);
    const V ratio = small / large, scale = 1 / (large + small * ratio);
    const V sum = ON_PARTS(select)(flat, a + turned * ratio, a * ratio + turned);
    return ON_PARTS(select)((re == 0) & (im == 0), a / (V){0}, sum * scale);
}

GG_INLINE V FN(fma)(V a, V b, V c) {
    return ON_PARTS(fma)(PICK(a, IMAGS), HELPER(times_i)(b), ON_PARTS(fma)(PICK(a, REALS), b, c));
}

GG_INLINE V FN(axpy)(S a, V x, V y) {
    y = ON_PARTS(axpy)(GG_REAL(a), x, y);
    return ON_PARTS(axpy)(GG_IMAG(a), HELPER(times_i)(x), y);
}

GG_INLINE S FN(hsum)(V z) {
    return ON_SCALARS(make)(ON_HALVES(hsum)(FN(real)(z)), ON_HALVES(hsum)(FN(imag)(z)));
}

#undef PARTS
#undef EACH
#undef R
#undef HALF
#undef WIDE
#undef ON_PARTS
#undef ON_HALVES
#undef ON_SCALARS
#undef PICK
#undef OF_SCALAR
#undef OF_PARTS
#undef OF_MASK
#undef REAL_PART
#undef IMAG_PART
#undef REALS
#undef IMAGS
#undef SWAPPED
#undef SIGNS
