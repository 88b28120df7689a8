"""The record of a comparison between two models, from which its tables and figures are drawn."""

from dataclasses import dataclass, field

from voxlens.core.measures import Measure


@dataclass(frozen=True)
class ComparedModel:
    """The label and layer widths of one model in a comparison."""

    label: str
    units: dict[str, int]
    """By layer, in network order."""


@dataclass(frozen=True)
class LayerComparison:
    """Two models on the same speech, layer against layer."""

    first: ComparedModel
    second: ComparedModel
    measures: list[Measure]
    """They describe the keys of `values`."""
    values: dict[tuple[str, str], dict[str, float]]
    """By a layer of the first model and a layer of the second, then by key, such as `svcca` or `svcca_low`.

    Every pair that could be scored has SVCCA and CKA. The pairs in `matched` have every measure and control.
    """
    matched: dict[str, str]
    """For each layer of the first model, the second's layer of the same name or else the most similar one."""
    samples: dict[tuple[str, str], int]
    speech: str = ""
    """A sentence on the speech that both models read."""
    history: dict[int, dict[str, dict[str, float]]] = field(default_factory=dict)
    """For a run against its initial weights: by step, then by key, then by layer."""
    notices: list[str] = field(default_factory=list)

    def group_by_layer(self) -> dict[str, dict[str, float]]:
        """Return the matched pairs' values: by key, then by the first model's layer."""
        values_by_key: dict[str, dict[str, float]] = {}
        for pair in self.matched.items():
            for key, value in self.values.get(pair, {}).items():
                values_by_key.setdefault(key, {})[pair[0]] = value
        return values_by_key
