"""Access to a pretrained model's files, in a directory or in a Hugging Face repository."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from voxlens.core.errors import VoxlensError

TOKENIZER_FILES = ("tokenizer.json", "vocab.json")
DISABLE_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
"""Unless it is set, loading a repository that has only `.bin` weights asks the Hub to convert them."""


def import_transformers() -> Any:
    """Import transformers, or raise a `VoxlensError` that names the extra to install."""
    try:
        import transformers
    except ImportError as error:
        raise VoxlensError(
            "Pretrained models require transformers. In voxlens's directory, run: pip install '.[pretrained]'"
        ) from error
    return transformers


@dataclass(frozen=True)
class ModelFiles:
    """The files of one model. A missing file is treated alike in a directory and in a repository.

    Attributes:
        source: An absolute directory path, or OWNER/NAME.
    """

    source: str

    def find_file(self, filename: str) -> str | None:
        """Return the local path of `filename`, downloading it if necessary, or None if it does not exist."""
        with self.guard_loading():
            cached_file = import_transformers().utils.cached_file
            return cached_file(self.source, filename, _raise_exceptions_for_missing_entries=False)

    def read_json(self, filename: str) -> dict[str, Any]:
        """Return the contents of `filename`, or an empty dictionary if it does not exist."""
        path = self.find_file(filename)
        with self.guard_loading():
            return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}

    def read_weights(self, prefix: str) -> dict[str, Any]:
        """Return the tensors under the module path that the regular expression `prefix` matches.

        Their names are relative to that module. Other tensors are not read, and other shards not downloaded.
        """
        from safetensors import safe_open

        pattern = re.compile(rf"(?:{prefix})\.(.+)")
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {})
        filenames = {filename for name, filename in shards.items() if pattern.match(name)}
        weights: dict[str, Any] = {}
        for filename in sorted(filenames) or ["model.safetensors"]:
            path = self.find_file(filename)
            if path is None:
                raise VoxlensError(f"{self.source} has no {filename}. Save it again with save_pretrained.")
            with safe_open(path, "pt") as file:
                matches = filter(None, map(pattern.match, file.keys()))
                weights |= {match[1]: file.get_tensor(match[0]) for match in matches}
        return weights

    @cached_property
    def has_tokenizer(self) -> bool:
        """Whether a vocabulary exists. Without one, transformers may load a one-token tokenizer."""
        return any(map(self.find_file, TOKENIZER_FILES))

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, loaded on first use."""
        with self.guard_loading():
            return import_transformers().AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)

    @contextmanager
    def guard_loading(self) -> Iterator[None]:
        """Silence transformers within the block, and convert any exception to a `VoxlensError`."""
        logging = import_transformers().utils.logging

        def create_hidden_bar(bar_class: Any, arguments: Any, options: dict[str, Any]) -> Any:
            return bar_class(*arguments, **options | {"disable": True})

        with ExitStack() as stack:
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            # Downloads keep their own progress bars.
            stack.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(create_hidden_bar))
            if DISABLE_CONVERSION_VARIABLE not in os.environ:
                os.environ[DISABLE_CONVERSION_VARIABLE] = "1"
                stack.callback(os.environ.pop, DISABLE_CONVERSION_VARIABLE, None)
            try:
                yield
            except VoxlensError:
                raise
            except Exception as error:  # Each library and file format raises its own exception types.
                reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
                if Path(self.source).is_dir() or not isinstance(error, OSError):
                    raise VoxlensError(f"The model in {self.source} can't be read: {reason}") from error
                raise VoxlensError(
                    f"{self.source} is not a local path, and Hugging Face didn't give a model of that name. "
                    f"Check the name and the connection, or pass the model's directory. Cause: {reason}"
                ) from error


class NoFiles(ModelFiles):
    """The files of a model that exists only in memory. `source` names it in messages."""

    def find_file(self, filename: str) -> None:
        return None
