"""The rule for writing: no user's file and no different result is lost, and a write can be repeated."""

import errno
import itertools
import json
import shutil
from pathlib import Path

import pytest

from voxlens.core.errors import VoxlensError
from voxlens.core.result_files import ResultFiles

NAMES = ("report.html", "report_figures/methods.txt", "report_figures/a.csv")


def write_result(directory, version, identity=None, names=NAMES):
    contents = {directory / name: f"{version} {name}".encode() for name in names}
    ResultFiles(directory / NAMES[0]).write(contents, identity or version)


def write_legacy_result(directory):
    """Write the files as 0.3.0 did, without a manifest."""
    (directory / "report_figures").mkdir(parents=True)
    for name in NAMES:
        (directory / name).write_text(f"old {name} · voxlens</title>", encoding="utf-8")


def read_versions(directory):
    return [(directory / name).read_text(encoding="utf-8").split()[0] for name in NAMES]


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_same_result_is_replaced_even_in_a_copied_directory(tmp_path):
    write_result(tmp_path / "original", "old", identity="same")
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    write_result(copy, "new", identity="same")
    assert read_versions(copy) == ["new"] * 3
    assert not list(copy.glob("earlier-*"))


def test_each_different_result_is_archived(tmp_path):
    for version in ("first", "second", "third"):
        write_result(tmp_path, version)
    assert read_versions(tmp_path / "earlier-1") == ["first"] * 3
    assert read_versions(tmp_path / "earlier-2") == ["second"] * 3
    assert read_versions(tmp_path) == ["third"] * 3


def test_figures_stay_with_their_page_when_only_the_page_is_rewritten(tmp_path):
    write_result(tmp_path, "old")
    write_result(tmp_path, "old", names=NAMES[:1])
    write_result(tmp_path, "new", names=NAMES[:1])
    assert read_versions(tmp_path / "earlier-1") == ["old"] * 3
    assert not (tmp_path / NAMES[1]).exists()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("has_result", [False, True])
def test_user_file_is_refused_before_anything_is_written(tmp_path, name, has_result):
    if has_result:
        write_result(tmp_path, "old")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("My notes")
    before = read_tree(tmp_path)
    with pytest.raises(VoxlensError, match=Path(name).name):
        write_result(tmp_path, "new")
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize(
    "obstruct",
    [
        lambda directory: (directory / "report.html").mkdir(),
        lambda directory: (directory / "report.html").symlink_to("missing"),
        lambda directory: (directory / "report_figures").write_text("My notes"),
    ],
)
def test_directory_link_or_file_in_the_path_is_refused(tmp_path, obstruct):
    obstruct(tmp_path)
    with pytest.raises(VoxlensError, match=r"another (--out|`out=`)"):
        write_result(tmp_path, "new")


def test_legacy_result_is_recognized_and_other_files_stay(tmp_path):
    write_legacy_result(tmp_path)
    (tmp_path / "report_figures/notes.md").write_text("My notes")
    write_result(tmp_path, "new", names=NAMES[:1])
    write_result(tmp_path, "new")
    assert read_versions(tmp_path / "earlier-1") == ["old"] * 3
    assert (tmp_path / "report_figures/notes.md").read_text() == "My notes"


def test_manifest_cannot_claim_files_outside_its_directory(tmp_path):
    directory = tmp_path / "result"
    write_result(directory, "old")
    outside = Path(shutil.copy(directory / NAMES[0], tmp_path / "mine.html"))
    manifest = ResultFiles(directory / NAMES[0]).manifest
    fields = json.loads(manifest.read_text())
    fields["files"] += [[name, fields["files"][0][1]] for name in ("../mine.html", str(outside))]
    manifest.write_text(json.dumps(fields))
    write_result(directory, "new")
    assert outside.exists()


def fail_from_operation(patch, failure_index):
    """Make every file operation fail from `failure_index` on, including cleanup, as in a killed process."""
    counter = itertools.count()

    def wrap(operation):
        def run_or_fail(*args, **kwargs):
            if next(counter) >= failure_index:
                raise OSError(errno.ENOSPC, "No space left on device")
            return operation(*args, **kwargs)

        return run_or_fail

    for name in ("write_bytes", "write_text", "replace", "unlink"):
        patch.setattr(Path, name, wrap(getattr(Path, name)))
    for name in ("copy2", "rmtree"):
        patch.setattr(shutil, name, wrap(getattr(shutil, name)))


@pytest.mark.parametrize("previous", ["none", "same", "different", "legacy"])
def test_write_can_be_repeated_after_a_failure_at_any_operation(tmp_path, previous):
    for failure_index in itertools.count():
        directory = tmp_path / str(failure_index)
        if previous == "legacy":
            write_legacy_result(directory)
        elif previous != "none":
            write_result(directory, "old", identity="new" if previous == "same" else "old")
        with pytest.MonkeyPatch.context() as patch:
            fail_from_operation(patch, failure_index)
            try:
                write_result(directory, "new")
                break
            except OSError:
                pass
        if previous != "same" and (directory / NAMES[0]).exists():
            assert len(set(read_versions(directory))) == 1  # A page is never beside another result's files.
        write_result(directory, "new")
        assert read_versions(directory) == ["new"] * 3
        if previous in ("different", "legacy"):
            assert read_versions(directory / "earlier-1") == ["old"] * 3
    assert failure_index > 2 * len(NAMES)
