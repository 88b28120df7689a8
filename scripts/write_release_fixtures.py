"""Write one small fixture for each kind of result that the installed voxlens release stores.

    python scripts/write_release_fixtures.py

Run it once per release, with that release installed. It writes tests/data/VERSION/KIND.tar.xz and
never overwrites them. scripts/write_format_runs.py writes the zoo models' run directories.
"""

import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning.pytorch as pl
import soundfile
import torch
import transformers

import voxlens
from voxlens.callbacks import SVCCA, Probes
from voxlens.commands.main import dispatch
from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.mlp.module import MLP

CHECKOUT = Path(__file__).resolve().parents[1]
DEMO_SPEECH = CHECKOUT / "datamodules" / "corpora" / "demo_speech"
FORMAT_RUNS = CHECKOUT / "tests" / "data" / "format-2"
MLP_SETTINGS = {"first_units": 4, "second_units": 4, "val_stride": 160, "warmup": 0}
STUDY = """\
about: Two steps of a small MLP
model: mlp
data: {corpus: demo, speakers: [john], batch_size: 4, f0_tracker: dio}
runs: {only: }
then: [test, probe]
figures: [{draw: controls}]
"""
# No command reads these, and they would be most of the archives' size.
EXCLUDED_PATTERNS = ("*.png", "*.pdf", "samples", "wandb")


def write_voice() -> None:
    """Save a voice for the format-2 StarGAN run, with an input and its conversion."""
    Path("voice").mkdir()
    waveform, sample_rate = soundfile.read(DEMO_SPEECH / "john/s01.ogg")
    soundfile.write("voice/input.wav", waveform[:sample_rate], sample_rate)
    Path("recordings").mkdir()
    for path in sorted(DEMO_SPEECH.glob("norman/*.ogg"))[:3]:
        shutil.copy(path, "recordings")
    flags = "voice/input.wav --target recordings --keep voice/norman --out voice/converted"
    dispatch(["convert", str(FORMAT_RUNS / "stargan"), *flags.split()])


def write_probe_and_compare() -> None:
    """Run `probe --erase` and `compare` on the format-2 runs."""
    for name in ("mlp", "wavenet"):
        shutil.copytree(FORMAT_RUNS / name, name)
    flags = "--targets f0 phone abx_within cca_phone --erase phone --utterances 24 --positions 1000"
    dispatch(["probe", "mlp", *flags.split(), "--out", "probe"])
    dispatch(["compare", "mlp", "wavenet", "--utterances", "8", "--out", "compare"])


def write_study() -> None:
    """Run a study of one run, with `test` and `probe` after it."""
    Path("study").mkdir()
    Path("study/plan.yaml").write_text(STUDY)
    voxlens.study(
        "study/plan.yaml",
        preset="demo",
        model=MLP_SETTINGS,
        trainer={"max_steps": 2, "val_check_interval": 2, "precision": 32},
        svcca={"every": 2},
        probes={"every": 0},
        wandb={"mode": "disabled"},
        out="study",
    )


def write_finetune() -> None:
    """Fine-tune a random wav2vec 2.0 for two steps. after.csv is the metrics.csv of a resume to step 4."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7, num_conv_pos_embeddings=4)
    transformers.Wav2Vec2Model(config).save_pretrained("random-wav2vec2")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("random-wav2vec2")
    voxlens.fit(
        "finetune",
        model={"pretrained": "random-wav2vec2", "warmup": 0},
        data={"corpus": "demo", "speakers": ["john"], "batch_size": 2},
        trainer={"max_steps": 2, "val_check_interval": 2, "log_every_n_steps": 1, "precision": 32},
        svcca={"every": 2, "layers": ["T2"]},
        probes={"every": 0},
        wandb={"mode": "disabled"},
        out="finetune",
    )
    shutil.copytree("finetune", "resumed")
    voxlens.fit(resume="resumed", trainer={"max_steps": 4})
    shutil.copy("resumed/metrics.csv", "finetune/after.csv")


def write_callback_output() -> None:
    """Train in a plain Trainer with both callbacks, and save the checkpoint that holds their state."""
    pl.seed_everything(0)
    callbacks = [SVCCA(every=2, out="callback"), Probes(["phone"], positions=1000, every=2, out="callback")]
    trainer = pl.Trainer(
        max_steps=2, accelerator="cpu", logger=False, enable_checkpointing=False, callbacks=callbacks
    )
    data = SpeechData("demo", speakers=["john"], batch_size=4, f0_tracker="dio")
    trainer.fit(MLP(**MLP_SETTINGS), datamodule=data)
    trainer.save_checkpoint("callback/trainer.ckpt")


def write_archive(name: str, output_directory: Path) -> None:
    """Archive the directory `name` as NAME.tar.xz, without `EXCLUDED_PATTERNS` or file owners."""

    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if any(map(Path(member.name).match, EXCLUDED_PATTERNS)):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    output_directory.mkdir(exist_ok=True)
    with tarfile.open(output_directory / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(name, filter=filter_member)


def main() -> None:
    output_directory = CHECKOUT / "tests" / "data" / voxlens.__version__
    if output_directory.exists():
        sys.exit(f"{output_directory} exists. A release's fixtures are never regenerated.")
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        write_voice()
        write_probe_and_compare()
        write_study()
        write_finetune()
        write_callback_output()
        for name in ("voice", "probe", "compare", "study", "finetune", "callback"):
            write_archive(name, output_directory)


if __name__ == "__main__":
    main()
