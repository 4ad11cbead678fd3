"""Pyro's MCMC results in the same layout as ours."""

from typing import Any

import torch
from pyro.infer import MCMC

from pyro_amortize.arguments import Arguments
from pyro_amortize.internals import exclusive, mcmc_record
from pyro_amortize.program.program import Program
from pyro_amortize.results.groups import Wanted, to_arviz
from pyro_amortize.results.run import Draws, Run


@exclusive()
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
    if not isinstance(mcmc, MCMC):
        raise TypeError(
            f"from_mcmc takes Pyro's pyro.infer.MCMC, not {type(mcmc).__module__}.{type(mcmc).__name__}. "
            "For NumPyro's use az.from_numpyro, and for an Amortized its to_arviz()."
        )
    if (record := mcmc_record(mcmc)) is None:
        raise ValueError("The MCMC has no draws yet. Call its run() first.")
    if mcmc.kernel.model is None:
        raise ValueError("from_mcmc needs a kernel that was built from a model, not from a potential_fn.")
    (args, kwargs, divergences), samples = record, mcmc.get_samples()
    device = next((draws.device for draws in samples.values()), None)
    program = Program(mcmc.kernel.model, Arguments(*args, **kwargs), device=device)
    data = program.example
    if missing := [name for name in data.layout.latent if name not in samples]:
        raise ValueError(f"The MCMC kept no draws of {missing}. Run it without save_params.")
    values = {
        name: samples[name].detach().reshape(1, -1, *site.shape) for name, site in data.layout.latent.items()
    }
    with torch.no_grad():
        values = program.complete(data, program.unconstrain(data, values)) | values
    diverging = torch.zeros(mcmc.num_chains, mcmc.num_samples, dtype=torch.bool)
    for chain, draws in enumerate(divergences):
        diverging[chain, draws] = True
    wanted = Wanted(log_likelihood is not False, posterior_predictive, prior)
    part = Draws(
        program,
        torch.zeros(1, dtype=torch.long, device="cpu"),
        data,
        values,
        {"diverging": diverging.view(1, -1)},
    )
    attrs = {"inference_library": "pyro", "sampler": type(mcmc.kernel).__name__}
    return to_arviz(Run([part], {}, False, mcmc.num_chains), wanted, dims, coords, attrs)
