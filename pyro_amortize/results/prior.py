"""What a model says before it has seen the data."""

import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch

from pyro_amortize.arguments import Arguments
from pyro_amortize.internals import exclusive
from pyro_amortize.program.execution import Kind
from pyro_amortize.program.program import Program
from pyro_amortize.results.groups import prior_to_arviz


@exclusive()
def prior_predictive(model: Callable[..., Any], /, *args: Any, num_samples: int = 1000, **kwargs: Any) -> Any:
    """Draws from the prior and of the data that it implies, with no fit. `pyro.set_rng_seed` repeats them.

    The result is ArviZ's container, with the groups `prior`, `prior_predictive`, `observed_data` and
    `constant_data`. A site that the call gives no data counts as latent, and so is in `prior`.

    >>> az.plot_ppc(pa.prior_predictive(model, x, y), group="prior")  # doctest: +SKIP

    Args:
        model: A Pyro model.
        args, kwargs: Its arguments.
        num_samples: The number of draws.
    """
    if not callable(model):
        raise TypeError(f"The model must be callable, not {type(model).__name__}.")
    if not isinstance(num_samples, Integral) or num_samples < 1:
        raise ValueError(f"num_samples must be a positive integer, not {num_samples!r}.")
    device = next((x.device for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
    program = Program(model, Arguments(*args, **kwargs), device=device, for_inference=False)
    if factors := list(program.example.layout.of_kind(Kind.FACTOR)):
        warnings.warn(f"The prior draws ignore the factors {factors}, which cannot be sampled.", stacklevel=3)
    return prior_to_arviz(program, int(num_samples))
