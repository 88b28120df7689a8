"""`extract`, and directories of features as sources."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import voxlens
from voxlens import VoxlensError, extracting
from voxlens.commands.main import dispatch


def build_network():
    return nn.Sequential(
        nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 6, 400, 160), nn.ReLU(), nn.Conv1d(6, 4, 2, 2)
    )


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.npy")}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return voxlens.open(build_network(), sample_rate=16000)


@pytest.fixture(scope="module")
def features(model, tiny_corpus, tmp_path_factory):
    return voxlens.extract(model, data={"root": tiny_corpus}, out=tmp_path_factory.mktemp("features"))


def test_frames_hold_the_activations_with_their_times_and_phones(model, features, tiny_corpus):
    values, frames = features.load_frames("3")
    rows = frames[frames.utterance == "john/s01"]
    track = model.activations(tiny_corpus / "john/s01.ogg")["3"]
    segments = [line.split() for line in (tiny_corpus / "john/s01.lab").read_text().splitlines()]
    (start, _, _), (stop, _, phone) = segments[3:5]  # Each line gives the end of its phone.
    assert list(frames) == ["utterance", "speaker", "time", "phone", "word"]
    assert frames.utterance.nunique() == 24
    np.testing.assert_allclose(values[rows.index], track.values[0], atol=1e-6)
    np.testing.assert_allclose(rows.time, 0.0175 + 0.02 * np.arange(len(rows)))
    assert set(rows[(float(start) <= rows.time) & (rows.time < float(stop))].phone) == {phone}


@pytest.mark.usefixtures("disable_report", "limit_analyses")
def test_probing_features_gives_the_scores_of_probing_the_model(model, features, tiny_corpus, tmp_path):
    options = {"targets": ["phone", "speaker"], "utterances": 8, "layers": ["3"]}
    direct = voxlens.probe(model, data={"root": tiny_corpus}, out=tmp_path / "direct", **options).table
    saved = voxlens.probe(features.path, out=tmp_path / "saved", **options).table
    expected = direct.query("weights == 'trained' and kind != 'gain'").reset_index(drop=True)
    assert len(saved) == 4
    pd.testing.assert_frame_equal(
        saved.drop(columns="source"), expected.drop(columns="source"), rtol=0, atol=1e-6
    )


def test_external_files_are_aligned_by_their_hop(model, features, tiny_corpus, tmp_path):
    directory, data = shutil.copytree(features.path / "3", tmp_path / "saved"), {"root": tiny_corpus}
    with pytest.raises(VoxlensError, match="without their timing"):
        voxlens.open(directory)
    with pytest.raises(VoxlensError, match=r"at hop=0\.01"):
        voxlens.open(directory, hop=0.01).prepare_data(data)
    external = voxlens.open(directory, hop=0.02, offset=0.0175)
    table = voxlens.compare(model, external, data=data, utterances=8, measures=["cka"]).table
    assert table.set_index(["first", "second"]).cka["3", "saved"] == pytest.approx(1, abs=1e-3)


def test_an_interrupted_extraction_resumes(model, features, tiny_corpus, tmp_path, monkeypatch):
    save, saved_paths = np.save, []

    def save_until_interrupted(path, values, **options):
        if tmp_path in getattr(path, "parents", ()):
            saved_paths.append(path)
            if len(saved_paths) == 10:
                raise KeyboardInterrupt
        save(path, values, **options)

    monkeypatch.setattr(extracting.np, "save", save_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        voxlens.extract(model, data={"root": tiny_corpus}, out=tmp_path)
    with pytest.raises(VoxlensError, match="unfinished"):
        voxlens.open(tmp_path)
    voxlens.extract(model, data={"root": tiny_corpus}, out=tmp_path)
    assert len(saved_paths) == 2 * 24 + 1
    assert read_files(tmp_path) == read_files(features.path)


@pytest.mark.parametrize("change", ["weights", "forward"])
def test_another_models_features_are_archived(change, tiny_corpus, tmp_path):
    network, options = build_network(), {"data": {"root": tiny_corpus}, "utterances": 2, "out": tmp_path}
    voxlens.extract(network, **options)
    previous = read_files(tmp_path)
    if change == "weights":
        network = build_network()
    else:
        network[2] = nn.Tanh()
    values, _ = voxlens.extract(network, **options).load_frames("3")
    assert read_files(tmp_path / "earlier-1") == previous
    assert not np.allclose(values, voxlens.open(tmp_path / "earlier-1").load_frames("3")[0])


@pytest.mark.parametrize("name", ["3/john/s01.npy", "3", "features.json", "labels.jsonl"])
def test_a_users_file_is_never_replaced(name, model, tiny_corpus, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(VoxlensError, match="voxlens did not write it"):
        voxlens.extract(model, data={"root": tiny_corpus}, utterances=2, out=tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_features_of_other_audio_are_refused(features, tiny_corpus, tmp_path):
    corpus = shutil.copytree(tiny_corpus, tmp_path / "corpus")
    shutil.copy(corpus / "ljspeech/s01.ogg", corpus / "john/s01.ogg")
    with pytest.raises(VoxlensError, match=r"john/s01 .* other audio"):
        features.prepare_data({"root": corpus})


def test_the_command_extracts_a_factorys_network(tiny_corpus, tmp_path):
    source = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Conv1d(1, 3, 80, 80))"
    (tmp_path / "network.py").write_text(source)
    flags = f"--data.root {tiny_corpus} --utterances 2 --sample-rate 8000 --out {tmp_path / 'out'}"
    dispatch(["extract", f"{tmp_path / 'network.py'}:build", *flags.split()])
    features = voxlens.open(tmp_path / "out")
    assert features.layers["0"].hop == 0.01
    assert features.load_frames("0")[0].shape[1] == 3
