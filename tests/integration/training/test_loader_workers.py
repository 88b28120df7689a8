import os
import signal
import time

from torch.utils.data import DataLoader

from voxlens.training.loader_workers import mask_loader_workers


def test_a_masked_worker_survives_stop_signals_but_can_be_terminated():
    loader = DataLoader([1], num_workers=1)
    with mask_loader_workers():
        process = loader.multiprocessing_context.Process(target=time.sleep, args=(60,))
    process.start()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        os.kill(process.pid, signal_number)
    process.join(0.3)
    assert process.is_alive()
    process.terminate()
    process.join(30)
    assert not process.is_alive()
    assert loader.multiprocessing_context is None
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
