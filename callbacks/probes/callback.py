"""The Probes callback."""

import logging
from collections.abc import Sequence
from typing import Any

from voxlens.callbacks.live.callback import AnalysisCallback
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.probes.rows import MAX_UNITS, POSITIONS
from voxlens.callbacks.probes.targets import TargetLike
from voxlens.core.results import Estimate, RowKey

log = logging.getLogger("voxlens")


class Probes(AnalysisCallback):
    """Linear probes that show what can be read from each layer as it trains.

    Logs `probe/<target>/<layer>`, cross-validated on held-out speech. Step 0 is the control, and
    `probe_gain/<target>/<layer>` is the difference from it.
    """

    def __init__(
        self,
        targets: Sequence[TargetLike] | None = None,
        *,
        positions: int = POSITIONS,
        max_units: int = MAX_UNITS,
        ridge: float | None = None,
        **kwargs: Any,
    ) -> None:
        """Configure the probes.

        Args:
            targets: Registered targets, labels of the batches, FILE.py:function, or functions of Contents.
                The default is f0, band_energy, waveform, phone, speaker, any other label and any installed
                target, where they apply.
            positions: The most positions of a layer to read, spread over the held-out set.
            max_units: A wider layer is read through a fixed random projection to this many units.
            ridge: The penalty, in units of each unit's variance; 0 is none. The default sets one for each
                probe, without using the rows that it is scored on.
            **kwargs: The schedule and the analysis contract, as for `SVCCA`.
        """
        super().__init__([ProbeAnalysis(targets, positions, max_units, ridge)], **kwargs)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"initial": {}})
        if "controls" in state_dict:
            return
        # Format 2 stores the step-0 scores as `initial`, by `<target>/<layer>`. Format 1 has none.
        self.controls[0].initial = {
            RowKey("probe", *key.split("/", 1)): Estimate(value, value, value, replicates=tuple(replicates))
            for key, (value, *replicates) in state_dict.get("initial", {}).items()
        }
        if "initial" not in state_dict and self.last_measured_step >= 0 and self.every != 0:
            log.warning(
                f"The probe scores up to step {self.last_measured_step} came from an earlier, weaker method, "
                "so their curves may jump there, and they get no gain. `voxlens probe` scores both ends "
                "alike."
            )
