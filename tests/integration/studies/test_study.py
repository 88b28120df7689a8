import csv
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import voxlens
from voxlens.core.errors import VoxlensError
from voxlens.studies.plan import list_studies, parse_flags, plan_jobs, read_study

pytestmark = pytest.mark.usefixtures(
    "disable_report", "disable_evaluators", "limit_analyses", "disable_samples", "disable_rendering"
)


@pytest.fixture
def run_study(run_cli, make_fit_arguments):
    """Return a function that runs a study for two steps on the tiny corpus."""

    def run(name, *arguments):
        model = read_study(name).model
        flags = [
            flag
            for flag in make_fit_arguments(model, 2, 2)
            if not flag.startswith(("--model=", "--model.blocks"))
        ]
        speakers = "[john,ljspeech]" if model == "stargan" else "[john]"
        run_cli(
            "study",
            name,
            "--data=folder",
            f"--data.speakers={speakers}",
            *flags,
            "--probes.every=0",
            *arguments,
        )

    return run


@pytest.mark.parametrize("name", list_studies())
def test_each_study_runs_and_draws_its_figures(name, run_study, tiny_corpus, tmp_path, monkeypatch):
    plan = read_study(name)
    plan = replace(plan, runs=dict(list(plan.runs.items())[:2]))  # The others differ in one setting.
    monkeypatch.setattr("voxlens.studies.runner.read_study", lambda name: plan)
    monkeypatch.setattr(
        "voxlens.studies.runner.probe", partial(voxlens.probe, targets="f0", utterances=4, positions=500)
    )
    second_corpus = ["--transferred.data=folder", f"--transferred.data.root={tiny_corpus}"]
    run_study(name, *(second_corpus if name == "transfer" else []), "--out", tmp_path)
    assert len(list(tmp_path.glob("*-seed0/checkpoints/last.ckpt"))) == len(plan.runs)
    tables = sorted(tmp_path.glob("report_figures/study_*.csv"))
    assert len({table.name.split("_")[1] for table in tables}) == len(plan.figures)
    assert plan.about[:20] in (tmp_path / "report.html").read_text()
    for table in tables:
        assert len(list(csv.reader(table.read_text().splitlines()))) > 1


def test_finished_runs_are_skipped_others_resume_and_other_settings_are_refused(
    run_study, tiny_corpus, tmp_path, capsys
):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "about: Mine\nmodel: mlp\ndata: {corpus: timit}\nruns: {only: }\nfigures: [{draw: controls}]"
    )
    out = tmp_path / "my runs"
    run_study(str(file), "--out", out)
    (out / "only-seed1").mkdir()
    config = (out / "only-seed0/config.yaml").read_text()
    config, replacement_count = re.subn(
        r"memory: [\d.]+", "memory: 0.5", config
    )  # An earlier version's default.
    assert replacement_count
    (out / "only-seed1/config.yaml").write_text(config.replace("seed_everything: 0", "seed_everything: 1"))
    capsys.readouterr()
    run_study(str(file), "--out", out, "--seeds", 0, 1, 2, "--print")
    resumed, new = map(shlex.split, capsys.readouterr().out.splitlines())
    assert resumed == ["voxlens", "fit", f"--resume={out / 'only-seed1'}", f"--data.root={tiny_corpus}"]
    assert "--seed_everything=2" in new
    assert new[-1] == f"--out={out / 'only-seed2'}"
    with pytest.raises(VoxlensError, match=r"model\.lr"):
        run_study(str(file), "--out", out, "--model.lr=0.5")
    subset = shutil.copytree(tiny_corpus, tmp_path / "subset", ignore=shutil.ignore_patterns("s01.*"))
    with pytest.raises(VoxlensError, match="recordings"):
        run_study(str(file), "--out", out, f"--data.root={subset}")


