"""Recognises `(v * f(w)) @ v.mT` and its other spellings, so that derivatives hold at ties.

The vectors may come from `eigh` or `svd`. They may be transposed, conjugated, scaled by functions
of their values, multiplied by a diagonal matrix of those, and applied to other arrays. Axes have
labels, as in `einsum`, and `index` is the label of the sum over the values.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gorgo.graph.digest import is_builtin
from gorgo.graph.dtypes import real_dtype
from gorgo.graph.function import Function
from gorgo.graph.leaves import Argument, Constant, Iota
from gorgo.graph.node import Node, Result, Type
from gorgo.linalg.eigen import Eigh
from gorgo.linalg.per_matrix import hermitian
from gorgo.linalg.singular import SVD
from gorgo.linalg.spectral_functions import EigenFunction, SingularFunction
from gorgo.ops.arithmetic import Div, Mul, Neg
from gorgo.ops.complexes import Complex, Conj
from gorgo.ops.contraction import Contract, Labels, MatMul, StrongContract
from gorgo.ops.elementwise import Cast, Elementwise, Where
from gorgo.ops.exponential import Exp
from gorgo.ops.gather_scatter import CheckIndex
from gorgo.ops.logic import Equal
from gorgo.ops.products import Term, einsum
from gorgo.ops.softmax_family import LogSumExp, Softmax
from gorgo.ops.views import Broadcast, Reshape, Transpose, inverse_order, reshaped, stretched
from gorgo.rewrite import apply_rules, stabilize
from gorgo.rewrite.stabilize.patterns import Matcher, Pattern

MAX_DEPTH = 8  # ops between the product and the vectors
MAX_FUNCTION_OPS = 200


class _Mismatch(Exception):
    """The product is no function of a matrix after all."""


class _Side(NamedTuple):
    """One operand of the product, as vectors and what has been done to them."""

    op: Node
    position: int  # of the vectors among the op's results
    conjugated: bool
    batch: Labels
    row: int  # the label of the vectors' components
    scales: tuple[tuple[Callable[[Node, Node], Node], Term, int], ...] = ()  # each with its index
    others: tuple[Term, ...] = ()  # the arrays that the vectors have been multiplied with


def _through_view(view: Node, labels: Labels) -> Labels | None:
    """The labels of a view's input. An axis of length 1 gets a negative one."""
    (x,) = view.inputs
    if isinstance(view, Transpose):
        return tuple(labels[axis] for axis in inverse_order(view.axes))
    if isinstance(view, Broadcast):
        pairs = zip(labels[view.ndim - x.ndim :], x.shape, strict=True)
        return tuple(-1 if size == 1 else label for label, size in pairs)
    if [n for n in x.shape if n != 1] != [n for n in view.shape if n != 1]:
        return None
    kept = (label for label, size in zip(labels, view.shape, strict=True) if size != 1)
    return tuple(-1 if size == 1 else next(kept) for size in x.shape)


def _is_zero(node: Node) -> bool:
    source = node.inputs[0] if isinstance(node, Broadcast) else node
    return isinstance(source, Constant) and source.scalar == 0


def _is_identity(node: Node) -> bool:
    while isinstance(node, Cast | Broadcast) and node.inputs[0].ndim >= 2:
        node = node.inputs[0]
    if isinstance(node, Constant):
        return node.ndim == 2 and np.array_equal(node.value, np.eye(node.value.shape[0]))
    if not isinstance(node, Equal) or node.ndim != 2:
        return False
    counted = set()
    for x in node.inputs:
        labels: Labels | None = (0, 1)
        while labels is not None and isinstance(x, Broadcast | Reshape):
            x, labels = x.inputs[0], _through_view(x, labels)
        counted.add(labels if isinstance(x, Iota) else None)
    return counted == {(0,), (1,)}


