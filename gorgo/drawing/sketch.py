"""From a graph to a picture: which nodes get a box, what it says, and what is around it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_letters
from typing import NamedTuple

from gorgo.control.call import Call
from gorgo.control.cond import Cond
from gorgo.control.custom_ops import CustomDerivative
from gorgo.control.scan import Scan
from gorgo.control.while_loop import While
from gorgo.drawing.picture import Arrow, Box, Group, Kind, Path, Picture
from gorgo.graph.function import Function, HigherOrderOp
from gorgo.graph.leaves import Constant, Input, Param, SizeValue
from gorgo.graph.node import MultiOutputOp, Node, Result
from gorgo.graph.origins import Origin
from gorgo.graph.traversal import toposort
from gorgo.ops.arithmetic import Add, Maximum, Minimum, Mul
from gorgo.ops.contraction import Contract
from gorgo.ops.elementwise import Cast, Where
from gorgo.ops.logic import Equal, Logical, NotEqual
from gorgo.ops.views import Broadcast, Reshape

SYMMETRIC = (Add, Mul, Maximum, Minimum, Equal, NotEqual, Logical)
CHOICE = ("if", "then", "else")
MOST_CELLS = 8
# Settings that the type already shows, or that mean nothing to a reader.
UNSHOWN = frozenset(
    {"shape", "dtype", "name", "body", "bodies", "needs", "moves", "regions", "keepdims"}
)


class Source(NamedTuple):
    """Where an operand comes from: a box, or none for a number that is written in place."""

    box: Box | None
    text: str = ""  # the number, or which of the box's results


class Place(NamedTuple):
    """The groups around a body, and the scopes that they already stand for."""

    path: Path = ()
    scope: tuple[str, ...] = ()


def where_from(nodes: Iterable[Node]) -> str:
    """The source lines that made some nodes, with their text."""
    origins = dict.fromkeys(Origin(node.origin.file, node.origin.line) for node in nodes)
    return "\n".join(
        f"{os.path.basename(origin.file)}:{origin.line}  {origin.code}".rstrip()
        for origin in list(origins)[:8]
    )


class Sketch:
    """Builds a picture. Ops are grouped by fused instruction if there are any, else by scope."""

    def __init__(
        self,
        names: Mapping[int, str],
        instructions: Mapping[Node, Group] | None,
        seconds: Mapping[Node, float],
    ) -> None:
        self.picture = Picture()
        self._names = names  # of Params, by the id of their storage
        self._instructions, self._seconds = instructions, seconds
        self._titles: dict[Function, str] = {}
        self._counts: Counter[str] = Counter()
        self._scopes: dict[tuple[Path, str, bool], Group] = {}

    def add_results(self, results: Sequence[Node], titles: Sequence[str]) -> None:
        sources = self._graph(results, {}, Place())
        for node, source, title in zip(results, sources, titles, strict=True):
            self._terminal(title, "output", node, (), source)

    def _graph(
        self, outputs: Sequence[Node], known: dict[Node, Source], place: Place
    ) -> list[Source]:
        results: dict[Node, list[Source]] = {}
        fixed: set[Node] = set()
        for node in toposort(outputs):
            if node in known:
                continue
            if isinstance(node, Result):
                known[node] = results[node.inputs[0]][node.index]
                continue
            operands = [known[x] for x in node.inputs]
            if isinstance(node, Constant) and node.scalar is not None:
                known[node] = Source(None, _number(node))
            elif isinstance(node, SizeValue):
                known[node] = Source(None, str(node.of))
            elif isinstance(node, Broadcast | Cast | Reshape) and operands[0].box is None:
                known[node] = operands[0]
            elif isinstance(node, Broadcast | Cast) and node.inputs[0] in fixed:
                known[node] = operands[0]
                fixed.add(node)
            elif isinstance(node, Scan | While):
                results[node] = self._loop(node, operands, place)
            elif isinstance(node, Cond):
                results[node] = self._cond(node, operands, place)
            else:
                known[node] = Source(box := self._op(node, operands, place))
                if isinstance(node, MultiOutputOp):
                    results[node] = [
                        Source(box, f"[{i}]" if len(node.types) > 1 else "")
                        for i in range(len(node.types))
                    ]
                elif isinstance(node, Constant):
                    fixed.add(node)
        return [known[node] for node in outputs]

    def _path(self, node: Node, place: Place) -> Path:
        path, scope, gradient = place.path, node.origin.scope, node.origin.gradient
        if self._instructions is not None:
            group = self._instructions.get(node)
            return path if group is None or group in path else (*path, group)
        if isinstance(node, Input) or scope[: len(place.scope)] != place.scope:
            return path
        # A scope's gradient has a box of its own, or arrows would run both ways between scopes.
        for name in scope[len(place.scope) :]:
            new = Group(f"{name} (gradient)" if gradient else name, "scope", gradient)
            path = (*path, self._scopes.setdefault((path, name, gradient), new))
        return path

    def _add(self, box: Box, operands: Sequence[Source] = ()) -> Box:
        self.picture.boxes.append(box)
        for i, (tail, text) in enumerate(operands):
            if tail is not None:
                self.picture.arrows.append(Arrow(tail, box, i if box.operands else None, text))
        return box

    def _op(self, node: Node, operands: Sequence[Source], place: Place) -> Box:
        title = self._define(node) if isinstance(node, HigherOrderOp) else node.name
        kind: Kind = "gradient" if node.origin.gradient else "forward"
        if isinstance(node, Param):
            title, kind = self._names.get(id(node.storage), title), "param"
        elif isinstance(node, Input | Constant):
            kind = "input" if isinstance(node, Input) else "constant"
        types = node.types if isinstance(node, MultiOutputOp) else [node.type]
        details = [*_settings(node), *map(str, types)]
        path, cells = self._path(node, place), _cells(node, operands)
        tooltip = where_from([node]) + "\n(its gradient)" * node.origin.gradient
        box = Box(title, kind, details, path, cells, tooltip, self._seconds.get(node))
        return self._add(box, operands)

    def _terminal(self, title: str, kind: Kind, node: Node, path: Path, *sources: Source) -> Box:
        """A box that names a value where it enters or leaves a graph."""
        details = [*(f"= {text}" for box, text in sources if box is None), str(node.type)]
        return self._add(Box(title, kind, details, path, tooltip=where_from([node])), sources)

    def _inside(self, node: HigherOrderOp, title: str, place: Place) -> Place:
        gradient = node.origin.gradient
        title += " (gradient)" * gradient
        group = Group(title, "control", gradient, where_from([node]), self._seconds.get(node))
        return Place((*self._path(node, place), group), node.origin.scope)

    def _body(self, body: Function, arguments: Sequence[Source], place: Place) -> list[Source]:
        return self._graph(body.outputs, dict(zip(body.arguments, arguments, strict=True)), place)

    def _define(self, op: HigherOrderOp) -> str:
        """Draw the bodies of an op that is one box, such as a call, once. Gives the box's title."""
        for body in op.bodies:
            if body not in self._titles:
                title = op.attrs.get("label", op.name) + (
                    " (gradient)" if op.origin.gradient else ""
                )
                self._counts[title] += 1
                title += f" #{self._counts[title]}" if self._counts[title] > 1 else ""
                self._titles[body] = title
                group = Group(f"function {title}", "control", op.origin.gradient, where_from([op]))
                place = Place((group,), op.origin.scope)
                ports = [
                    Source(self._terminal(f"argument {i}", "port", x, place.path))
                    for i, x in enumerate(body.arguments)
                ]
                for i, source in enumerate(self._body(body, ports, place)):
                    self._terminal(f"result {i}", "port", body.outputs[i], place.path, source)
        return ", ".join(self._titles[body] for body in op.bodies)

    def _loop(self, node: Scan | While, operands: Sequence[Source], place: Place) -> list[Source]:
        body, count = node.body, node.carries
        carries = [f"carry {i}" for i in range(count)]
        if isinstance(node, Scan):
            title = f"scan: {node.length} steps" + " in reverse" * node.reverse
            elements = [f"item of xs {i}" for i in range(node.sequences)]
        else:
            title, carries, elements = "while_loop", ["condition", *carries[:-1]], []
        inner = self._inside(node, title, place)
        entries = [
            self._terminal(name, "port", x, inner.path, source)
            for name, x, source in zip(carries + elements, body.arguments, operands, strict=False)
        ]
        sources = self._body(body, [*map(Source, entries), *operands[len(entries) :]], inner)
        names = [f"next {name}" for name in carries]
        names += [f"stacked {i}" for i in range(len(sources) - count)]
        exits = [
            self._terminal(name, "port", result, inner.path, source)
            for name, result, source in zip(names, node.results, sources, strict=True)
        ]
        pairs = zip(exits[:count], entries, strict=False)
        self.picture.arrows += [Arrow(tail, head, back=True) for tail, head in pairs]
        return list(map(Source, exits))

    def _cond(self, node: Cond, operands: Sequence[Source], place: Place) -> list[Source]:
        inner = self._inside(node, "cond", place)
        branches = []
        for name, body in zip(("then", "else"), node.bodies, strict=True):
            group = Group(name, "control", node.origin.gradient)
            own = inner._replace(path=(*inner.path, group))
            branches.append(self._body(body, operands[1:], own))
        exits = []
        for i, (type_, *values) in enumerate(zip(node.types, *branches, strict=True)):
            sources = [operands[0], *values]
            cells, tooltip = _named(sources, CHOICE), where_from([node])
            box = Box(f"result {i}", "port", [str(type_)], inner.path, cells, tooltip)
            exits.append(Source(self._add(box, sources)))
        return exits


