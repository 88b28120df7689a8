"""Cheaper analyses for the tests that aren't about their statistics. Scripts load this file with runpy."""

from voxlens.callbacks import runner
from voxlens.callbacks.erasure.concepts import Concept
from voxlens.callbacks.statistics.controls import MIN_DRAWS
from voxlens.core.contract import DataRequirement
from voxlens.datamodules.excerpts import ExcerptSupply
from voxlens.training import distributed

MAX_SECONDS = 12
MAX_UTTERANCES = 12


def limit_analyses(set_attribute=setattr):
    """Cap the live analyses' speech and the draws of each control, here and in `run_on_devices`'s workers."""
    take, start_workers = ExcerptSupply.take, distributed.start_workers

    def take_limited(supply, amount):
        return take(
            supply, DataRequirement(min(amount.seconds, MAX_SECONDS), min(amount.utterances, MAX_UTTERANCES))
        )

    def start_limited_workers(function, count):
        return start_workers(lambda index: limit_analyses() or function(index), count)

    set_attribute(runner, "MAX_DRAWS", MIN_DRAWS)
    set_attribute(Concept, "shuffle_count", MIN_DRAWS)
    set_attribute(ExcerptSupply, "take", take_limited)
    set_attribute(distributed, "start_workers", start_limited_workers)
