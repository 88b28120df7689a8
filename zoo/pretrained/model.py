"""A pretrained model under the analysis contract."""

import copy
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from voxlens.adapters import EncoderDecoderAdapter
from voxlens.core.contract import Contents, Tap
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.scoring import Scorer
from voxlens.datamodules.batch import Batch, Needs
from voxlens.zoo.initialization import use_seed
from voxlens.zoo.pretrained.decoder import TextDecoder
from voxlens.zoo.pretrained.encoder import SpeechEncoder
from voxlens.zoo.pretrained.loading import LoadedModel, copy_model, load_model
from voxlens.zoo.pretrained.transcripts import compute_edit_distance, normalize_text

log = logging.getLogger("voxlens")

CONTROL_SEED = 1_618_033_988
"""An unusual seed, so that a control never equals the initial weights of a user's model."""


def seed_control(seed: int) -> AbstractContextManager[None]:
    """Seed torch's generator for the control with index `seed`, and restore it after the block."""
    return use_seed((CONTROL_SEED + seed) % 2**32)


class Pretrained(nn.Module):
    """A Hugging Face speech encoder, with its CTC head or decoder if it has one and a tokenizer.

    The transformers modules are `encoder.network`, `decoder.network` and `head`.

    Attributes:
        language: The language that the model is set to, or None if it has no fixed language.
    """

    needs = Needs(("audio",))

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__()
        network, adapter = loaded.network, loaded.adapter
        self._network_class, self._origin = type(network), loaded._replace(network=None)
        self._network_config, self.language = network.config, loaded.language
        extractor = adapter.build_feature_extractor(loaded.config.preprocessing)
        self.encoder = SpeechEncoder(adapter.find_encoder(network), adapter, extractor)
        self.head = adapter.find_ctc_head(network)
        self.decoder: TextDecoder | None = None
        decoder = adapter.find_decoder(network)
        if decoder is not None and isinstance(adapter, EncoderDecoderAdapter):
            self.decoder = TextDecoder(decoder, adapter, loaded.files, loaded.language, self.encoder)
        self.eval()

    def forward(self, audio: Tensor) -> Tensor:
        """Return (rows, frames, units) for unpadded (rows, samples) `audio` at `encoder.sample_rate`."""
        return self.encoder(audio, [audio.shape[1]] * len(audio))

    def transcribe(self, audio: Tensor, prompts: dict[int, Tensor] | None = None) -> str:
        """Transcribe (samples,) `audio` by greedy decoding.

        Args:
            audio: The waveform, at `encoder.sample_rate`.
            prompts: A cache of decoder prompts by window index, which keeps a detected language across calls.

        Raises:
            VoxlensError: If the model has neither a CTC head nor a decoder.
        """
        if self.decoder is not None:
            prompts, texts = {} if prompts is None else prompts, []
            for index, (window, states) in enumerate(self.encoder.encode_windows(audio[None], [len(audio)])):
                if index not in prompts:
                    prompts[index] = self.decoder.build_prompt(states[None])
                seconds = (window.stop - window.start) / self.encoder.sample_rate
                texts.append(self.decoder.transcribe(states, prompts[index], seconds))
            return " ".join(texts)
        files = self._origin.files
        if self.head is None:
            raise VoxlensError(
                f"{files.source} has no CTC head or decoder with a tokenizer, so it has no error rate. "
                "Fine-tune it with `voxlens fit --model finetune`, and analyze that run."
            )
        return files.tokenizer.decode(self.head(self(audio[None]))[0].argmax(1).tolist())

    def select_readable_layers(
        self, taps: Sequence[Tap], batches: Iterable[Batch], required: bool
    ) -> list[str] | None:
        """Check that `batches` have the transcripts that `taps` need, and log what the decoder skips.

        Args:
            taps: The selected layers.
            batches: The data to analyze.
            required: Whether the user named the layers, in which case none may be dropped.

        Returns:
            None if all of `taps` can be read, and otherwise the names of those that can.

        Raises:
            VoxlensError: If `required` decoder layers can read under half of the utterances.
        """
        encoder_names = [tap.name for tap in taps if tap.group != "decoder"]
        if self.decoder is None or len(encoder_names) == len(taps):
            return None
        skipped, utterance_count = self.decoder.count_skipped(batches)
        readable_count = utterance_count - skipped.total()
        reasons = ", ".join(f"{count:,} with {reason}" for reason, count in skipped.items())
        summary = f"{readable_count:,} of {utterance_count:,} utterances. Skipped: {reasons}."
        if 2 * readable_count >= utterance_count:
            if skipped:
                log.warning(f"The decoder layers read {summary}")
            return None
        if required:
            raise VoxlensError(
                f"The decoder layers need transcripts for half of the data, but can read {summary} "
                "Put a .txt file beside each recording, or pass `text=` to `activations`."
            )
        if skipped["no transcript"] < utterance_count:
            log.warning(f"The decoder layers are omitted, since they can read only {summary}")
        return encoder_names

    def match_padding(self, other: nn.Module) -> Self:
        """Return this model, or a copy without window padding if `other` is a run that omits that padding.

        A fine-tuned Whisper may read only the frames of the speech. Reading the pretrained one with silence
        up to 30 s would then hide the similarity of their weights.
        """
        encoder = getattr(other, "encoder", None)
        if not (self.encoder.fill_window and isinstance(encoder, SpeechEncoder)):
            return self
        return (
            self.copy_without_padding()
            if encoder.adapter.pads_to_window and not encoder.fill_window
            else self
        )

    def copy_without_padding(self) -> Self:
        """Return a copy that shares the weights, without window padding and so without the decoder."""
        shared = [*self.parameters(), self._origin.files]
        unpadded = copy.deepcopy(self, {id(value): value for value in shared})
        unpadded.encoder.fill_window, unpadded.decoder = False, None
        return unpadded

    def route_taps(self, taps: Sequence[Tap]) -> list[Tap]:
        """Move taps on transformers' own modules to outlets, which have the correct lengths and timing."""
        taps = self.encoder.route_taps(taps)
        return self.decoder.route_taps(taps) if self.decoder else taps

    def analysis_taps(self) -> list[Tap]:
        taps = self.encoder.list_taps() + (self.decoder.list_taps() if self.decoder else [])
        if self.language is None:
            return taps
        return [replace(tap, about=f"{tap.about} (language: {self.language})") for tap in taps]

    def analysis_feed(self, batch: Batch) -> object:
        outputs = self.encoder.encode_windows(batch["audio"], self.encoder.get_lengths(batch))
        if self.decoder is not None and self.decoder.list_hooked_layers():
            first_states = [states for window, states in outputs if window.output_start == 0]
            self.decoder(first_states, self.decoder.tokenize_transcripts(batch))
        return outputs

    def analysis_contents(self, batch: Batch) -> Contents:
        return batch.contents()

    def analysis_scorer(self, data: object) -> Scorer:
        """Score each utterance against the model's first transcription of it, so no transcript is needed.

        A small perturbation can make a decoder switch language or repeat itself, and one such utterance would
        dominate the score. So the prompt is reused, and a decoder's error on one utterance is capped at 1.
        """
        with torch.no_grad():  # Fail early if the model cannot transcribe.
            self.transcribe(next(self.parameters()).new_zeros(self.encoder.coarsest_timing.span))
        references: dict[tuple[str, ...], str] = {}
        prompts: dict[tuple[str, ...], dict[int, Tensor]] = {}

        def count_errors(batch: Batch) -> tuple[float, float]:
            hypothesis = normalize_text(self.transcribe(batch["audio"][0], prompts.setdefault(batch.ids, {})))
            reference = references.setdefault(batch.ids, hypothesis)
            error_count = compute_edit_distance(hypothesis, reference)
            return min(error_count, len(reference)) if self.decoder else error_count, len(reference)

        method = "Character edit distance from the unmodified model's transcription, divided by its length."
        if self.decoder:
            method += " The error of one utterance is capped at 1."
        limits = (0.0, 1.0 if self.decoder else math.inf)
        measure = Measure("cer", "Character error", better="lower", method=method, limits=limits)
        return Scorer(measure, count_errors)

    def analysis_unrelated(self, seed: int = 0) -> "Pretrained":
        """Build the same architecture with random weights. Each `seed` gives an independent draw."""
        with seed_control(seed):
            network = self._network_class(self._network_config)
            self._origin.adapter.complete_initialization(network)
            return Pretrained(self._origin._replace(network=network))


def load_pretrained(source: str | Path) -> Pretrained:
    """Load a model on the CPU, in evaluation mode.

    Args:
        source: A directory or a Hugging Face OWNER/NAME, optionally followed by `:LANGUAGE`.
    """
    return Pretrained(load_model(source, with_head=True))


def wrap_pretrained(network: nn.Module) -> Pretrained:
    """Wrap a float32 copy of the speech layers of an in-memory transformers or peft model.

    The preprocessing and tokenizer are those at its `name_or_path`, or else the architecture's defaults.

    Raises:
        VoxlensError: If `network` is not an audio model.
    """
    return Pretrained(copy_model(network))
