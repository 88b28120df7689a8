import csv
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import voxlens
from voxlens.callbacks import Analysis
from voxlens.callbacks.probes import TARGETS
from voxlens.callbacks.statistics.controls import MIN_DRAWS, ControlSpread
from voxlens.callbacks.waveform.base import ProbeExtension
from voxlens.core.errors import VoxlensError
from voxlens.report.probe_files import ProbeFiles

pytestmark = pytest.mark.usefixtures("limit_analyses", "disable_samples", "disable_rendering")

WAVENET = {"blocks": 1, "layers_per_block": 3, "units": 8, "skip_units": 8, "crop": 256}
FAST_OPTIONS = {"utterances": 9, "positions": 500}


@pytest.fixture(scope="module")
def run_directory(run_cli, tiny_corpus, build_shared_run):
    model = ["--model=wavenet", *(f"--model.{name}={value}" for name, value in WAVENET.items())]
    fast_flags = [
        "--trainer.max_steps=3",
        "--trainer.limit_val_batches=1",
        "--svcca.every=0",
        "--probes.every=0",
    ]

    def fit_and_probe(directory):
        run_cli("fit", *model, *fast_flags, "--data.root", tiny_corpus, "--out", directory)
        run_cli(
            "probe", directory, "--utterances", 12, "--positions", 1500, "--layer", "L2", "--erase", "speaker"
        )

    return build_shared_run("probed", fit_and_probe)


