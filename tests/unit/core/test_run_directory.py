from pathlib import Path

from voxlens.core.run_directory import RunDirectory


def test_periodic_checkpoints_are_listed_in_numeric_order(tmp_path):
    run = RunDirectory(tmp_path)
    run.checkpoints.mkdir()
    expected = [(step, run.get_periodic_checkpoint(step)) for step in (2, 9_999_999, 10_000_000)]
    for path in (*dict(expected).values(), run.last_checkpoint, run.checkpoints / "step-2 copy.ckpt"):
        path.touch()
    assert list(run.list_periodic_checkpoints().items()) == expected


def test_checkpoint_belongs_to_its_run_or_to_its_parent():
    assert RunDirectory.from_checkpoint(Path("run/checkpoints/last.ckpt")).path == Path("run")
    assert RunDirectory.from_checkpoint(Path("copies/last.ckpt")).path == Path("copies")
