"""`voxlens.analyze`: run any registered analysis on one or more models."""

import copy
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxlens import report, sources
from voxlens.callbacks.activations import Contract
from voxlens.callbacks.analysis import Analysis, make_analysis
from voxlens.callbacks.runner import run_analyses
from voxlens.core.errors import VoxlensError
from voxlens.core.results import ResultTable, to_dataframe
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.speech import SpeechData
from voxlens.offline import check_positive, find_layers, load_contract, open_context, select_utterances
from voxlens.report.table_files import save_tables
from voxlens.result_directory import choose_analysis_directory
from voxlens.sources.model import DataSettings, Layers, Model
from voxlens.training.distributed import run_on_devices
from voxlens.training.process import collect_notices

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(repr=False)
class AnalysisResults:
    """What `analyze` returns.

    Attributes:
        name: The analysis's name.
        tables: One for each source.
        folder: The output directory, with report.html and analysis/<name>.csv.
    """

    name: str
    tables: list[ResultTable]
    folder: Path

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The rows of analysis/<name>.csv."""
        return to_dataframe(self.tables)

    @cached_property
    def figures(self) -> "dict[str, Figure]":
        """The figures of these results by name, whatever has been written to `folder` since."""
        with tempfile.TemporaryDirectory() as directory:
            save_tables(Path(directory), self.name, self.tables)
            return report.draw_figures([Path(directory)])

    def __repr__(self) -> str:
        return f"<voxlens.AnalysisResults of {self.name}, in {self.folder}>"

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False, float_format="{:.3f}".format, na_rep="")


def analyze(
    name: Any,
    *source: Any,
    data: DataSettings = None,
    layers: Layers = None,
    utterances: int | None = None,
    out: str | Path | None = None,
    model: Any = None,
    sample_rate: int | None = None,
    hop: float | None = None,
    devices: int = 1,
    **options: Any,
) -> AnalysisResults:
    """Run an analysis on each source, with its controls, and write the report.

    Args:
        name: A name that `voxlens list` shows, FILE.py:Class, or a subclass of `Analysis`.
        *source: Run directories, checkpoints, Hugging Face models, or whatever else `voxlens.open` takes.
        data: A corpus's name, a `SpeechData` or its arguments, such as `{"root": "voices"}`. A run has its
            own.
        layers: Names or patterns. The default is all.
        utterances: How many to read. The default is what the analysis needs, and at least 128 if so many are
            held out.
        out: The output directory. The default is a single run's, or a new one under runs/.
        model: FILE.py:factory for a weights file, or FILE.py:Class for a run whose model isn't registered.
        sample_rate: The rate that your own module reads. The default is its `sample_rate`, or 16000.
        hop: The seconds between frames, for .npy files from elsewhere, or where it can't be inferred.
        devices: The number of GPUs, or CPU processes, that share the forward passes.
        **options: The arguments of the analysis.

    Returns:
        The results as a table and as figures.
    """
    check_positive(utterances=utterances)
    if not source:
        raise VoxlensError(
            "analyze needs a source after the analysis's name: a run, a checkpoint or a pretrained model."
        )
    analysis = make_analysis(name, **options)
    name = name.rpartition(":")[2] if isinstance(name, str) else type(analysis).__name__
    models = sources.open_all(source, model, sample_rate=sample_rate, hop=hop)
    directory = choose_analysis_directory(name, models, out)
    tables = [_analyze_model(copy.copy(analysis), m, data, layers, utterances, devices) for m in models]
    save_tables(directory, name, tables)
    report.write_report([directory], RunDirectory(directory).report)
    return AnalysisResults(name, tables, directory)


def _analyze_model(
    analysis: Analysis,
    model: Model,
    data: DataSettings,
    layers: Layers,
    utterance_count: int | None,
    devices: int,
) -> ResultTable:
    with collect_notices(True) as notices:
        speech = model.prepare_data(data)
        batches = select_utterances(
            speech,
            utterance_count,
            lambda: analysis.get_data_requirement(find_layers(model, speech, layers, "probes")),
        )
        table = run_on_devices(
            _run_analysis, devices, model, analysis, load_contract(model, batches, layers), speech
        )
    if not table.rows:
        raise VoxlensError(f"The analysis gave no results for {model.name}.")
    table.source, table.step, table.measures = model.name, model.step, table.describe()
    table.notices = [*notices.messages, *table.notices]
    table.data_description = [
        *speech.describe(batches.utterances),
        *table.data_description,
        *model.describe(),
    ]
    return table


def _run_analysis(
    strategy: Any, model: Model, analysis: Analysis, contract: Contract, data: SpeechData
) -> ResultTable:
    with open_context(model, contract, data, strategy) as context, model.optimize_inference():
        analysis.setup(context)
        (table,) = run_analyses([analysis])
        table.data_description.append(f"The analysis read {context.extractor.describe_speech()}.")
        return table
