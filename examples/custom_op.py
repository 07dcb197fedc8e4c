"""Three ways to extend gorgo: an op in C, an op that calls SciPy, and a hand-written gradient."""

import numpy as np
from scipy import special

import gorgo as gg


class Gudermannian(gg.Elementwise):
    """With a C expression, an op is fused and vectorised like any other."""

    c = "atan(sinh({0}))"

    @staticmethod
    def numpy(x):
        return np.arctan(np.sinh(x))

    def vjp(self, grad):
        (x,) = self.inputs
        return (grad / gg.cosh(x),)


class Dawson(gg.Elementwise):
    """With none, native code calls back into Python for it."""

    numpy = special.dawsn

    def vjp(self, grad):
        (x,) = self.inputs
        return (grad * (1 - 2 * x * self),)  # a gradient may use the op's own value


def kepler(mean, eccentricity):
    """The angle that solves Kepler's equation, angle - eccentricity * sin(angle) = mean."""

    def miss(angle):
        return angle - eccentricity * gg.sin(angle) - mean

    def slope(angle):
        return 1 - eccentricity * gg.cos(angle)

    angle = gg.while_loop(
        lambda angle: gg.any(abs(miss(angle)) > 1e-13),
        lambda angle: angle - miss(angle) / slope(angle),
        mean,
    )
    # Reverse mode cannot pass through a while_loop, but the equation itself gives the derivative.
    return gg.custom_gradient(angle, mean, lambda grad: grad / slope(angle))


def main(points=5):
    xs = np.linspace(-2, 2, points)
    x = gg.Input("x", ("n",))
    found = {}
    for name, y in [
        ("gudermannian", Gudermannian(x)),
        ("dawson", Dawson(x)),
        ("kepler", kepler(x, 0.5)),
    ]:
        first = gg.grad(gg.sum(y), x)
        second = gg.grad(gg.sum(first), x)
        found[name] = gg.compile([x], [y, first, second])(xs)
        error = gg.check_grad(y, x, x=xs, order=2)
        print(f"{name}: two orders of derivative are within {error:.0e} of finite differences")

    print("\nThe tape shows which op runs in C:")
    print(gg.compile([x], 2 * Gudermannian(x) + Dawson(x)).tape)
    return {"x": xs, **found}


if __name__ == "__main__":
    main()
