"""StarGAN-VC2's objective, conversion and analysis."""

import hashlib
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxlens.core.contract import Contents, Tap
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.measures import Measure
from voxlens.core.scoring import Scorer
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Summary, Voice
from voxlens.datamodules.world import Frames
from voxlens.zoo.conversion.base import ConversionModel
from voxlens.zoo.conversion.frames import convert_frames
from voxlens.zoo.conversion.scorer import make_mcd_scorer
from voxlens.zoo.distributed import backward_and_reduce
from voxlens.zoo.registry import register
from voxlens.zoo.schedule import Decay, check_schedule, set_learning_rate
from voxlens.zoo.settings import describe_departures, require_positive
from voxlens.zoo.stargan.auxiliary import AuxiliaryLosses
from voxlens.zoo.stargan.network import Discriminator, Generator, Start
from voxlens.zoo.stargan.speakers import Speakers

GENERATOR, DISCRIMINATOR = 0, 1  # The optimizers' indices.
LOSS_METHODS = {
    "generator": "The weighted sum of the generator's losses.",
    "discriminator": "The squared error of the discriminator's scores: 1 for real, 0 for converted.",
    "adversarial": "The squared error of the discriminator's score for converted speech, against 1.",
    "cycle": "The mean absolute error after converting to the target and back.",
    "identity": "The mean absolute error after converting to the source's own voice.",
    "matching": "The mean absolute distance from the target's most similar training speech.",
    "modulation": "The mean squared log ratio of the output's modulation power to the target's.",
}
LAYER_GROUPS = {"D": ("down", "a down-sampling layer"), "R": ("repeat", "a block conditioned on the target")}


