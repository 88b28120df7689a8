"""The processes that share an analysis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from voxlens.callbacks.statistics.moments import CovarianceSums


@dataclass(frozen=True)
class Ranks:
    """The processes of a Lightning strategy, or this process alone.

    Every method is a collective operation, so all ranks must make the same calls in the same order. A value
    that is sent must be picklable and on the CPU.
    """

    strategy: Any = None

    @property
    def rank(self) -> int:
        return getattr(self.strategy, "global_rank", 0)

    @property
    def size(self) -> int:
        return getattr(self.strategy, "world_size", 1)

    def sum(self, values: Tensor) -> Tensor:
        """Replace `values` in place by their sum over ranks, and return them."""
        if self.size == 1:
            return values
        return values.copy_(
            self.strategy.reduce(values.to(self.strategy.root_device).contiguous(), reduce_op="sum")
        )

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's value."""
        return value if self.size == 1 else self.strategy.broadcast(value)

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value, in order of rank."""
        return (
            [value] if self.size == 1 else [self.strategy.broadcast(value, rank) for rank in range(self.size)]
        )

    def merge[Key, Value](self, mapping: Mapping[Key, Value]) -> dict[Key, Value]:
        """Return the union of every rank's `mapping`."""
        return {key: value for part in self.gather(mapping) for key, value in part.items()}

    def sum_covariances(self, sums: CovarianceSums) -> CovarianceSums:
        """Return the sums over every rank's samples, on the CPU if there are several ranks."""
        if self.size == 1:
            return sums
        total = CovarianceSums(sums.exact)
        for part in self.gather(sums.to_cpu()):
            total.merge(part)
        return total
