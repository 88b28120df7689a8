import pytest

from voxlens.core.errors import VoxlensError
from voxlens.core.registry import Registry


@pytest.fixture
def registry(tmp_path, monkeypatch):
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[test.things]\nfloor = math:floor\nbroken = nowhere:thing\n")
    monkeypatch.syspath_prepend(tmp_path)
    return Registry("thing", "test.things", {"root": "math:sqrt"}, lambda name, thing: (name, thing))


def test_entries_are_built_in_installed_registered_or_in_a_file(registry, tmp_path):
    registry.register("size")(len)
    (tmp_path / "mine.py").write_text("def double(x):\n    return 2 * x\n")
    assert list(registry) == ["root", "broken", "floor", "size"]
    assert [registry[name][1](4.0) for name in ("root", "floor")] == [2, 4]
    name, function = registry.find(f"{tmp_path}/mine.py:double")
    assert (name, function(4)) == ("double", 8)
    assert "double" not in registry


def test_errors_name_their_cause(registry):
    registry.register("size")(len)
    invalid_calls = {
        "Did you mean 'floor'": lambda: registry["flor"],
        "nowhere:thing.*doesn't load": lambda: registry["broken"],
        "taken by math": lambda: registry.register("root")(len),
        "taken by builtins.len": lambda: registry.register("size")(abs),
        "There is no file": lambda: registry.find("absent.py:thing"),
        "Name the thing": lambda: registry.find("absent.py"),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(VoxlensError, match=message):
            call()
