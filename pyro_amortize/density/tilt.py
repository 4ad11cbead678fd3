"""The user's tilt, a function of one draw, evaluated on batches of draws."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program.execution import Instance, Kind, Values, Visits, values_of
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program

TiltFunction = Callable[[dict[str, Tensor]], Any]


class Tilt:
    """A log weight for draws of the latent sites, which may also read the deterministic ones."""

    def __init__(self, function: TiltFunction) -> None:
        self.function = function
        self.is_batched = True
        self._reads_deterministic = False

    def __call__(self, program: Program, data: Datasets, values: Values) -> Tensor:
        """(data sets, draws), for values of shape (data sets, draws, *site)."""
        first = next(iter(values.values()))
        if self._reads_deterministic:
            values = values | program.drawing(data).map(deterministic_values, data, values, first.shape[1])
        try:
            flat = self._evaluate({name: value.flatten(0, 1) for name, value in values.items()})
        except KeyError as error:
            name = error.args[0] if error.args else None
            if name not in data.layout.sites:
                error.add_note(f"The tilt is given the sites {list(values)}.")
                raise
            is_whole = set(values) == set(data.layout.latent) and not data.layout.of_kind(Kind.SUMMED)
            if data.layout.sites[name].kind is not Kind.DETERMINISTIC or not is_whole:
                raise UnsupportedModelError(
                    f"The tilt reads the site '{name}', but here it can read only {list(values)}."
                ) from None
            self._reads_deterministic = True
            return self(program, data, values)
        return flat.to(first.device, data.layout.dtype).view(first.shape[:2])

    def of_run(self, visits: Visits) -> Tensor:
        """For one run of the model, as it is traced."""
        kinds = [Kind.LATENT, *[Kind.DETERMINISTIC] * self._reads_deterministic]
        return self._one(values_of(visits, *kinds))

    def require_usable(
        self, program: Program, data: Datasets, typical: Values, wide: Callable[[], Values]
    ) -> None:
        """Refuse a tilt that is NaN at `typical` draws, or impossible at those and at `wide` ones too."""
        heights = self(program, data, typical)
        if (broken := heights.isnan() | (heights == math.inf)).any():
            raise ValueError(
                f"The tilt is NaN or plus infinity at {broken.float().mean():.1%} of the guide's draws. "
                "It must give a log weight for every draw; minus infinity rules a draw out."
            )
        if not heights.isfinite().any() and not (further := self(program, data, wide())).isfinite().any():
            raise ValueError(
                f"The tilt is minus infinity everywhere that was tried, at "
                f"{heights.numel() + further.numel():,} draws from the guide and far beyond it. "
                "Check the constraint, or write it as a smooth penalty."
            )

    def _evaluate(self, values: Values) -> Tensor:
        if self.is_batched:
            try:
                return vmap(self._one)(values)
            except KeyError:
                raise
            except Exception:  # Python's `if`, `.item()` or NumPy; a true error comes again in the loop
                self.is_batched = False
        values = {name: value.detach() for name, value in values.items()}
        return torch.stack([self._one(take(values, i)) for i in range(len(next(iter(values.values()))))])

    def _one(self, values: Values) -> Tensor:
        result = self.function(dict(values))
        try:
            height = torch.as_tensor(result)
        except (RuntimeError, TypeError, ValueError):
            raise ValueError(f"The tilt must return a scalar, not {type(result).__name__}.") from None
        if height.dim():
            raise ValueError(
                f"The tilt must return a scalar for one draw, not a tensor of shape {tuple(height.shape)}. "
                "Sum its terms."
            )
        if height.dtype == torch.bool:
            raise ValueError(
                "The tilt returned a boolean, but must return a log weight: "
                "torch.where(allowed, 0.0, -math.inf)."
            )
        return height.double()


def deterministic_values(instance: Instance, given: Values) -> Values:
    return values_of(instance.run(given), Kind.DETERMINISTIC)