@pytest.fixture(scope="module")
def probe_rows(run_directory):
    with (run_directory / "analysis" / "probes.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def pretrained_directory(tmp_path_factory):
    """A small wav2vec 2.0 with no head."""
    from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {
        "conv_dim": [8, 8],
        "conv_kernel": [80, 9],
        "conv_stride": [40, 8],
        "num_conv_pos_embeddings": 8,
    }
    directory = tmp_path_factory.mktemp("pretrained") / "small model"
    Wav2Vec2Model(Wav2Vec2Config(**sizes, **convolutions)).save_pretrained(directory)
    Wav2Vec2FeatureExtractor().save_pretrained(directory)
    return directory


def test_every_target_is_scored_at_both_weights_with_an_interval(probe_rows):
    assert ",".join(probe_rows[0]) == "step,weights,kind,target,layer,measure,value,low,high,chance"
    keys = {(row["step"], row["target"], row["layer"]) for row in probe_rows if row["kind"] == "layer"}
    targets = set(TARGETS) - {"word", "cca_word"}  # The corpus has no word labels.
    assert keys == {(step, target, f"L{n}") for step in "03" for target in targets for n in (1, 2, 3)}
    assert all(float(row["low"]) <= float(row["value"]) <= float(row["high"]) for row in probe_rows)


def test_the_paired_part_of_a_gains_interval_is_narrower_than_the_scores(
    run_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(ControlSpread, "compute_half_width", lambda *arguments: 0.0)
    targets = ["phone", "abx_within", "cca_mel"]
    voxlens.probe(run_directory, targets=targets, layers="L3", utterances=12, positions=1500, out=tmp_path)
    scores = ProbeFiles(tmp_path).read().scores
    for target in targets:
        kinds = ("trained", "layer"), ("initial", "layer"), ("trained", "gain")
        trained, initial, gain = (scores[*kind, target]["L3"] for kind in kinds)
        assert gain.value == pytest.approx(trained.value - initial.value)
        assert gain.high - gain.low < (trained.high - trained.low) / 2


def test_log_mel_separates_phones_and_speakers_better_than_an_untrained_wavenet(run_directory):
    scores = ProbeFiles(run_directory).read().scores
    assert scores["trained", "baseline", "speaker"]["log_mel"].value > 0.9
    assert scores["trained", "baseline", "abx_within"]["log_mel"].value < 0.25
    assert (
        scores["trained", "baseline", "phone"]["log_mel"].low > scores["trained", "layer", "phone"]["L3"].high
    )
    assert not scores["trained", "baseline", "cca_mel"]


def test_the_references_have_their_known_levels(run_directory):
    scores = ProbeFiles(run_directory).read().scores
    # 8-bit mu-law gives about 38 dB at any ordinary level.
    assert scores["trained", "reference", "waveform"]["quantisation"].value == pytest.approx(38, abs=1)
    trained, initial = (scores[weights, "reference", "next_sample"] for weights in ("trained", "initial"))
    assert trained["linear_prediction"].value == initial["linear_prediction"].value
    assert trained["model_output"] != initial["model_output"]


def test_erasure_gives_the_models_own_score(run_directory, probe_rows):
    erased = [row for row in probe_rows if row["kind"] in ("erased", "erased_control")]
    assert [(row["target"], row["layer"]) for row in erased] == [("speaker", f"L{n}") for n in (1, 2, 3)] * 2
    assert {row["measure"] for row in erased} == {ProbeFiles(run_directory).read().settings.own_score.key}
    # After three steps, WaveNet's 256 levels are still about equally likely.
    assert [float(row["value"]) for row in erased] == pytest.approx([np.log(256)] * 6, abs=0.3)


def test_the_use_of_training_utterances_is_reported(run_directory):
    setting = ProbeFiles(run_directory).read().settings
    assert len(setting.scored) == 12
    assert 0 < setting.targets["phone"].facts["trained_on"] < 12
    assert "training ones" in setting.data
    assert any("training sentences" in notice for notice in setting.notices)


def test_spectrograms_are_reconstructed_in_the_recordings_units(run_directory):
    with np.load(run_directory / "analysis" / "probe_spectrograms.npz") as arrays:
        assert arrays["layer"] == "L2"
        truth, reconstruction = arrays["narrowband_target"], arrays["narrowband_trained"]
    assert truth.shape == reconstruction.shape == (125, 257)
    assert np.corrcoef(truth.mean(0), reconstruction.mean(0))[0, 1] > 0.8
    assert abs(truth.mean() - reconstruction.mean()) < 12


def test_the_report_shows_every_target(run_directory):
    page, setting = (
        (run_directory / "report.html").read_text(encoding="utf-8"),
        ProbeFiles(run_directory).read().settings,
    )
    assert all(measure.label in page for measure in [*setting.targets.values(), setting.own_score])


def test_a_users_target_may_have_any_title_and_a_built_in_ones_name(run_cli, run_directory, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from voxlens.callbacks import Track\nfrom voxlens.callbacks.probes import Target\n"
        "def bands(contents):\n"
        "    return Track(100 + contents.waveform.values.unfold(1, 2, 1), contents.waveform.hop)\n"
        "band_energy = wideband = bands\nf0 = Target('', bands, label='=<b> $x_1$ 5%')\n"
    )
    targets = [f"{tmp_path}/mine.py:{name}" for name in ("f0", "band_energy", "wideband")]
    out = tmp_path / "out"
    run_cli(
        "probe",
        run_directory,
        "--targets",
        *targets,
        "--layers=L1",
        "--utterances=4",
        "--positions=200",
        "--out",
        out,
    )
    run_cli("report", out)
    assert ProbeFiles(out).read().settings.median_f0 is None
    assert "=&lt;b&gt; $x_1$ 5%" in (out / "report.html").read_text(encoding="utf-8")
    table = out / "report_figures" / "best_layers"
    assert "\n'=<b> $x_1$ 5%," in table.with_suffix(".csv").read_text()
    assert r"=\textless{}b\textgreater{} \$x\_1\$ 5\% &" in table.with_suffix(".tex").read_text()


def test_a_narrower_analysis_does_not_replace_the_full_one(run_directory, disable_report, tmp_path):
    copy = shutil.copytree(run_directory, tmp_path / "run")
    results = voxlens.probe(copy, targets="speaker", layers="L1", **FAST_OPTIONS)
    assert set(results.table.layer) == {"L1", "log_mel"}
    assert (copy / "analysis/earlier-1/probes.csv").read_bytes() == (
        run_directory / "analysis/probes.csv"
    ).read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--utterances", 2], "3 or more"),
        (["--utterances", 0], "positive"),
        (["--layer", "L9"], "Unknown layer 'L9'"),
        (["--layers", "L9"], "Unknown layer 'L9'"),
        (["--targets", "abx_acros"], "Did you mean 'abx_across'"),
        (["--targets", "cca_word"], "word segments"),
        (["--erase", "abx_within"], "can't be erased"),
    ],
)
def test_an_invalid_option_raises_and_preserves_earlier_results(run_cli, run_directory, flags, message):
    with pytest.raises(VoxlensError, match=message):
        run_cli("probe", run_directory, "--utterances", 9, *flags)
    assert ProbeFiles(run_directory).read().settings.step == 3


def test_other_results_are_never_replaced(run_directory, pretrained_directory, tmp_path):
    (tmp_path / "report.html").write_text("Several runs")
    for out in (run_directory, tmp_path, tmp_path / "report.html"):
        with pytest.raises(VoxlensError, match=r"Choose another (--out|`out=`)"):
            voxlens.probe(pretrained_directory, out=out)


