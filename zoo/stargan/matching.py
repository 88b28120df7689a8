"""Pseudo-parallel data: for a segment of speech, the most similar segments by another speaker.

Each speaker gets a linear map into a space that all share. It is found without labels or parallel
sentences, by alternating nearest-neighbour search with multi-set CCA on the pairs that the search finds.
That joint fit takes a few speakers at most. The others are then fitted to their space one at a time, so the
time grows in proportion to the number of speakers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.core.threads import map_in_threads
from voxlens.datamodules.cache import compute_digest, load_or_compute
from voxlens.zoo.onednn import linear

HOP = 4  # frames between keys
CONTEXT = (-12, -8, -4, 0, 4, 8, 12)  # the frames in a key
SHARED_DIMENSIONS = 16  # dimensions of the shared space
BLOCK_SIZE = 64  # keys; a block gives one neighbour at most, since adjacent keys are near-copies
ROUNDS, QUERIES, PARTNERS = 10, 2000, 3
MAX_ANCHORS = 8  # speakers in the joint fit
JOINING_ROUNDS = 8  # for each other speaker
JOINING_KEYS = 48 * BLOCK_SIZE  # the anchors' keys that such a speaker searches


def _gather_windows(frames: Tensor, centers: Tensor, offsets: Tensor) -> Tensor:
    """Map (..., T, M) to (..., centers, offsets, M), repeating the edge frames."""
    return frames[..., (centers[:, None] + offsets).clamp(0, frames.shape[-2] - 1), :]


def extract_contexts(mcep: Tensor) -> Tensor:
    """Map (..., T, M) to (..., T / HOP, context, M), after smoothing over five frames."""
    time = torch.arange(mcep.shape[-2], device=mcep.device)
    smooth = _gather_windows(mcep, time, torch.arange(-2, 3, device=mcep.device)).mean(-2)
    return _gather_windows(
        smooth, time[::HOP], torch.arange(CONTEXT[0], CONTEXT[-1] + 1, HOP, device=mcep.device)
    )


def compute_keys(context: Tensor, projection: Tensor) -> Tensor:
    """Map (..., context, M) to unit vectors, in which the middle frame has the largest weight."""
    position = torch.arange(len(CONTEXT), device=context.device) - len(CONTEXT) // 2
    return F.normalize((context @ projection * (-(position[:, None] ** 2) / 8).exp()).flatten(-2), dim=-1)


@torch.no_grad()
def _search(queries: Tensor, bank: Tensor) -> Tensor:
    """Return the index of the nearest key to each query. NumPy's argmax is much faster than torch's."""
    return torch.cat([torch.from_numpy(linear(part, bank).numpy().argmax(1)) for part in queries.split(256)])


def fit_joint_maps(context: Sequence[Tensor], scale: Tensor) -> Tensor:
    """Return (speakers, M, SHARED_DIMENSIONS) maps, starting from the low coefficients weighted by `scale`.

    With B the covariance between speakers over matched frames, and W that within them, the maps are
    the leading solutions of B v = r W v, each weighted by r^3.
    """
    speakers, size, middle = len(context), len(scale), len(CONTEXT) // 2
    generator = torch.Generator().manual_seed(0)
    maps = torch.diag(scale.sqrt())[:, :SHARED_DIMENSIONS].expand(speakers, -1, -1)
    for _ in range(ROUNDS):
        banks = [
            compute_keys(speaker_context, projection)
            for speaker_context, projection in zip(context, maps, strict=True)
        ]
        between, within = torch.zeros(2, speakers, size, speakers, size, dtype=torch.float64)
        for a in range(speakers):
            others = (a + 1 + torch.randperm(speakers - 1, generator=generator)[:PARTNERS]) % speakers
            for b in others.tolist():
                query_indices = torch.randperm(len(banks[a]), generator=generator)[:QUERIES]
                matches = _search(banks[a][query_indices], banks[b])
                x, y = context[a][query_indices, middle].double(), context[b][matches, middle].double()
                for p, q, left, right in ((a, b, x, y), (b, a, y, x)):
                    between[p, :, q] += left.T @ right
                    within[p, :, p] += left.T @ left + 1e-4 * len(left) * torch.eye(size)
        whiten = torch.linalg.inv(torch.linalg.cholesky(within.view(speakers * size, -1)))
        correlation, vectors = torch.linalg.eigh(whiten @ between.view_as(whiten) @ whiten.T)
        maps = (whiten.T @ vectors * correlation.clamp(min=0) ** 3)[:, -SHARED_DIMENSIONS:].float()
        maps = maps.view(speakers, size, -1) / maps.abs().max()
    return maps


def fit_shared_space(frames: Tensor, lengths: Tensor, scale: Tensor) -> Tensor:
    """Return the map of each speaker, for (speakers, T, M) `frames` that repeat after `lengths`.

    The anchors are spread over the speakers with the most speech. Any other speaker starts from the anchors'
    mean map, and alternates the search with the rotation of its whitened frames that brings them nearest to
    their neighbours in the shared space.
    """
    if len(frames) <= MAX_ANCHORS:
        return fit_joint_maps([extract_contexts(mcep) for mcep in frames], scale)
    candidates = (lengths >= lengths.sort().values[-max(MAX_ANCHORS, len(frames) // 2)]).nonzero()[:, 0]
    anchors = candidates[torch.linspace(0, len(candidates) - 1, MAX_ANCHORS).round().long()].tolist()
    context, middle = extract_contexts(frames[anchors]), len(CONTEXT) // 2
    fitted = fit_joint_maps(list(context), scale)
    generator = torch.Generator().manual_seed(0)
    key_indices = torch.randperm(context.shape[:2].numel(), generator=generator)[:JOINING_KEYS]
    bank = compute_keys(context, fitted[:, None]).flatten(0, 1)[key_indices]
    anchor_points = (context[:, :, middle] @ fitted).flatten(0, 1)[key_indices].double()

    def fit_speaker(speaker: int) -> Tensor:
        if speaker in anchors:
            return fitted[anchors.index(speaker)]
        windows = extract_contexts(frames[speaker, : lengths[speaker]])
        windows, projection = windows[:: 1 + len(windows) // QUERIES], fitted.mean(0)
        for _ in range(JOINING_ROUNDS):
            # Search in both directions, as in the joint fit, to cover the sounds of both sides.
            queries = compute_keys(windows, projection)
            key_slice = slice(None, None, 1 + len(bank) // len(windows))
            x = torch.cat([windows[:, middle], windows[_search(bank[key_slice], queries), middle]]).double()
            y = torch.cat([anchor_points[_search(queries, bank)], anchor_points[key_slice]])
            whiten = torch.linalg.inv(torch.linalg.cholesky(x.T @ x / len(x) + 1e-4 * torch.eye(len(scale))))
            left, _, right = torch.linalg.svd(whiten @ x.T @ y, full_matrices=False)
            projection = (whiten.T @ left @ right * anchor_points.square().mean(0).sqrt()).float()
        return projection

    return torch.stack(list(map_in_threads(fit_speaker, range(len(frames)), "Matching speakers", threads=1)))


def find_nearest(similarity: Tensor, count: int) -> Tensor:
    """Map (..., keys) to the (..., count) best keys from different blocks. It is much faster than topk."""
    blocks = similarity.unflatten(-1, (-1, BLOCK_SIZE))
    best = blocks.amax(-1).topk(min(count, blocks.shape[-2])).indices
    return best * BLOCK_SIZE + blocks.take_along_dim(best[..., None], -2).argmax(-1)


class Matcher(nn.Module):
    """Searches each speaker's training frames. It has no weights, and isn't saved."""

    frames: Tensor
    maps: Tensor
    banks: Tensor

    def __init__(self, frames: Sequence[Tensor], scale: Tensor, neighbor_count: int) -> None:
        """Take each speaker's normalized (T, M) `frames`, and each coefficient's deviation `scale`."""
        super().__init__()
        self.neighbor_count = neighbor_count
        length = HOP * BLOCK_SIZE * -(-max(map(len, frames)) // (HOP * BLOCK_SIZE))
        tiled = torch.stack([mcep[torch.arange(length) % len(mcep)] for mcep in frames])
        lengths = torch.tensor([len(mcep) for mcep in frames])
        settings = CONTEXT, SHARED_DIMENSIONS, ROUNDS, QUERIES, MAX_ANCHORS, JOINING_ROUNDS, JOINING_KEYS
        key = compute_digest("shared space", settings, lengths.tolist(), scale.numpy(), *tiled.numpy())
        maps = torch.from_numpy(load_or_compute(key, lambda: fit_shared_space(tiled, lengths, scale).numpy()))
        banks = torch.zeros(len(frames), length // HOP, len(CONTEXT) * SHARED_DIMENSIONS)
        for bank, mcep, projection, size in zip(banks, tiled, maps, -(-lengths // HOP), strict=True):
            # The tiled repeats are excluded.
            bank[:size] = compute_keys(extract_contexts(mcep), projection)[:size]
        for name, values in (("frames", tiled), ("maps", maps), ("banks", banks)):
            self.register_buffer(name, values, persistent=False)

    @torch.no_grad()
    def forward(self, mcep: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """Return (B, T, M): the mean of the target's nearest segments, cross-faded between keys."""
        queries = compute_keys(extract_contexts(mcep), self.maps[source, None])
        if queries.is_cpu:  # There, copying a bank for each example costs more than the search.
            pairs = zip(queries, target.tolist(), strict=True)
            matches = torch.stack(
                [find_nearest(query @ self.banks[speaker].T, self.neighbor_count) for query, speaker in pairs]
            )
        else:
            matches = find_nearest(queries @ self.banks[target].mT, self.neighbor_count)
        offsets = torch.arange(-HOP, HOP, device=mcep.device)
        indices = (HOP * matches[..., None] + offsets).clamp(0, self.frames.shape[1] - 1)
        before, after = self.frames[target[:, None, None, None], indices].mean(2).split(HOP, 2)
        fade = offsets[HOP:, None] / HOP
        following = torch.cat([before[:, 1:], after[:, -1:]], 1)
        return (after * (1 - fade) + following * fade).flatten(1, 2)[:, : mcep.shape[1]]
