"""Pyro's MCMC results in the same layout as ours."""

from typing import Any

import numpy as np
import torch

from pyro_amortize.arguments import Arguments
from pyro_amortize.program.program import Program
from pyro_amortize.results.groups import Draws, Wanted, to_arviz


def from_mcmc(
    mcmc: Any,
    *,
    dims: Any = None,
    coords: Any = None,
    log_likelihood: bool | None = None,
    posterior_predictive: bool = False,
    prior: bool = False,
) -> Any:
    """The result of Pyro's `MCMC`, laid out as by `Amortized.to_arviz`, which describes the options."""
    if getattr(mcmc, "_samples", None) is None:
        raise ValueError("The MCMC has no draws yet. Call its run() first.")
    if mcmc.kernel.model is None:
        raise ValueError("from_mcmc needs a kernel that was built from a model, not from a potential_fn.")
    program = Program(mcmc.kernel.model, Arguments(*mcmc._args, **mcmc._kwargs))
    data, samples = program.example, mcmc.get_samples()
    if missing := [name for name in data.layout.latent if name not in samples]:
        raise ValueError(f"The MCMC kept no draws of {missing}. Run it without save_params.")
    values = {
        name: samples[name].detach().reshape(1, -1, *site.shape) for name, site in data.layout.latent.items()
    }
    with torch.no_grad():
        values = program.complete(data, program.unconstrain(data, values)) | values
    diverging = np.zeros((mcmc.num_chains, mcmc.num_samples), dtype=bool)
    for chain, diagnostics in enumerate(mcmc._diagnostics):
        diverging[chain, (diagnostics or {}).get("divergences", [])] = True
    wanted = Wanted(log_likelihood is not False, posterior_predictive, prior)
    parts = [Draws(torch.zeros(1, dtype=torch.long), data, values)]
    extra = {"sample_stats": {"diverging": diverging}}
    return to_arviz(program, parts, mcmc.num_chains, False, wanted, extra, dims, coords)
