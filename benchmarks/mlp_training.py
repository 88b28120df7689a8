"""Time the MLP's `paper` steps in Lightning against a plain torch loop on preloaded tensors.

python benchmarks/mlp_training.py [--device cuda] [--corpus timit --root DIR]

voxlens's time includes creating the Trainer, batching and logging, but no analysis or validation.
"""

import tempfile
from functools import partial
from pathlib import Path

import peers
import torch
from common import (
    compare_timings,
    create_parser,
    create_trainer,
    list_precisions,
    step_optimizer,
    use_precision,
)
from torch import Tensor
from torch.nn import functional as F

from voxlens.callbacks.live.metrics_logger import MetricsLogger
from voxlens.core.memory import keep_freed_memory
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.mlp.module import MLP

BATCH_SIZE, STEPS, PRELOADED_BATCHES = 512, 1000, 100


def train_plain_loop(inputs: Tensor, targets: Tensor, precision: str) -> None:
    network = peers.create_mlp(inputs.shape[1]).to(inputs.device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    for _ in range(STEPS):
        rows = torch.randint(len(inputs), (BATCH_SIZE,), device=inputs.device)
        with use_precision(inputs.device.type, precision):
            loss = F.mse_loss(network(inputs[rows]), targets[rows])
        step_optimizer(optimizer, loss)


def train_voxlens(model: MLP, data: SpeechData, device: str, precision: str) -> None:
    with tempfile.TemporaryDirectory() as log_directory:
        logger = MetricsLogger(Path(log_directory))
        trainer = create_trainer(device, precision=precision, max_steps=STEPS, logger=logger)
        trainer.fit(model, datamodule=data)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--corpus", default="demo")
    parser.add_argument("--root")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    keep_freed_memory()
    model, data = MLP(), SpeechData(options.corpus, options.root, batch_size=BATCH_SIZE)
    model.initialise(data.prepare(model.needs), seed=0)
    batch = data.get_batcher("train").get_training_batch(0, 0, BATCH_SIZE * PRELOADED_BATCHES)
    inputs, targets = (tensor.to(options.device) for tensor in peers.get_mlp_examples(model, batch))
    functions = {}
    for precision in list_precisions(options.device):
        functions[f"plain loop, {precision}"] = partial(train_plain_loop, inputs, targets, precision)
        functions[f"voxlens, {precision}"] = partial(train_voxlens, model, data, options.device, precision)
    title = f"{STEPS} steps of {BATCH_SIZE} windows with {inputs.shape[1]} inputs"
    compare_timings(title, functions, options.rounds)


if __name__ == "__main__":
    main()
