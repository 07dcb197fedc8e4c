"""Matrix products, and the general contraction that they and convolutions reduce to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.dims import Shape, Size
from gorgo.graph.dtypes import Array, is_sparse
from gorgo.graph.node import Node, Requirement, Type
from gorgo.graph.regularity import Regularity
from gorgo.ops.operands import as_node, common_shape, common_size, promote_all
from gorgo.ops.views import filled, reshaped, stretched

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand

Labels = tuple[int, ...]
Sides = tuple[bool, bool]
TERMS_AT_ONCE = 1 << 20  # that NumPy holds while it sums the NaNs of a strong product again
SUM_BLOCK = 4096  # NumPy's product is summed in blocks of this length, as BLAS may not do so

__all__ = ["MatMul", "matmul"]


class Contract(Node):
    """The products of two operands' elements, summed over the axes that the result lacks.

    `labels` numbers the axes of `a`, of `b` and of the result, as `einsum` does with letters.
    Each label occurs in at least two of the three, and at most once in each.
    """

    regularity = Regularity.POLYNOMIAL
    labels: tuple[Labels, Labels, Labels]
    strong: Sides = (False, False)

    def __init__(self, a: Node, b: Node, labels: tuple[Labels, Labels, Labels]) -> None:
        # Numbered by first appearance, so that equal contractions have equal attrs.
        number = {label: i for i, label in enumerate(dict.fromkeys((*labels[0], *labels[1])))}
        left, right, out = (tuple(number[label] for label in part) for part in labels)
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        type_ = Type(tuple(sizes[label] for label in out), a.dtype)
        super().__init__([a, b], type_, labels=(left, right, out))

    def verify(self) -> Iterable[Requirement]:
        (a, b), sizes, labels = self.inputs, self.sizes, self.labels
        every = [label for part in labels for label in part]
        self.insist(all(len(set(part)) == len(part) for part in labels), "an axis is repeated")
        self.insist(all(every.count(label) > 1 for label in every), "an axis is in one array only")
        shapes = [tuple(sizes[label] for label in part) for part in labels[:2]]
        self.insist(
            shapes == [a.shape, b.shape] and a.dtype == b.dtype, "its operands do not match"
        )
        return ()

    @property
    def sizes(self) -> dict[int, Size]:
        """The length of the axes with each label."""
        a, b = self.inputs
        return dict(zip(self.labels[0] + self.labels[1], a.shape + b.shape, strict=True))

    @staticmethod
    def numpy(
        a: Array, b: Array, labels: tuple[Labels, Labels, Labels], strong: Sides = (False, False)
    ) -> Array:
        left, right, _ = labels
        batch, rows, columns, summed = roles(labels)
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))

        def matrices(x: Array, own: Labels, *groups: Labels) -> Array:
            moved = x.transpose([own.index(label) for group in groups for label in group])
            return moved.reshape([math.prod(sizes[label] for label in group) for group in groups])

        a, b = matrices(a, left, batch, rows, summed), matrices(b, right, batch, summed, columns)
        out = a[..., :SUM_BLOCK] @ b[:, :SUM_BLOCK]
        if a.shape[-1] > SUM_BLOCK and a.dtype.kind in "fc":
            out = out.astype(np.promote_types(a.dtype, "float64"))
        for start in range(SUM_BLOCK, a.shape[-1], SUM_BLOCK):
            out += a[..., start : start + SUM_BLOCK] @ b[:, start : start + SUM_BLOCK]
        if any(strong):
            _resum_nans(a, b, strong, out)
        order = batch + rows + columns
        out = out.astype(a.dtype, copy=False).reshape([sizes[label] for label in order])
        return np.transpose(out, [order.index(label) for label in labels[2]])

    def vjp(self, grad: Node) -> tuple[Node, Node]:
        (a, b), (left, right, out) = self.inputs, self.labels
        return (
            contract(grad, b.conj(), (out, right, left), (False, self.strong[1])),
            contract(a.conj(), grad, (left, out, right), (self.strong[0], False)),
        )

    def batched(self, *inputs: Node) -> Node:
        left, right, out = ((-1, *part) for part in self.labels)
        return contract(inputs[0], inputs[1], (left, right, out), self.strong)


class StrongContract(Contract):
    """A contraction with strong zeros: a 0 in a `strong` operand, times inf or NaN, is 0.

    Differentiation makes one where the zeros of a mask or of the data must keep a NaN out.
    """

    def __init__(
        self, a: Node, b: Node, labels: tuple[Labels, Labels, Labels], strong: Sides
    ) -> None:
        super().__init__(a, b, labels)
        self.__dict__.update(strong=strong, attrs={**self.attrs, "strong": strong})


def contract(a: Node, b: Node, labels: tuple[Labels, Labels, Labels], strong: Sides) -> Contract:
    """The contraction in which the zeros of the `strong` operands, if any, are strong."""
    return StrongContract(a, b, labels, strong) if any(strong) else Contract(a, b, labels)


def _resum_nans(a: Array, b: Array, strong: Sides, out: Array) -> None:
    """Sum each NaN of `out = a @ b` again, without the terms that have a strong zero."""
    places, count = np.nonzero(np.isnan(out)), max(TERMS_AT_ONCE // max(a.shape[-1], 1), 1)
    for start in range(0, places[0].size, count):
        batch, row, column = (place[start : start + count] for place in places)
        x, y = a[batch, row], b[batch, :, column]
        dropped = (strong[0] & (x == 0)) | (strong[1] & (y == 0))
        out[batch, row, column] = np.where(dropped, 0, x * y).sum(-1)


def roles(labels: tuple[Labels, Labels, Labels]) -> tuple[Labels, Labels, Labels, Labels]:
    """A contraction's labels as a batched matrix product has them: batch, rows, columns, summed."""
    left, right, out = labels
    return (
        tuple(label for label in out if label in left and label in right),
        tuple(label for label in out if label not in right),
        tuple(label for label in out if label not in left),
        tuple(label for label in left if label not in out),
    )


