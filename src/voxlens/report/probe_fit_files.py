"""The files of the probes' weights, predictions, confusions and scores by class."""

import io
import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from voxlens.core.fitted_probes import FittedProbe
from voxlens.report.figure_spec import format_csv

Fits = Mapping[str, Mapping[tuple[str, str], FittedProbe]]
"""By source, and then by target and layer."""
CLASS_COLUMNS = ("label", "rows", "recall", "precision")


def encode_fits(fits: Fits) -> bytes:
    """Return an .npz file. Its `index` is JSON that names each probe's arrays, which probes may share."""
    arrays: dict[int, tuple[str, np.ndarray]] = {}
    index = []
    for source, by_key in fits.items():
        for (target, layer), fit in by_key.items():
            names = {
                field: None if array is None else arrays.setdefault(id(array), (str(len(arrays)), array))[0]
                for field, array in vars(fit).items()
            }
            index.append({"source": source, "target": target, "layer": layer, "arrays": names})
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, index=np.array(json.dumps(index), "S"), **dict(arrays.values()))
    return file.getvalue()


def read_fits(path: Path) -> Iterator[tuple[str, tuple[str, str], FittedProbe]]:
    """Yield the source, the target and layer, and the probe, of each entry that `encode_fits` wrote."""
    with np.load(path) as file:
        read_array = cache(file.__getitem__)
        for entry in json.loads(file["index"].item()):
            arrays: dict[str, Any] = {key: name and read_array(name) for key, name in entry["arrays"].items()}
            yield entry["source"], (entry["target"], entry["layer"]), FittedProbe(**arrays)


def list_class_scores(classes: np.ndarray, counts: np.ndarray) -> list[tuple[object, ...]]:
    """Return the rows of `CLASS_COLUMNS` for a confusion matrix. A fraction of no rows is NaN."""
    with np.errstate(invalid="ignore"):
        columns = classes, counts.sum(1), counts.diagonal() / counts.sum(1), counts.diagonal() / counts.sum(0)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _iter_confusions(fits: Fits) -> Iterator[tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
    for source, by_key in fits.items():
        for key, fit in by_key.items():
            if fit.classes is not None:
                yield (source, *key), fit.classes, fit.count_confusions()


def format_class_scores(fits: Fits) -> str:
    """Return probe_classes.csv."""
    rows = ((*key, *row) for key, *matrix in _iter_confusions(fits) for row in list_class_scores(*matrix))
    return format_csv([("source", "target", "layer", *CLASS_COLUMNS), *rows])


def format_confusions(fits: Fits) -> str:
    """Return probe_confusions.csv, which omits the cells that are 0."""
    rows: list[tuple[object, ...]] = [("source", "target", "layer", "label", "prediction", "rows")]
    for key, classes, counts in _iter_confusions(fits):
        labels, predictions = counts.nonzero()
        columns = classes[labels], classes[predictions], counts[labels, predictions]
        rows += [(*key, *cells) for cells in zip(*(column.tolist() for column in columns), strict=True)]
    return format_csv(rows)
