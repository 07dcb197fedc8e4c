"""Random numbers as nodes, drawn afresh at each call."""

from gorgo.graph.random_state import RandomState as RandomState  # old pickles name it here
from gorgo.random.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]


def __dir__() -> list[str]:
    return __all__
