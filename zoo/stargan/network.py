"""The 2-1-2D gated generator and the projection discriminator.

Tensors are (batch, channels, height, time) in channels-last memory, the layout that oneDNN and cuDNN
convolve fastest. The 1-D layers have a height of 1, and so has every layer of a `flat` network, which takes
the coefficients as channels.
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Pair = tuple[int, int]
Start = Literal["random", "neutral", "orthogonal"]
STRIDE = 4  # frames for each position of the 1-D layers
GLU_VARIANCE = 0.3  # for inputs of unit variance
EPSILON = 1e-5


def make_convolution(
    inputs: int, outputs: int, kernel: Pair, stride: int, *, flat: bool, transposed: bool = False
) -> nn.Conv2d | nn.ConvTranspose2d:
    """Return a convolution without a bias, padded so that only the stride changes the size."""
    kernel, strides = (1 if flat else kernel[0], kernel[1]), (1 if flat else stride, stride)
    padding = (kernel[0] - 1) // 2, (kernel[1] - 1) // 2
    layer_class = nn.ConvTranspose2d if transposed else nn.Conv2d
    return layer_class(inputs, outputs, kernel, strides, padding, bias=False)


def as_image(mcep: Tensor, flat: bool) -> Tensor:
    """Map (B, T, M) to (B, 1, M, T), or to (B, M, 1, T) if `flat`."""
    return mcep.mT.unsqueeze(2 if flat else 1).clone(memory_format=torch.channels_last)


def instance_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """Return gamma (x - mean) / std + beta, for x of (B, H, T, C), and gamma and beta of (B or 1, 1, 1, C).

    The mean and standard deviation are each example's own, over height and time, in evaluation too.
    """
    centered = x - x.mean((1, 2), keepdim=True)
    variance = (centered * centered).mean((1, 2), keepdim=True).to(gamma.dtype)
    return torch.addcmul(beta.to(x.dtype), centered, (gamma * (variance + EPSILON).rsqrt()).to(x.dtype))


class Block(nn.Module):
    """Convolution, instance norm, GLU. With `speakers`, the norm is conditional (equation 7)."""

    def __init__(
        self,
        conv: nn.Conv2d | nn.ConvTranspose2d,
        *,
        normalize: bool = True,
        gate: bool = True,
        speakers: int = 0,
        residual: bool = False,
        start: Start = "neutral",
    ) -> None:
        super().__init__()
        self.conv, self.normalize, self.gate, self.residual = conv, normalize, gate, residual
        self.gamma = nn.Parameter(torch.ones(max(speakers, 1), conv.out_channels))
        self.beta = nn.Parameter(torch.zeros(max(speakers, 1), conv.out_channels))
        self.start = start

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if not (self.normalize or self.residual):  # Otherwise each layer would shrink the signal to a third.
            inputs = self.conv.weight.numel() / self.conv.out_channels
            inputs /= math.prod(self.conv.stride) if self.conv.transposed else 1
            self.conv.weight.normal_(0, (inputs * (GLU_VARIANCE if self.gate else 1)) ** -0.5)
        if self.start == "random":  # As a linear map of a one-hot code starts: a weight plus a bias.
            bound = len(self.gamma) ** -0.5
            for table in (self.gamma, self.beta):
                table.uniform_(-bound, bound).add_(torch.empty(table.shape[1]).uniform_(-bound, bound))
        if self.start == "orthogonal":  # A random rotation of each position, through gates that barely move.
            values, gates = self.conv.weight.chunk(2)
            values.zero_()[..., 0, 1] = nn.init.orthogonal_(torch.empty(values.shape[:2]))
            self.gamma[:, len(gates) :] = 0.1

    def forward(self, x: Tensor, speaker: Tensor | None = None) -> Tensor:
        tables = (t if speaker is None else F.embedding(speaker, t) for t in (self.gamma, self.beta))
        gamma, beta = (table[:, None, None] for table in tables)
        y = self.conv(x).movedim(1, 3)  # With the axes in memory's order, so are their gradients.
        if self.normalize:
            y = instance_norm(y, gamma, beta)
        else:
            y = beta.to(y.dtype).addcmul(y, gamma.to(y.dtype))
        y = (F.glu(y) if self.gate else y).movedim(3, 1)
        return x + y if self.residual else y


class InputLayer(nn.Module):
    """A convolution of the input, and a GLU."""

    def __init__(self, inputs: int, channels: int, kernel: Pair, *, bias: bool, gate: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, channels * (2 if gate else 1), kernel, padding="same", bias=bias)
        self.gate = gate

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x).movedim(1, 3)
        return (F.glu(y) if self.gate else y).movedim(3, 1)


class Unfold(nn.Module):
    """UC: from the 1-D layers' channels back to an image."""

    def __init__(self, channels: int, image_channels: int, height: int) -> None:
        super().__init__()
        self.conv, self.height = nn.Conv2d(channels, image_channels * height, 1, bias=False), height

    def forward(self, x: Tensor) -> Tensor:
        image = self.conv(x)[:, :, 0].unflatten(1, (-1, self.height))
        return image.contiguous(memory_format=torch.channels_last)


