from pathlib import Path

import pytest

from voxlens.core.metrics import read_metrics

pytestmark = pytest.mark.usefixtures("disable_rendering")

EXAMPLE = Path(__file__).parents[3] / "examples" / "phone_recogniser.py"


def test_the_plug_in_learns_phones_and_its_probe_score_rises(run_cli, tiny_corpus, tmp_path):
    model = [
        "--model",
        f"{EXAMPLE}:PhoneRecogniser",
        "--model.layers=1",
        "--model.units=32",
        "--model.lr=0.01",
    ]
    data = ["--data.root", tiny_corpus, "--data.f0_tracker=dio", "--data.batch_size=4"]
    run_cli(
        "fit",
        *model,
        *data,
        "--trainer.max_steps=60",
        "--svcca.every=0",
        "--probes.every=60",
        "--out",
        tmp_path,
    )
    metrics = read_metrics(tmp_path)
    assert metrics["probe/phone/C1"][60] > metrics["probe/phone/C1"][0]
    assert metrics["val/accuracy"][60] > 1.5 * metrics["probe_chance/phone/C1"][60]
