"""One program on several processes, over MPI. docs/clusters.md is the manual."""

from gorgo.distributed.job import rank, size
from gorgo.distributed.param_broadcast import broadcast
from gorgo.distributed.reduce import all_reduce

__all__ = ["all_reduce", "broadcast", "rank", "size"]


def __dir__() -> list[str]:
    return __all__