class _Reader:
    def __init__(self, matcher: Matcher) -> None:
        self._matcher, self._fresh = matcher, itertools.count(100)

    def side(self, node: Node, labels: Labels, index: int, depth: int = MAX_DEPTH) -> _Side | None:
        if isinstance(node, Result):
            return _vectors(node, labels, index)
        if type(node) is Where and depth:  # as a mask of a derivative is
            mask, kept, rest = self._matcher.operands(node)
            found = self.side(kept, labels, index, depth - 1) if _is_zero(rest) else None
            masking = (lambda x, mask: Where(mask, x, 0)), Term(mask, labels), index
            return found and found._replace(scales=(*found.scales, masking))
        widens = type(node) is Cast and node.dtype.kind == "c" != node.inputs[0].dtype.kind
        if not depth or not (
            widens or isinstance(node, Transpose | Conj | Neg | Mul | Div | Contract)
        ):
            return None
        operands = self._matcher.operands(node)
        if isinstance(node, Contract):
            return self._product(node, operands, labels, index, depth - 1)
        labels = _through_view(node, labels) or labels if isinstance(node, Transpose) else labels
        for position in range(2 if isinstance(node, Mul) else 1):
            if (found := self.side(operands[position], labels, index, depth - 1)) is None:
                continue
            if isinstance(node, Conj):
                return _conjugate(found)
            if isinstance(node, Mul | Div | Neg):
                other = (
                    Constant(-1, node.dtype) if isinstance(node, Neg) else operands[1 - position]
                )
                combine = operator.truediv if isinstance(node, Div) else operator.mul
                scale = combine, Term(other, labels[len(labels) - other.ndim :]), index
                return found._replace(scales=(*found.scales, scale))
            return found
        return None

    def _product(
        self, node: Contract, operands: Sequence[Node], labels: Labels, index: int, depth: int
    ) -> _Side | None:
        names = dict(zip(node.labels[2], labels, strict=True))
        summed = [names.setdefault(i, next(self._fresh)) for i in node.labels[0] if i not in names]
        terms = [
            Term(x, tuple(names[i] for i in own))
            for x, own in zip(operands, node.labels[:2], strict=True)
        ]
        for ours, other in (terms, terms[::-1]):
            if index not in other.labels and (found := self.side(*ours, index, depth)):
                return found._replace(others=(*found.others, other))
            if len(summed) == 1 and set(other.labels[-2:]) == {index, *summed}:
                line = self._diagonal(other.node)
                if line is not None and (found := self.side(*ours, summed[0], depth)):
                    scale = Term(line, (*other.labels[:-2], index, index))
                    return found._replace(scales=(*found.scales, (operator.mul, scale, index)))
        return None

    def _diagonal(self, node: Node) -> Node | None:
        """An array that has a diagonal matrix's diagonal."""
        if type(node) is Cast and node.dtype != node.inputs[0].dtype:
            line = self._diagonal(self._matcher.operand(node))
            return None if line is None else line.astype(node.dtype)
        if type(node) is Where:
            mask, line, rest = self._matcher.operands(node)
            return line if _is_identity(mask) and _is_zero(rest) else None
        if type(node) is Mul:
            a, b = self._matcher.operands(node)
            return b if _is_identity(a) else a if _is_identity(b) else None
        return None


def _vectors(node: Result, labels: Labels, index: int) -> _Side | None:
    op = node.inputs[0]
    if not isinstance(op, Eigh | SVD) or node.type != op.types[node.index] or node.ndim < 2:
        return None
    if node.ndim != op.inputs[0].ndim:  # the values
        return None
    is_adjoint = isinstance(op, SVD) and node.index == 2
    row, own = labels[-2:][:: -1 if is_adjoint else 1]
    return _Side(op, node.index, is_adjoint, labels[:-2], row) if own == index else None


def _conjugate(side: _Side) -> _Side:
    return side._replace(
        conjugated=not side.conjugated,
        scales=tuple((f, Term(x.node.conj(), x.labels), i) for f, x, i in side.scales),
        others=tuple(Term(x.node.conj(), x.labels) for x in side.others),
    )