def _number(node: Constant) -> str:
    return f"{node.scalar:.6g}" if node.dtype.kind in "fc" else str(node.scalar)


def _settings(node: Node) -> list[str]:
    if isinstance(node, Constant):
        small = node.value.size <= 4 and node.dtype.kind != "c"
        return [f"[{', '.join(f'{x:.4g}' for x in node.value.flat)}]"] if small else []
    if isinstance(node, Contract) and "labels" in node.attrs:
        a, b, out = ("".join(ascii_letters[(8 + i) % 52] for i in part) for part in node.labels)
        return [f"{a}, {b} → {out}"]
    shown = [
        f"{key}={value[0] if isinstance(value, tuple) and len(value) == 1 else value}"
        for key, value in node.attrs.items()
        if key not in UNSHOWN
        and not isinstance(node, Call | CustomDerivative)
        and value is not None
        and value is not False
    ]
    return [", ".join(shown)] if shown else []


def _cells(node: Node, operands: Sequence[Source]) -> list[str]:
    numbers = any(source.box is None for source in operands)
    ordered = len(operands) > 1 and not isinstance(node, SYMMETRIC)
    if len(operands) > MOST_CELLS or not (numbers or ordered):
        return []
    return _named(operands, CHOICE if isinstance(node, Where) else "•" * len(operands))


def _named(operands: Sequence[Source], names: Iterable[str]) -> list[str]:
    return [name if box else text for (box, text), name in zip(operands, names, strict=False)]
