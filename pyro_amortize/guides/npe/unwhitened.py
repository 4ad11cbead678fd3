"""The rival of a whitened amortizer, and when it is worth training."""

from copy import deepcopy
from dataclasses import replace

import torch

from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.nn.encoder import Inputs
from pyro_amortize.nn.factors import EmbeddingFactor, UnwhitenedFactor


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
    main = base.config.main
    kind = EmbeddingFactor if main.features > main.size and not main.summary else UnwhitenedFactor
    config = replace(base.config, main=replace(main, kind=kind.__name__))
    rival = PosteriorAmortizer(config, deepcopy(base.encoder)).to(z.device)
    prior = {"centre": z.mean(0), "spread": z.std(0).clamp_min(1e-30)}
    rival.main.load_state_dict(
        prior | base.main.preconditioner.state_dict(prefix="preconditioner."), strict=False
    )
    return rival