def test_a_pretrained_model_gets_a_directory_a_table_and_figures(
    pretrained_directory, tiny_corpus, disable_report, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, data = voxlens.open(pretrained_directory), {"root": tiny_corpus}
    passes = []
    model.module.encoder.network.register_forward_hook(lambda *_: passes.append(1))
    results = voxlens.probe(model, data=data, targets=["phone", "abx_across", "cca_mel"], layers="T*")
    # All targets share one pass for each set of weights. Two more batches find the layers.
    assert len(passes) % 24 == 2
    assert len(passes) // 24 <= 2 + MIN_DRAWS
    assert results.folder.parent == Path("runs")
    assert ProbeFiles(results.folder).read().settings.step is None
    table = results.table.set_index(["weights", "kind", "target", "layer"])
    abx = table.loc["trained", "layer", "abx_across", "T2"]
    assert (abx.better, abx.chance, abx.utterances, abx.split) == ("lower", 0.5, 24, "across speakers")
    assert abx.rows < table.rows["trained", "baseline", "abx_across", "log_mel"]  # Log-mel has a shorter hop.
    assert "<td>" in results._repr_html_()
    shutil.rmtree(results.folder)
    assert any("abx_across" in name for name in results.figures)
    with pytest.raises(VoxlensError, match="head"):
        voxlens.probe(model, data=data, erase="phone", **FAST_OPTIONS)


def test_the_mlp_supports_live_abx_and_cca_and_offline_erasure(
    run_cli, make_fit_arguments, disable_report, tmp_path
):
    targets = "--probes.targets=[abx_across,cca_phone]"
    run_cli("fit", *make_fit_arguments("mlp", steps=2), "--svcca.every=0", targets, "--out", tmp_path / "run")
    metrics = voxlens.Run(tmp_path / "run").metrics().query("family == 'probe'")
    assert set(zip(metrics.step, metrics["name"], strict=True)) == set(
        product((0, 2), ("abx_across", "cca_phone"))
    )
    table = voxlens.probe(tmp_path / "run", targets="phone", erase="phone", **FAST_OPTIONS).table
    erased, intact = (table.value[table.kind == kind] for kind in ("erased", "intact"))
    assert len(erased) == 2
    assert np.isfinite(erased).all()
    assert (erased != intact.item()).all()


def test_files_of_format_1_still_read(tmp_path):
    files = ProbeFiles(tmp_path)
    files.settings.parent.mkdir()
    files.settings.write_text(
        '{"step": 5, "sample_rate": 16000, "band_edges": [0, 8000], "receptive_fields": {"=L1": null}, '
        '"measures": {"wideband": "itakura_saito"}, "median_f0": null, "scored": ["a/1"]}'
    )
    files.scores.write_text(
        "step,weights,kind,target,layer,measure,value,low,high,chance\n"
        "5,trained,layer,wideband,'=L1,itakura_saito,0.5,0.4,0.6,\n"
    )
    files.series.write_text("weights,quantity,layer,index,value\n")
    np.savez(files.spectrograms)
    probed = files.read()
    assert probed.settings.targets["wideband"].better == "lower"
    assert probed.scores["trained", "layer", "wideband"]["=L1"].high == 0.6


def test_whispers_first_layers_agree_with_other_tools_on_timit(
    corpora, disable_report, tmp_path, monkeypatch
):
    """Compare with scikit-learn, fastabx and layerwise-analysis. Later layers are removed for speed."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    WhisperModel.from_pretrained("openai/whisper-tiny", encoder_layers=1, decoder_layers=0).save_pretrained(
        tmp_path
    )
    WhisperFeatureExtractor().save_pretrained(tmp_path)
    model = voxlens.open(tmp_path)
    model.module.encoder.network.layer_norm.forward = torch.clone  # It belongs after the last layer.
    # The expected values are for the trained weights, and the controls would double the time.
    monkeypatch.setattr(Analysis, "controls", ())
    monkeypatch.setattr(ProbeExtension, "controls", ())
    monkeypatch.setattr("voxlens.callbacks.probes.analysis.score_log_mel", lambda *_: [])
    expected = {
        "phone": ([0.454, 0.622], 0.03),
        "abx_within": ([0.44, 0.1779], 0.002),
        "abx_across": ([0.4545, 0.2094], 0.002),
        "cca_phone": ([0.356, 0.465], 0.04),
    }
    data = {"corpus": "timit", "root": corpora / "timit_sample" / "TIMIT"}
    table = voxlens.probe(model, data=data, targets=list(expected), layers="T*", out=tmp_path / "out").table
    scores = table.query("weights == 'trained' and kind == 'layer'").set_index("target")
    for target, (values, tolerance) in expected.items():
        assert list(scores.value[target]) == pytest.approx(values, abs=tolerance)
    assert set(scores.rows["abx_within"]) == {4939}
    assert set(scores.rows["phone"]) == {19523}
