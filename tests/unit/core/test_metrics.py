import pytest

from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import MetricsFile, read_metrics


def test_append_works_after_a_write_that_stopped_at_any_byte(tmp_path):
    metrics_file = MetricsFile(tmp_path)
    metrics_file.append(1, {"test/é": 0.125})
    content = metrics_file.path.read_bytes()
    for length in range(len(content)):
        metrics_file.path.write_bytes(content[:length])
        metrics_file.check()
        metrics_file.append(2, {"test/é": 0.5})
        assert metrics_file.path.read_text(encoding="utf-8") == "step,key,value\n2,test/é,0.5\n"


def test_invalid_utf8_is_an_error(tmp_path):
    MetricsFile(tmp_path).path.write_bytes("step,key,value\n1,é,0.5\n".encode("cp1252"))
    with pytest.raises(VoxlensError, match=r"metrics\.csv is not valid UTF-8"):
        read_metrics(tmp_path)


@pytest.mark.parametrize("text", ["step\n1\n", "\nMy notes", "step,key,value,unit\n"])
def test_file_with_another_header_is_refused(tmp_path, text):
    MetricsFile(tmp_path).path.write_text(text)
    with pytest.raises(VoxlensError, match="did not write"):
        MetricsFile(tmp_path).check()
