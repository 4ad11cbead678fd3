"""A second network, trained without standardising the latents for each data set."""

from copy import deepcopy
from dataclasses import replace

import torch

from pyro_amortize.guides import assessment
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.guides.npe.training import Training
from pyro_amortize.nn.factors import EmbeddingFactor, UnwhitenedFactor


def without_whitening(
    training: Training, max_size: int = 16, unlocated: float = 0.85
) -> PosteriorAmortizer | None:
    """An untrained copy with no whitening, if the linear guess says almost nothing about some direction.

    Args:
        max_size: The most coordinates. An ODE's density, which scores the networks, costs a call for each.
        unlocated: The share of the prior's variance that is left along such a direction.
    """
    base, train_set = training.base, training.train_set
    if training.is_resumed or not training.regime.needs_accuracy:
        return None
    if base.local or base.categories or base.own_module is not None or base.main.size > max_size:
        return None
    features, z = (
        torch.cat([p["features"] for p in train_set]),
        torch.cat([p["z"][:, 0] for p in train_set]).double(),
    )
    centred, residual = z - z.mean(0), z - base.main.preconditioner(features)[0]
    # The slopes of the residual on the latents: 1 along a direction that the guess ignores, 0 if it is exact.
    slopes = torch.linalg.pinv(centred, rtol=1e-9) @ residual.clamp(*centred.aminmax())
    if torch.linalg.eigvals(slopes).real.max() <= unlocated:
        return None
    main = base.config.main
    kind = EmbeddingFactor if main.features > main.size and not main.summary else UnwhitenedFactor
    config = replace(base.config, main=replace(main, kind=kind.__name__))
    unwhitened = PosteriorAmortizer(config, deepcopy(base.encoder)).to(z.device)
    prior = {"centre": z.mean(0), "spread": z.std(0).clamp_min(1e-30)}
    unwhitened.main.load_state_dict(
        prior | base.main.preconditioner.state_dict(prefix="preconditioner."), strict=False
    )
    return unwhitened


def try_unwhitened(training: Training, unwhitened: PosteriorAmortizer) -> None:
    """Train it, and keep it if it does better on its worst held-out simulations."""
    if training.fit.options.planning_budget.is_late:
        return
    training.train(unwhitened, "unwhitened", training.steps, training.fit.options.budget.share(0.7))
    gain = assessment.worst_gain(*map(training.own_log_densities, (unwhitened, training.base)))
    if training.keep_if_better("none", unwhitened, gain, 0.0):
        training.base = unwhitened
