"""The `voxlens` command, for use in a checkout."""

import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    installed = find_spec("voxlens") and find_spec("voxlens.zoo")
    if not (installed and installed.origin and Path(installed.origin).resolve().is_relative_to(here)):
        sys.exit(
            f"This Python doesn't have {here} installed. Run `make setup` there, then `. .venv/bin/activate`."
        )

    from voxlens.commands.main import main

    sys.exit(main())
