"""Reading held-out batches from a user's loader on every rank, without changing its state."""

import copy
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from voxlens.callbacks.activations.ranks import Ranks
from voxlens.core.errors import VoxlensError
from voxlens.core.tensors import iterate_tensors, view_bytes

MAX_BYTES = 8 * 2**30
MAX_BATCHES = 100_000
"""Held-out data over either limit is rejected, so that reading an infinite loader terminates."""
MAX_SAMPLED_BATCHES = 4096
"""The number of leading batches from which a validation loader is sampled."""
MAX_SAMPLED_BYTES = 2**31


def map_tensors(batch: Any, transform: Callable[[Tensor], Tensor]) -> Any:
    """Return a batch of the same structure, with `transform` applied to each tensor."""
    from lightning_utilities.core.apply_func import apply_to_collection

    return apply_to_collection(batch, Tensor, transform, allow_frozen=True)


def copy_to(batch: Any, device: torch.device) -> Any:
    """Return the batch with its tensors copied to `device`, so that a model may modify them."""
    return map_tensors(batch, lambda tensor: tensor.to(device, copy=True))


def _count_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in iterate_tensors(batch))


def _remove_sharding(sampler: Any) -> Any:
    """Return a sampler over all ranks' indices in place of a DistributedSampler."""
    if type(sampler) is DistributedSampler:
        return DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    if type(getattr(sampler, "sampler", None)) is DistributedSampler:
        sampler = copy.copy(sampler)
        sampler.sampler = _remove_sharding(sampler.sampler)
    return sampler


@contextmanager
def _isolate_loader(data: Iterable[Any]) -> Iterator[Iterable[Any]]:
    """Yield a copy of the loader, since its workers and generators belong to the training run."""
    with ExitStack() as stack:
        if isinstance(data, DataLoader):
            data = copy.copy(data)
            samplers = {name: _remove_sharding(getattr(data, name)) for name in ("sampler", "batch_sampler")}
            vars(data).update(samplers, persistent_workers=False)  # A DataLoader refuses plain assignment.
            for generator in {data.generator, getattr(data.sampler, "generator", None)}:
                if isinstance(generator, torch.Generator):
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(0)
        yield data


def read_all(data: Iterable[Any]) -> list[Any]:
    """Return every batch, on the CPU."""
    batches: list[Any] = []
    size = 0
    with _isolate_loader(data) as loader:
        for batch in loader:
            size += _count_bytes(batch)
            if size > MAX_BYTES or len(batches) == MAX_BATCHES:
                raise VoxlensError(
                    f"The held-out data is over {MAX_BYTES >> 30} GB or {MAX_BATCHES:,} batches, and all "
                    "of it is kept in memory. Give a part of it as `data=`."
                )
            # A generator may reuse one buffer for every batch, so only a list's batches go uncopied.
            batches.append(batch if isinstance(data, list) else copy_to(batch, torch.device("cpu")))
    return (
        map_tensors(batches, Tensor.cpu) if any(not t.is_cpu for t in iterate_tensors(batches)) else batches
    )


def read_sample(data: Iterable[Any], get_count: Callable[[Any], int]) -> tuple[list[Any], bool]:
    """Return a seeded sample of `get_count(first_batch)` batches, and whether the byte limit reduced it."""
    batches: list[Any] = []
    rng, capacity, requested_count, index = random.Random(0), 0, 0, 0
    with _isolate_loader(data) as loader:
        for index, batch in enumerate(islice(loader, MAX_SAMPLED_BATCHES)):
            if index == 0:
                requested_count = get_count(batch)
                capacity = max(1, min(requested_count, MAX_SAMPLED_BYTES // max(_count_bytes(batch), 1)))
            if index < capacity:
                batches.append(copy_to(batch, torch.device("cpu")))
            elif (slot := rng.randrange(index + 1)) < capacity:
                batches[slot] = copy_to(batch, torch.device("cpu"))
    return batches, capacity < min(requested_count, index + 1)


def _compute_digest(batch: Any) -> bytes:
    hasher = hashlib.blake2b()
    for tensor in iterate_tensors(batch):
        hasher.update(view_bytes(tensor).numpy().data)
    return hasher.digest()


def gather_batches(batches: list[Any], ranks: Ranks) -> list[Any]:
    """Return all ranks' batches without duplicates, since a custom sampler or dataset may shard them."""
    if ranks.size == 1:
        return batches
    digests = ranks.gather([_compute_digest(batch) for batch in batches])
    local_digests, lower_rank_digests = (
        digests[ranks.rank],
        {digest for rank_digests in digests[: ranks.rank] for digest in rank_digests},
    )
    if all(rank_digests == local_digests for rank_digests in digests):
        return batches
    unique_batches = [
        batch
        for batch, digest in zip(batches, local_digests, strict=True)
        if digest not in lower_rank_digests
    ]
    return [batch for part in ranks.gather(unique_batches) for batch in part]
