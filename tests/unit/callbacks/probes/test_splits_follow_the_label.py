"""Which speakers or sentences a probe is scored on and which rows it reads. Batches are the activations."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from voxlens.callbacks import Contents, Tap, Track
from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.probes import rows
from voxlens.callbacks.probes.prober import Prober, get_required_speech
from voxlens.callbacks.probes.split import find_causes
from voxlens.callbacks.statistics.origins import Origins
from voxlens.core.contract import Segment
from voxlens.core.errors import VoxlensError

HOP = 0.01
TAP = Tap("seen", "0", unit_axis=2, time_axis=1, hop=HOP)


def watch_model(data, taps=(TAP,)):
    return ActivationExtractor(
        nn.Sequential(nn.Identity()), Contract(list(taps), data, contents=lambda batch: batch[1])
    )


def collect_samples(prober):
    prober.extractor.capture([keeper := prober.create_consumer()])
    return keeper.gather()


def score_targets(data, targets=None, taps=(TAP,), **options):
    prober = Prober(watch_model(data, taps), targets, **options)
    return {reading.target: reading.score for reading in prober.read(collect_samples(prober))}


def make_speaker_batches(
    speakers, sentences, units=32, frames=20, noise=0.3, parallel=True, **speaker_labels
):
    """A layer that holds only the speaker. A batch is one sentence from each."""
    torch.manual_seed(0)
    voice, speaker_codes = torch.randn(speakers, 1, units), torch.arange(speakers)
    return [
        (
            voice + noise * torch.randn(speakers, frames, units),
            Contents(
                labels={
                    "speaker": speaker_codes,
                    "sentence": n + speaker_codes * (0 if parallel else 100),
                    **speaker_labels,
                }
            ),
        )
        for n in range(sentences)
    ]


def test_a_speakers_random_attribute_scores_chance_on_a_layer_that_holds_only_the_speaker():
    generator = torch.Generator().manual_seed(0)
    labels = {f"yes{n}": torch.randperm(20, generator=generator) % 2 for n in range(12)}
    ages = {f"age{n}": 20 + 50 * torch.rand(20, generator=generator) for n in range(12)}
    scores = score_targets(make_speaker_batches(20, 6, **labels, **ages))
    assert scores["speaker"].value == 1
    assert scores["speaker"].facts["split"] == "unseen sentences"
    for names, chance, tolerance in ((labels, 0.5, 0.08), (ages, 0.0, 0.15)):
        label_scores = [scores[name] for name in names]
        assert {(score.facts["split"], score.chance) for score in label_scores} == {
            ("unseen speakers", chance)
        }
        assert np.mean([score.value for score in label_scores]) == pytest.approx(chance, abs=tolerance)
        assert sum(score.low <= chance <= score.high for score in label_scores) >= 10


def test_an_attribute_that_changes_for_a_few_speakers_is_still_scored_on_unseen_ones():
    data = make_speaker_batches(20, 6, ill=torch.arange(20) % 2, mood=torch.zeros(20).long())
    for sentence, (_, contents) in enumerate(data):
        contents.labels["mood"] = (torch.arange(20) + sentence) % 3
    data[0][1].labels["ill"] = (torch.arange(20) % 2).index_fill(0, torch.tensor([0, 2]), 1)
    scores = score_targets(data)
    assert scores["ill"].facts["split"] == "unseen speakers"
    assert scores["ill"].value < 0.75
    assert scores["mood"].facts["split"] == "unseen sentences"


@pytest.mark.parametrize("name", ["native_speaker", "Speaker", "target_speaker", "my_sentence", "=$a_%"])
def test_a_labels_name_has_no_part_in_its_split(name):
    yes = torch.randperm(20, generator=torch.Generator().manual_seed(0)) % 2
    scores = score_targets(make_speaker_batches(20, 6, plain=yes, **{name: yes}))
    assert scores[name] == scores["plain"]
    assert scores[name].facts["split"] == "unseen speakers"


BINARY_LABEL, SPEAKERS = torch.arange(20) % 2, torch.arange(20)
SPEAKERS_LABELS = {
    "missing for some speakers": lambda n: torch.where(SPEAKERS < 14, BINARY_LABEL, -1),
    "missing in some files": lambda n: torch.where((SPEAKERS + n) % 3 > 0, BINARY_LABEL, -1),
    "floats with gaps": lambda n: torch.where(SPEAKERS < 14, BINARY_LABEL.float(), torch.nan),
    "steady for half of the speakers": lambda n: torch.where(SPEAKERS < 10, BINARY_LABEL, (SPEAKERS + n) % 2),
    "with one error from each speaker": lambda n: torch.where(
        n == SPEAKERS % 6, 1 - BINARY_LABEL, BINARY_LABEL
    ),
    "an age that drifts": lambda n: 20 + SPEAKERS * 7 % 20 + n / 10,
    "a track with errors": lambda n: Track(
        torch.where(n == SPEAKERS % 6, 1 - BINARY_LABEL, BINARY_LABEL)[:, None].repeat(1, 20), HOP
    ),
}


@pytest.mark.parametrize("form", SPEAKERS_LABELS)
def test_a_label_that_goes_with_the_speaker_in_any_form_is_scored_on_unseen_ones(form):
    data = make_speaker_batches(20, 6)
    for sentence, (_, contents) in enumerate(data):
        contents.labels["mine"] = SPEAKERS_LABELS[form](sentence)
    score = score_targets(data, ["mine"])["mine"]
    assert score.facts["split"] == "unseen speakers"
    assert score.low <= score.chance


@pytest.mark.parametrize("classes", [2, 6, None])
def test_a_label_that_ignores_the_speaker_rarely_gets_a_cause(classes):
    torch.manual_seed(0)
    rows = torch.arange(120)
    origins = Origins(rows, rows, rows % 10, rows < 0)
    draws = torch.rand(200, 120, 1) if classes is None else torch.randint(classes, (200, 120, 1))
    assert sum(bool(find_causes(y.double(), origins, classes is not None)) for y in draws) <= 7
    y = draws[0].double() + (rows[:, None] % 10 < 5)
    if classes is None:
        ratio = stats.f_oneway(*stats.rankdata(y).reshape(12, 10).T).statistic * 9 / 110
        assert find_causes(y, origins, False) == {"speakers": pytest.approx(ratio / (1 + ratio))}


@pytest.mark.parametrize(("speakers", "targets"), [(8, None), (2, ["name"])])
def test_a_renaming_of_the_speaker_is_scored_as_the_speaker_and_says_so(speakers, targets, caplog):
    prober = Prober(
        watch_model(make_speaker_batches(speakers, 12, name=100 - torch.arange(speakers))), targets
    )
    score = prober.read(collect_samples(prober))[-1].score
    assert (score.value, score.facts["split"]) == (1, "unseen sentences")
    assert "confounded with speaker identity" in score.facts["confound"]
    assert score.facts["confound"] in caplog.text
    assert score.facts["confound"] in prober.get_measures()["name"].method


def test_one_mislabelled_row_does_not_make_the_sex_of_two_speakers_an_attribute(caplog):
    data = make_speaker_batches(2, 12, sex=torch.arange(2))
    data[0][1].labels["sex"] = torch.tensor([1, 1])
    assert list(score_targets(data)) == ["speaker"]
    assert "is confounded with" in caplog.text


@pytest.mark.parametrize("sentences", [2, 3])
def test_a_label_of_the_text_is_never_scored_on_sentences_that_were_fitted_on(sentences, caplog):
    data = make_speaker_batches(8, sentences)
    for sentence, (_, contents) in enumerate(data):
        contents.labels["question"] = torch.full((8,), sentence % 2)
    assert "question" not in score_targets(data)
    assert "confounded with the sentence" in caplog.text


def test_unknown_speakers_are_reported_as_a_confound(caplog):
    data = [(x, Contents(labels={"ill": BINARY_LABEL})) for x, _ in make_speaker_batches(20, 4)]
    assert score_targets(data)["ill"].facts["split"] == "unseen utterances"
    assert "the speakers are unknown" in caplog.text


def test_float64_as_the_default_type_changes_no_score():
    data = make_speaker_batches(
        8, 8, noise=10, phone=Track(torch.randint(3, (8, 20)), HOP), age=torch.arange(8.0)
    )
    before = {name: score.value for name, score in score_targets(data).items()}
    torch.set_default_dtype(torch.float64)
    try:
        assert {name: score.value for name, score in score_targets(data).items()} == pytest.approx(
            before, abs=1e-6
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_attribute_that_the_layer_holds_is_found_on_unseen_speakers():
    accent = torch.arange(12) % 3
    data = [
        (x + 6 * torch.eye(8)[accent, None], contents)
        for x, contents in make_speaker_batches(12, 4, 8, accent=accent)
    ]
    score = score_targets(data)["accent"]
    assert score.value > 0.9
    assert (score.facts["classes"], score.facts["blocks"]) == (3, 12)


def test_a_label_with_a_class_for_each_of_few_speakers_is_left_out(caplog):
    assert list(score_targets(make_speaker_batches(2, 12, sex=torch.arange(2)))) == ["speaker"]
    assert "is confounded with" in caplog.text


@pytest.mark.parametrize(("speakers", "sentences"), [(40, 3), (600, 2)])
def test_many_speakers_get_a_speaker_score(speakers, sentences):
    score = score_targets(make_speaker_batches(speakers, sentences, frames=4, parallel=False))["speaker"]
    assert score.value > 0.95
    assert score.chance == pytest.approx(1 / speakers)
    assert (score.facts["classes"], score.facts["utterances"]) == (speakers, speakers * sentences)


def test_source_and_target_speakers_replace_the_plain_one():
    data = make_speaker_batches(2, 12, source_speaker=torch.arange(2), target_speaker=1 - torch.arange(2))
    assert list(score_targets(data)) == ["source_speaker", "target_speaker"]
    assert list(score_targets(data, ["speaker"])) == ["speaker"]


@pytest.mark.parametrize(
    ("speakers", "split", "low", "high"), [(7, "sentences", 0.99, 1), (8, "speakers", 0, 0.5)]
)
def test_phones_and_f0_are_scored_on_unseen_speakers_from_eight_on(speakers, split, low, high):
    """Each speaker has units of their own, so nothing carries over to another."""
    torch.manual_seed(0)
    data, speaker_codes = [], torch.arange(speakers)
    for sentence in range(8):
        phones = torch.randint(4, (speakers, 40))
        x = nn.functional.one_hot(4 * speaker_codes[:, None] + phones).float()
        labels = {
            "phone": Track(phones, HOP),
            "f0": Track(100.0 + 20 * phones, HOP),
            "speaker": speaker_codes,
        }
        data.append((x, Contents(labels=labels | {"sentence": torch.full_like(speaker_codes, sentence)})))
    scores = score_targets(data, ["phone", "f0"])
    assert {score.facts["split"] for score in scores.values()} == {f"unseen {split}"}
    assert low <= scores["phone"].value <= high
    assert 0.9 * low <= abs(scores["f0"].value) <= high


def test_readings_of_one_sentence_are_never_on_both_sides():
    torch.manual_seed(0)
    text, speaker_codes = torch.randn(60, 1, 64), torch.arange(4)
    data = [
        (
            x.expand(4, 5, 64),
            Contents(
                labels={
                    "speaker": speaker_codes,
                    "sentence": speaker_codes * 0 + n,
                    "mood": speaker_codes * 0 + n % 2,
                }
            ),
        )
        for n, x in enumerate(text)
    ]
    assert score_targets(data, ["mood"])["mood"].value < 0.7


def test_an_utterances_label_is_read_from_the_mean_of_all_its_positions():
    """The noise cancels only over both excerpts of an utterance, and only without their padding."""
    torch.manual_seed(0)
    level, noise = torch.rand(40), 100 * torch.randn(40, 400, 1)
    x = level[:, None, None] + noise - noise.mean(1, keepdim=True)
    padded = [nn.functional.pad(part, (0, 0, 0, 50), value=1e4) * 1.0 for part in x.split([300, 100], 1)]
    ids = list(map(str, range(40)))
    data = [
        (part, Contents(torch.full((40,), (part.shape[1] - 50) * HOP), ids, labels={"level": level}))
        for part in padded
    ]
    score = score_targets(data, positions=100)["level"]
    assert score.value > 0.999
    assert (score.facts["level"], score.facts["rows"]) == ("utterances", 40)


def test_a_score_equals_a_direct_fit_in_which_every_utterance_is_scored():
    torch.manual_seed(0)
    f0 = (100 + 100 * torch.rand(24, 100)) * (torch.rand(24, 100) > 0.3)
    x = torch.randn(24, 100, 6) + f0[..., None] / 100
    prober = Prober(watch_model([(x, Contents(labels={"f0": Track(f0, HOP)}))]), ["f0"], ridge=0)
    samples = collect_samples(prober)
    frames = samples["seen"]["frames"]
    (reading,) = prober.read(samples)
    folds = prober.get_task("f0", frames).problem.folds.numpy()

    x, y, predictions = x[f0 > 0].double().numpy(), f0[f0 > 0].log().numpy(), np.zeros(len(folds))
    for fold in range(4):
        weights = np.linalg.lstsq(np.c_[x, np.ones(len(x))][folds != fold], y[folds != fold], rcond=None)[0]
        predictions[folds == fold] = (x - x.mean(0))[folds == fold] @ weights[:-1]
    assert reading.score.value == pytest.approx(stats.spearmanr(predictions, y)[0], abs=1e-5)
    assert (reading.score.facts["utterances"], reading.score.facts["rows"]) == (24, len(y))


def make_token_batches(tier, names=("a", "the", "cat", "sat")):
    """Noise that cancels within each segment hides its class from single frames."""
    torch.manual_seed(0)
    data = []
    for sentence in range(24):
        classes, noise = torch.randint(len(names), (8,)), 10 * torch.randn(8, 10, len(names))
        x = torch.eye(len(names))[classes, None] + noise - noise.mean(1, keepdim=True)
        segments = [Segment(n / 10, (n + 1) / 10, names[c]) for n, c in enumerate(classes)]
        segments[0] = segments[0]._replace(label=f"rare{sentence}")
        data.append((x.reshape(1, 80, -1), Contents(segments={tier: [segments]})))
    return data


@pytest.mark.parametrize(("tier", "target"), [("word", "word"), ("phone", "phone_token")])
def test_words_and_whole_phones_are_read_from_their_means(tier, target):
    score = score_targets(make_token_batches(tier), [target])[target]
    assert score.value == 1
    assert [score.facts[name] for name in ("level", "rows", "classes", "classes_left_out")] == [
        f"{tier}s",
        168,
        4,
        24,
    ]


def test_phones_are_read_from_frames_even_where_only_segments_give_them():
    assert score_targets(make_token_batches("phone"), ["phone"])["phone"].value < 0.4
    with pytest.raises(VoxlensError, match="word segments"):
        score_targets(make_token_batches("phone"), ["word"])


def test_a_layer_whose_positions_are_tokens_gets_only_utterances_labels_without_a_notice(caplog):
    decoder = Tap("seen", "0", unit_axis=2, time_axis=1, lengths=lambda batch: torch.full((4,), 5))
    data = make_speaker_batches(4, 8, phone=Track(torch.randint(3, (4, 20)), HOP))
    assert list(score_targets(data, taps=[decoder])) == ["speaker"]
    assert "Left out" not in caplog.text


def test_training_sentences_are_counted():
    data = make_speaker_batches(4, 8)
    for _, contents in data[5:]:
        contents.trained_on = [True] * 4
    prober = Prober(watch_model(data), ["speaker"])
    keeper = prober.create_consumer()
    prober.extractor.capture([keeper])
    prober.read(keeper.gather())
    measure = prober.get_measures()["speaker"]
    assert (measure.facts["utterances"], measure.facts["trained_on"]) == (32, 12)
    assert "12 are training ones" in measure.method


@pytest.mark.parametrize("sentences", [20, 80])
def test_sample_size_does_not_grow_with_the_corpus(sentences, monkeypatch):
    monkeypatch.setattr(rows, "MAX_FRAME_BYTES", 4 * 8 * 640)
    monkeypatch.setattr(rows, "MAX_UTTERANCES", 50)
    samples = collect_samples(
        Prober(watch_model(make_speaker_batches(4, sentences, units=8)), positions=10**6)
    )["seen"]
    assert samples["frames"].values.shape == (640, 8)
    assert samples["utterances"].values.shape == (50, 8)


def test_wider_layers_ask_for_more_speech():
    narrow, wide = (
        get_required_speech(watch_model(make_speaker_batches(4, 1, units)).layers) for units in (16, 160)
    )
    assert (narrow.seconds, narrow.utterances) == (60, 64)
    assert (wide.seconds, wide.utterances) == (pytest.approx(100 * 160 * HOP), 240)
