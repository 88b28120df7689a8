import pytest

from voxlens.datamodules.speech import Needs, SpeechData

SCRIPT = """
import sys
from voxlens.datamodules.speech import Needs, SpeechData

data = SpeechData("folder", sys.argv[1], speakers=["john"], f0_tracker="dio")
data.prepare(Needs(("mcep",), 256, "frames"))
print(sum(batch.mcep.double().sum().item() for batch in data.get_batcher("train")))
"""


def test_two_processes_fill_one_cache_at_once(start_script, tiny_corpus, tmp_path):
    (tmp_path / "fill.py").write_text(SCRIPT)
    jobs = [
        start_script(tmp_path / "fill.py", tiny_corpus, VOXLENS_CACHE=tmp_path / "cache") for _ in range(2)
    ]
    data = SpeechData("folder", tiny_corpus, speakers=["john"], f0_tracker="dio")
    data.prepare(Needs(("mcep",), 256, "frames"))
    expected = sum(batch.mcep.double().sum().item() for batch in data.get_batcher("train"))
    for job in jobs:
        assert job.wait() == 0, job.output
        assert float(job.output.split()[-1]) == pytest.approx(expected)
