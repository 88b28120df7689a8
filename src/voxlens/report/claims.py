"""The findings of any result, without drawing anything."""

from pathlib import Path

from voxlens.core.comparison import LayerComparison
from voxlens.core.results import ResultTable
from voxlens.report.comparisons import assess_comparison
from voxlens.report.findings import Finding, assess_profiles
from voxlens.report.probe_files import ProbeRecord
from voxlens.report.profiles import build_table_profiles, drop_details
from voxlens.report.results import read_results, wrap_probe_record
from voxlens.report.run_page import assess_runs


def get_findings(source: str | Path | ProbeRecord | LayerComparison | ResultTable) -> list[Finding]:
    """Return the findings that the page of `source` opens with.

    Args:
        source: A run or result directory, the `record` of `probe` or `compare`, or a `ResultTable`.

    Returns:
        The findings, with their claims as `above_chance`, `differs_from_control`, `differs` and `positive`.
        A confounded measure has none.
    """
    if isinstance(source, LayerComparison):
        return assess_comparison(source)
    if isinstance(source, ResultTable):
        return list(assess_profiles(drop_details(build_table_profiles(source, source.source))))
    if isinstance(source, ProbeRecord):
        return assess_runs(wrap_probe_record(source))
    return assess_runs(*read_results([Path(source)]))
