"""Sums of products that stream and merge, and from which means and covariances follow.

A sample x is lifted to [u, |u|^2, 1], where u = x - origin. Products of lifted samples then hold the
count, the means, the covariances and the fourth moments of debiased CKA in one matrix. Moving the
origin is a linear map of that matrix, so sums that began at different origins can still be added.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Self

import torch
from torch import Tensor

from voxlens.core.errors import VoxlensError
from voxlens.core.threads import limit_blas_threads, limit_torch_threads, map_in_threads

CHUNK_SIZE = 4096
"""Samples per matrix product. float32 rounding accumulates only within a chunk."""
MAX_THREAD_BYTES = 2**29
"""The memory limit for the chunks and products of all threads."""
ORIGIN_SAMPLES = 1024
"""Samples from which the origin is chosen."""


def choose_origin(samples: Tensor, exact: bool) -> Tensor:
    """Return a point near the mean of (samples, units), so that no large offset enters a product.

    Its type is the type in which to multiply: float32 where that is safe, unless `exact`.
    """
    subsample = samples[:: max(1, len(samples) // ORIGIN_SAMPLES)]
    mean = subsample.mean(0, dtype=torch.float64)
    if exact or subsample.dtype == torch.float64 or not subsample.is_cpu:
        return mean
    deviation = (subsample - mean.float()).square_().mean(0).sqrt()
    if not 1e-6 < float(deviation.max()) < 1e4:  # Fourth powers must stay within float32's range.
        return mean
    # A value that recurs, such as a ReLU's zero, would round the same way each time it was summed.
    # About an origin with few binary digits, its products need no rounding.
    grid = (deviation / 4).log2().floor().exp2()
    return torch.where(grid > 0, (mean / grid).round() * grid, mean).float()


def lift(samples: Tensor, origin: Tensor, out: Tensor) -> Tensor:
    """Write (samples, units) into `out`, which is (samples, units + 2)."""
    offsets = torch.sub(samples.to(out.device), origin.to(out), out=out[:, :-2])
    out[:, -2] = offsets.norm(dim=1).square()
    out[:, -1] = 1
    return out


def _move_rows(values: Tensor, step: Tensor) -> None:
    """Rewrite the rows [u, |u|^2, 1] of (..., units + 2, columns) for u + step."""
    ones = values[..., -1, :]
    values[..., -2, :] += 2 * step @ values[..., :-2, :] + (step @ step) * ones
    values[..., :-2, :].addcmul_(step[:, None], ones[..., None, :])


@dataclass
class Products:
    """The sum over samples of lift(x) lift(y)'."""

    values: Tensor
    """(..., x's units + 2, y's units + 2) float64. Leading axes are folds."""
    left: Tensor
    """x's origin."""
    right: Tensor
    """y's origin."""

    def move(self, left: Tensor, right: Tensor) -> "Products":
        """Change the origins, in place."""
        _move_rows(self.values, self.left.double() - left.double())
        _move_rows(self.values.mT, self.right.double() - right.double())
        self.left, self.right = left, right
        return self

    def center(self, folds: Tensor | None = None) -> "Products":
        """Return the total about its means, over all folds or those selected by the mask `folds`."""
        stack = self.values.reshape(-1, *self.values.shape[-2:])
        total = stack.sum(0) if folds is None else torch.tensordot(folds.to(stack), stack, 1)
        count = total[-1, -1].clamp(min=1)
        means = self.left + total[:-2, -1] / count, self.right + total[-1, :-2] / count
        return Products(total, self.left, self.right).move(*means)

    @property
    def counts(self) -> Tensor:
        """The samples in each fold."""
        return self.values[..., -1, -1]


@dataclass
class Covariance:
    """The centered products of one matrix with itself."""

    products: Products

    @property
    def count(self) -> int:
        return round(float(self.products.counts))

    @property
    def mean(self) -> Tensor:
        return self.products.left

    @property
    def scatter(self) -> Tensor:
        """X'X for centred X, (units, units). Over `count`, it is the covariance matrix."""
        return self.products.values[:-2, :-2]

    @cached_property
    def eigendecomposition(self) -> tuple[Tensor, Tensor]:
        """The scatter's eigenvalues, largest first, and its eigenvectors as columns."""
        values, vectors = torch.linalg.eigh(self.scatter)
        return values.flip(0).clamp(min=0), vectors.flip(1)

    def find_varying_units(self, resolution: float = 1e-13) -> Tensor:
        """Return a mask of the units whose standard deviation exceeds `resolution` times their mean."""
        return self.scatter.diagonal() > self.count * (resolution * self.mean) ** 2


@dataclass
class Moments:
    """The covariances and cross products of two matrices over the same samples."""

    x: Covariance
    y: Covariance
    products: Products

    @property
    def cross(self) -> Tensor:
        """X'Y for centred X and Y."""
        return self.products.values[:-2, :-2]


