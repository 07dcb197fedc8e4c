"""The ops that attach a hand-written derivative to some values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gorgo.autodiff.activity import differentiable
from gorgo.autodiff.reverse import transpose
from gorgo.autodiff.vmap import batch_graph, with_batch
from gorgo.control.carries import reachable_arguments
from gorgo.control.speculation import batch_function
from gorgo.control.while_loop import While
from gorgo.errors import UnsupportedError
from gorgo.graph.dtypes import Array
from gorgo.graph.function import Function, HigherOrderOp, arguments_like, nodes_within
from gorgo.graph.leaves import Iota
from gorgo.graph.node import MultiOutputOp, Node, Requirement, Result
from gorgo.graph.traversal import bind_arguments, dependents, toposort
from gorgo.ops.contraction import contract
from gorgo.ops.elementwise import StopGradient
from gorgo.ops.views import filled, reshaped
from gorgo.rewrite import rewrite


class CustomDerivative(MultiOutputOp):
    """Its first `count` inputs, with a rule for their derivatives by the next `variables`.

    The rule is `body`, a linear map. It takes its seeds, the results, and then the other inputs.
    """

    body: Function
    count: int
    variables: int
    of_tangents: bool  # whether the seeds are the variables' tangents, or the results' cotangents

    def __init__(self, *inputs: Node, body: Function, count: int, variables: int) -> None:
        types = [x.type for x in inputs[:count]]
        super().__init__(inputs, types, body=body, count=count, variables=variables)

    @staticmethod
    def numpy(*arrays: Array, count: int, **_: Any) -> Sequence[Array]:
        return arrays[:count]

    @property
    def _sides(self) -> tuple[Sequence[Node], Sequence[Node]]:
        """Nodes with the types of the rule's seeds, and with those of its outputs."""
        sides = self.inputs[: self.count], self.inputs[self.count :][: self.variables]
        return (sides[1], sides[0]) if self.of_tangents else sides

    def verify(self) -> Iterable[Requirement]:
        self.insist(self.count + self.variables <= len(self.inputs), "it has too few inputs")
        seeds, outputs = self._sides
        types = [x.type for x in (*seeds, *self.inputs)]
        self.body.verify(self, types, [y.type for y in outputs if self.body.outputs])
        return ()

    def batched(self, *inputs: Node) -> Node:
        size, op = inputs[0].shape[0], type(self)
        seeds = [with_batch(x, False, size) for x in self._sides[0]]
        arguments = arguments_like([*seeds, *inputs])
        outputs = batch_function(self.body, arguments, [True] * len(arguments), size)
        return op(*inputs, **{**self.attrs, "body": Function(tuple(arguments), tuple(outputs))})

    def _apply_rule(self, seeds: Sequence[Node | None]) -> list[Node]:
        if self.variables and not self.body.outputs:
            raise UnsupportedError(
                f"custom_jvp (at {self.origin}): its rule calls it again on other arguments, and "
                "has been expanded for lower orders of derivative than this one."
            )
        pairs = zip(seeds, self._sides[0], strict=True)
        given = [filled(x.type, 0) if seed is None else seed for seed, x in pairs]
        return self.body(*given, *self.results, *self.inputs[self.count :])

    def _apply_transpose(self, given: Sequence[Node | None]) -> list[Node | None]:
        seeds = arguments_like(self._sides[0])
        outputs = self._apply_rule(seeds)
        pairs = [(y, g) for y, g in zip(outputs, given, strict=True) if g is not None]
        if _iterates(outputs, seeds):
            return [_transpose_by_basis(self, pairs, seed, seeds) for seed in seeds]
        found = transpose(pairs, seeds)
        present = [y for y in found if y is not None]
        at_zero = iter(bind_arguments(present, seeds, [filled(x.type, 0) for x in seeds]))
        return [None if y is None else next(at_zero) for y in found]

    def pullback(
        self, grads: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        shares = self._apply_transpose(grads) if self.of_tangents else self._apply_rule(grads)
        return [*grads, *shares, *[None] * (len(self.inputs) - self.count - self.variables)]

    def pushforward(self, tangents: Sequence[Node | None]) -> Sequence[Node | None]:
        own, seeds = tangents[: self.count], tangents[self.count :][: self.variables]
        if all(seed is None for seed in seeds):
            return own
        found = self._apply_rule(seeds) if self.of_tangents else self._apply_transpose(seeds)
        pairs = zip(own, found, strict=True)
        return [b if a is None else a if b is None else a + b for a, b in pairs]


class CustomVjp(CustomDerivative):
    """Its rule gives the variables' cotangents."""

    of_tangents = False


class CustomJvp(CustomDerivative):
    """Its rule gives the results' tangents."""

    of_tangents = True


def _iterates(outputs: Sequence[Node], seeds: Sequence[Node]) -> bool:
    """Whether a rule decides from its seeds what to run, as an iterative solver does.

    Such a rule is linear, but its graph is not: at seeds of zero it would stop at once.
    """
    oldest = min((x.serial for x in seeds), default=0)
    order = toposort(outputs, lambda node: node.serial <= oldest)
    reading, linear = dependents(order, seeds), dependents(filter(differentiable, order), seeds)
    for op in (node for node in order if node in linear and isinstance(node, HigherOrderOp)):
        if isinstance(op, While):
            given = (i for i, x in enumerate(op.inputs) if x in reading)
            decides = 0 in reachable_arguments(op.body, op.carries, given)
        else:
            decides = op.conditional and op.inputs[0] in reading
        inner = (x for x in nodes_within(op) if isinstance(x, HigherOrderOp))
        if decides or any(isinstance(x, While) or x.conditional for x in inner):
            return True
    return False


def _transpose_by_basis(
    op: Node, pairs: Sequence[tuple[Node, Node]], seed: Node, seeds: Sequence[Node]
) -> Node | None:
    """One seed's part of a linear map's transpose, from the map's value at each unit vector."""
    if not pairs or seed.dtype.kind not in "fc":
        return None
    if any(x.dtype.kind == "c" for x in (seed, *(y for y, _ in pairs))):
        raise UnsupportedError(
            f"the derivative rule at {op.origin} iterates on complex numbers, so it cannot be "
            "transposed. Use the other mode of differentiation, or real and imaginary parts."
        )
    size, count = seed.size, Iota(seed.size)
    basis = reshaped((count[:, None] == count).astype(seed.dtype), (size, *seed.shape))
    others = [x for x in seeds if x is not seed]
    alone = bind_arguments((y for y, _ in pairs), others, [filled(x.type, 0) for x in others])
    terms = []
    for (y, given), matrix, flag in zip(pairs, *batch_graph(alone, {seed: basis}), strict=True):
        matrix = reshaped(with_batch(matrix, flag, size), (size, y.size))
        product = contract(matrix, reshaped(given, (y.size,)), ((0, 1), (1,), (0,)), (False, False))
        terms.append(reshaped(product, seed.shape).astype(seed.dtype))
    return sum(terms[1:], terms[0])


@rewrite(Result, StopGradient)
def drop_marker(node: Node) -> Node | None:
    """An op that matters only to differentiation -> its value."""
    (x,) = node.inputs
    if isinstance(node, Result):
        return x.inputs[node.index] if isinstance(x, CustomDerivative) else None
    return x
