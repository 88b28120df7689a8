"""Every model and command on a simulated device with CUDA's restrictions. scenarios.py runs them all once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TRAINED_MODELS = ["stargan", "wavenet", "mlp", "finetune"]
RUN_COMMANDS = ["fit", "resume", "test", "probe", "compare"]
SCENARIOS = [
    *(f"{model} {command}" for model in TRAINED_MODELS for command in RUN_COMMANDS),
    *("stargan convert", "wavenet generate", "mlp generate", "ctc fit"),
    *("pretrained probe", "pretrained compare", "pretrained activations"),
]
RANKS = ["rank 0", "rank 1"]


@pytest.fixture(scope="module")
def read_result(tiny_corpus, pretrained_directory, build_shared_directory):
    """Run scenarios.py once for all xdist workers, and return a function that reads one scenario's result."""

    def run_scenarios(directory):
        script = Path(__file__).with_name("scenarios.py")
        command = [sys.executable, script, directory, tiny_corpus, pretrained_directory]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr

    output_directory = build_shared_directory("devices", run_scenarios)

    def read(scenario, device="strict"):
        result = json.loads((output_directory / f"{scenario} {device}.json").read_text())
        assert "error" not in result, result["error"]
        return result

    return read


def assert_matches_cpu(read_result, scenario, device):
    expected = read_result(scenario, "cpu")["values"]
    assert expected
    assert read_result(scenario, device)["values"] == pytest.approx(expected, rel=1e-4, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_values_match_the_cpu(read_result, scenario):
    assert_matches_cpu(read_result, scenario, "strict")
    # Generation is sequential, so it stays on the CPU.
    assert bool(read_result(scenario)["operations"]) != scenario.endswith("generate")
    assert not read_result(scenario, "cpu")["operations"]


@pytest.mark.parametrize("model", [*TRAINED_MODELS, "ctc"])
def test_two_ranks_split_validation_and_match_one_device(read_result, model):
    """The WaveNet is a plug-in that also logs `val/power` without `sync_dist`."""
    scenario = f"{model} fit"
    assert_matches_cpu(read_result, scenario, "rank 0")
    batch_count = read_result(scenario)["validation_batches"]
    assert batch_count > 0
    assert [read_result(scenario, rank)["validation_batches"] for rank in RANKS] == [batch_count / 2] * 2
    assert ("val/power at 4" in read_result(scenario)["values"]) == (model == "wavenet")


@pytest.mark.parametrize("device", ["strict", *RANKS])
@pytest.mark.parametrize("model", TRAINED_MODELS)
def test_unmeasured_step_has_no_host_sync(read_result, model, device):
    """CTC is excluded: torch's CTC loss and transformers' masking synchronize internally."""
    assert read_result(f"{model} fit", device)["syncs"] == {}


def test_gan_step_all_reduces_each_network_once(read_result):
    result = read_result("stargan fit", "rank 0")
    discriminator, _, generator = result["all_reduce_sizes"]  # The second is the modulation loss's.
    assert [generator, discriminator] == pytest.approx(result["parameter_counts"], rel=0.01)


@pytest.mark.parametrize("model", TRAINED_MODELS)
def test_analysis_solvers_run_on_the_device(read_result, model):
    assert read_result(f"{model} compare")["operations"]["_linalg_eigh"]
    assert read_result(f"{model} fit")["operations"]["cholesky_solve"]  # The probes' ridge regressions.


def test_device_raises_and_counts_syncs_as_cuda_does(read_result):
    assert read_result("device restrictions", "rank 0")["values"] == {
        "mixed devices": "raises",
        "device index into a CPU tensor": "raises",
        "numpy": "raises",
        "CPU generator": "raises",
        "integer matmul": "raises",
        "all_reduce of a CPU tensor": "raises",
        "item": 1,
        "boolean mask": 1,
        "blocking copy": 1,
        "CPU scalar": 0,
    }
