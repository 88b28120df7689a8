"""A pretrained speech encoder with a linear head, trained on transcripts or phone labels."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from voxlens.core.contract import Tap
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.scoring import Scorer
from voxlens.datamodules.annotations.segments import read_utterance_segments
from voxlens.datamodules.audio.files import get_duration_seconds
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Summary
from voxlens.datamodules.utterance import Utterance
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.finetune.tasks import ByteTask, CharacterTask, CTCTask, FrameTask, Labels, PhoneTask
from voxlens.zoo.initialization import use_seed
from voxlens.zoo.pretrained.encoder import SpeechEncoder
from voxlens.zoo.pretrained.loading import StoredModelConfig, load_model
from voxlens.zoo.pretrained.model import seed_control
from voxlens.zoo.registry import register
from voxlens.zoo.schedule import Decay, check_schedule, get_rate_factor

log = logging.getLogger("voxlens")

TRANSFER_WARNING = "You have overridden `transfer_batch_to_device`"


@register("finetune")
class Finetune(SpeechModel):
    """A pretrained model, such as Whisper's encoder or wav2vec 2.0, fine-tuned to recognise speech."""

    needs = Needs(("audio",), crop=None)
    excerpt_seconds = 2.0
    task: CTCTask

    def __init__(
        self,
        pretrained: str = "openai/whisper-tiny",
        head: Literal["auto", "phones", "characters", "frames"] = "auto",
        lr: float = 5e-5,
        head_lr: float = 2e-3,
        warmup: int = 100,
        decay: Decay = None,
        train_front_end: bool = False,
        frozen_layers: int = 0,
        fill_window: bool = False,
    ) -> None:
        """Store the settings. `build` loads the model.

        Args:
            pretrained: A Hugging Face model name or a directory, optionally followed by `:LANGUAGE`.
            head: CTC on phones or on characters, or a phone for each frame. `auto` selects phones if at
                least half as many utterances have them as have transcripts, and otherwise characters.
            lr: The peak learning rate of the pretrained weights.
            head_lr: The peak learning rate of the head.
            warmup: Steps over which the rates rise from zero.
            decay: The two steps between which the rates fall to a fiftieth. They are constant by default.
            train_front_end: Train the convolutions C1..Ck too.
            frozen_layers: Freeze this many transformer blocks, and everything before them.
            fill_window: Follow each utterance with silence up to Whisper's 30 s, as in its own training.
                That costs about ten times as much. Other models ignore it.
        """
        super().__init__()
        self.save_hyperparameters()
        check_schedule(lr, warmup, decay)
        if not 0 <= head_lr < float("inf") or frozen_layers < 0:
            raise VoxlensError(
                f"head_lr={head_lr} and frozen_layers={frozen_layers} must be finite and can't be negative."
            )
        self.stored_config: StoredModelConfig | None = None

    def recall(self, checkpoint: dict[str, Any]) -> None:
        """Read the architecture from `checkpoint`, so that `build` does not load the pretrained files."""
        stored = checkpoint.get("finetune")
        if stored and stored["pretrained"] == str(self.hparams["pretrained"]):
            self.stored_config = StoredModelConfig(**stored["blueprint"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        assert self.stored_config is not None
        checkpoint["finetune"] = {
            "pretrained": str(self.hparams["pretrained"]),
            "blueprint": asdict(self.stored_config),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.recall(checkpoint)
        super().on_load_checkpoint(checkpoint)

    def initialise(self, summary: Summary, seed: int) -> Self:
        """Build the model. Only the head is random, so the search for weights to reset is skipped."""
        self.summary, self.seed = summary, seed
        with use_seed(seed):
            self.build(summary)
        return self

    def build(self, summary: Summary) -> None:
        with torch.random.fork_rng(
            devices=[]
        ):  # The head's weights do not depend on how the encoder is made.
            if self.stored_config is None:
                loaded = load_model(self.hparams["pretrained"], with_head=False)
                self.stored_config, adapter, network = loaded.config, loaded.adapter, loaded.network
            else:
                adapter = self.stored_config.build_adapter(with_head=False)
                network = adapter.build_encoder()
        extractor = adapter.build_feature_extractor(self.stored_config.preprocessing)
        self.encoder = SpeechEncoder(network.train(), adapter, extractor, self.hparams["fill_window"])
        self.encoder.check_sample_rate(summary.features.sample_rate)
        self.task = self._create_task(summary)
        self.head = nn.Linear(adapter.output_size, self.task.class_count)
        self.monitor = f"val/{self.task.key}"
        if isinstance(self.task, PhoneTask):
            self.phone_tables = ("head.*",)  # type: ignore[misc]
        self._freeze_layers()

    def _create_task(self, summary: Summary) -> CTCTask:
        head, has_phones = self.hparams["head"], len(summary.phones) > 1
        if head == "characters" or (head == "auto" and not (has_phones and _has_enough_phones(summary))):
            return (CharacterTask if summary.characters else ByteTask)(summary.characters)
        if not has_phones:
            raise VoxlensError(
                f"--model.head {head} needs phone labels, but the training recordings have none. Put a .lab, "
                ".PHN or .TextGrid file beside each, or train on transcripts with --model.head characters."
            )
        timing, sample_rate = self.encoder.output_timing, self.encoder.sample_rate
        if head == "frames":
            return FrameTask(summary.phones, timing.hop / sample_rate, timing.center / sample_rate)
        return PhoneTask(summary.phones)

    def _freeze_layers(self) -> None:
        network, adapter = self.encoder.network, self.encoder.adapter
        frozen_count = self.hparams["frozen_layers"]
        blocks = [
            layer.block or layer.module for layer in self.encoder.layers if layer.group == "transformer"
        ][1:]
        if frozen_count > len(blocks):
            raise VoxlensError(
                f"--model.frozen_layers is {frozen_count}, but the model has only {len(blocks)}."
            )
        if frozen_count:
            network.requires_grad_(False)
            for block in blocks[frozen_count:]:
                block.requires_grad_(True)
        if frozen_count or not self.hparams["train_front_end"]:
            adapter.freeze_front_end(network)
        adapter.freeze_constants(network)

    def forward(self, audio: Tensor) -> Tensor:
        """Return (rows, frames, classes) logits for unpadded (rows, samples) `audio`."""
        return self.head(self.encoder(audio, [audio.shape[1]] * len(audio)))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        warnings.filterwarnings("ignore", TRANSFER_WARNING)

    def teardown(self, stage: str) -> None:
        """Remove the warning filter that `setup` added."""
        warnings.filters[:] = [  # type: ignore[index]
            entry for entry in warnings.filters if getattr(entry[1], "pattern", None) != TRANSFER_WARNING
        ]

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Keep `batch` on the CPU, where features are extracted. The encoder moves the features."""
        return batch

    def _iter_examples(self, batch: Batch) -> Iterator[tuple[int, Tensor, Labels]]:
        """Yield the row index, (1, samples) audio and labels of each utterance that has the task's labels."""
        phones = batch.contents().segments.get("phone", [()] * len(batch.ids))
        for row, length in enumerate(self.encoder.get_lengths(batch)):
            labels = Labels(batch.texts[row], phones[row])
            if self.task.encode_labels(labels):
                yield row, batch["audio"][row : row + 1, :length], labels

    def _is_trainable(self, sample_count: int, labels: Labels) -> bool:
        """Return whether `sample_count` samples give enough frames for the encoder and for `labels`."""
        min_frames = max(self.encoder.adapter.min_training_frames, self.task.count_required_frames(labels))
        return self.encoder.output_timing.count_frames(sample_count) >= min_frames

    def training_step(self, batch: Batch) -> Tensor:
        factor = get_rate_factor(self.global_step, self.hparams["warmup"], self.hparams["decay"])
        for group, key in zip(self.trainer.optimizers[0].param_groups, ("lr", "head_lr"), strict=True):
            group["lr"] = factor * self.hparams[key]
        # LayerDrop leaves parameters unused. A zero gradient for each keeps the devices synchronized.
        first_values = [weight.flatten()[0] for weight in self.parameters() if weight.requires_grad]
        total = 0 * torch.stack(first_values).sum()
        for row, audio, labels in self._iter_examples(batch):
            if self._is_trainable(audio.shape[1], labels):
                with _seed_augmentation(int(batch.draw[row]), self.device):
                    total = total + self.task.compute_loss(self(audio)[0], labels)
        loss = total / (batch.count / self.encoder.output_timing.hop)
        self.log_losses({"loss": loss})
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainable = [weight for weight in self.encoder.parameters() if weight.requires_grad]
        groups = [{"params": trainable}, {"params": list(self.head.parameters())}]
        return torch.optim.AdamW(groups, self.hparams["lr"], betas=(0.9, 0.98), weight_decay=0, foreach=True)

    def _read_labels(self, utterance: Utterance) -> Labels:
        if isinstance(self.task, PhoneTask):
            return Labels("", read_utterance_segments(utterance, "phone", self.data.phone_folding))
        return Labels(utterance.text, ())

    def on_fit_start(self) -> None:
        """Log how many recordings are skipped and why, or raise if none can be trained on."""
        training, validation = self.data.utterances["train"], self.data.utterances["val"]
        missing_reason = f"no {self.task.label_kind}"
        skipped: Counter[str] = Counter()
        for utterance in training:
            labels = self._read_labels(utterance)
            if not self.task.encode_labels(labels):
                skipped[missing_reason] += 1
            elif not self._is_trainable(
                round(get_duration_seconds(utterance) * self.encoder.sample_rate), labels
            ):
                skipped[f"too few frames for the {self.task.label_kind}"] += 1
        reasons = ", ".join(f"{count:,} with {reason}" for reason, count in skipped.items())
        message = (
            f"Fine-tuning skips {skipped.total():,} of {len(training):,} training recordings: {reasons}."
        )
        if skipped.total() == len(training):
            raise VoxlensError(
                f"{message} It needs transcripts in .txt files beside the recordings, or phone labels, with "
                "at most one symbol for each frame."
            )
        if skipped and self.trainer.is_global_zero:
            log.warning(message)
        if not any(self.task.encode_labels(self._read_labels(utterance)) for utterance in validation):
            log.warning(f"The validation recordings have {missing_reason}, so no best.ckpt is written.")

    def validation_step(self, batch: Batch) -> None:
        self._evaluate_batch(batch, "val")

    def test_step(self, batch: Batch) -> None:
        self._evaluate_batch(batch, "test")

    def _evaluate_batch(self, batch: Batch, split: str) -> None:
        """Log each value weighted by its denominator, so that the mean is the rate over the whole split."""
        loss_key, error_key = f"{split}/loss", f"{split}/{self.task.key}"
        for _, audio, labels in self._iter_examples(batch):
            if not batch.is_mine:
                self.log_mean(loss_key)
                self.log_mean(error_key)
                continue
            logits = self(audio)[0]
            if len(logits) >= self.task.count_required_frames(labels):
                self.log_mean(loss_key, self.task.compute_loss(logits, labels) / len(logits), len(logits))
            else:  # The loss is infinite. The errors still count.
                self.log_mean(loss_key)
            error_count, symbol_count = self.task.count_errors(logits, labels)
            self.log_mean(error_key, error_count / max(symbol_count, 1), symbol_count)

    def _describe_error(self, key: str, label: str) -> Measure:
        limits = (0.0, 1.0 if isinstance(self.task, FrameTask) else math.inf)  # Insertions are unbounded.
        return Measure(key, label, better="lower", method=self.task.method, limits=limits)

    def measures(self) -> Sequence[Measure]:
        splits = {"val": "validation", "test": "test", "train": "training"}
        errors = [
            self._describe_error(f"{split}/{self.task.key}", f"{self.task.label}, {splits[split]}")
            for split in ("val", "test")
        ]
        losses = [
            Measure(
                f"{split}/loss",
                f"Loss, {name}",
                kind="loss",
                unit="nats a frame",
                better="lower",
                limits=(0.0, math.inf),
            )
            for split, name in splits.items()
        ]
        return [*errors, *losses]

    def route_taps(self, taps: Sequence[Tap]) -> list[Tap]:
        """Move taps on transformers' own modules to outlets, which have the correct lengths and timing."""
        return self.encoder.route_taps(taps)

    def analysis_taps(self) -> list[Tap]:
        return self.encoder.list_taps()

    def analysis_feed(self, batch: Batch) -> object:
        return self.encoder.encode_windows(batch["audio"], self.encoder.get_lengths(batch))

    def analysis_unrelated(self, seed: int = 0) -> "Finetune":
        """Build the same architecture with random weights. Each `seed` gives an independent draw."""
        control = type(self)(**self.hparams)
        control.stored_config = self.stored_config
        with seed_control(seed):
            control.build(self.summary)
        return control

    def analysis_scorer(self, data: SpeechData) -> Scorer:
        def count_errors(batch: Batch) -> tuple[float, float]:
            examples = self._iter_examples(batch)
            return next(
                (self.task.count_errors(self(audio)[0], labels) for _, audio, labels in examples), (0, 0)
            )

        return Scorer(self._describe_error(self.task.key, self.task.label), count_errors)


def _has_enough_phones(summary: Summary) -> bool:
    """Return whether at least half as many utterances have phones as have transcripts.

    Labels that exist in both the training and the validation split take priority over those that do not.
    """
    phone_counts, text_counts = (
        [counts[kind] for counts in summary.label_counts.values()] for kind in ("phones", "text")
    )
    return (all(phone_counts), 2 * sum(phone_counts)) >= (all(text_counts), sum(text_counts))


@contextmanager
def _seed_augmentation(seed: int, device: torch.device) -> Iterator[None]:
    """Seed dropout and masking within the block, so that they do not depend on the number of devices."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
