"""Imports the libraries once, and then runs each script in a fork of itself, which saves seconds each time.

It reads a job as a JSON line, and answers with the new process's id. The job's status goes to a file.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

PRELOADED_MODULES = [
    *("voxlens.commands.fit", "voxlens.fitting", "voxlens.report.style"),
    *("numba", "pandas", "scipy.signal", "torch._dynamo", "wandb"),
]


def run_job(script, arguments, variables, directory, output):
    os.setsid()
    os.chdir(directory)
    os.environ.update(variables)
    with Path(output).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = [script, *arguments]
    sys.path[:1] = [str(Path(script).parent), *filter(None, [variables.get("PYTHONPATH")])]
    runpy.run_path(script, run_name="__main__")


gc.disable()
for name in PRELOADED_MODULES:
    importlib.import_module(name)
gc.freeze()  # A collection in a fork would copy every page.
gc.enable()
atexit.register(gc.unfreeze)  # Otherwise Triton reports its frozen objects as leaks.

for line in sys.stdin:
    job = json.loads(line)
    if os.fork() == 0:  # This one waits for the job, so that several can run at once.
        if (child := os.fork()) == 0:
            run_job(**job)
            break
        print(child, flush=True)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        Path(job["output"] + ".draft").write_text(str(status))
        Path(job["output"] + ".draft").rename(job["output"] + ".status")
        os._exit(0)
