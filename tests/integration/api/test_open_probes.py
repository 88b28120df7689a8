import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from scipy import stats

import voxlens
from voxlens.core.errors import VoxlensError
from voxlens.report.claims import get_findings
from voxlens.report.figure_spec import FigureSpec

SPEAKER_COUNT, RATE = 12, 16000
PHONE_HERTZ = {"a": 300, "e": 700, "i": 1500, "o": 3000}


def write_corpus(root, noise=0.0, rename=False):
    """Write tones as phones. The speakers of the group `far` are much noisier."""
    rows = []
    for speaker in range(SPEAKER_COUNT):
        name = f"other{(5 * speaker + 1) % SPEAKER_COUNT}" if rename else f"s{speaker}"
        (root / name).mkdir(parents=True)
        rows.append((name, "far" if speaker % 2 else "near", 20 + 3 * speaker))
        for take in range(2):
            generator = np.random.default_rng([speaker, take])
            phones, time = generator.choice(list(PHONE_HERTZ), 12), np.arange(RATE // 10) / RATE
            audio = np.concatenate([0.1 * np.sin(2 * np.pi * PHONE_HERTZ[phone] * time) for phone in phones])
            audio += np.hypot(0.15 if speaker % 2 else 0.01, noise) * generator.standard_normal(len(audio))
            path = root / name / f"{'copy' if rename else 'take'}{name}_{take}.wav"
            soundfile.write(path, audio, RATE, subtype="FLOAT")
            lines = [f"{n * 10**6} {(n + 1) * 10**6} {phone}\n" for n, phone in enumerate(phones)]
            path.with_suffix(".lab").write_text("".join(lines))
    pd.DataFrame(rows, columns=["speaker", "room", "age"]).to_csv(root.with_suffix(".csv"), index=False)
    return {"root": root, "labels": root.with_suffix(".csv")}


def save_model(directory, width):
    from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {"conv_dim": [width, width], "conv_kernel": [80, 9], "conv_stride": [40, 8]}
    config = Wav2Vec2Config(
        **sizes, **convolutions, num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2
    )
    Wav2Vec2Model(config).save_pretrained(directory)
    Wav2Vec2FeatureExtractor().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("open_probes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FigureSpec, "render", lambda self, formats: dict.fromkeys(formats, b""))
        patch.setattr("voxlens.callbacks.runner.get_max_draws", lambda extractor: 0)
        patch.setattr("voxlens.probe_job.MAX_UNITS", 24)  # The wide model's C2 is then projected.
        voxlens.probe(
            save_model(root / "wide", 32),
            save_model(root / "narrow", 1),
            data=write_corpus(root / "clean"),
            test_data=write_corpus(root / "noisy", noise=0.15, rename=True),
            targets=["phone", "age", "band_energy"],
            layers=["C2", "T1"],
            group_by="room",
            out=root / "out",
        )
    return voxlens.ProbeResults.load(root / "out")


def get_score(results, target, layer, kind="layer", source="wide", group=""):
    keys = results.table.set_index(["source", "weights", "kind", "target", "layer", "group"])
    return keys.value.to_dict()[source, "trained", kind, target, layer, group]


@pytest.mark.parametrize(("source", "layer"), [("wide", "C2"), ("wide", "T1"), ("narrow", "C2")])
def test_saved_predictions_reproduce_the_table(results, source, layer):
    phones, ages, bands = (results.get_predictions(t, layer, source) for t in ("phone", "age", "band_energy"))
    far = phones[phones.group == "far"]
    band_pairs = zip(np.stack(bands.label).T, np.stack(bands.prediction).T, strict=True)
    recomputed = {
        ("phone", "layer", ""): (phones.label == phones.prediction).mean(),
        ("phone", "group", "far"): (far.label == far.prediction).mean(),
        ("age", "layer", ""): stats.spearmanr(ages.label, ages.prediction).statistic,
        ("band_energy", "layer", ""): np.mean([stats.spearmanr(*pair).statistic for pair in band_pairs]),
    }
    for (target, kind, group), value in recomputed.items():
        assert value == pytest.approx(get_score(results, target, layer, kind, source, group), abs=1e-4)


def test_predictions_have_the_labels_of_their_times_and_both_models_folds_agree(results):
    wide, narrow = (results.get_predictions("phone", "C2", source) for source in ("wide", "narrow"))
    rows = wide[wide.utterance == wide.utterance[0]]
    label_file = next((results.folder.parent / "clean").rglob(f"{wide.utterance[0].split('/')[1]}.lab"))
    phones = np.array(label_file.read_text().split()[2::3])
    assert (rows.label == phones[(10 * rows.time).astype(int)]).all()
    assert (wide.groupby("speaker").fold.nunique() == 1).all()
    assert wide[["utterance", "fold"]].equals(narrow[["utterance", "fold"]])


def test_confusions_and_class_scores_match_scikit_learn(results):
    from sklearn import metrics

    rows = results.get_predictions("phone", "T1", "wide").query("group == 'far'")
    matrix, scores = (
        get("phone", "T1", "wide", "far") for get in (results.get_confusion_matrix, results.get_class_scores)
    )
    arguments = {"y_true": rows.label, "y_pred": rows.prediction, "labels": matrix.index}
    assert (matrix.to_numpy() == metrics.confusion_matrix(**arguments)).all()
    assert scores.recall.to_numpy() == pytest.approx(metrics.recall_score(**arguments, average=None))
    assert scores.precision.to_numpy() == pytest.approx(metrics.precision_score(**arguments, average=None))
    saved = pd.read_csv(results.folder / "analysis/probe_confusions.csv").query("source == 'wide'")
    assert saved.query("layer == 'T1'").rows.sum() == len(results.get_predictions("phone", "T1", "wide"))


@pytest.mark.parametrize("layer", ["C2", "T1"])
def test_a_probe_reads_raw_activations(results, layer):
    root = results.folder.parent
    track = voxlens.open(root / "wide").activations(root / "clean/s0/takes0_0.wav", layer)[layer]
    phones, bands = (
        results.get_predictions(target, layer, "wide").query("utterance == 's0/takes0_0'")
        for target in ("phone", "band_energy")
    )

    def apply_probe(target, rows):
        frames = ((rows.time - track.offset) / track.hop).round().astype(int).tolist()
        return results.get_probe(target, layer, "wide")(track.values[0, frames]).numpy()

    classes = np.array(results.get_probe("phone", layer, "wide").classes)
    assert (classes[apply_probe("phone", phones).argmax(1)] == phones.prediction).mean() > 0.85
    errors = apply_probe("band_energy", bands) - np.stack(bands.prediction)
    assert np.abs(errors).mean() < 0.3 * np.stack(bands.label).std()


def test_planted_differences_are_found(results):
    findings = {f.topic: f for f in get_findings(results.folder) if f.run == "wide"}
    assert "There wide is better" in findings["Phone between models"].text
    assert "better for near" in findings["Phone between groups"].text
    assert "better for the held-out data" in findings["Phone on the test data"].text
    assert set(results.differences.question) == {"layer", "model", "group", "corpus"}


def test_the_new_figures_draw(results):
    from voxlens.report import run_page
    from voxlens.report.results import read_results

    figures = run_page.build_run_page(read_results([results.folder])).figures
    for name in ("probe_targets_1", "phone_confusions_1", "phone_confusions_by_layer_1"):
        assert figures[name].create_figure().axes
    assert {row[1] for row in figures["probed-phone_by_group_1"].rows} == {"near", "far"}


def test_a_renamed_copy_scores_as_the_held_out_speech_does(results, disable_report, tmp_path, monkeypatch):
    monkeypatch.setattr("voxlens.callbacks.runner.get_max_draws", lambda extractor: 0)
    data, test_data = write_corpus(tmp_path / "a"), write_corpus(tmp_path / "b", rename=True)
    options = {"targets": ["phone", "age"], "layers": "C2", "out": tmp_path / "out"}
    copied = voxlens.probe(results.folder.parent / "wide", data=data, test_data=test_data, **options)
    for target in options["targets"]:
        assert get_score(copied, target, "C2", "transfer") == pytest.approx(get_score(copied, target, "C2"))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("get_probe", ("phone", "C2"), "Several models"),
        ("get_predictions", ("phone", "T9", "wide"), "Unknown probed layer"),
        ("get_confusion_matrix", ("age", "C2", "wide"), "quantity"),
        ("get_confusion_matrix", ("phone", "C2", "wide", "fr"), "Did you mean 'far'"),
    ],
)
def test_an_invalid_selection_raises(results, method, arguments, message):
    with pytest.raises(VoxlensError, match=message):
        getattr(results, method)(*arguments)


