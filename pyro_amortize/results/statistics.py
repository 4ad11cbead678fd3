"""The figures that `MCMC` gives for each site, for draws of shape (chain, draw, *site)."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from pyro.ops import stats
from torch import Tensor

CHUNK_VALUES = 2**21
MIN_DRAWS = 4  # for a split R-hat
SCREENFUL, MAX_PRINTED_ROWS = 40, 1000  # in all by default, and of each site that was asked for


def mixing(draws: Tensor) -> dict[str, Tensor]:
    """Each element's `n_eff` and `r_hat`."""
    columns = _as_float(draws).reshape(*draws.shape[:2], -1)
    if draws.shape[1] < MIN_DRAWS or not draws.numel():
        return dict.fromkeys(("n_eff", "r_hat"), columns.new_full(draws.shape[2:], math.nan))
    chunks = columns.split(max(CHUNK_VALUES // draws.shape[:2].numel(), 1), 2)
    return {
        name: torch.cat([statistic(chunk) for chunk in chunks]).view(draws.shape[2:])
        for name, statistic in (("n_eff", _effective_size), ("r_hat", stats.split_gelman_rubin))
    }


def effective_sizes(draws: Tensor) -> Tensor:
    """Of each element of draws (data sets, draws, *site). One that never moves is known exactly."""
    count, found = draws.shape[1], mixing(draws.transpose(0, 1)[None])["n_eff"]
    return found.where(found > 0, count).clamp_max(count)


def summary_table(samples: Mapping[str, Tensor], prob: float, is_chosen: bool = False) -> str:
    """One row for each of the first elements of each site: a screenful, unless the sites were chosen."""
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, not {prob!r}.")
    sizes = np.array([draws.shape[2:].numel() for draws in samples.values()])
    each = (
        MAX_PRINTED_ROWS
        if is_chosen
        else max(n for n in range(SCREENFUL + 1) if n < 2 or sizes.clip(max=n).sum() <= SCREENFUL)
    )
    tables, left_out = list[pd.DataFrame](), 0
    for name, draws in samples.items():
        if not (shape := draws.shape[2:]).numel() or (len(tables) >= SCREENFUL and not is_chosen):
            left_out += shape.numel()
            continue
        shown = _as_float(draws).reshape(*draws.shape[:2], -1)[..., :each].cpu()
        left_out += shape.numel() - shown.shape[2]
        pooled = shown.flatten(0, 1)
        lower, upper = stats.hpdi(pooled, prob)
        figures = {"mean": pooled.mean(0), "std": pooled.std(0), "median": pooled.median(0).values}
        figures |= {f"{50 * (1 - prob):.1f}%": lower, f"{50 * (1 + prob):.1f}%": upper} | mixing(shown)
        places = zip(range(shown.shape[2]), np.ndindex(shape), strict=False)
        labels = [f"{name}[{','.join(map(str, place))}]" if place else name for _, place in places]
        tables.append(pd.DataFrame({key: value.numpy() for key, value in figures.items()}, labels))
    text = pd.concat(tables).to_string(float_format="{:.2f}".format, col_space=9)
    return text + (f"\n{left_out:,} more rows are not shown; use var_names= or table()." if left_out else "")


def _effective_size(draws: Tensor) -> Tensor:
    """Geyer's (1992) initial monotone sequence. Pyro's own takes memory of the square of the draws."""
    chains, length = draws.shape[:2]
    within = draws.var(1).mean(0)
    total = within * (length - 1) / length + (draws.mean(1).var(0) if chains > 1 else 0)
    correlation = 1 - ((within if chains > 1 else total) - stats.autocovariance(draws, 1).mean(0)) / total
    correlation[0] = 1
    pairs = correlation[: length // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    return chains * length / (2 * (pairs[0] + pairs[1:].clamp_min(0).cummin(0).values.sum(0)) - 1)


def _as_float(draws: Tensor) -> Tensor:
    return draws if draws.is_floating_point() else draws.double()
