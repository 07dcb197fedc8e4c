"""Kernels by op and backend, and what every backend gives the VM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from gorgo.graph.node import Composite, Node
from gorgo.rewrite import Rule, rewrite

F = TypeVar("F", bound=Callable[..., Any])
_KERNELS: dict[tuple[type[Node], str], Callable[..., Any]] = {}


def kernel(op: type[Node], backend: str) -> Callable[[F], F]:
    """Register the decorated function as a backend's kernel for an op and its subclasses.

    For `"numpy"` it takes the node and returns `run(arrays, sizes)`. For `"native"` it takes the
    node and returns an `ExternKernel`, or None if it does not apply to that node.
    """

    def register(function: F) -> F:
        _KERNELS[op, backend] = function
        return function

    return register


def kernel_for(node: Node, backend: str) -> Any:
    """What the most specific kernel registered for this node's op makes of it, or None."""
    for op in type(node).__mro__:
        if function := _KERNELS.get((op, backend)):
            return function(node)
    return None


def has_kernel(op: type[Node], backend: str) -> bool:
    """Whether a kernel is registered for an op, though it may not apply to every node."""
    return any((base, backend) in _KERNELS for base in op.__mro__)


def expansion(backend: str) -> Rule:
    """The rule that expands each composite op for which a backend has no kernel."""

    def expand(node: Composite) -> Node | None:
        return node.expand() if kernel_for(node, backend) is None else None

    return rewrite(Composite)(expand)


class Timing(NamedTuple):
    """The time that one instruction took in one call, over all the steps of any loop around it."""

    label: str
    nodes: Sequence[Node]  # the ops whose work it does
    seconds: float
    tasks: int = 1  # into how many parts, which threads may share, it is cut


class Runner(Protocol):
    """A tape, prepared for one backend."""

    @property
    def call(self) -> Callable[..., Any]:
        """The function itself: arguments in, the tree of outputs out, and the updates made."""

    @property
    def tape(self) -> Any:
        """The instructions as this backend runs them, for printing."""

    def timings(self, *args: Any, **kwargs: Any) -> list[Timing]:
        """Run once, making no update, and time each instruction."""
