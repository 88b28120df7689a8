"""The callback that runs registered analyses during training."""

from collections.abc import Sequence
from typing import Any

from voxlens.callbacks.analysis import Analysis, make_analysis
from voxlens.callbacks.live.callback import AnalysisCallback


class Analyses(AnalysisCallback):
    """Logs the results of any analyses as the model trains. The measurement at step 0 is their control."""

    def __init__(self, analyses: Sequence[str | Analysis] | str | Analysis, **kwargs: Any) -> None:
        """Configure the analyses.

        Args:
            analyses: Registered names, FILE.py:Class, or instances of `Analysis`.
            **kwargs: The schedule and the analysis contract, as for `SVCCA`.
        """
        names = [analyses] if isinstance(analyses, str | Analysis) else dict.fromkeys(analyses)
        super().__init__([make_analysis(name) for name in names], **kwargs)
