"""The WaveNet network. Activations are (batch, time, channels)."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.core.errors import VoxlensError
from voxlens.zoo.fast_paths import Check, FastPathGuard
from voxlens.zoo.onednn import Linear, get_compute_dtype, tanh
from voxlens.zoo.wavenet.mulaw import LEVELS
from voxlens.zoo.wavenet.stack import GatedStack


class GatedLayer(nn.Module):
    """z = tanh(W_f * x + V_f c) sigmoid(W_g * x + V_g c), for the one-hot phone and speaker c."""

    def __init__(self, units: int, skip_units: int, dilation: int, *, phones: int, speakers: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.dilated = Linear(2 * units, 2 * units)  # from x[t - dilation] and x[t], to filter and gate
        sizes = {"phone": phones, "speaker": speakers}
        self.tables = nn.ParameterDict({name: torch.zeros(n, 2 * units) for name, n in sizes.items() if n})
        self.residual = Linear(units, units)
        self.skip = Linear(units, skip_units)
        # Hook points.
        self.filter, self.gate, self.stream = nn.Identity(), nn.Identity(), nn.Identity()

    def forward(self, x: Tensor, conditions: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the residual stream x + W_r z, and the skip output W_s z."""
        past = F.pad(x, (0, 0, self.dilation, 0))[:, : x.shape[1]]
        preactivation = self.dilated(torch.cat([past, x], 2))
        for name, table in self.tables.items():
            preactivation = preactivation + F.embedding(conditions[name], table)
        f, g = preactivation.chunk(2, 2)
        z = tanh(self.filter(f)) * self.gate(g).sigmoid()
        return self.stream(x + self.residual(z)), self.skip(z)


class StackedWeights(NamedTuple):
    """All layers' weights, stacked as `GatedStack` takes them."""

    w_in: Tensor
    b_in: Tensor
    w_out: Tensor
    b_out: Tensor


def make_smooth_table(columns: int, cycles: float) -> Tensor:
    """Return (256, columns) sinusoids of the code, with unit variance and up to `cycles` periods."""
    position = torch.linspace(-0.5, 0.5, LEVELS)[:, None]
    frequency = cycles ** torch.rand(columns)
    return math.sqrt(2) * torch.sin(2 * math.pi * (frequency * position + torch.rand(columns)))