def test_interrupted_probe_is_run_again(run_study, tmp_path, capsys):
    file = tmp_path / "mine.yaml"
    plan = "about: Mine\nmodel: mlp\ndata: {corpus: timit}\nruns: {a: , b: }\n"
    file.write_text(plan + "figures: [{draw: against, reference: a}]")
    run_study(str(file), "--out", tmp_path, "--seeds", 0, 1)
    pairs = {
        row[0]
        for row in csv.reader((tmp_path / "report_figures/study_1_against.csv").read_text().splitlines())
    }
    assert pairs == {"run", "b (2 seeds)", "a-seed1 against seed 0"}
    (tmp_path / "a-seed0/analysis/probes.csv").touch()
    for name in ("probes.csv", "probes.json"):
        (tmp_path / "b-seed0/analysis" / name).touch()
    file.write_text(plan + "figures: []\nthen: [probe]")
    capsys.readouterr()
    run_study(str(file), "--out", tmp_path, "--print")
    assert shlex.split(capsys.readouterr().out) == ["voxlens", "probe", str(tmp_path / "a-seed0")]


def test_default_corpora_are_overridden_for_all_runs_or_for_one():
    def plan_settings(name, *arguments):
        return [
            job.settings for job in plan_jobs(read_study(name), None, [0], parse_flags(arguments), Path())
        ]

    base, transferred = plan_settings("transfer", "--data.root", "a", "--transferred.data.root", "b")
    assert (base["data.corpus"], base["data.root"], "p229" in base["data.speakers"]) == ("vctk", "a", True)
    assert (transferred["data.corpus"], transferred["data.root"]) == ("vcc", "b")
    base, transferred = plan_settings(
        "transfer", "--data", "vcc", "--data.root", "a", "--trainer.max_steps", "5"
    )
    assert "data.speakers" not in base
    assert "data.root" not in transferred
    assert transferred["trainer.max_steps"] == "5"
    assert [run["data.speakers"] for run in plan_settings("wavenet-probes", "--data.speakers=[007,b]")] == [
        ["007"],
        ["b"],
    ]


def test_python_api_accepts_sections_and_returns_the_runs(run_study, tiny_corpus, tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("about: Mine\nmodel: mlp\ndata: {}\nruns: {a: , b: }\nfigures: []")
    options = {
        "model": {"first_units": 4, "second_units": 4, "val_stride": 160},
        "data": {"corpus": "folder", "root": tiny_corpus, "batch_size": 4},
        "trainer": {"max_steps": 1},
        **{name: {"every": 0} for name in ("svcca", "probes")},
        "b": {"trainer": {"max_steps": 2}},
    }
    with pytest.raises(VoxlensError, match="would share"):
        voxlens.study(file, trainer={"callbacks": [object()]}, out=tmp_path)
    results = voxlens.study(file, preset="demo", out=tmp_path, **options)
    assert results.metrics().groupby("run")["step"].max().to_dict() == {"a-seed0": 1, "b-seed0": 2}
    assert results.report.exists()
    assert not voxlens.study(file, preset="demo", out=tmp_path, plan_only=True, **options).commands


def test_study_replaces_neither_a_user_file_nor_another_study(run_study, tmp_path):
    out = tmp_path / "out"
    for name in ("first", "second"):
        definition = f"about: The {name} question\nmodel: mlp\ndata: {{}}\nruns: {{a: }}\nfigures: []"
        (tmp_path / f"{name}.yaml").write_text(definition)
    (out / "report_figures").mkdir(parents=True)
    for user_file in (out / "report.html", out / "report_figures/methods.txt"):
        user_file.write_text("My notes")
        with pytest.raises(VoxlensError, match=user_file.name):
            run_study(str(tmp_path / "first.yaml"), "--out", out)
        user_file.unlink()
    # The run must not have started. Leave what a run that is killed before config.yaml leaves.
    (out / "a-seed0").mkdir()
    (out / "a-seed0/metrics.csv").write_text("step,key,value\n")
    (out / "a-seed0/.draft-0.yaml").write_text("model:")
    for name in ("first", "first", "second"):
        run_study(str(tmp_path / f"{name}.yaml"), "--out", out, "--svcca.every=0")
    (archive,) = out.glob("earlier-*")
    assert "The first question" in (archive / "report.html").read_text()
    assert (archive / "report_figures/methods.txt").exists()
    assert "The second question" in (out / "report.html").read_text()
