"""The similarity measures by name. Other packages add theirs as `voxlens.measures` entry points."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from voxlens.callbacks.similarity import measures
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure, Series
from voxlens.core.registry import Registry

INTERVAL_DESCRIPTION = "The 95% interval is a jackknife over folds of utterances."


@dataclass(frozen=True)
class Similarity:
    """A similarity measure between two layers. A plain function is wrapped, and labeled by its docstring."""

    name: str
    function: Callable[..., float]
    """Takes two float64 NumPy arrays of (samples, units), or with `from_moments` their `Moments`."""
    label: str = ""
    method: str = ""
    limits: tuple[float, float] | None = None
    from_moments: bool = False
    costly: bool = False
    """Taken only at the last step, and without an interval."""


CKA = Similarity(
    "cka", partial(measures.cka, debiased=True), "CKA", "Linear CKA, debiased.", (-1, 1), from_moments=True
)
PWCCA = Similarity(
    "pwcca",
    measures.pwcca,
    "PWCCA",
    "Projection-weighted CCA, uncorrected.",
    (0, 1),
    from_moments=True,
    costly=True,
)
PROCRUSTES = Similarity(
    "procrustes",
    measures.procrustes,
    "Procrustes",
    "The fit of the best rotation, uncorrected.",
    (0, 1),
    from_moments=True,
    costly=True,
)


def _to_similarity(name: str, definition: Any) -> Similarity:
    if not (isinstance(definition, Similarity) or callable(definition)):
        raise VoxlensError(
            f"The similarity measure {name!r} must be a function of two arrays, not {definition!r}."
        )
    if not name.isidentifier() or name.startswith(("svcca", "probe")):
        raise VoxlensError(
            f"The similarity measure {name!r} needs a name of its own, of letters, digits and _."
        )
    if isinstance(definition, Similarity):
        fields: dict[str, Any] = vars(definition) | {"name": name}
        return Similarity(**fields)
    label, _, method = (inspect.getdoc(definition) or name).partition("\n")
    return Similarity(name, definition, label.rstrip("."), " ".join(method.split()))


MEASURES = Registry(
    "similarity measure",
    "voxlens.measures",
    {name: f"{__name__}:{name.upper()}" for name in ("cka", "pwcca", "procrustes")},
    _to_similarity,
)


def choose_measures(requested: Sequence[Any] | None) -> list[Similarity]:
    """Resolve names, FILE.py:function references or functions. None selects every registered measure."""
    return [
        MEASURES.find(entry)
        if isinstance(entry, str)
        else _to_similarity(getattr(entry, "name", "") or entry.__name__, entry)
        for entry in (MEASURES if requested is None else requested)
    ]


def _make_series(key: str, label: str, interval: bool = True) -> Series:
    return Series(key, label, f"{key}_low", f"{key}_high") if interval else Series(key, label)


def describe_similarities(
    selected: Sequence[Similarity], speech: str, facts: dict[str, Any], unrelated: bool
) -> list[Measure]:
    """Return the descriptions of SVCCA and the selected measures, optionally with the unrelated control."""

    def build_measure(key: str, label: str, method: str, interval: bool = True, **fields: Any) -> Measure:
        seed = [_make_series(f"{key}_seed", "Unrelated initialisation", interval)] if unrelated else []
        interval_note = INTERVAL_DESCRIPTION if interval else ""
        return Measure(
            **vars(_make_series(key, label, interval)),
            kind="similarity",
            by_layer=True,
            controls=(*seed, _make_series(f"{key}_null", "Chance", interval)),
            gap=_make_series(f"{key}_gap", "Less the unrelated initialisation")
            if unrelated and interval
            else None,
            method=f"{method} It was measured on {speech}. {interval_note}".strip(),
            facts=facts,
            **fields,
        )

    corrected = (
        "The mean canonical correlation of the leading principal components, "
        "corrected for the amount of data."
    )
    uncorrected = "SVCCA as the papers define it, which is biased upwards."
    return [
        build_measure("svcca", "SVCCA", corrected, limits=(0, 1)),
        build_measure("svcca_plain", "Plain SVCCA", uncorrected, interval=False, limits=(0, 1), detail=True),
        *(
            build_measure(
                m.name, m.label or m.name, m.method, not m.costly, limits=m.limits, detail=m.from_moments
            )
            for m in selected
        ),
    ]