class _Tracer:
    """Rebuilds the scales as a function of one value, and of parameters that all values share."""

    def __init__(self, side: _Side, matcher: Matcher) -> None:
        self._side, self._matcher = side, matcher
        self._known: dict[tuple[Node, Labels], Node] = {}
        self.value = Argument(Type((), real_dtype(side.op.inputs[0].dtype)))
        self.parameters: dict[Node, Node] = {}

    def scalar(self, node: Node, labels: Labels, index: int) -> Node:
        labels = tuple(-1 if n == 1 else label for label, n in zip(labels, node.shape, strict=True))
        if (node, labels) not in self._known:
            if len(self._known) > MAX_FUNCTION_OPS:
                raise _Mismatch
            self._known[node, labels] = self.value  # so that a deep chain counts on the way down
            self._known[node, labels] = self._rebuild(node, labels, index)
        return self._known[node, labels]

    def _rebuild(self, node: Node, labels: Labels, index: int) -> Node:
        batch, matcher = self._side.batch, self._matcher
        if node.dtype.kind == "f" and (number := matcher.number(node)) is not None:
            return Constant(number, node.dtype)
        if set(labels) <= {-1, *batch}:
            return self._parameter(node, labels)
        if isinstance(node, Result) and _is_alike(node.inputs[0], self._side.op):
            if node.ndim == len(batch) + 1 and all(map(_agree, labels, (*batch, index))):
                return self.value
        elif isinstance(node, Broadcast | Reshape | Transpose):
            if (own := _through_view(node, labels)) is not None:
                return self.scalar(matcher.operand(node), own, index)
        elif isinstance(node, Softmax):
            x = matcher.operand(node)
            return self.scalar(Exp(x - LogSumExp(x, node.axis, keepdims=True)), labels, index)
        elif isinstance(node, Elementwise) and is_builtin(type(node)) and node.pure:
            is_barrier = type(node) is Cast and node.dtype == node.inputs[0].dtype
            if not is_barrier and not isinstance(node, CheckIndex):
                inputs = [self.scalar(x, labels, index) for x in matcher.operands(node)]
                return type(node)(*inputs, **node.attrs)
        raise _Mismatch

    def _parameter(self, node: Node, labels: Labels) -> Node:
        if node.dtype.kind == "c":
            return Complex(*(self._parameter(part, labels) for part in (node.real, node.imag)))
        kept = [(label, n) for label, n in zip(labels, node.shape, strict=True) if label != -1]
        term = Term(reshaped(node, [n for _, n in kept]), tuple(label for label, _ in kept))
        argument = Argument(Type((), node.dtype))
        shape = self._side.op.inputs[0].shape[:-2]
        self.parameters[argument] = stretched(term.arrange(self._side.batch), shape)
        return argument


def _is_alike(op: Node, other: Node) -> bool:
    """Whether two ops decompose one matrix in one way, if only one of them gives its vectors."""
    return type(op) is type(other) and op.inputs[0] is other.inputs[0]


def _agree(label: int, wanted: int) -> bool:
    return label in (-1, wanted)


def function_of_matrix(node: Contract, matcher: Matcher) -> Node | None:
    """(v * f(w)) @ v.mT -> the function of the matrix, as `v` has no derivative where `w` ties."""
    *own, out = node.labels
    summed = [label for label in own[0] if label not in out]
    if len(summed) != 1:
        return None
    reader, sides = _Reader(matcher), []
    for x, labels in zip(matcher.operands(node), own, strict=True):
        if (side := reader.side(x, labels, summed[0])) is None:
            return None
        sides.append(side)
    left, right = sorted(sides, key=lambda side: side.position)
    op, (a,) = left.op, left.op.inputs
    paired = (left.position, right.position) == ((1, 1) if isinstance(op, Eigh) else (0, 2))
    opposite = a.dtype.kind != "c" or left.conjugated != right.conjugated
    if not _is_alike(right.op, op) or left.batch != right.batch or left.row == right.row:
        return None
    if not paired or not opposite:
        return None
    tracer = _Tracer(left, matcher)
    scale: Node = Constant(1, tracer.value.dtype)
    try:
        for combine, term, index in (*left.scales, *right.scales):
            scale = combine(scale, tracer.scalar(*term, index))
    except _Mismatch:
        return None

    def matrix(part: Node) -> Node:
        assert isinstance(op, Eigh | SVD)
        outputs = apply_rules([part.astype(tracer.value.dtype)], stabilize.RULES)
        body = Function((tracer.value, *tracer.parameters), tuple(outputs))
        kind, whole = (
            (EigenFunction, hermitian(a)) if isinstance(op, Eigh) else (SingularFunction, a)
        )
        found = kind(whole, *op.results, *tracer.parameters.values(), body=body)
        return found.conj() if left.conjugated else found

    found = (
        matrix(scale.real) + 1j * matrix(scale.imag) if scale.dtype.kind == "c" else matrix(scale)
    )
    terms = [Term(found, (*left.batch, left.row, right.row)), *left.others, *right.others]
    numbers = {label: i for i, label in enumerate({i: None for term in terms for i in term.labels})}
    arguments = [x for term in terms for x in (term.node, [numbers[i] for i in term.labels])]
    return einsum(*arguments, [numbers[i] for i in out]).astype(node.dtype)


stabilize.add_derivative_pattern(
    Pattern((Contract, MatMul, StrongContract), function_of_matrix, None, "fc")
)
