"""When a measure began to move. Every table, chart and finding takes its onset from here."""

from collections.abc import Sequence

import numpy as np
import polars as pl


def find_onset(
    steps: Sequence[int], counts: Sequence[float], totals: Sequence[float], *, is_share: bool
) -> int | None:
    """The step from which the mean, `totals` over `counts`, has left its first level."""
    means = pl.Series(totals, dtype=pl.Float64) / pl.Series(counts, dtype=pl.Float64)
    window = min(5, 1 + 2 * (len(steps) // 15))
    smooth = means.rolling_median(window, min_samples=1, center=True).to_numpy()
    distance = np.abs(smooth - smooth[0])
    if not distance.any():
        return None
    halfway = int(np.argmax(distance >= distance.max() / 2))
    still = np.flatnonzero(distance[:halfway] < distance.max() / 10)
    return steps[int(still[-1]) + 1]
