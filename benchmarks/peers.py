"""The reference implementations that the benchmarks compare with, loaded from their checkouts."""

import argparse
import contextlib
import importlib
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch
from common import create_parser
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.datamodules.audio.files import read_audio, write_wav
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.corpora import list_utterances
from voxlens.zoo.mlp.module import MLP

STARGAN_REPOSITORY = "SamuelBroughton/StarGAN-Voice-Conversion-2"
WAVENET_REPOSITORY = "r9y9/wavenet_vocoder"
STEP_AFTER_IDENTITY_PHASE = 20_001


def create_peer_parser(description: str | None, repository: str, rounds: int) -> argparse.ArgumentParser:
    """Create a parser that takes the path of a checkout of `repository`, and `--rounds`."""
    parser = create_parser(description)
    parser.add_argument("checkout", type=Path, help=f"a checkout of {repository}")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def import_peer(directory: Path, module: str, unused_imports: Sequence[str] = ()) -> ModuleType:
    """Import `module` from `directory`, with a mock for each of `unused_imports` that isn't loaded yet."""
    warnings.simplefilter("ignore")
    for name in unused_imports:
        sys.modules.setdefault(name, MagicMock())
    sys.path.insert(0, str(directory))
    return importlib.import_module(module)


def write_demo_wavs(output_directory: Path, sentence_count: int) -> Path:
    """Write the demo corpus's first sentences as 16 kHz WAV files, which the StarGAN peer requires."""
    for utterance in list_utterances("demo"):
        if int(utterance.audio.stem[1:]) <= sentence_count:
            path = output_directory / utterance.speaker / f"{utterance.audio.stem}.wav"
            write_wav(path, read_audio(utterance.audio, 16000), 16000)
    return output_directory


def create_stargan_loop(checkout: Path, mcep: Tensor, speakers: Tensor, steps: int) -> Callable[[], None]:
    """Return a function that runs `steps` steps of the authors' training loop on one batch."""
    speaker_codes = F.one_hot(speakers, 4).float()
    loader = ((mcep.mT.contiguous(), indices, speaker_codes) for indices in repeat(speakers))
    intervals = dict.fromkeys(("log_step", "sample_step", "model_save_step", "lr_update_step"), 10**9)
    settings = {"lambda_rec": 10, "lambda_id": 5, "g_lr": 1e-4, "d_lr": 1e-4, "beta1": 0.5, "beta2": 0.999}
    settings |= {"resume_iters": STEP_AFTER_IDENTITY_PHASE, "num_iters": STEP_AFTER_IDENTITY_PHASE + steps}
    config = MagicMock(num_speakers=4, n_critic=1, **intervals, **settings)
    peer = import_peer(checkout, "solver", ["torch.utils.tensorboard", "librosa", "pyworld"])
    with contextlib.redirect_stdout(io.StringIO()):
        solver = peer.Solver(loader, MagicMock(), config)
    solver.restore_model = lambda step: None

    def train() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            solver.train()

    return train


def create_wavenet(checkout: Path) -> nn.Module:
    """Create wavenet_vocoder's network at the size of the `paper` preset."""
    widths = {"residual_channels": 64, "gate_channels": 128, "skip_out_channels": 64}
    peer = import_peer(checkout, "wavenet_vocoder")
    return peer.WaveNet(out_channels=256, layers=50, stacks=5, kernel_size=2, dropout=0.0, **widths)


def compute_wavenet_loss(network: nn.Module, codes: Tensor) -> Tensor:
    """Return wavenet_vocoder's next-sample loss on (batch, samples) mu-law codes."""
    return F.cross_entropy(network(F.one_hot(codes[:, :-1], 256).float().mT), codes[:, 1:])


def create_mlp(input_size: int) -> nn.Module:
    """Create the MLP of the `paper` preset from plain torch layers."""
    return nn.Sequential(
        nn.Linear(input_size, 500), nn.ReLU(), nn.Linear(500, 100), nn.ReLU(), nn.Linear(100, 1)
    )


def get_mlp_examples(model: MLP, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the (rows, features) inputs of `create_mlp`, with one-hot phones, and its (rows, 1) targets."""
    frames, samples = model.make_examples(batch)
    phones = F.one_hot(batch["phones"], len(model.summary.phones)).flatten(1)
    return torch.cat([frames, phones], 1), samples[:, None].contiguous()
