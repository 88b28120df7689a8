"""A pretrained text decoder: teacher-forced activations and greedy transcription."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from voxlens.adapters import EncoderDecoderAdapter, LayerSpec
from voxlens.adapters.files import ModelFiles
from voxlens.core.contract import Tap
from voxlens.datamodules.batch import Batch
from voxlens.zoo.pretrained.encoder import SpeechEncoder
from voxlens.zoo.pretrained.outlets import TRACE_BATCH_SIZE, ForwardPass, TappedNetwork
from voxlens.zoo.pretrained.windows import FrameRange

MAX_TOKENS_PER_SECOND = 25
"""Limits transcription, since a perturbed model can repeat itself indefinitely."""
TRACE_TOKEN_COUNT, TRACE_FRAME_COUNT = 7, 11
"""Distinct primes, so that the token axis is not confused with another."""


class TextDecoder(TappedNetwork):
    """A decoder whose layers have one position for each transcript token, excluding the prompt.

    Args:
        network: The transformers decoder.
        adapter: The adapter for its architecture.
        files: The files that hold its tokenizer.
        language: The prompt's language, or None for the adapter's default.
        encoder: The encoder whose output it reads.
    """

    def __init__(
        self,
        network: Any,
        adapter: EncoderDecoderAdapter,
        files: ModelFiles,
        language: str | None,
        encoder: SpeechEncoder,
    ) -> None:
        super().__init__(network, adapter.list_decoder_layers(network))
        self.adapter, self.files, self.language = adapter, files, language
        self.window_size, self.sample_rate = encoder.window_size, encoder.sample_rate

    def _tokenize_rows(self, batch: Batch) -> list[list[int] | str]:
        """Return each row's token ids, or the reason why the decoder cannot read it."""
        rows: list[list[int] | str] = []
        max_length = self.adapter.max_text_length
        for text, length in zip(batch.texts or [""] * len(batch.ids), batch.mask.sum(1), strict=True):
            if not text.strip():
                rows.append("no transcript")
            elif length > self.window_size:  # The words of each window are unknown.
                rows.append(f"over {self.window_size / self.sample_rate:g} s of audio")
            else:
                tokens = self.adapter.tokenize_transcript(self.files.tokenizer, text.strip())
                rows.append(
                    tokens if len(tokens) <= max_length else f"a transcript of over {max_length} tokens"
                )
        return rows

    def tokenize_transcripts(self, batch: Batch) -> list[list[int]]:
        """Return the token ids of each row's transcript. They are empty for a row that is skipped."""
        return [[] if isinstance(row, str) else row for row in self._tokenize_rows(batch)]

    def count_skipped(self, batches: Iterable[Batch]) -> tuple[Counter[str], int]:
        """Return the number of skipped utterances by reason, and the total number of utterances."""
        rows = [row for batch in batches for row in self._tokenize_rows(batch)]
        return Counter(row for row in rows if isinstance(row, str)), len(rows)

    def build_prompt(self, states: Tensor) -> Tensor:
        """Return the (rows, tokens) prompt for the encoder's (rows, frames, units) `states`."""
        return self.adapter.build_prompt(self.network, self.files.tokenizer, states, self.language)

    def forward(self, states: Sequence[Tensor], tokens: Sequence[Sequence[int]]) -> None:
        """Teacher-force each row's `tokens`, given its (frames, units) encoder output in `states`."""
        rows_by_length = defaultdict(list)  # Cross-attention must not see padding.
        for row, row_states in enumerate(states):
            rows_by_length[len(row_states)].append(row)
        self.run_passes(
            [self._plan_pass(rows, states, tokens) for rows in rows_by_length.values()], len(states)
        )

    def _plan_pass(
        self, rows: Sequence[int], states: Sequence[Tensor], tokens: Sequence[Sequence[int]]
    ) -> ForwardPass:
        stacked_states = torch.stack([states[row] for row in rows])
        prompt = self.build_prompt(stacked_states)
        # Self-attention is causal, so trailing padding has no effect.
        text = pad_sequence([prompt.new_tensor(tokens[row]) for row in rows], batch_first=True)
        start = prompt.shape[1]
        frame_ranges = [FrameRange(row, start, start + len(tokens[row]), 0) for row in rows]
        run = partial(self.adapter.run_decoder, self.network, torch.cat([prompt, text], 1), stacked_states)
        return ForwardPass(run, lambda layer: frame_ranges)

    def transcribe(self, states: Tensor, prompt: Tensor, seconds: float) -> str:
        """Decode greedily from `prompt`, given one window's (frames, units) `states` and its duration."""
        cache = None

        def run_step(tokens: Tensor) -> Tensor:
            nonlocal cache
            output, cache = self.adapter.decode_step(self.network, tokens, states[None], cache)
            return output

        output, token_ids = run_step(prompt), []
        for _ in range(min(self.adapter.max_text_length, round(MAX_TOKENS_PER_SECOND * seconds))):
            token = self.adapter.compute_logits(self.network, output).argmax(2)
            token_id = int(token)
            if token_id == self.adapter.config.eos_token_id:
                break
            token_ids.append(token_id)
            step = ForwardPass(partial(run_step, token), lambda layer: [FrameRange(0, 0, 1, 0)])
            (output,) = self.run_passes([step], 1)
        return self.files.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def run_trace(self) -> None:
        weight = next(self.network.parameters())
        states = weight.new_zeros(TRACE_BATCH_SIZE, TRACE_FRAME_COUNT, self.adapter.config.hidden_size)
        tokens = weight.new_zeros(TRACE_BATCH_SIZE, TRACE_TOKEN_COUNT, dtype=torch.long)
        self.adapter.run_decoder(self.network, tokens, states)

    def make_tap(self, layer: LayerSpec) -> Tap:
        tap = layer.to_tap(self.sample_rate)
        return replace(
            tap, module=self.outlets[layer.name], unit_axis=2, time_axis=1, lengths=self._count_tokens
        )

    def _count_tokens(self, batch: Batch) -> Tensor:
        return torch.tensor([len(row) for row in self.tokenize_transcripts(batch)])
