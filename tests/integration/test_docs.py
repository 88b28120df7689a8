"""Runs the manual's examples in order, with minimal models and step counts."""

import inspect
import re
import shlex
import shutil
from pathlib import Path
from typing import Protocol

import pytest
import yaml

from voxlens.core import contract as analysis_contract
from voxlens.core import scoring
from voxlens.zoo import contract as model_contract

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
REAL_CORPORA = re.compile(r"\b(VCTK|VCC2016|VCC2018|ARCTIC|TIMIT)\b")


def read_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def add_fast_flags(arguments, make_fit_arguments):
    """Return a fast form of a command, on one device: Lightning starts more ranks by rerunning pytest."""
    if arguments[0] == "probe":
        return [*arguments, "--positions=1000", "--utterances=4", "--targets", "f0"]
    if "--resume" in arguments:
        return [*arguments, "--trainer.max_steps=3"]
    if arguments[0] not in ("fit", "study"):
        return arguments
    model_names = [name for name in ("stargan", "wavenet") if name in arguments]
    flags = make_fit_arguments(model_names[0] if model_names else "mlp", steps=2)
    excluded_prefixes = (
        "--model=",
        "--preset",
        "--model.blocks",
        *(["--model."] if ".py:" in " ".join(arguments) else []),
    )
    root = ["--data.root"] if {"--data", "--data.root"} & set(arguments) else []
    speakers = ["--data.speakers=[john]"] if "demo" in arguments else []
    return [
        *arguments,
        *(flag for flag in flags if not flag.startswith((*excluded_prefixes, *root))),
        *speakers,
        *(["--model.blocks=1"] if model_names else []),
        "--trainer.devices=1",
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.usefixtures("limit_analyses", "disable_samples", "disable_rendering")
def test_the_examples_run(
    page,
    run_cli,
    make_fit_arguments,
    tiny_corpus,
    disable_report,
    disable_evaluators,
    isolate_registries,
    tmp_path,
    monkeypatch,
):
    monkeypatch.chdir(tmp_path)
    for voice, name in (("john", "ben"), ("ljspeech", "anna")):
        shutil.copytree(tiny_corpus / voice, tmp_path / "voices" / name)
    Path("recordings").mkdir()
    shutil.copy(tiny_corpus / "john/s01.ogg", "recordings")
    Path("sentence.lab").write_text("0 500000 s\n")
    namespace = {"__name__": "example"}  # A page's Python blocks share globals.
    for language, text in read_code_blocks(page):
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, namespace)
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else []:
            arguments = shlex.split(line.replace("python cli.py", "voxlens"), comments=True)
            if arguments[:1] != ["voxlens"]:
                continue
            if not REAL_CORPORA.search(line):
                run_cli(*add_fast_flags(arguments[1:], make_fit_arguments))
                if "--out" in arguments and arguments[1] != "report":
                    assert list(
                        Path().glob(arguments[arguments.index("--out") + 1].removesuffix(".wav") + "*")
                    )
            elif arguments[1] == "study":
                run_cli(*arguments[1:], "--print")
            else:
                with pytest.raises(SystemExit, match=r"^0$"):
                    run_cli(*arguments[1:], "--print_config")


def test_the_sweep_names_real_settings(run_cli, capsys):
    (sweep,) = (
        yaml.safe_load(text)
        for _, text in read_code_blocks(CHECKOUT / "docs/scaling.md")
        if "sweep.yaml" in text
    )
    with pytest.raises(SystemExit):
        run_cli(*sweep["command"][1:-1], *(f"--{name}=3" for name in sweep["parameters"]), "--print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["units"] == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_anchors_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("module", [analysis_contract, model_contract, scoring])
def test_every_member_of_the_contracts_is_in_the_manual(module):
    protocols = [cls for cls in vars(module).values() if isinstance(cls, type) and Protocol in cls.__bases__]
    members = {
        name for cls in protocols for name in [*vars(cls), *inspect.get_annotations(cls)] if name[0] != "_"
    }
    page = (CHECKOUT / "docs/your-model.md").read_text()
    assert members
    assert not [name for name in members - {"take"} if not re.search(rf"[`.]{name}\b", page)]