class OutputLayer(nn.Module):
    """The last convolution. With `skip`, it starts at zero and the input is added."""

    def __init__(self, channels: int, outputs: int, *, skip: bool) -> None:
        super().__init__()
        self.conv, self.skip = make_convolution(channels, outputs, (7, 7), 1, flat=outputs > 1), skip

    def reset_parameters(self) -> None:
        if self.skip:
            nn.init.zeros_(self.conv.weight)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        y = self.conv(x).to(source.dtype)
        return source + y if self.skip else y


class Generator(nn.Module):
    """The 2-1-2D generator: D1 to D3, DC, the conditional blocks R1 to Rn, UC, U1, U2 and Out."""

    def __init__(
        self,
        speakers: int,
        coefficients: int = 36,
        *,
        width: int = 64,
        channels: int = 256,
        blocks: int = 9,
        residual: bool = False,
        skip: bool = False,
        normalize: bool = True,
        first_width: int | None = None,
        first_glu: bool = True,
        flat: bool = False,
        start: Start = "random",
    ) -> None:
        super().__init__()
        self.flat = flat
        inputs, height = (coefficients, 1) if flat else (1, coefficients // STRIDE)

        def make_block(inputs: int, outputs: int, *, up: bool = False) -> Block:
            conv = make_convolution(inputs, 2 * outputs, (4, 4 if up else 8), 2, flat=flat, transposed=up)
            return Block(conv, normalize=normalize)

        self.D1 = InputLayer(inputs, first_width or width, (1 if flat else 3, 9), bias=False, gate=first_glu)
        self.D2 = make_block(first_width or width, 2 * width)
        self.D3 = make_block(2 * width, 4 * width)
        self.DC = Block(
            nn.Conv2d(4 * width * height, channels, 1, bias=False), normalize=normalize, gate=False
        )
        self.repeating = [f"R{n + 1}" for n in range(blocks)]
        for name in self.repeating:
            conv = make_convolution(channels, 2 * channels, (1, 3), 1, flat=flat)
            block = Block(conv, normalize=normalize, speakers=speakers, residual=residual, start=start)
            self.add_module(name, block)
        self.UC = Unfold(channels, 4 * width, height)
        self.U1 = make_block(4 * width, 2 * width, up=True)
        self.U2 = make_block(2 * width, width, up=True)
        self.Out = OutputLayer(width, inputs, skip=skip)

    def forward(self, mcep: Tensor, target: Tensor) -> Tensor:
        """Convert normalized (B, T, coefficients) to the speakers `target`. T may be any length."""
        frames = mcep.shape[1]
        # Instance norm needs two positions to have a variance.
        source = as_image(F.pad(mcep, (0, 0, 0, max(-frames % STRIDE, 2 * STRIDE - frames))), self.flat)
        x = self.D3(self.D2(self.D1(source)))
        x = self.DC(x.flatten(1, 2)[:, :, None].contiguous(memory_format=torch.channels_last))
        for name in self.repeating:
            x = getattr(self, name)(x, target)
        x = self.Out(self.U2(self.U1(self.UC(x))), source)
        return x.flatten(1, 2)[..., :frames].mT


class Discriminator(nn.Module):
    """The projection discriminator, conditioned on both the source and the target."""

    def __init__(
        self,
        speakers: int,
        coefficients: int = 36,
        *,
        width: int = 64,
        normalize: bool = True,
        flat: bool = False,
    ) -> None:
        super().__init__()
        self.flat = flat
        self.layers = nn.Sequential(
            InputLayer(coefficients if flat else 1, width, (1 if flat else 3, 3), bias=True),
            *(
                Block(make_convolution(n * width, 4 * n * width, (3, 3), 2, flat=flat), normalize=normalize)
                for n in (1, 2, 4)
            ),
            Block(make_convolution(8 * width, 16 * width, (1, 5), 1, flat=flat), normalize=normalize),
        )
        self.score = nn.Linear(8 * width, 1)
        # The projection: a linear map of both speakers' one-hot codes, kept as a table for each.
        self.source = nn.Parameter(torch.zeros(speakers, 8 * width))
        self.target = nn.Parameter(torch.zeros(speakers, 8 * width))
        self.bias = nn.Parameter(torch.zeros(8 * width))

    def reset_parameters(self) -> None:
        bound = (2 * len(self.source)) ** -0.5
        for table in (self.source, self.target, self.bias):
            nn.init.uniform_(table, -bound, bound)

    def forward(self, mcep: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """Return (B,) scores of (B, T, coefficients) as a conversion from `source` to `target`. 1 is real."""
        features = self.layers(as_image(mcep, self.flat))
        pooled = features.sum((2, 3), dtype=mcep.dtype)
        projection = F.embedding(source, self.source) + F.embedding(target, self.target) + self.bias
        with torch.autocast(mcep.device.type, enabled=False):  # The losses need more digits than bfloat16's.
            mean_score = self.score(pooled / features[0, 0].numel())[:, 0]
        return mean_score + (pooled * projection).mean(1)
