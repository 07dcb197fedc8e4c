"""Reverse mode: from the gradients of some nodes to those of the nodes they depend on.

A gradient travels with an optional mask. Outside the mask it is exactly zero, though its value may
be anything there, NaN included. Elementwise ops pass the mask on untouched, and it is applied
before anything is summed. That is how a branch that `where` does not select adds exactly 0.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gorgo.errors import GraphError
from gorgo.graph.dims import Shape
from gorgo.graph.dtypes import BOOL
from gorgo.graph.leaves import Constant
from gorgo.graph.node import Multiple, Node, Result
from gorgo.graph.origins import Inheriting
from gorgo.graph.traversal import dependents, toposort
from gorgo.ops.elementwise import Elementwise, Flat, Masked, Where
from gorgo.ops.gathering import ScatterAdd
from gorgo.ops.placing import Place
from gorgo.ops.views import Rearrangement, Region, stretched
from gorgo.rewrite.stable import stable_form


class Share(NamedTuple):
    """One contribution to a node's gradient."""

    value: Node
    mask: Node | None = None
    applied: bool = False  # the value is already zero outside the mask

    @property
    def clean(self) -> Node:
        return self.value if self.mask is None or self.applied else Where(self.mask, self.value, 0)


def differentiable(node: Node) -> bool:
    """Whether derivatives pass through a node."""
    return (node.dtype.kind in "fc" and not isinstance(node, Flat)) or isinstance(node, Multiple)


def backpropagate(seeds: Iterable[tuple[Node, Node]], wrt: Sequence[Node]) -> list[Node | None]:
    """The gradient of each of `wrt`, given (node, gradient) pairs. None stands for zero."""
    seeds = list(seeds)
    oldest = min((node.serial for node in wrt), default=0)
    order = toposort((node for node, _ in seeds), lambda node: node.serial <= oldest)
    targets = set(wrt)
    active = dependents(filter(differentiable, order), targets)
    shares: dict[Node, list[Share]] = defaultdict(list)
    of_results: dict[Node, dict[int, list[Share]]] = defaultdict(lambda: defaultdict(list))
    for node, seed in seeds:
        shares[node].append(Share(seed))
    found: dict[Node, Node] = {}
    while order:
        node = order.pop()
        if node not in active or not (node in shares or node in of_results):
            continue
        wanted = [x in active for x in node.inputs]
        with Inheriting(node.origin._replace(gradient=True)):
            if isinstance(node, Multiple):
                by_index = of_results.pop(node)
                indices = range(len(node.types))
                grads = [_total(by_index[i]).clean if i in by_index else None for i in indices]
                parts = _shares(node, node.pullback(grads, wanted), wanted)
            else:
                total = _total(shares.pop(node))
                if node in targets:
                    found[node] = total.clean
                if not any(wanted):
                    continue
                if isinstance(node, Result):
                    of_results[node.inputs[0]][node.index].append(total)
                    continue
                if stable := _stabilised(node, targets):
                    order += stable
                    active.update(stable)
                    shares[stable[-1]].append(total)
                    continue
                parts = _through(node, total, wanted)
        for x, part in zip(node.inputs, parts, strict=True):
            if part is not None:
                shares[x].append(part)
    return [found.get(node) for node in wrt]


def _stabilised(node: Node, targets: Collection[Node]) -> list[Node]:
    with Inheriting(node.origin):
        return stable_form(node, targets)


def _through(node: Node, total: Share, wanted: Sequence[bool]) -> list[Share | None]:
    """The inputs' shares of a node's gradient."""
    value, mask, applied = total
    if isinstance(node, Elementwise):
        conjugate = node.holomorphic and node.dtype.kind == "c"
        grads = node.vjp(value.conj() if conjugate else value)
        parts = _shares(node, grads, wanted, conjugate)
        if mask is None:
            return parts
        return [
            part
            and Share(
                part.value,
                mask if part.mask is None else mask & part.mask,
                applied and part.value is value and part.mask is None,
            )
            for part in parts
        ]
    parts = _shares(node, node.vjp(total.clean), wanted)
    if mask is None or not isinstance(node, Rearrangement):
        return parts
    return [  # the mask moves as the gradient does
        None
        if part is None or moved is None
        else Share(part.value, moved if moved.dtype == BOOL else moved != 0, applied=True)
        for part, moved in zip(parts, node.vjp(mask), strict=True)
    ]


def _shares(
    node: Node, grads: Sequence[Node | None], wanted: Sequence[bool], conjugate: bool = False
) -> list[Share | None]:
    """What an op's `vjp` returned, checked and unwrapped."""
    if not isinstance(grads, tuple | list) or len(grads) != len(node.inputs):
        raise GraphError(f"{node.name}.vjp must return a tuple with a gradient for each input.")
    parts: list[Share | None] = []
    for x, grad, needed in zip(node.inputs, grads, wanted, strict=True):
        if grad is None or not needed:
            parts.append(None)
            continue
        mask, value = grad.inputs[:2] if isinstance(grad, Masked) else (None, grad)
        value = value.conj() if conjugate else value
        if value.type != x.type:
            value = stretched(value.astype(x.dtype), x.shape)
        parts.append(Share(value, mask))
    return parts


def _total(shares: list[Share]) -> Share:
    """The sum of the shares. It is masked where they all are."""
    if len(shares) == 1:
        return shares[0]
    masks = list(dict.fromkeys(share.mask for share in shares))
    if len(masks) == 1:
        applied = all(share.applied for share in shares)
        return Share(summed_gradients([share.value for share in shares]), masks[0], applied)
    total = summed_gradients([share.clean for share in shares])
    if any(mask is None for mask in masks):
        return Share(total)
    return Share(total, functools.reduce(operator.or_, masks), applied=True)


def summed_gradients(terms: list[Node]) -> Node:
    """The sum of gradients. Those of slices and of gathers go into one array, not one each."""
    placed = [term for term in terms if isinstance(term, Place) and term.fill == 0]
    if len(placed) > 1:
        pieces: dict[tuple[Region, Shape], Node] = {}
        for place in placed:
            for piece, region in zip(place.inputs, place.regions, strict=True):
                key = region, piece.shape
                pieces[key] = pieces[key] + piece if key in pieces else piece
        regions = [region for region, _ in pieces]
        merged = set(placed)
        terms = [term for term in terms if term not in merged]
        terms.append(Place(*pieces.values(), shape=placed[0].shape, regions=regions))
    terms = sorted(terms, key=_scatters_into_zeros)
    total = terms[0]
    for term in terms[1:]:
        total = ScatterAdd(total, *term.inputs[1:]) if _scatters_into_zeros(term) else total + term
    return total


def _scatters_into_zeros(term: Node) -> bool:
    match term:
        case ScatterAdd(Constant(0)):
            return True
    return False
