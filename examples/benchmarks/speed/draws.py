"""What every side's draws are judged by. Draws lie along the first axis, and count as one chain."""

from collections.abc import Mapping, Sequence
from typing import Any

import arviz as az
import numpy as np
import xarray as xr

Moments = Mapping[str, Sequence[float]]


def least_bulk_ess(draws: Mapping[str, Any]) -> float:
    """Over all latents. A latent that never moved has none, though ArviZ would count all its draws."""
    chain = _chain(draws)
    if not (np.ptp(chain["x"].values, axis=1) > 0).all():
        return 0.0
    return float(np.nan_to_num(az.ess(chain, method="bulk")["x"].values).min())


def moments(draws: Mapping[str, Any]) -> Moments:
    """Each latent's mean and sd, and their Monte Carlo standard errors."""
    chain = _chain(draws)
    values = chain["x"].values[0]
    errors = {f"{name} error": az.mcse(chain, method=name)["x"].values for name in ("mean", "sd")}
    return {"mean": values.mean(0), "sd": values.std(0)} | errors


def pooled(chains: Sequence[Moments]) -> Moments:
    """The average over independent chains of one length."""
    each = {name: np.array([chain[name] for chain in chains]) for name in chains[0]}
    return {
        name: (np.linalg.norm(values, axis=0) if "error" in name else values.sum(0)) / len(chains)
        for name, values in each.items()
    }


def gaps(found: Moments, reference: Moments) -> dict[str, float]:
    """The largest gaps over the latents: in the reference's sds, and in standard errors of the gap."""
    worst = {}
    for name in ("mean", "sd"):
        gap = np.abs(np.subtract(found[name], reference[name]))
        error = np.hypot(found[f"{name} error"], reference[f"{name} error"])
        worst |= {
            f"{name}s, in sds": (gap / reference["sd"]).max(),
            f"{name}s, in errors": (gap / error).max(),
        }
    return worst


def _chain(draws: Mapping[str, Any]) -> xr.Dataset:
    """The sites go in the order of their names, so that the latents of all sides line up."""
    columns = [np.asarray(draws[site], float).reshape(len(draws[site]), -1) for site in sorted(draws)]
    return xr.Dataset({"x": (("chain", "draw", "latent"), np.concatenate(columns, 1)[None])})
