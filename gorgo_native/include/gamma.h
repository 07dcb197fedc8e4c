/* Template for f32 and f64: the logarithm of the gamma function, and its derivatives. */

#define ASYMPTOTIC 12 /* from here up, Stirling's series */

/* sin(pi x + shift pi/2) for |x| <= 1/2, without the sign of x. */
GG_INLINE V HELPER(sine_pi)(V x, SU shift) {
    V a = FN(abs)(x);
    return HELPER(sine)((shift ? (S)0.5 - a : a) * (S)GG_PI, 0);
}

/* For x >= 0. The zeros at 1 and 2 are factors, so the error is relative even there. */
GG_STATIC V HELPER(gammaln_positive)(V x) {
    V log_x = FN(log)(x), t = SELECT(x < (S)0.5, x, x - 1);
    V u = t + (S)0.5, bend = POLYNOMIAL(gammaln_p, u) / POLYNOMIAL(gammaln_q, u);
    V product = GG_HAS_FMA ? FMA(t, t, -t) : t * (t - 1);
    V near = product / FMA(t, K(0.5), (S)1.5 + bend) + SELECT(x < (S)0.5, -log_x, K(0));
    V inverse = 1 / x;
    V tail = FMA(inverse, POLYNOMIAL(stirling_p, inverse * inverse), K(0.41893853320467274));
    return SELECT(x < ASYMPTOTIC, near, FMA(x - (S)0.5, log_x - 1, tail));
}

GG_STATIC V FN(gammaln)(V x) {
    V a = FN(abs)(x), y = HELPER(gammaln_positive)(a);
    M reflect = x < (S)-0x1p-60; /* closer to 0, both sides are -log|x| */
    if (GG_UNLIKELY(FN(any)(reflect))) {
        V sine = HELPER(sine_pi)(x - FN(rint)(x), 0);
        V reflected = SELECT(sine == 0, K(GG_INF), -FN(log)(a * sine * (S)(1 / GG_PI)) - y);
        y = SELECT(reflect, SELECT(FN(isinf)(x), x, reflected), y);
    }
    return y;
}

/* For x >= 0. The zero is a factor, held in two parts. */
GG_STATIC V HELPER(digamma_positive)(V x) {
    const S root = 1.4616321449683622, root_low = BY_WIDTH(1.243815e-8, 9.549995429965697e-17);
    V offset = (x - root) - root_low;
    V bend = POLYNOMIAL(digamma_p, x) / POLYNOMIAL(digamma_q, x);
    V near = offset / FMA(x, K(0.5), 1 + bend) + offset / root / x;
    V inverse = 1 / x;
    V tail = inverse * FMA(inverse, POLYNOMIAL(digamma_far_p, inverse * inverse), K(0.5));
    return SELECT(x < ASYMPTOTIC, near, FN(log)(x) - tail);
}

GG_STATIC V FN(digamma)(V x) {
    M reflect = x < (S)-0x1p-60; /* closer to 0, both sides are -1 / x */
    V y = HELPER(digamma_positive)(SELECT(reflect, 1 - x, x));
    if (GG_UNLIKELY(FN(any)(reflect))) {
        V r = x - FN(rint)(x);
        V cotangent = FN(copysign)(HELPER(sine_pi)(r, 1) / HELPER(sine_pi)(r, 0), r);
        y = SELECT(reflect, SELECT(r == 0, K(GG_NAN), y - (S)GG_PI * cotangent), y);
    }
    return y;
}

#ifndef GG_HAS_POLYGAMMA /* these are scalar, and serve every variant */
#define GG_HAS_POLYGAMMA

/* (x + k)^-s. The power would magnify the sum's rounding error s times, so that is taken out. */
GG_STATIC f64 gg_inverse_power(f64 x, int k, f64 s) {
    f64 sum = x + k;
    f64 power = s == 1 ? 1 / sum : s == 2 ? 1 / sum / sum : GG_LIBM64(pow)(sum, -s);
    return k == 0 ? power : power - power * s * (x - (sum - k)) / sum;
}

/* Hurwitz's zeta function, the sum of (x + k)^-s over k >= 0, for s >= 2 and x > 0.
   The first terms are added as they are, and the rest by the Euler-Maclaurin formula. */
GG_STATIC f64 gg_hurwitz_zeta(f64 s, f64 x) {
    const f64 bernoulli[] = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                             5. / 66, -691. / 2730, 7. / 6,  -3617. / 510};
    int direct = x < 12 + 2 * s ? (int)GG_LIBM64(fmin)(13 + 2 * s - x, 64) : 0;
    f64 end = x + direct, factor = s / (2 * end), correction = 0;
    for (int j = 1; j <= 8; j++) {
        correction += bernoulli[j - 1] * factor;
        factor *= (s + 2 * j - 1) * (s + 2 * j) / ((2 * j + 1) * (2 * j + 2) * end * end);
    }
    f64 lead = gg_inverse_power(x, direct, s - 1);
    f64 sum = lead / (s - 1) + lead * (0.5 + correction) / end;
    while (direct--)
        sum += gg_inverse_power(x, direct, s);
    return sum;
}

/* For n >= 1: (-1)^(n + 1) n! zeta(n + 1, x). */
GG_STATIC f64 gg_polygamma(f64 n, f64 x) {
    if (!(n >= 1) || n != GG_LIBM64(floor)(n) || x != x)
        return GG_NAN;
    f64 s = n + 1, sign = GG_LIBM64(fmod)(s, 2) == 0 ? 1 : -1, zeta;
    f64 below = x - GG_LIBM64(floor)(x), above = GG_LIBM64(ceil)(x) - x;
    if (x > 0)
        zeta = gg_hurwitz_zeta(s, x);
    else if (above > 0) /* the negative terms are a difference of two sums, however many they are */
        zeta = gg_hurwitz_zeta(s, below) + sign * gg_hurwitz_zeta(s, above) -
               sign * gg_hurwitz_zeta(s, 1 - x);
    else
        zeta = GG_INF;
    return sign * GG_LIBM64(tgamma)(s) * zeta;
}

#endif

GG_STATIC V FN(polygamma)(V n, V x) {
    V digamma = FN(any)(n == 0) ? FN(digamma)(x) : x;
    RETURN_LANEWISE(LANE(n) == 0 ? LANE(digamma) : (S)gg_polygamma(LANE(n), LANE(x)));
}

#undef ASYMPTOTIC
