"""An optional base class that connects a LightningModule to the datamodule and the callbacks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from voxlens.core.contract import Contents, SpeechSupply
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Summary
from voxlens.zoo import initialization as init


class SpeechModel(LightningModule):
    """A model whose sizes come from the corpus. zoo/contract.py documents all that a model can offer.

    `__init__` takes settings only, calls `save_hyperparameters()` and sets `needs`. `build` makes
    the layers once the corpus is known.
    """

    needs: Needs = Needs()
    monitor: str = "val/loss"
    """The validation key whose lowest value marks the best checkpoint."""
    excerpt_seconds: float = 1.0
    """The length of the held-out excerpts that the live analysis reads."""
    speaker_tables: ClassVar[tuple[str, ...]] = ()
    """Glob patterns for the weights with a row for each speaker, which `--init_from` matches by name."""
    phone_tables: ClassVar[tuple[str, ...]] = ()
    """The same for weights with a row for each phone."""
    summary: Summary
    seed: int
    _accumulated: tuple[int, Mapping[str, Tensor]] = -1, {}

    def build(self, summary: Summary) -> None:
        """Make the layers. Weights that are loaded or set here are kept."""
        raise NotImplementedError

    def initialise(self, summary: Summary, seed: int) -> Self:
        """Build the model. Weights that `build` doesn't set depend only on the seed and the layer's name."""
        self.summary, self.seed = summary, seed
        with init.use_seed(seed):
            assigned = init.build_and_find_assigned(self, lambda: self.build(summary))
            built = {
                name: init.compute_checksum(tensor) for name, tensor in init.get_named_tensors(self).items()
            }
            init.reset_layers(self, seed, assigned)
        self._built_values = {
            name: init.sample_values(tensor)
            for name, tensor in init.get_named_tensors(self).items()
            if built.get(name) == init.compute_checksum(tensor)
        }
        return self

    def setup(self, stage: str) -> None:
        """In a plain Trainer, build the model. The datamodule has just prepared itself for `needs`."""
        if hasattr(self, "summary"):
            return
        if not isinstance(self.data, SpeechData):
            raise VoxlensError(
                f"{type(self).__name__} takes its sizes from a corpus. Give the Trainer "
                "datamodule=SpeechData(...), or call the model's initialise(summary, seed) first."
            )
        self.initialise(self.data.summary, self.data.seed)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["built_from"] = self.summary.to_dict(), self.seed

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Build the model for Lightning's `load_from_checkpoint`."""
        if not hasattr(self, "summary") and "built_from" in checkpoint:
            summary, seed = checkpoint["built_from"]
            self.initialise(Summary.from_dict(summary), seed)

    @property
    def data(self) -> SpeechData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def log_losses(self, losses: Mapping[str, Tensor], step: int | None = None) -> None:
        """Log `train/<name>` for the whole batch. Steps that aren't logged cost nothing.

        If an optimiser has already been stepped by hand, give as `step` the `global_step` from before that.
        """
        step = self.global_step if step is None else step
        interval: int = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not interval or (step + 1) % interval:
            return
        totals = self._accumulated[1] if self._accumulated[0] == step else {}
        batch_count = self.trainer.accumulate_grad_batches
        totals = {name: totals.get(name, 0) + loss.detach() / batch_count for name, loss in losses.items()}
        self._accumulated = step, totals
        self.log_dict({f"train/{name}": total for name, total in totals.items()}, sync_dist=True)

    def log_mean(self, key: str, value: Tensor | float = 0.0, weight: int = 0) -> None:
        """Add `value` to the weighted mean of `key` over the split and all ranks.

        Every rank must log the same keys in the same order. For a batch that isn't its own, it gives `key`
        alone.
        """
        # Lightning averages the ranks' weights as integers, so each is made a multiple of their number.
        self.log(key, value, batch_size=weight * self.trainer.world_size, sync_dist=True)

    def measures(self) -> Sequence[Measure]:
        """Return descriptions of the keys that the model logs."""
        return ()

    def samples(self, data: SpeechData) -> dict[str, np.ndarray]:
        """Return waveforms by name, to save with each periodic checkpoint."""
        return {}

    def analysis_data(self) -> Iterable[Batch] | SpeechSupply:
        return self.data.build_excerpt_supply(self.excerpt_seconds)

    def analysis_feed(self, batch: Batch) -> Any:
        return self(batch[0])

    def analysis_contents(self, batch: Batch) -> Contents:
        return batch.contents()

    def analysis_unrelated(self, seed: int = 0) -> nn.Module:
        """Return control number `seed`: the model of another seed, with no weights that `build` loads."""
        # Offsets this large never give the seed of a neighboring run, or of a neighboring run's control.
        seed = (self.seed + 2**31 + seed * 1_000_003) % 2**32
        with init.use_seed(seed):
            other: nn.Module = type(self)(**self.hparams).initialise(self.summary, seed)
            shared_tensors = init.find_shared_tensors(other, self)
            shared = {name: init.sample_values(tensor) for name, tensor in shared_tensors.items()}
            if shared:
                other = init.copy_model(other)  # Otherwise this model's own weights would be redrawn.
            init.redraw_shared(other, seed, self._built_values | shared)
        return other
