"""One program on several processes, over MPI. docs/clusters.md is the manual."""

from gorgo.distributed.broadcasting import broadcast
from gorgo.distributed.job import rank, size
from gorgo.distributed.reducing import all_reduce

__all__ = ["all_reduce", "broadcast", "rank", "size"]


def __dir__() -> list[str]:
    return __all__