@register("stargan")
class StarGAN(ConversionModel):
    """StarGAN-VC2: converts between many voices, without parallel sentences."""

    excerpt_seconds = 2.0
    speaker_tables = (
        "generator.R*.gamma",
        "generator.R*.beta",
        "discriminator.source",
        "discriminator.target",
    )

    def __init__(
        self,
        width: int = 64,
        channels: int = 256,
        blocks: int = 9,
        residual: bool = False,
        skip: bool = False,
        instance_norm: bool = True,
        first_glu: bool = True,
        flat: bool = False,
        start: Start = "random",
        frozen: list[str] | None = None,
        discriminator_width: int = 64,
        discriminator_norm: bool = True,
        crop: int = 512,
        lr: float = 1e-4,
        discriminator_lr: float | None = None,
        beta1: float = 0.5,
        warmup: int = 0,
        decay: Decay = None,
        critic_steps: int = 1,
        adversarial: float = 1.0,
        adversarial_from: int = 0,
        cycle: float = 10.0,
        identity: float = 5.0,
        identity_steps: int = 10000,
        matching: float = 0.0,
        neighbours: int = 4,
        modulation: float = 0.0,
        first_width: int | None = None,
    ) -> None:
        """Store the settings. The defaults are the paper's.

        Args:
            width: Channels after D1. The other 2-D layers have two and four times as many.
            channels: Channels of the 1-D layers.
            blocks: How many 1-D blocks repeat.
            residual: Add each repeating block's input to its output.
            skip: Add the generator's input to its output, which starts at zero.
            instance_norm: Normalise in the generator. Without it, each block keeps its scale and bias.
            first_glu: Gate D1.
            flat: Take the coefficients as channels, so that both networks convolve over time alone.
            start: How the repeating blocks begin: with random scales and biases for each speaker, with 1
                and 0, or also as rotations that lose nothing of their input.
            frozen: Layers that keep their initial weights, such as '[R2,R3]'.
            discriminator_width: Channels after the discriminator's first layer.
            discriminator_norm: Normalise in the discriminator.
            crop: Frames in a training example.
            lr: The generator's learning rate.
            discriminator_lr: The same as `lr` by default.
            beta1: The decay of Adam's mean gradient, for the generator. The discriminator's is 0.5.
            warmup: Steps over which the rates rise from zero.
            decay: The two steps between which the rates fall to a fiftieth. They are constant by default.
            critic_steps: While the discriminator trains, the generator is updated once in this many steps.
            adversarial: The weight of the adversarial loss.
            adversarial_from: The step at which the discriminator joins in.
            cycle: The weight of the cycle-consistency loss.
            identity: The weight of the identity-mapping loss.
            identity_steps: Steps for which that loss is used.
            matching: The weight of a loss toward the target's most similar training speech.
            neighbours: How many such segments are averaged.
            modulation: The weight of a loss toward the target's modulation spectrum.
            first_width: Channels after D1 alone, where they differ from `width`.
        """
        super().__init__()
        self.save_hyperparameters()
        require_positive(width=width, channels=channels, discriminator_width=discriminator_width)
        require_positive(critic_steps=critic_steps, neighbours=neighbours)
        require_positive(first_width=width if first_width is None else first_width)
        check_schedule(min(lr, discriminator_lr or lr), warmup, decay)
        if blocks < 0 or crop < 64:
            raise VoxlensError("--model.blocks can't be negative, and --model.crop must be 64 or more.")
        self.automatic_optimization = False
        self.needs = Needs(("mcep",), crop, "frames", weigh_by_length=False, min_speakers=2)

    def build(self, summary: Summary) -> None:
        h: Any = self.hparams
        count, size = len(summary.speakers), summary.features.coefficients
        self.generator = Generator(
            count,
            size,
            width=h.width,
            channels=h.channels,
            blocks=h.blocks,
            residual=h.residual,
            skip=h.skip,
            normalize=h.instance_norm,
            first_width=h.first_width,
            first_glu=h.first_glu,
            flat=h.flat,
            start=h.start,
        )
        self.discriminator = Discriminator(
            count, size, width=h.discriminator_width, normalize=h.discriminator_norm, flat=h.flat
        )
        self.speakers = Speakers(summary)
        layers = dict(self.generator.named_children())
        for name in h.frozen or ():
            if name not in layers:
                raise make_unknown_name_error("layer in --model.frozen:", name, layers)
            layers[name].requires_grad_(False)

    def forward(self, mcep: Tensor, target: Tensor) -> Tensor:
        """Convert normalized (B, T, coefficients) to the speakers `target`."""
        return self.generator(mcep, target)

    def training_step(self, batch: Batch) -> Tensor:
        h: Any = self.hparams
        G, D, step = self.generator, self.discriminator, self.global_step
        x, source, mask = self.speakers(batch), batch.speaker, batch.mask[..., None]
        target = self.speakers.choose_target(source, batch.draw)
        adversarial = step >= h.adversarial_from and h.adversarial > 0
        update_g = not adversarial or (step + 1) % h.critic_steps == 0
        losses = {}

        def compute_l1(a: Tensor, b: Tensor) -> Tensor:
            return batch.mean((a - b).abs().mean(2))

        with torch.set_grad_enabled(update_g):
            fake = G(x, target) * mask  # D's update doesn't change it, so both updates share it.

        if adversarial:  # Equation 6, as least squares.
            inputs = torch.cat([x, fake.detach()]), torch.cat([target, source]), torch.cat([source, target])
            real_score, fake_score = D(*inputs).chunk(2)
            losses["discriminator"] = (real_score - 1).square().mean() + fake_score.square().mean()
            self._update(DISCRIMINATOR, losses["discriminator"], ends_step=not update_g)

        if update_g:  # Equation 5. The last two terms are not the paper's, and are off by default.
            if adversarial:
                D.requires_grad_(False)
                losses["adversarial"] = (D(fake, source, target) - 1).square().mean()
                D.requires_grad_(True)
            if h.cycle:
                losses["cycle"] = compute_l1(G(fake, source), x)
            if h.identity and step < h.identity_steps:
                losses["identity"] = compute_l1(G(x, source), x)
            if h.matching:
                losses["matching"] = batch.mean(self.auxiliary.compute_matching_loss(fake, x, source, target))
            if h.modulation:
                losses["modulation"] = self.auxiliary.compute_modulation_loss(fake, x, source, target)
            losses["generator"] = sum(
                h[name] * loss for name, loss in losses.items() if name != "discriminator"
            )
            self._update(GENERATOR, losses["generator"], ends_step=True)

        self.log_losses(losses, step)
        return sum((loss.detach() for loss in losses.values()), x.new_zeros(()))

    def _update(self, index: int, loss: Tensor, *, ends_step: bool) -> None:
        """Step one optimizer. Only a batch's last step uses Lightning's wrapper, which counts it."""
        optimizer = self.trainer.optimizers[index]
        set_learning_rate(optimizer, self.global_step, self.hparams["warmup"], self.hparams["decay"])
        backward_and_reduce(optimizer, self, loss)
        if ends_step:
            self.optimizers()[index].step()  # type: ignore[index]
        else:  # The strategy still takes care of float16's loss scale.
            self.trainer.strategy.optimizer_step(optimizer, lambda: None)
        optimizer.zero_grad()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        h: Any = self.hparams
        return [
            torch.optim.Adam(self.generator.parameters(), h.lr, (h.beta1, 0.999), fused=True),
            torch.optim.Adam(
                self.discriminator.parameters(), h.discriminator_lr or h.lr, (0.5, 0.999), fused=True
            ),
        ]

    def on_fit_start(self) -> None:
        if self.hparams["matching"] or self.hparams["modulation"]:
            self.auxiliary = AuxiliaryLosses(
                self.data, self.speakers, self.hparams["neighbours"], self.device
            )

    def convert(self, frames: Frames, source: Voice, target: str) -> Frames:
        """Convert WORLD frames of a speaker with the statistics `source` to the training speaker `target`."""
        if target not in self.summary.voices:
            raise make_unknown_name_error("target speaker", target, self.summary.voices)
        code = torch.tensor([self.summary.get_speaker_index(target)], device=self.device)

        @torch.no_grad()
        def run_generator(mcep: np.ndarray) -> np.ndarray:
            return self(torch.from_numpy(mcep).to(self.device, torch.float32)[None], code)[0].cpu().numpy()

        return convert_frames(frames, source, self.summary.voices[target], run_generator)

    def measures(self) -> list[Measure]:
        loss = partial(Measure, kind="loss", limits=(0, math.inf))
        return super().measures() + [
            loss(f"train/{name}", f"{name.capitalize()} loss", method=method, detail=index > 1)
            for index, (name, method) in enumerate(LOSS_METHODS.items())
        ]

    def departures(self) -> list[str]:
        sentences = describe_departures(StarGAN, self.hparams)
        if self.hparams["matching"] or self.hparams["modulation"]:
            return ["It trains on losses that StarGAN-VC2 doesn't have, so it is another method.", *sentences]
        return sentences

    def analysis_taps(self) -> list[Tap]:
        period, taps = self.summary.features.frame_period, []
        for name, layer in self.generator.named_children():
            stride = {"D1": 1, "D2": 2, "U1": 2, "U2": 1, "Out": 1}.get(name, 4)
            group, description = LAYER_GROUPS.get(name[0], ("up", "an up-sampling layer"))
            timing: dict[str, Any] = {"hop": stride * period, "offset": (stride - 1) / 2 * period}
            taps.append(Tap(name, layer, unit_axis=1, time_axis=3, group=group, about=description, **timing))
        return taps

    def analysis_targets(self, batch: Batch) -> Tensor:
        """Return the (B,) target speakers of the analysis, which depend only on the utterance id.

        The source is as likely as any other speaker, so the target is independent of the source.
        """
        hashes = [int.from_bytes(hashlib.sha256(ascii(name).encode()).digest()[:4]) for name in batch.ids]
        draws = torch.tensor(hashes, device=batch.speaker.device)
        return self.speakers.trained[draws % len(self.speakers.trained)]

    def analysis_feed(self, batch: Batch) -> Tensor:
        return self(self.speakers(batch), self.analysis_targets(batch))

    def analysis_contents(self, batch: Batch) -> Contents:
        """Add the labels `source_speaker` and `target_speaker`. The target conditions R1 and later layers."""
        contents = batch.contents()
        labels = {
            "source_speaker": contents.labels["speaker"],
            "target_speaker": self.analysis_targets(batch).cpu(),
        }
        names = {
            "source_speaker": contents.classes.get("speaker", self.summary.speakers),
            "target_speaker": self.summary.speakers,
        }
        return replace(contents, labels={**contents.labels, **labels}, classes={**contents.classes, **names})

    def analysis_scorer(self, data: SpeechData) -> Scorer:
        def convert(batch: Batch) -> tuple[str, np.ndarray]:
            (target,) = self.analysis_targets(batch).tolist()
            mcep = self.analysis_feed(batch)[0] * self.speakers.std[target] + self.speakers.mean[target]
            return self.summary.speakers[target], mcep.cpu().numpy()

        return make_mcd_scorer(data, convert)
