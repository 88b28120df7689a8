"""The base class of adapters for architectures with an autoregressive text decoder."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from voxlens.adapters.base import ArchitectureAdapter, has_children
from voxlens.adapters.layers import LayerSpec, list_transformer_layers


class EncoderDecoderAdapter(ArchitectureAdapter):
    """Adds the layers `D0..Dn` and greedy decoding, for a decoder whose output embedding is tied."""

    decoder_children: ClassVar[tuple[str, ...]] = ("embed_tokens", "layers")
    """Names of direct submodules that identify the decoder."""
    max_prompt_length: ClassVar[int] = 1
    """The maximum number of tokens that `build_prompt` returns."""

    @property
    def max_text_length(self) -> int:
        """The maximum number of transcript tokens after the prompt."""
        return self.config.max_target_positions - self.max_prompt_length

    def find_decoder(self, model: nn.Module) -> nn.Module | None:
        return next(
            (module for module in model.modules() if has_children(module, self.decoder_children)), None
        )

    def list_decoder_layers(self, decoder: Any) -> list[LayerSpec]:
        """Return the layers of `decoder`, in execution order."""
        return list_transformer_layers(decoder.layers, None)

    def tokenize_transcript(self, tokenizer: Any, text: str) -> list[int]:
        """Return the token ids of `text` as the model would generate them, without special tokens."""
        return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def build_prompt(self, decoder: Any, tokenizer: Any, states: Tensor, language: str | None) -> Tensor:
        """Return the (batch, tokens) ids that precede a transcript, given the encoder's output `states`."""
        return torch.full((len(states), 1), self.config.decoder_start_token_id, device=states.device)

    def run_decoder(self, decoder: Any, tokens: Tensor, states: Tensor) -> Tensor:
        """Return the (batch, tokens, units) output for teacher-forced `tokens`."""
        return decoder(input_ids=tokens, encoder_hidden_states=states, use_cache=False).last_hidden_state

    def decode_step(self, decoder: Any, tokens: Tensor, states: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Feed `tokens` after those in `cache`. Return the last position's output and the updated cache."""
        output = decoder(tokens, encoder_hidden_states=states, cache=cache, use_cache=True)
        return output.last_hidden_state[:, -1:], output.cache

    def compute_logits(self, decoder: Any, output: Tensor) -> Tensor:
        """Return the logits of the tokens that a transcription may contain, indexed by token id."""
        return output @ decoder.embed_tokens.weight.T
