"""LEACE (Belrose et al., 2023): fitting an eraser from covariance sums."""

import torch

from voxlens.callbacks.activations.interventions import Transform
from voxlens.callbacks.activations.state import override_attributes
from voxlens.callbacks.statistics.moments import Moments


def fit_eraser(moments: Moments, columns: slice) -> Transform:
    """Fit an eraser that removes the target `columns` of `moments.y` from `moments.x`."""
    # concept-erasure 0.2.4 decorates two helpers with `torch.jit.script`, which torch no longer has.
    with override_attributes(torch.jit, script=lambda function: function):
        from concept_erasure import LeaceFitter

    # On targets of unit variance, the fitter's tolerance drops only directions that are truly empty. At its
    # default it would drop those of shuffled labels too, and the control would have a lower rank.
    rows, target_scatter = moments.x.count, moments.y.scatter.diagonal()
    cross = (moments.cross * torch.where(moments.y.find_varying_units(), (target_scatter / rows).rsqrt(), 0))[
        :, columns
    ]
    # The library's shrinkage has a fixed floor, so the layer is brought to a mean variance of 1.
    variance = float(moments.x.scatter.diagonal().mean()) / rows or 1.0
    fitter = LeaceFitter(
        *cross.shape, constrain_cov_trace=False, svd_tol=1e-6, dtype=cross.dtype, device=cross.device
    )
    fitter.n, fitter.mean_x = fitter.n + rows, moments.x.mean.to(cross)
    fitter.sigma_xx_, fitter.sigma_xz_ = moments.x.scatter / variance, cross / variance**0.5
    eraser: Transform = fitter.eraser
    return eraser
