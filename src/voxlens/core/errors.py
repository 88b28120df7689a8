"""The error for invalid input, which the command line prints without a traceback."""

import difflib
import re
from collections.abc import Iterable

# The arguments that are also flags. Any other flag in a message, such as srun's, keeps its spelling.
_ANALYSIS_ARGUMENTS = "layers|utterances|targets|erase|devices|hop|sample_rate|group_by"
_ARGUMENTS = (
    "out|data|model|trainer|svcca|probes|checkpoints|wandb|analyses|preset|resume|init_from|seeds?|keep"
    "|overwrite|seconds|phones|speaker|noise|temperature"
)
_FLAG_OR_CODE_SPAN = re.compile(
    rf"(?<!\S)--({_ARGUMENTS}|{_ANALYSIS_ARGUMENTS})(\.\w+)?(?![\w=/-]|\.\w)|`[^`]*`"
)


class VoxlensError(ValueError):
    """Invalid input. The message names the file or parameter, and the remedy."""

    def __init__(self, message: str = "") -> None:
        """Respell each flag outside a `code span` for a Python caller: --out as `out=`."""

        def respell(match: re.Match[str]) -> str:
            return f"`{match[1]}{match[2] or '='}`" if match[1] else match[0]

        super().__init__(_FLAG_OR_CODE_SPAN.sub(respell, message))

    def use_flags(self, command: str) -> None:
        """Respell the message's arguments as flags of `command`: `out=` as --out."""
        message = re.sub(rf"`({_ARGUMENTS})(?:=|(\.\w+))`", r"--\1\2", str(self))
        if command not in ("fit", "study"):  # There, these are settings of a callback.
            message = re.sub(f"`({_ANALYSIS_ARGUMENTS})=?`", r"--\1", message)
        self.args = (message,)


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> VoxlensError:
    """Return the error for an unknown name, with the closest matches among `known`."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names)
    hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
    listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    return VoxlensError(f"Unknown {kind} {name!r}.{hint} Known: {listed or 'none'}.")
