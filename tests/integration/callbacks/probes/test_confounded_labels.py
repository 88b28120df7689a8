"""Labels that are random by some factor, on a layer that encodes every factor, must support no finding."""

import pytest
import torch
from torch import nn

from voxlens.callbacks import Contents, Tap, Track
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.probes.prober import Prober
from voxlens.callbacks.statistics.origins import Origins
from voxlens.core.errors import VoxlensError

UNIT_COUNT = 24
TAP = Tap("layer", "0", unit_axis=2, time_axis=1, hop=0.01)


def make_design(speaker_count, row_count, segment_count=1, session_count=1, parallel=True):
    """Return each factor's (rows,) codes, with `row_count` rows for each speaker."""
    rows = torch.arange(speaker_count * row_count)
    return {
        "file": rows,
        "speaker": rows // row_count,
        "sentence": rows % row_count if parallel else rows,
        "recording": rows // segment_count,
        "session": rows % row_count * session_count // row_count,
        "speaker_session": rows * session_count // row_count,
    }


def draw_by_factors(design, factors, dimension_count=1):
    """Return the sum of one random vector for each code of each factor."""
    return sum(torch.randn(len(design["file"]), dimension_count)[design[name]] for name in factors)


def watch_model(design, x, labels):
    known = {name: design[name] for name in ("speaker", "sentence", "session")}
    contents = Contents(labels=known | labels, recordings=[f"{n}.wav" for n in design["recording"].tolist()])
    contract = Contract([TAP], [(x[:, None].repeat(1, 4, 1), contents)], contents=lambda batch: batch[1])
    return ActivationExtractor(nn.Sequential(nn.Identity()), contract)


def score_labels(design, labels, signal=0.0, by_name=True):
    x = draw_by_factors(design, design, UNIT_COUNT) + signal
    prober = Prober(watch_model(design, x, labels), list(labels) if by_name else None)
    prober.extractor.capture([keeper := prober.create_consumer()])
    return {reading.target: reading.score for reading in prober.read(keeper.gather())}


def is_finding(score):
    return "confound" not in score.facts and score.low > score.chance


NULL_CASES = {
    "file": (make_design(4, 24), ["file"]),
    "recording": (make_design(4, 12, 6, parallel=False), ["recording"]),
    "many recordings": (make_design(2, 48, 4, parallel=False), ["recording"]),
    "sentence": (make_design(4, 24), ["sentence"]),
    "four speakers": (make_design(4, 24), ["speaker"]),
    "eight speakers": (make_design(8, 8), ["speaker"]),
    "three speakers and noise": (make_design(3, 24), ["speaker", "file"]),
    "five speakers and noise": (make_design(5, 24), ["speaker", "file"]),
    "twelve speakers and noise": (make_design(12, 8), ["speaker", "file"]),
    "shared session": (make_design(3, 32, session_count=8, parallel=False), ["session"]),
    "speaker's session": (make_design(6, 16, session_count=2, parallel=False), ["speaker_session"]),
    "speaker and sentence": (make_design(8, 12), ["speaker", "sentence"]),
    "recording and sentence": (make_design(8, 12, 6), ["recording", "sentence"]),
}


def count_false_findings(case, is_categorical, trial_count):
    design, factors = NULL_CASES[case]
    values = [draw_by_factors(design, factors)[:, 0] for _ in range(trial_count)]
    labels = {f"y{n}": (y > y.median()).long() if is_categorical else y for n, y in enumerate(values)}
    return sum(map(is_finding, score_labels(design, labels).values()))


@pytest.mark.parametrize("is_categorical", [True, False])
@pytest.mark.parametrize("case", NULL_CASES)
def test_random_labels_rarely_give_a_finding(case, is_categorical):
    torch.manual_seed(0)
    assert count_false_findings(case, is_categorical, trial_count=5) <= 1