def test_an_unknown_group_label_raises_before_any_work(results, tiny_corpus, tmp_path):
    with pytest.raises(VoxlensError, match="'sex'"):
        voxlens.probe(
            results.folder.parent / "wide", data={"root": tiny_corpus}, group_by="sex", out=tmp_path
        )


def test_a_directory_of_checkpoints_gives_each_ones_scores_by_step(results, tmp_path, monkeypatch):
    monkeypatch.setattr("voxlens.callbacks.runner.get_max_draws", lambda extractor: 0)
    monkeypatch.setattr("voxlens.probe_job.MAX_UNITS", 24)
    monkeypatch.setattr(FigureSpec, "render", lambda self, formats: dict.fromkeys(formats, b""))
    root = results.folder.parent
    for step, source in ((500, "narrow"), (1000, "wide")):
        shutil.copytree(root / source, tmp_path / "training" / f"checkpoint-{step}")
    data = {"root": root / "clean", "labels": root / "clean.csv"}
    voxlens.probe(tmp_path / "training", data=data, targets="phone", layers="C2", out=tmp_path / "out")
    table = voxlens.ProbeResults.load(tmp_path / "out").table.query(
        "weights == 'trained' and kind == 'layer'"
    )
    expected = {
        500: get_score(results, "phone", "C2", source="narrow"),
        1000: get_score(results, "phone", "C2"),
    }
    assert dict(zip(table.step, table.value, strict=True)) == pytest.approx(expected, abs=0.02)
    assert 'id="probed-phone_by_step"' in (tmp_path / "out/report.html").read_text(encoding="utf-8")