class WaveNetNetwork(nn.Module):
    """Blocks of gated layers, whose summed skip outputs give the next sample's distribution.

    Its inputs are mu-law codes (B, T) and, if it has tables for them, phones (B, T) and speakers (B,).
    """

    def __init__(
        self,
        blocks: int,
        layers_per_block: int,
        units: int,
        skip_units: int,
        *,
        phones: int = 0,
        speakers: int = 0,
        smooth_start: bool = False,
    ) -> None:
        super().__init__()
        self.phones, self.speakers, self.smooth_start = phones, speakers, smooth_start
        self.dilations = [2**n for n in range(layers_per_block)] * blocks
        self.embedding = nn.Embedding(LEVELS, units)
        layers = [GatedLayer(units, skip_units, n, phones=phones, speakers=speakers) for n in self.dilations]
        self.layers = cast(Sequence[GatedLayer], nn.ModuleList(layers))
        self.hidden = Linear(skip_units, skip_units)
        self.output = Linear(skip_units, LEVELS)
        self.original_submodules = list(self.modules())[1:]

    @property
    def receptive_fields(self) -> list[int]:
        """The receptive field of each layer, in samples."""
        layers = zip_longest(self.layers, self.dilations[: len(self.layers)], fillvalue=0)
        return [1 + span for span in accumulate(getattr(layer, "dilation", n) for layer, n in layers)]

    def allows_fast_path(self, check: Check) -> bool:
        """Return whether the network is unmodified, and a fast path passes the numerical `check`."""
        return GUARD.is_allowed(self, check) and [layer.dilation for layer in self.layers] == self.dilations

    def make_check_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return fixed codes, phones and speakers that are longer than the usual dilations."""
        shape = 2, min(max(self.dilations), 1024) + 32
        values = torch.randint(2**16, shape, generator=torch.Generator().manual_seed(0))
        return values % LEVELS, values // LEVELS % max(self.phones, 1), values[:, 0] % max(self.speakers, 1)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give neighboring codes similar input and output weights, if `smooth_start` is set."""
        if self.smooth_start:
            self.embedding.weight.copy_(make_smooth_table(self.embedding.embedding_dim, 2))
            self.output.weight.copy_(make_smooth_table(self.output.in_features, 16) * 0.3)

    def forward(self, codes: Tensor, phones: Tensor | None = None, speaker: Tensor | None = None) -> Tensor:
        """Return (B, T, 256) logits. Position t depends on the codes up to t, and predicts code t + 1."""
        if self.training and torch.is_grad_enabled() and self.allows_fast_path(check_fused_forward):
            return self.forward_fused(codes, phones, speaker)
        x, conditions = self.embedding(codes), self._get_conditions(phones, speaker)
        skips = x.new_zeros(())
        for layer in self.layers:
            x, skip = layer(x, conditions)
            skips = skips + skip.to(skips.dtype)
        if x.requires_grad:  # Nothing reads the last stream, but DDP needs a gradient for every weight.
            skips = skips + 0 * x[..., :1]
        return self.output(self.hidden(skips.relu()).relu())

    def forward_fused(self, codes: Tensor, phones: Tensor | None, speaker: Tensor | None) -> Tensor:
        """Compute `forward` with all gated layers as one `GatedStack` operation."""
        x, conditions = self.embedding(codes), self._get_conditions(phones, speaker)
        one_hot = [
            conditions[name].expand_as(codes)[..., None] == torch.arange(size, device=codes.device)
            for name, size in self._get_table_sizes().items()
        ]
        weights = (weight.to(get_compute_dtype(x)) for weight in self.stack_weights())
        skips = GatedStack.apply(x, *weights, torch.cat(one_hot, 2) if one_hot else None, self.dilations)
        return self.output(self.hidden(skips.relu()).relu())

    def stack_weights(self) -> StackedWeights:
        def stack(part: str, name: str) -> Tensor:
            return torch.stack([getattr(getattr(layer, part), name) for layer in self.layers])

        tables = [
            torch.stack([layer.tables[name].T for layer in self.layers]) for name in self._get_table_sizes()
        ]
        return StackedWeights(
            torch.cat([stack("dilated", "weight"), *tables], 2),
            stack("dilated", "bias"),
            torch.cat([stack("residual", "weight"), stack("skip", "weight")], 1),
            torch.cat([stack("residual", "bias"), stack("skip", "bias")], 1),
        )

    def _get_table_sizes(self) -> dict[str, int]:
        return {name: size for name, size in (("phone", self.phones), ("speaker", self.speakers)) if size}

    def _get_conditions(self, phones: Tensor | None, speaker: Tensor | None) -> dict[str, Tensor]:
        """Return the (B, T) or (B, 1) row indices for each table."""
        inputs = {"phone": phones, "speaker": None if speaker is None else speaker[:, None]}
        conditions = {name: rows for name in self._get_table_sizes() if (rows := inputs[name]) is not None}
        if missing := self._get_table_sizes().keys() - conditions.keys():
            raise VoxlensError(f"This WaveNet is conditioned on the {min(missing)}, and was given none.")
        return conditions


def check_fused_forward(network: WaveNetNetwork) -> None:
    """Assert that `forward_fused` gives the logits and gradients of the plain `forward`."""
    inputs, parameters = network.make_check_inputs(), list(network.parameters())
    outputs = network.forward_fused(*inputs), network(*inputs)
    actual, expected = ((y, *torch.autograd.grad(y.square().mean(), parameters)) for y in outputs)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


GUARD = FastPathGuard(
    [GatedLayer, WaveNetNetwork, Linear, nn.Embedding, nn.Identity, nn.ModuleList, nn.ParameterDict]
)
