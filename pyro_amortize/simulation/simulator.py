"""The public simulator."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program.layout import join, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import seeded
from pyro_amortize.simulation.joint import Tally, simulate

PATIENCE = 1000  # simulations that may all be invalid before the model is given up


class Simulator:
    """Draws from the joint distribution of an unmodified model, in batches.

    Observed sites are drawn too, in the shape of the example's data. Covariates keep the example's values.

    Args:
        model: A Pyro model.
        model_args: Its example arguments, as a tuple or `Arguments`.
        model_kwargs: Its example keyword arguments.
        observed: The names of the data sites, for a model called without data.
        device: Where to simulate.

    Attributes:
        dropped: The share of invalid simulations in the last call of `sample`.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        model_args: tuple[Any, ...] | Arguments = (),
        model_kwargs: Mapping[str, Any] | None = None,
        *,
        observed: Sequence[str] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        arguments = as_arguments(model_args, model_kwargs)
        self._program = Program(model, arguments, observed or (), None, torch.device(device or "cpu"), False)
        structure = self._program.structure
        if obstacle := structure.no_simulator or structure.no_prior_draws:
            raise UnsupportedModelError(
                f"The model cannot be simulated, because {obstacle}. A guide can still be fitted to its "
                "density."
            )
        self.dropped = 0.0

    @property
    def batching(self) -> str:
        """How the model is run: "vmap", "plate" or "loop"."""
        return self._program.simulation.method

    def sample(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        """`n` valid simulations, as {site: (n, *site shape)}. Invalid ones are replaced, with a warning."""
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n!r}.")
        tally, parts = Tally(), []
        with seeded(seed):
            while (missing := n - tally.attempted + tally.dropped) > 0:
                count = (
                    missing
                    if not tally.dropped
                    else min(int(missing / max(1 - tally.share, 0.05)) + 8, 10**6)
                )
                parts += simulate(self._program, self._program.example, count, {}, tally)
                if tally.attempted >= PATIENCE:
                    tally.require_some()
        self.dropped = tally.share
        if tally.dropped:
            warnings.warn(f"Dropped {tally.share:.1%} of the simulations: {tally.reason}.", stacklevel=2)
        values = take(join([part.values for part in parts]), slice(n))
        return {name: value.contiguous() for name, value in values.items()}
