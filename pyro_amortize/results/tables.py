"""A run as a pandas table, with one row for each data set and parameter."""

import math
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_amortize.program.execution import Kind, Values
from pyro_amortize.program.layout import join
from pyro_amortize.randomness import seeded
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.replaying import PIECE_ELEMENTS, deterministic_values, tabled_sites
from pyro_amortize.results.run import Draws, Run, chosen
from pyro_amortize.results.statistics import effective_sizes

SWAPPING = "labels swap between draws: use relabel=True"
KEPT_PROBS = (0.5, 0.9, 0.95)  # the intervals of a run that keeps no draws


def describe_draws(
    run: Run,
    probs: Sequence[float],
    further: Sequence[Callable[[Tensor], Tensor]] = (),
    sites: Collection[str] | None = None,
) -> Values:
    """For each site, (data sets, statistic, *site): the count, mean, sd, and both ends of each interval.

    Args:
        further: More statistics, each of draws (data sets, draws, *site).
        sites: Those to describe, if not the run's own.
    """
    tails = np.array([(1 + side * prob) / 2 for prob in probs for side in (-1, 1)])

    def describe(draws: Tensor) -> Tensor:
        ordered = np.moveaxis(draws.cpu().numpy(), 1, -1).astype(np.float64, order="C")
        ordered.sort()
        count = ordered.shape[-1]
        below, share = np.divmod(tails * (count - 1), 1)
        low, high = (ordered[..., np.minimum(below.astype(int) + step, count - 1)] for step in (0, 1))
        with np.errstate(invalid="ignore"):
            mean, sd = ordered.mean(-1), ordered.std(-1, ddof=min(count - 1, 1))
            figures = [np.full_like(mean, count), mean, sd, *np.moveaxis(low + share * (high - low), -1, 0)]
        figures += [statistic(draws).double().cpu().numpy() for statistic in further]
        return torch.from_numpy(np.stack(figures, 1)).to(draws.dtype if draws.is_floating_point() else None)

    def describe_part(part: Draws) -> Values:
        found = {name: describe(value) for name, value in chosen(part.values, wanted).items()}
        own = chosen(part.data.layout.of_kind(Kind.DETERMINISTIC), derived).values()
        if size := part.num_draws * sum(site.shape.numel() for site in own):
            step = max(1, PIECE_ELEMENTS // size)  # their draws are never all held at once
            pieces = (
                deterministic_values(part[i : i + step], derived) for i in range(0, len(part.data), step)
            )
            found |= join([{name: describe(value) for name, value in piece.items()} for piece in pieces])
        return found

    wanted = run.sites if sites is None else sites
    derived = sites if sites is not None else tabled_sites(run.parts) if run.sites is None else set()
    with seeded(0 if derived else None):  # a simulator draws as it runs
        described = [describe_part(part) for part in run.parts]
    return gather_datasets(described, [part.positions for part in run.parts], len(run))


def known_sites(run: Run, names: str | Sequence[str] | None) -> list[str] | None:
    """The user's `var_names`, which are checked."""
    if names is None:
        return None
    names, known = [names] if isinstance(names, str) else list(names), list(run.statistics or ())
    for part in run.parts:
        known += [*part.values, *(part.data.layout.of_kind(Kind.DETERMINISTIC) if part.is_whole else ())]
    if not names or not set(names) <= set(known):
        raise ValueError(f"var_names is {names}, but the sites are {list(dict.fromkeys(known))}.")
    return names


def table(
    run: Run,
    prob: float,
    sites: Sequence[str] | None = None,
    above: float | None = None,
    swapping: Collection[str] = (),
) -> pd.DataFrame:
    """Padding has no rows. A skipped data set has NaN for the parameters that all the others have."""
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, not {prob!r}.")
    if above is not None and not (isinstance(above, Real) and not math.isnan(above)):
        raise ValueError(f"above must be a number, not {above!r}.")
    if run.statistics is None or above is not None:
        run.require_draws()
        tails: list[Any] = [] if above is None else [lambda draws: (draws > above).double().mean(1)]
        statistics, lower = describe_draws(run, [prob], [effective_sizes, *tails], sites), 3
    elif prob in KEPT_PROBS:
        statistics, lower = chosen(run.statistics, sites), 3 + 2 * KEPT_PROBS.index(prob)
    else:
        raise ValueError(f"The draws are not in memory, so prob must be one of {KEPT_PROBS}, not {prob!r}.")
    names = [
        f"{site}[{','.join(map(str, place))}]" if place else site
        for site, value in statistics.items()
        for place in np.ndindex(value.shape[2:])
    ]

    def figure(index: int) -> np.ndarray:
        return np.hstack([value[:, index].reshape(len(run), -1).numpy() for value in statistics.values()])

    present = figure(0) > 0
    answered = present.any(1)
    present[~answered] = present[answered].all(0) | (np.arange(len(names)) == 0)
    rows, columns = present.nonzero()
    places = {"mean": 1, "sd": 2, "lower": lower, "upper": lower + 1}
    contents = {name: figure(index)[present] for name, index in places.items()}
    # With no draws to measure, each parameter gets the least of its data set's.
    contents["ess"] = figure(5)[present] if run.statistics is None else run.checks["ess"][rows]
    contents["mcse"] = contents["sd"] / np.sqrt(contents["ess"])
    contents |= {} if above is None else {"p_above": figure(6)[present]}
    contents |= {
        "verdict": pd.Categorical(run.checks["verdict"])[rows],
        "outlier_p": run.checks["outlier_p"][rows],
    }
    if statistics.keys() & set(swapping):
        swaps = np.concatenate([np.full(x[0, 0].numel(), site in swapping) for site, x in statistics.items()])
        contents["note"] = pd.Categorical.from_codes(swaps[columns].astype(int), ["", SWAPPING])
    labels = pd.RangeIndex(len(run)) if run.labels is None else pd.Index(run.labels, tupleize_cols=False)
    index = pd.MultiIndex([labels, names], [rows, columns], names=["dataset", "parameter"])
    return pd.DataFrame(contents, index if run.many else index.droplevel("dataset"), copy=False)


def overview(run: Run, sites: Sequence[str] | None = None, max_rows: int = 20) -> str:
    """How each parameter's posterior varies over the data sets that did not fail."""
    whole = table(run, 0.9, sites)
    groups = whole[~whole["verdict"].isin(["fail", "error"])].groupby("parameter", sort=False)
    if not len(groups):
        return "No data set has a posterior that can be trusted."
    means = {f"{name} of means": groups["mean"].agg(name) for name in ("min", "median", "max")}
    shown = pd.DataFrame(means | {"median sd": groups["sd"].median()}).rename_axis(None)
    text = shown.head(max_rows).to_string(float_format="{:.3g}".format, col_space=11)
    return text + (f"\n{len(shown) - max_rows:,} more parameters are not shown." * (len(shown) > max_rows))
