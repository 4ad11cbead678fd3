"""Checking a store of draws of the first format, which kept a hash of the data and no witnesses."""

import hashlib
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_amortize.arguments import Arguments, is_record

Arrays = Mapping[str, np.ndarray]

FALSE_ALARMS = 1e-5  # for each window
INFLATION = 1.5  # of the variances, since an ESS is itself an estimate


def first_unlike(checks: Arrays, stored: Arrays, fresh_checks: Arrays, drawn: Arrays) -> int | None:
    """The position of a data set whose stored draws are not like fresh ones, in their ranks' mean or spread.

    Those that failed their checks are left out, since nothing is claimed for them.
    """
    from scipy.stats import rankdata

    num_draws = next(iter(drawn.values())).shape[1]
    verdicts = np.array(checks["verdict"].tolist())
    is_unlike = ((verdicts == "error") != (fresh_checks["verdict"] == "error")) | (verdicts == "")
    sizes = [np.fmin(own.get("ess", np.nan), num_draws).clip(1) for own in (checks, fresh_checks)]
    count = 2 * sum(value[:, 0].size for value in drawn.values()) + 1
    limit = NormalDist().inv_cdf(FALSE_ALARMS / (2 * count)) ** 2 * INFLATION * (1 / sizes[0] + 1 / sizes[1])
    for name, now in drawn.items():
        before = np.moveaxis(stored[name], 2, 0) if name in stored else np.empty((0, 0, 0))
        before = before.reshape(len(before), num_draws, *before.shape[3:])[tuple(map(slice, now.shape))]
        if before.shape != now.shape:
            return 0
        both = np.concatenate([before, now], 1).reshape(len(now), 2 * num_draws, -1)
        ranks = rankdata(np.nan_to_num(both, nan=-np.inf, neginf=-np.inf), axis=1) - num_draws - 0.5
        for scores in (ranks, np.abs(ranks)):
            gap = scores[:, :num_draws].mean(1) - scores[:, num_draws:].mean(1)
            is_unlike |= (gap**2 > np.reshape(limit, (-1, 1)) * scores.var(1)).any(1) & (verdicts != "fail")
    return int(is_unlike.argmax()) if is_unlike.any() else None


def digest(value: Any) -> str:
    """A hash of the arrays, numbers and strings in nested containers. Other objects count by their type."""
    found = hashlib.sha256()
    for part in _contents(value):
        found.update(part if isinstance(part, bytes) else repr(part).encode())
    return found.hexdigest()


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if isinstance(value, pd.DataFrame | pd.Series):
        yield list(getattr(value, "columns", ()))
        yield pd.util.hash_pandas_object(value).to_numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield from ((value.shape, value.dtype.str), value.tobytes())
    elif isinstance(value, list | tuple | np.ndarray):
        yield len(value)
        for item in value:
            yield from _contents(item)
    elif isinstance(value, Arguments):
        yield from _contents((value.args, value.kwargs))
    elif isinstance(value, Mapping) or is_record(value):
        yield from _contents(list((value if isinstance(value, Mapping) else vars(value)).items()))
    else:
        yield value if np.isscalar(value) else type(value)
