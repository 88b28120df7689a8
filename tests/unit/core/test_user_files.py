import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from voxlens.core.user_files import import_file


def test_a_new_process_finds_each_files_classes_as_a_loaders_worker_must(tmp_path):
    """The files share a name, which is also that of a standard module."""
    readers = []
    for name in ("anna's", "bén"):
        (directory := tmp_path / name).mkdir()
        (directory / "text.txt").write_text(name, encoding="utf-8")
        (directory / "code.py").write_text(
            "from pathlib import Path\n"
            "class Reader:\n"
            "    def __call__(self):\n"
            "        return Path(__file__).with_name('text.txt').read_text(encoding='utf-8')\n"
        )
        readers.append(import_file(directory / "code.py").Reader())
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        assert [pool.submit(reader).result() for reader in readers] == ["anna's", "bén"]
