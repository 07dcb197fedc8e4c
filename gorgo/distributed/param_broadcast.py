"""`broadcast`: one rank's Params, copied to all."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from gorgo.distributed import job
from gorgo.distributed.tree_order import order_leaves
from gorgo.errors import ArgumentError, GraphError
from gorgo.graph.leaves import Param
from gorgo.graph.origins import current_origin
from gorgo.graph.random_state import RandomState
from gorgo.graph.tree import flatten
from gorgo.vm import VM


def broadcast(params: Any, root: int = 0) -> None:
    """Give a Param, or each of a tree of them, the value that it has on the rank `root`, now.

    Every rank must call it. A compiled function stands for its Params and its optimiser's state,
    but not its random state, so each rank keeps drawing its own numbers.
    """
    if isinstance(params, VM):
        params = {k: p for k, p in params.params.items() if not isinstance(p, RandomState)}
    leaves, ranks = flatten(params), job.current()
    for leaf in leaves:
        if not isinstance(leaf, Param):
            raise ArgumentError(
                f"broadcast takes a Param, a tree of Params or a compiled function, not "
                f"{leaf!r:.60}."
            )
    if not isinstance(root, numbers.Integral) or not 0 <= root < ranks.size:
        raise GraphError(f"broadcast: root must be from 0 to {ranks.size - 1}, not {root!r:.60}.")
    order, label = order_leaves(params)
    sent = [leaves[i] for i in order]
    what = f"a broadcast from rank {root} of {label}: {', '.join(repr(p)[1:-1] for p in sent)}"
    values = [param.value for param in sent]
    with ranks.collective(what, current_origin()) as communicator:
        for value in values:
            communicator.Bcast(value.reshape(-1).view(np.uint8), int(root))
    for param, value in zip(sent, values, strict=True):
        param.value = value
