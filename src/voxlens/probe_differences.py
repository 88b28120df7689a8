"""Adding the tests of difference to the records of `probe`."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from numbers import Real

import torch

from voxlens.callbacks.probes.differences import compare_groups, compare_layers, compare_models
from voxlens.callbacks.probes.prober import Reading
from voxlens.callbacks.probes.transfer import TransferScore
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.fitted_probes import Difference
from voxlens.core.results import ResultTable
from voxlens.datamodules.annotations.spreadsheet import to_target_name
from voxlens.datamodules.utterance import Utterance
from voxlens.report.probe_differences import HELD_OUT_DATA, TEST_DATA
from voxlens.report.probe_files import ProbeRecord, ProbeScore

MAX_GROUPS = 32


def list_groups(utterances: Sequence[Utterance], column: str) -> list[str]:
    """Return each utterance's value of the label `column`, or "" if it has none.

    Raises:
        VoxlensError: If there is no such label, or it has one value or too many.
    """
    rows = [{"speaker": utterance.speaker, **utterance.attributes} for utterance in utterances]
    columns = dict.fromkeys(name for row in rows for name in row)
    name = column if column in columns else to_target_name(column)
    if name not in columns:
        raise make_unknown_name_error("label for `group_by=`:", column, columns)
    values = [row.get(name, "") for row in rows]
    groups = [f"{value:g}" if isinstance(value, Real) else str(value) for value in values]
    if not 2 <= (group_count := len(set(groups) - {""})) <= MAX_GROUPS:
        raise VoxlensError(
            f"group_by={column!r} has {group_count} value(s) in the utterances that are read. Name a label "
            f"with 2 to {MAX_GROUPS} values."
        )
    return groups


def _get_sign(record: ProbeRecord, target: str) -> int:
    return -1 if record.settings.targets[target].better == "lower" else 1


def add_layer_differences(record: ProbeRecord, table: ResultTable) -> None:
    """Test each target's best layer against its others. `table` has the scores with their replicates."""
    for target in record.settings.targets:
        record.differences.extend(
            compare_layers(target, table.select("probe", target), _get_sign(record, target))
        )


def add_model_differences(records: Sequence[ProbeRecord], tables: Sequence[ResultTable]) -> None:
    """Test each pair of models on each target that both have."""
    for pair in combinations(zip(records, tables, strict=True), 2):
        (first, _), (second, _) = pair
        for target in filter(second.settings.targets.__contains__, first.settings.targets):
            scores = {record.settings.source: table.select("probe", target) for record, table in pair}
            first.differences.extend(compare_models(target, scores, _get_sign(first, target)))


def add_group_scores(record: ProbeRecord, readings: Sequence[Reading]) -> None:
    """Score each of the record's groups from the held-out predictions, and test them against each other."""
    settings = record.settings
    members = {
        name: torch.tensor([group == name for group in settings.groups])
        for name in sorted(set(settings.groups) - {""})
    }
    for reading in readings:
        if reading.fit is None or reading.fit.prediction is None:
            continue
        target, layer, problem = reading.target, reading.layer, reading.fit.task.problem
        masks = {name: is_member[problem.utterances] for name, is_member in members.items()}
        scores, differences = compare_groups(
            settings.measures[target], reading.fit.prediction, problem.y, problem.speakers, masks
        )
        for name, score in scores.items():
            record.groups[target, name][layer] = ProbeScore.from_estimate(score)
        layer_count = sum(other.target == target for other in readings)
        record.differences.extend(
            Difference._make(["group", target, *pair, layer, layer, *difference, layer_count])
            for pair, difference in differences.items()
        )


def add_transfer_scores(record: ProbeRecord, scores: Mapping[tuple[str, str], TransferScore]) -> None:
    """Add the scores on the test data, by target and layer, and their differences from the held-out ones."""
    for (target, layer), transfer in scores.items():
        record.scores["trained", "transfer", target][layer] = ProbeScore.from_estimate(transfer.score)
        sides, layer_count = (TEST_DATA, HELD_OUT_DATA), sum(name == target for name, _ in scores)
        record.differences.append(
            Difference._make(["corpus", target, *sides, layer, layer, *transfer.difference, layer_count])
        )
