import pytest
import torch
from lightning.pytorch import Callback

import voxlens
from voxlens.core.metrics import read_metrics

pytestmark = pytest.mark.usefixtures("disable_report", "disable_samples")
SETTINGS = {
    "stargan": {"width": 4, "channels": 8, "blocks": 1, "discriminator_width": 2, "crop": 64, "lr": 1e-3}
    | {"matching": 1.0, "modulation": 1.0},
    "wavenet": {"blocks": 1, "layers_per_block": 2, "units": 8, "skip_units": 8, "crop": 512, "lr": 1e-2},
    "mlp": {"first_units": 16, "second_units": 8},
    "finetune": {"warmup": 0, "head_lr": 2e-2},
}


class OutputDtypeRecorder(Callback):
    """Records the dtypes of all module outputs during training steps."""

    def __init__(self):
        self.dtypes = set()

    def on_train_batch_start(self, *_):
        self.hook = torch.nn.modules.module.register_module_forward_hook(
            lambda layer, inputs, output: self.dtypes.add(getattr(output, "dtype", None))
        )

    def on_train_batch_end(self, *_):
        self.hook.remove()


@pytest.mark.parametrize("model", SETTINGS)
def test_bfloat16_training_tracks_float32(model, tiny_corpus, pretrained_directory, tmp_path):
    settings = SETTINGS[model]
    if model == "finetune":
        settings = settings | {"pretrained": str(pretrained_directory / "whisper")}
    losses, weight_updates = {}, {}
    for precision in ("32-true", "bf16-mixed"):
        recorder = OutputDtypeRecorder()
        trainer = {"max_steps": 4, "log_every_n_steps": 1, "limit_val_batches": 0, "callbacks": [recorder]}
        run = voxlens.fit(
            model,
            model=settings,
            data={"root": str(tiny_corpus), "batch_size": 2, "f0_tracker": "dio"},
            trainer=trainer | {"precision": precision},
            svcca={"every": 0},
            probes={"every": 0},
            checkpoints={"every": 4},
            out=tmp_path / precision,
        )
        assert (torch.bfloat16 in recorder.dtypes) == (precision == "bf16-mixed")
        curves, trained_model = read_metrics(run.folder), voxlens.open(run)
        losses[precision] = [
            value for key in sorted(curves) if key.startswith("train/") for value in curves[key].values()
        ]
        weights = trained_model.module.named_parameters()
        weight_updates[precision] = torch.cat(
            [(weight.detach() - trained_model.initial[name]).flatten() for name, weight in weights]
        )
    assert len(losses["32-true"]) >= 4
    assert losses["bf16-mixed"] == pytest.approx(losses["32-true"], rel=0.1)
    assert weight_updates["bf16-mixed"].dtype == torch.float32
    assert torch.cosine_similarity(*weight_updates.values(), dim=0) > 0.7
