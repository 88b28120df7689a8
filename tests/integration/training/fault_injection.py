"""The command line, with an injected fault. The variable FAULT is `TARGET FAULT POINT`.

TARGET is `all` for the process group, or `last` for the last rank. FAULT is a signal's name, `error` or
`hang`. POINT is a step, `write-STEP` for the middle of that step's checkpoint, `prepare`, `rendezvous`
(on rank 0), `analysis` for the first one, or `report`. The report is an empty file, to save time.
"""

import io
import os
import runpy
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch

from voxlens import report
from voxlens.callbacks.similarity.analysis import SimilarityAnalysis
from voxlens.commands import main
from voxlens.datamodules.speech import SpeechData
from voxlens.training import cluster
from voxlens.training.exact_resume import ExactResume
from voxlens.zoo.mlp.module import MLP

TARGET, FAULT, POINT = os.environ.get("FAULT", "none none none").split()
end_batch, prepare = ExactResume.on_train_batch_end, SpeechData.prepare
set_up_analysis = SimilarityAnalysis.setup
save, init_process_group = torch.save, torch.distributed.init_process_group


def inject_fault(point):
    distributed = torch.distributed
    is_last = not distributed.is_initialized() or distributed.get_rank() == distributed.get_world_size() - 1
    if point != POINT or (TARGET == "last" and not is_last):
        return
    if FAULT == "error":
        raise ZeroDivisionError("a fault in one rank")
    if FAULT == "hang":
        time.sleep(1000)
    # fork_server.py makes each job a session of its own, so process group 0 holds only this job.
    os.kill(0 if TARGET == "all" else os.getpid(), signal.Signals[FAULT])


def end_batch_with_fault(self, trainer, *arguments):
    end_batch(self, trainer, *arguments)
    inject_fault(str(trainer.global_step))


def save_with_fault(contents, file, **options):
    if isinstance(contents, dict) and f"write-{contents.get('global_step')}" == POINT:
        save(contents, buffer := io.BytesIO())
        file.write(buffer.getvalue()[: buffer.tell() // 2])
        file.flush()
        inject_fault(POINT)
    save(contents, file, **options)


def init_process_group_with_fault(*arguments, rank, **options):
    print(f"rank {rank} is at the rendezvous", flush=True)
    if rank == 0:
        inject_fault("rendezvous")
    init_process_group(*arguments, rank=rank, **options)


if __name__ == "__main__":
    runpy.run_path(Path(__file__).parents[2] / "analysis_limits.py")["limit_analyses"]()
    MLP.samples = None
    if FAULT == "hang":
        cluster.COLLECTIVE_TIMEOUT = timedelta(seconds=3)
    ExactResume.on_train_batch_end, torch.save = end_batch_with_fault, save_with_fault
    torch.distributed.init_process_group = init_process_group_with_fault
    SimilarityAnalysis.setup = lambda *arguments: inject_fault("analysis") or set_up_analysis(*arguments)
    SpeechData.prepare = lambda *args, **kwargs: inject_fault("prepare") or prepare(*args, **kwargs)
    report.write_report = lambda directories, page: inject_fault("report") or page.touch()
    sys.exit(main.main())
