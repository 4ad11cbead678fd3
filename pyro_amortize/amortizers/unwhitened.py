"""The rival of a whitened amortizer: when it is worth training, and how the two are compared."""

import math
import warnings
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from pyro_amortize.amortizers.posterior import PosteriorAmortizer
from pyro_amortize.errors import PosteriorWarning
from pyro_amortize.networks.encoder import Inputs
from pyro_amortize.networks.factors import UnwhitenedFactor

MAX_REGRET = 10.0  # nats for one simulation


def unwhitened_rival(
    base: PosteriorAmortizer, pilot: list[Inputs], max_size: int = 16, unlocated: float = 0.85
) -> PosteriorAmortizer | None:
    """An untrained copy with no whitening, if the linear guess says almost nothing about some direction.

    Args:
        max_size: The most coordinates. An ODE's density, which judges the rivals, costs a call for each.
        unlocated: The share of the prior's variance that is left along such a direction.
    """
    if base.local or base.categories or base.own_module is not None or base.main.size > max_size:
        return None
    features, z = torch.cat([p["features"] for p in pilot]), torch.cat([p["z"][:, 0] for p in pilot]).double()
    centred, residual = z - z.mean(0), z - base.main.preconditioner(features)[0]
    # The slopes of the residual on the latents: 1 along a direction that the guess ignores, 0 if it is exact.
    slopes = torch.linalg.pinv(centred, rtol=1e-9) @ residual.clamp(*centred.aminmax())
    if torch.linalg.eigvals(slopes).real.max() <= unlocated:
        return None
    config = replace(base.config, main=replace(base.config.main, kind=UnwhitenedFactor.__name__))
    rival = PosteriorAmortizer(config, deepcopy(base.encoder)).to(z.device)
    prior = {"centre": z.mean(0), "spread": z.std(0).clamp_min(1e-30)}
    rival.main.load_state_dict(
        prior | base.main.preconditioner.state_dict(prefix="preconditioner."), strict=False
    )
    return rival


def regret_gain(rival: PosteriorAmortizer, base: PosteriorAmortizer, examples: list[Inputs]) -> float:
    """What `base` loses to `rival` on its worst tenth of the simulations, less what `rival` loses on its own.

    The plain mean would reward a guide for sharpening posteriors that are already sharp, above one that
    holds up on rare data. Only ratios of the two densities count, since the densities themselves depend on
    the coordinates: they are lowest near a prior's bounds, however well a guide does there.
    """
    ratios = (_log_densities(rival, examples) - _log_densities(base, examples)).nan_to_num(0)
    ordered = ratios.clamp(-MAX_REGRET, MAX_REGRET).sort().values
    count = math.ceil(len(ordered) / 10)
    return float(ordered[-count:].mean() + ordered[:count].mean())


def _log_densities(amortizer: PosteriorAmortizer, examples: list[Inputs]) -> Tensor:
    parts = []
    for batch in examples:
        q = amortizer.main(batch["features"], amortizer.encoder(batch)[0], batch["z"].dtype)
        with warnings.catch_warnings(action="ignore", category=PosteriorWarning):  # the cap absorbs errors
            parts.append(replace(q, estimator=q.estimator.with_density()).log_prob(batch["z"]))
    return torch.cat(parts).flatten().nan_to_num(-1e30, 1e30, -1e30)
