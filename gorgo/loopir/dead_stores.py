"""Dead store elimination."""

from __future__ import annotations

from gorgo.loopir.ir import Kernel, Program


def remove_dead_stores(program: Program) -> None:
    """Drop the stores that nothing reads, and the nests and kernels that are then idle."""
    needed, kept = set(program.results), []
    for statement in reversed(program.statements):
        if isinstance(statement, Kernel):
            nests = []
            for nest in reversed(statement.nests):
                nest = nest.with_stores(store for store in nest.stores if store.buffer in needed)
                needed.update(nest.reads)
                nests += [nest] if nest.values else []
            statement.nests = nests[::-1]
        needed.update(statement.reads)
        kept += [statement] if not isinstance(statement, Kernel) or statement.nests else []
    program.statements = kept[::-1]
