from voxlens.commands.list import list_entries
from voxlens.zoo.registry import MODELS


def test_every_built_in_entry_has_a_description():
    descriptions = {name: text for rows in list_entries().values() for name, text in rows.items()}
    assert {
        "wavenet",
        "whisper",
        "vctk",
        "audio",
        "mcep",
        "cka",
        "abx_within",
        "depth",
    } <= descriptions.keys()
    assert [name for name, text in descriptions.items() if not text or "failed to load" in text] == []


def test_a_broken_plugin_does_not_hide_other_entries(run_cli, monkeypatch, capsys):
    monkeypatch.setitem(MODELS.loaded, "broken", ("plugin.Broken", None))
    run_cli("list")
    output = capsys.readouterr().out
    assert "failed to load" in output
    assert "Presets: demo" in output
