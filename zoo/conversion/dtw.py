"""Dynamic time warping."""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def find_warping_path(cost: np.ndarray) -> np.ndarray:
    """Return the (steps, 2) monotonic path of least total cost between the corners of `cost` (N, M)."""
    rows, columns = cost.shape
    total = np.full((rows + 1, columns + 1), np.inf)
    total[0, 0] = 0
    for i in range(rows):
        for j in range(columns):
            total[i + 1, j + 1] = cost[i, j] + min(total[i, j], total[i, j + 1], total[i + 1, j])
    path = np.empty((rows + columns, 2), np.int64)
    i, j, start = rows - 1, columns - 1, rows + columns
    while i >= 0 and j >= 0:
        start -= 1
        path[start, 0], path[start, 1] = i, j
        diagonal, up, left = total[i, j], total[i, j + 1], total[i + 1, j]
        if diagonal <= min(up, left):
            i, j = i - 1, j - 1
        elif up <= left:
            i -= 1
        else:
            j -= 1
    return path[start:]