class CovarianceSums:
    """Streaming products of one or more matrices over the same samples, by fold, in constant memory.

        sums = CovarianceSums()
        sums.add(x, y, fold=3)
        sums.covariance().scatter, sums.moments(sums.folds != 3).cross

    Args:
        exact: Take every product in float64. Without it, float32 data on a CPU is multiplied in float32 and
            summed in float64, which is twice as fast and good to about 1e-6.
    """

    def __init__(self, exact: bool = True) -> None:
        self.exact = exact
        self.origins: list[Tensor] = []
        self._sums: dict[int, dict[tuple[int, int], Tensor]] = {}

    @property
    def folds(self) -> Tensor:
        """The folds that have samples, in order. A mask over folds has a value for each of these."""
        return torch.tensor(sorted(self._sums))

    def add(self, *matrices: Tensor, fold: int | Tensor = 0) -> Self:
        """Add the same samples of each (samples, units) matrix. `fold` is one index, or one per sample."""
        if len(matrices[0]) == 0:
            return self
        self.origins = self.origins or [choose_origin(side, self.exact) for side in matrices]
        if isinstance(fold, Tensor):
            for fold_index in fold.unique().tolist():
                self.add(*(side[fold == fold_index] for side in matrices), fold=fold_index)
            return self
        sums = self._get_fold_sums(fold, [side.shape[1] for side in matrices])
        on_cpu, threads = self.origins[0].is_cpu, torch.get_num_threads()
        chunk_size = CHUNK_SIZE if on_cpu else 8 * CHUNK_SIZE
        chunks = list(zip(*(side.split(chunk_size) for side in matrices), strict=True))
        width = sum(side.shape[1] for side in matrices)
        # With enough chunks and memory, threads process separate chunks. Otherwise they share each product.
        fits_in_memory = threads * 8 * width * (chunk_size + 5 * width) <= MAX_THREAD_BYTES
        is_parallel = on_cpu and fits_in_memory and 1 < threads <= len(chunks) // 2
        with limit_torch_threads(1), limit_blas_threads() if is_parallel else nullcontext():
            chunk_products = (
                map_in_threads(self._multiply, chunks, threads=threads)
                if is_parallel
                else map(self._multiply, chunks)
            )
            for parts in chunk_products:
                for pair, total in sums.items():
                    total += parts[pair]
        return self

    def merge(self, other: "CovarianceSums") -> Self:
        """Add the samples that `other` has seen."""
        self.origins, self.exact = self.origins or other.origins, self.exact and other.exact
        for fold, other_sums in other._sums.items():
            for (i, j), total in self._get_fold_sums(fold, [len(origin) for origin in other.origins]).items():
                values, left, right = (
                    t.to(total, copy=True) for t in (other_sums[i, j], *other._get_origins(i, j))
                )
                total += Products(values, left, right).move(*self._get_origins(i, j)).values
        return self

    def to_cpu(self) -> "CovarianceSums":
        """Return the same sums on the CPU."""
        result = CovarianceSums(self.exact)
        result.origins = [origin.cpu() for origin in self.origins]
        result._sums = {
            fold: {pair: t.cpu() for pair, t in sums.items()} for fold, sums in self._sums.items()
        }
        return result

    def get_products(self, i: int = 0, j: int = 0) -> Products:
        """Return the products of matrix i with matrix j, where i <= j, by fold."""
        if not self._sums:
            raise VoxlensError("There are no samples.")
        return Products(
            torch.stack([self._sums[fold][i, j] for fold in sorted(self._sums)]), *self._get_origins(i, j)
        )

    def compute_covariance(self, folds: Tensor | None = None, side: int = 0) -> Covariance:
        """Return one matrix's covariance, over all folds or those selected by the mask `folds`."""
        return Covariance(self.get_products(side, side).center(folds))

    def compute_moments(self, folds: Tensor | None = None) -> Moments:
        """Return the first two matrices' moments, over all folds or those selected by the mask `folds`."""
        return Moments(
            self.compute_covariance(folds, 0),
            self.compute_covariance(folds, 1),
            self.get_products(0, 1).center(folds),
        )

    def _get_origins(self, i: int, j: int) -> tuple[Tensor, Tensor]:
        return self.origins[i], self.origins[j]

    def _get_fold_sums(self, fold: int, units: list[int]) -> dict[tuple[int, int], Tensor]:
        if units != (expected_units := [len(origin) for origin in self.origins]):
            raise VoxlensError(f"Earlier pieces had {expected_units} units, and this one has {units}.")
        if fold not in self._sums:
            self._sums[fold] = {
                (i, j): self.origins[0].new_zeros(units[i] + 2, units[j] + 2, dtype=torch.float64)
                for i, j in combinations_with_replacement(range(len(units)), 2)
            }
        return self._sums[fold]

    def _multiply(self, matrices: Sequence[Tensor]) -> dict[tuple[int, int], Tensor]:
        """Return every pair's products, as the blocks of one symmetric product."""
        edges = [0, *accumulate(len(origin) + 2 for origin in self.origins)]
        blocks = [slice(*ends) for ends in pairwise(edges)]
        widest = max((origin.dtype for origin in self.origins), key=lambda dtype: dtype.itemsize)
        lifted = self.origins[0].new_empty(len(matrices[0]), edges[-1], dtype=widest)
        for side, origin, block in zip(matrices, self.origins, blocks, strict=True):
            lift(side, origin, lifted[:, block])
        # NumPy computes only half of a symmetric product.
        product = torch.from_numpy(lifted.numpy().T @ lifted.numpy()) if lifted.is_cpu else lifted.T @ lifted
        return {(i, j): product[a, b] for i, a in enumerate(blocks) for j, b in enumerate(blocks) if i <= j}
