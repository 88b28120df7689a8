"""Time one D and one G update at the paper's size, after the identity phase, against the authors' loop.

python benchmarks/stargan_step.py PEER_CHECKOUT [--device cuda --batch 16]

Both implementations get the allocator settings of `voxlens fit`, and a batch that is already in memory.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import peers
from common import compare_timings, create_trainer, list_precisions, use_precision
from lightning.pytorch import Callback, LightningModule, Trainer

from voxlens.core.memory import keep_freed_memory
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.stargan.module import StarGAN


class StepBenchmark(Callback):
    """Runs the benchmark on the first batch and exits. `training_step` needs a running Trainer."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        device = module.device.type
        steps = 10 if device == "cuda" else 1

        def train_voxlens() -> None:
            for _ in range(steps):
                module.training_step(batch)

        def run_in_precision(train: Callable[[], None], precision: str) -> None:
            with use_precision(device, precision):
                train()

        train_peer = peers.create_stargan_loop(
            self.options.checkout, module.speakers(batch), batch.speaker, steps
        )
        functions = {
            f"{name}, {precision}": partial(run_in_precision, train, precision)
            for name, train in (("the authors' loop", train_peer), ("voxlens", train_voxlens))
            for precision in list_precisions(device)
        }
        compare_timings(f"{steps} step(s) on {len(batch.ids)} x 512 frames", functions, self.options.rounds)
        raise SystemExit


def main() -> None:
    parser = peers.create_peer_parser(__doc__, peers.STARGAN_REPOSITORY, rounds=3)
    parser.add_argument("--device", default="cpu", help="voxlens's; the peer uses any GPU that it finds")
    parser.add_argument("--batch", type=int, default=4)
    options = parser.parse_args()
    keep_freed_memory()
    model, data = StarGAN(identity_steps=0), SpeechData(batch_size=options.batch, f0_tracker="dio")
    model.initialise(data.prepare(model.needs), seed=0)
    callbacks = [StepBenchmark(options)]
    trainer = create_trainer(options.device, max_steps=1, callbacks=callbacks, log_every_n_steps=10**9)
    trainer.fit(model, datamodule=data)


if __name__ == "__main__":
    main()
