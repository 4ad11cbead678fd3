"""A model's posteriors in the form that refinement takes."""

import torch
from torch import Tensor

from pyro_amortize.program.execution import Instance, Kind, Values, values_of
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import Target

ARBITRARY_SPREAD = 3.0


def posterior_target(program: Program, data: Datasets) -> Target:
    def log_density(z: Tensor, rows: Tensor) -> Tensor:
        return program.log_joint(data[rows], z)

    def dispersed(rows: Tensor, n: int) -> Tensor:
        return prior_draws(program, data[rows], n)

    return Target(log_density, program.is_differentiable, dispersed, program.evaluation.method == "loop")


@torch.no_grad()
def prior_draws(program: Program, data: Datasets, n: int) -> Tensor:
    """Free coordinates (data sets, n, size) from the prior, or arbitrary wide ones if it has no draws."""
    layout, device = data.layout, program.model.device

    def task(instance: Instance, given: Values) -> Values:
        return values_of(instance.run({}), Kind.LATENT)

    if not program.structure.no_prior_draws:
        try:
            return program.unconstrain(data, program.map_flat(task, data, {}, n))
        except (RuntimeError, ValueError):  # a prior so wide that the model breaks on it
            pass
    return ARBITRARY_SPREAD * torch.randn(len(data), n, layout.size, dtype=layout.dtype, device=device)
