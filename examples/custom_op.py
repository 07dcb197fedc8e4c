"""Ways to extend gorgo: an op in C, one that calls SciPy, one with two results, and a gradient."""

import numpy as np
from scipy import special

import gorgo as gg
from gorgo.extend import Op, Type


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


class QR(Op):
    """An op of any other kind has a shape rule. This one gives two results for each tall matrix."""

    core_ndim = (2,)  # any other axes are a batch

    def result_types(self, a):
        if a.dtype.kind != "f":
            raise gg.DTypeError(f"QR takes real floats, not {a.dtype}.")
        rows, columns = a.shape
        self.require(rows, at_least=columns, why="the matrix must not be wide")
        return a, Type((columns, columns), a.dtype)

    @staticmethod
    def numpy(a):
        q, r = np.linalg.qr(a)
        signs = np.where(r.diagonal(0, -2, -1) < 0, -1, 1)  # which makes the factors unique
        return q * signs[..., None, :], r * signs[..., None]

    def jvp(self, tangent):  # reverse mode and the higher orders follow from this
        q, r = self.results
        moved = gg.linalg.solve_triangular(r, tangent.mT, trans="T").mT
        inner = q.mT @ moved
        stretch = gg.triu(inner) + gg.tril(inner, -1).mT
        return moved - q @ stretch, stretch @ r


def leverage(x):
    """How much each point pulls on a parabola that is fitted by least squares."""
    q, _ = QR.apply(x[:, None] ** np.arange(3))
    return gg.sum(q**2, axis=1)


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
    # The equation itself gives the derivative, so the loop need not be run again in reverse.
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

    found["leverage"] = gg.compile([x], leverage(x))(xs)
    error = gg.check_grad(leverage(x), x, x=xs, order=2)
    print(f"leverage: two orders of derivative are within {error:.0e} of finite differences")

    print("\nThe tape shows which op runs in C:")
    print(gg.compile([x], 2 * Gudermannian(x) + Dawson(x)).tape)
    return {"x": xs, **found}


if __name__ == "__main__":
    main()