@pytest.mark.parametrize(
    ("design", "factor", "split"),
    [
        (make_design(1, 40), "file", "unseen sentences"),
        (make_design(2, 48, 4, parallel=False), "recording", "unseen recordings"),
        (make_design(4, 24), "sentence", "unseen sentences"),
        (make_design(12, 6), "speaker", "unseen speakers"),
        (make_design(6, 16, session_count=2, parallel=False), "speaker_session", "unseen sessions"),
    ],
)
def test_planted_label_is_found_on_unseen_groups(design, factor, split):
    torch.manual_seed(0)
    label = (design[factor] + design[factor] // 2) % 2
    score = score_labels(design, {"planted": label}, signal=10.0 * label[:, None])["planted"]
    assert score.facts["split"] == split
    assert is_finding(score)


@pytest.mark.parametrize("is_track", [False, True])
def test_quantity_that_follows_three_speakers_is_confounded(is_track, caplog):
    torch.manual_seed(0)
    design = make_design(3, 24)
    level = design["speaker"][:, None] + 0.2 * torch.randn(72, 4)
    labels = {"level": Track(level, 0.01) if is_track else level[:, 0]}
    assert "level" not in score_labels(design, labels, by_name=False)
    assert "there are 3 speakers, and 8 are required" in caplog.text
    assert "there are 3 speakers" in score_labels(design, labels)["level"].facts["confound"]


def test_label_of_two_recordings_is_confounded():
    design = make_design(1, 24, 12)
    score = score_labels(design, {"before": design["recording"]})["before"]
    assert "there are 2 recordings" in score.facts["confound"]


@pytest.mark.parametrize("segment_count", [6, 12])
def test_speaker_and_f0_of_few_long_recordings_are_found(segment_count):
    torch.manual_seed(0)
    design = make_design(3, 12, segment_count, parallel=False)
    f0 = 100 + 50 * design["speaker"][:, None] + 10 * torch.rand(36, 4)
    signal = 5 * nn.functional.one_hot(design["speaker"]).repeat_interleave(8, 1) + f0[:, :1] / 5
    scores = score_labels(design, {"speaker": design["speaker"], "f0": Track(f0, 0.01)}, signal)
    assert is_finding(scores["speaker"])
    assert is_finding(scores["f0"])


@pytest.mark.parametrize(
    ("design", "factors"),
    [
        (make_design(4, 24), ["sentence"]),
        (make_design(4, 60, 3), ["sentence", "recording"]),
        (make_design(12, 6, 6), ["recording"]),
    ],
)
def test_similarity_folds_keep_sentences_and_recordings_together(design, factors):
    folds = watch_model(design, draw_by_factors(design, ["file"], UNIT_COUNT), {}).batches[0].folds
    assert len(folds.unique()) == 10
    for factor in factors:
        assert len(torch.stack([design[factor], folds]).unique(dim=1).T) == len(design[factor].unique())


def test_restricted_prober_gives_the_same_score_without_notices(caplog):
    design = make_design(3, 8)
    x = draw_by_factors(design, design, UNIT_COUNT)
    prober = Prober(watch_model(design, x, {"name": design["speaker"]}), ["speaker", "name"])

    def read(prober):
        prober.extractor.capture([keeper := prober.create_consumer()])
        return prober.read(keeper.gather())

    readings = read(prober.restrict(["name"], ["layer"]))
    assert "confounded" not in caplog.text
    assert prober.get_measures() == {}
    assert readings == read(prober)[1:]


def test_groups_equal_scipys_connected_components():
    from scipy.sparse.csgraph import connected_components

    torch.manual_seed(0)
    rows, (sentences, speakers) = torch.arange(60), torch.randint(45, (2, 60))
    groups = Origins(rows, sentences, speakers, rows < 0).group_by(["speakers", "sentences"])
    linked = (sentences[:, None] == sentences) | (speakers[:, None] == speakers)
    expected = torch.from_numpy(connected_components(linked.numpy())[1])
    assert torch.equal(groups[:, None] == groups, expected[:, None] == expected)


def test_recordings_of_the_wrong_length_are_rejected():
    design = make_design(2, 4)
    with pytest.raises(VoxlensError, match="recordings has 3 entries"):
        watch_model(design | {"recording": torch.arange(3)}, torch.randn(8, UNIT_COUNT), {})
