"""One thread's work at one iteration of a loop nest. Ops use the same C expressions as on a CPU."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gorgo.codegen.expr import CALL
from gorgo.codegen.gpu.writer import FAULT, FIRST_SITE, GroupWriter
from gorgo.codegen.values import Lanes, Term
from gorgo.codegen.writer import tag
from gorgo.graph.dtypes import BOOL, INDEX, DType
from gorgo.loopir.loop_nest import Buffer, LoopNest, Store, Value, literal
from gorgo.schedule.gpu import length_of
from gorgo_native import library

_COMPARISON = re.compile(r"\{0\} ([=!])= (\{1\}|0)")
_CALLS_AND_SUMS = re.compile(r"(\{\d+\}|[a-z_]\w*\(|[-+(), ])*")
_ARITHMETIC = re.compile(r"(\{\d+\}|[-+*() ])*")


def suits_gpus(expression: str, dtype: DType) -> bool:
    """Whether an op's expression means the same on a GPU, which has no C library of its own."""
    known = library.functions(tag(dtype), 1, gpu=True)
    if not known.issuperset(CALL.findall(expression)) or re.search(r"\b[A-Z]\w\w", expression):
        return False
    plain = _CALLS_AND_SUMS.fullmatch(expression) or _COMPARISON.fullmatch(expression)
    return dtype.kind != "c" or plain is not None


class Scalars(Lanes):
    """Scalar values on a GPU, where complex numbers are pairs and signed overflow is undefined."""

    def apply(self, expression: str, args: Sequence[Term], dtype: DType) -> str:
        first = args[0]
        if first.dtype.kind == "c" and (match := _COMPARISON.fullmatch(expression)):
            other = self.literal(literal(0, first.dtype)) if match[2] == "0" else args[1]
            return (
                f"GG_{'ALL' if match[1] == '=' else 'ANY'}({first.text} {match[1]}= {other.text})"
            )
        integer = all(arg.dtype == dtype for arg in args) and dtype.kind in "iu"
        if integer and _ARITHMETIC.fullmatch(expression):
            wrapping = "u64" if dtype.itemsize == 8 else "u32"
            args = [arg._replace(text=f"({wrapping}){arg.text}") for arg in args]
        return super().apply(expression, args, dtype)

    def cast(self, term: Term, dtype: DType) -> str:
        if dtype == BOOL or "c" not in (term.dtype.kind, dtype.kind):
            return super().cast(term, dtype)
        parts = [term.text, "0"]
        if term.dtype.kind == "c":
            parts = [f"GG_REAL({term.text})", f"GG_IMAG({term.text})"]
        if dtype.kind != "c":
            return f"({tag(dtype)}){parts[0]}"
        return f"gg_make_{self.type(dtype)}({', '.join(parts)})"


class Point:
    """The values and the stores of a nest, once each of its axes has been given an index."""

    def __init__(self, w: GroupWriter, nest: LoopNest) -> None:
        self.w, self.nest, self.scalars = w, nest, Scalars(w)
        self.indices: list[str | None] = [None] * len(nest.shape)
        self.terms: dict[int, Term] = {}

    def locate(self, axes: Sequence[int], number: str) -> None:
        """Unravel the flat index `number` into an index for each of `axes`."""
        w = self.w
        for i, axis in enumerate(axes):
            inner = length_of(self.nest, axes[i + 1 :])
            text = number if inner == 1 else f"{number} / {w.size(inner)}"
            text += f" % {w.size(self.nest.shape[axis])}" if i else ""
            self.indices[axis] = w.fresh("x")
            w.line(f"const i64 {self.indices[axis]} = {text};")

    def compute(self, positions: Iterable[int] | None = None) -> None:
        """Write some of the values, in order; by default, all of them."""
        for position in range(len(self.nest.values)) if positions is None else positions:
            self.terms[position] = self._write_value(self.nest.values[position])

    def _write_value(self, value: Value) -> Term:
        scalars, args = self.scalars, [self.terms[i] for i in value.args]
        if value.kind == "literal":
            return scalars.literal(value)
        if value.kind == "check":
            text = self._check_index(value, args[0].text)
        elif value.kind == "load":
            text, guard = self.element(value.what, value)
            text += " != 0" if value.dtype == BOOL else ""
            if guard:
                text = f"{guard} ? {text} : {scalars.literal(literal(0, value.dtype)).text}"
        elif value.kind == "index":
            assert value.at is not None
            text = self.w.position(value.at, self.indices)
        elif value.kind == "cast":
            text = scalars.cast(args[0], value.dtype)
        else:
            text = scalars.apply(value.what, args, value.dtype)
        return scalars.define(text, value.dtype, wide=False)

    def _check_index(self, check: Value, index: str) -> str:
        assert check.at is not None
        w, sites = self.w, self.w.source.sites
        lowest, length = w.size(check.scales[0]), w.size(check.at.offset)
        site = w.size(FIRST_SITE + len(sites))
        bad = f"gg_bad_index({w.operand(FAULT)}, {site}, {index}, {length})"
        sites.append(check.what)
        inside = f"{index} < 0 ? {index} + {length} : {index}"
        return f"{index} < {lowest} || {index} >= {length} ? {bad} : {inside}"

    def element(self, buffer: Buffer, access: Value | Store) -> tuple[str, str | None]:
        """C for the element that an access addresses, and for its bounds guard if it needs one.

        After a bad index, threads go on with index 0, which is out of bounds for an empty axis.
        """
        assert access.at is not None
        w, position = self.w, self.w.position(access.at, self.indices)
        if not access.args:
            return f"{w.operand(buffer)}[{position}]", None
        for arg, scale in zip(access.args, access.scales, strict=True):
            position += f" + {self.terms[arg].text} * {w.size(scale)}"
        at = self.scalars.define(position, INDEX, wide=False).text
        return f"{w.operand(buffer)}[{at}]", f"(u64){at} < (u64){w.size(buffer.size)}"

    def store(self, store: Store, term: Term) -> None:
        """Store a value, combined with the old one if the store accumulates."""
        element, guard = self.element(store.buffer, store)
        text = term.text
        if store.onto and store.combine:
            old = Term(element, term.dtype)
            text = self.scalars.apply(store.combine.expression, [term, old], term.dtype)
        self.w.line(f"{f'if ({guard}) ' if guard else ''}{element} = {text};")