def common_batch(op: str, a: Node, b: Node) -> Shape:
    """The shape that two stacks of matrices broadcast to, without their last two axes."""
    try:
        return common_shape(op, [filled(Type(x.shape[:-2], x.dtype), 0) for x in (a, b)])
    except ShapeError:
        raise ShapeError(
            f"{op}: cannot broadcast the batch axes of {a.name} {a.shape} and {b.name} {b.shape}."
        ) from None


class MatMul(Contract):
    """a @ b, with NumPy's rules for vectors and for batches of matrices."""

    def __init__(self, a: Operand, b: Operand) -> None:
        given = a, b = as_node(a), as_node(b)
        if not a.ndim or not b.ndim:
            raise ShapeError(f"MatMul: {a.shape} @ {b.shape} has a scalar. Use * to scale.")
        a, b = promote_all([a, b])
        summed = max(b.ndim - 2, 0)
        if (depth := common_size(a.shape[-1], b.shape[summed])) is None:
            raise ShapeError(
                f"MatMul: cannot multiply {given[0].name} {a.shape} by {given[1].name} {b.shape}: "
                f"the inner sizes {a.shape[-1]} and {b.shape[summed]} differ. Is one transposed?"
            )
        batch = common_batch("MatMul", *given)
        a = reshaped(a, (*a.shape[:-1], depth))
        b = reshaped(b, (*b.shape[:summed], depth, *b.shape[summed + 1 :]))
        shared = tuple(range(len(batch)))
        row, inner, column = -3, -2, -1
        starts = [len(batch) - len(x.shape[:-2]) for x in (a, b)]
        left = shared[starts[0] :] + (row, inner)[-a.ndim :]
        right = shared[starts[1] :] + (inner, column)[: b.ndim]
        out = shared + (row,) * (a.ndim > 1) + (column,) * (b.ndim > 1)
        a, b = (
            stretched(x, batch[at:] + x.shape[-2:]) for x, at in zip((a, b), starts, strict=True)
        )
        super().__init__(a, b, (left, right, out))
        self.__dict__["attrs"] = {}  # the labels follow from the inputs

    def evaluate(self, arrays: Sequence[Array], sizes: Mapping[str, int]) -> Array:
        return self.numpy(arrays[0], arrays[1], self.labels)


def matmul(a: Operand, b: Operand) -> Node:
    """a @ b, by NumPy's rules for vectors and batches. Either may be a `scipy.sparse` matrix."""
    if is_sparse(a) or is_sparse(b):
        from gorgo.ops.sparse_product import sparse_matmul

        return sparse_matmul(a, b)
    return MatMul(a, b)
