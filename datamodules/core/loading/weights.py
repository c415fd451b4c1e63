"""From the `sample_weights` argument to a weight for each training row."""

from typing import Any

import numpy as np

from datamodules.core.errors import DataError


def check_weights(weights: Any) -> str | np.ndarray | None:
    """The argument as None, `"balanced"` or an array."""
    if weights is None or (isinstance(weights, str) and weights == "balanced"):
        return weights
    rule = 'sample_weights must be "balanced", or one finite number of at least 0 for each row'
    try:
        values = np.array(np.asarray(weights), np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{rule}, not {weights!r:.60}.") from None
    if values.ndim != 1:
        raise ValueError(f"{rule}, not an array of shape {values.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(f"{rule}, but row {bad[0]:,} has {values[bad[0]]}.")
    return values


def balanced_weights(title: str, strata: np.ndarray | None) -> np.ndarray:
    """Weights that draw each stratum equally often, given the stratum of each training row."""
    if strata is None:
        raise ValueError(f'{title}: sample_weights="balanced" needs strata, and this data has none. Pass strata=.')
    _, stratum, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    return 1 / sizes[stratum]


def given_weights(title: str, weights: np.ndarray, row_count: int, rows: np.ndarray) -> np.ndarray:
    """The user's weights for the training `rows`."""
    if len(weights) != row_count:
        raise DataError(
            f"{title}: sample_weights has {len(weights):,} values for {row_count:,} rows. It needs one for each "
            "row of the data, whatever its split."
        )
    chosen = weights[rows]
    if len(rows) and not chosen.any():
        raise DataError(f"{title}: sample_weights is 0 for every training row.")
    return chosen / chosen.max(initial=0)
