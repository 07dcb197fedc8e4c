"""Random numbers as nodes, drawn afresh at each call."""

from gorgo.random.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]


def __dir__() -> list[str]:
    return __all__
