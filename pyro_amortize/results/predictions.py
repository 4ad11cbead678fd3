"""The model at new inputs, for every posterior draw."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments, Copier
from pyro_amortize.errors import DataError, UnsupportedModelError, describe
from pyro_amortize.program.calls import Call
from pyro_amortize.program.checks import check_arguments
from pyro_amortize.program.execution import Instance, Kind, Values, Visits
from pyro_amortize.program.layout import Datasets, Layout, take
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.results.building import build_result
from pyro_amortize.results.containers import read_group
from pyro_amortize.results.extending import Extending, Members
from pyro_amortize.results.forecasting import forecast, missing_values, without_gaps
from pyro_amortize.results.labels import private_labels
from pyro_amortize.results.replaying import PIECE_ELEMENTS, on_first_draw
from pyro_amortize.results.run import Draws, Run

MAX_BYTES_IN_MEMORY = 2**29  # of one site's predictions. Larger ones lie in a temporary file.


@torch.no_grad()
def predict(run: Run, arguments: Arguments) -> Any:
    """An `xarray.Dataset` of the observed, the deterministic and any new sites."""
    parts = run.require_draws()
    if not run.is_whole:
        raise ValueError("Predictions need draws of the local sites. Run with local_sites=True.")
    arrays: dict[str, _Array] = {}
    has_blanks = len(run) > sum(len(part.data) for part in parts)
    for part in parts:
        new = NewInputs(part, arguments)
        for rows, draws, outputs in new.pieces():
            for name, value in outputs.items():
                if name not in arrays:
                    arrays[name] = _Array(
                        (part.num_draws, len(run), *value.shape[2:]), value.dtype, has_blanks
                    )
                arrays[name].write(draws, part.positions[rows].numpy(), value)
    whole = {name: array.read(run.num_chains, run.many) for name, array in arrays.items()}
    plates, coords = new.labels()
    coords |= {"dataset": run.coordinate()} if run.many else {}
    return read_group(
        build_result({"predictions": whole}, plates=plates, many=run.many, coords=coords), "predictions"
    )


class NewInputs:
    """One batch of draws, and the call to predict at. A first plain run shows that the two fit together."""

    def __init__(self, part: Draws, arguments: Arguments) -> None:
        self.part, program, layout = part, part.program, part.data.layout
        structure, call = program.structure, program.bind(Copier()(arguments))
        _require_usable(part, call)
        self.members = Members.of(structure, part.data, call)
        find_private = partial(private_labels, nesting=layout.nesting)
        noise = {
            *layout.of_kind(Kind.IMPUTED),
            *(on_first_draw(find_private, part) if layout.of_kind(Kind.SUMMED) else ()),
        }
        self.values = {name: value for name, value in part.values.items() if name not in noise}
        self.data = self._first_run(call)
        known = {*layout.sites} - {*layout.of_kind(Kind.OBSERVED, Kind.DETERMINISTIC)}
        self.names = [
            n for n, s in self.data.layout.sites.items() if n not in known and s.kind is not Kind.FACTOR
        ]
        if not self.names:
            raise UnsupportedModelError("The model has no observed or deterministic site to predict.")

    def pieces(self) -> Iterator[tuple[slice, slice, Values]]:
        """Outputs (data sets, draws, *site) for a few rows and draws at a time."""
        program, count, num_draws = self.part.program, len(self.part.data), self.part.num_draws
        runs = max(PIECE_ELEMENTS // self.data.elements, 1)
        batching = program.simulation
        batching = replace(batching, method="loop") if batching.method == "plate" or runs < 4 else batching
        for row in range(0, count, row_step := max(runs // num_draws, 1)):
            for draw in range(0, num_draws, runs):
                place = slice(row, row + row_step), slice(draw, min(draw + runs, num_draws))
                size = len(range(count)[place[0]]), place[1].stop - draw
                given = {name: value[place].flatten(0, 1)[None] for name, value in self.values.items()}
                outputs = batching.map(self._predicted, self.data, given, math.prod(size))
                yield *place, {name: value[0].unflatten(0, size) for name, value in outputs.items()}

    def labels(self) -> tuple[dict[str, list[str | None]], dict[str, Any]]:
        """Each site's plates, and the labels that a pandas argument has for one.

        A deterministic site outside the plates takes the name of the one plate that has its length.
        """
        sites = self.data.layout.sites
        lengths = {
            plate: site.shape[dim]
            for site in sites.values()
            for dim, plate in enumerate(site.plates)
            if plate
        }

        def named(length: int) -> str | None:
            found = [plate for plate, own in lengths.items() if own == length]
            return found[0] if len(found) == 1 else None

        plates = {
            name: [
                plate or (named(length) if sites[name].kind is Kind.DETERMINISTIC else None)
                for plate, length in zip(sites[name].plates, sites[name].shape, strict=True)
            ]
            for name in self.names
        }
        indices = [own[0] for own in self.data.call.labels.values() if not isinstance(own[0], pd.MultiIndex)]
        return plates, {plate: index for index in indices[::-1] if (plate := named(len(index)))}

    def _first_run(self, call: Call) -> Datasets:
        program = self.part.program
        instance = without_gaps(Instance(program.model, program.structure, call))
        try:
            with program.model.isolated():
                handler = Extending(instance, take(self.values, (0, 0)), self.members)
                visits = instance.run_with(handler)
                for name in handler.enlarged:
                    _require_alike(name, visits, self.members.indexed[name][0])
        except NotImplementedError as error:
            cause = program.structure.no_simulator or program.structure.no_prior_draws or describe(error)
            raise UnsupportedModelError(f"Predictions are impossible, because {cause}.") from error
        except (RuntimeError, IndexError, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"The new inputs do not fit the model, which raised {describe(error)}."
            ) from error
        self.gaps = missing_values(instance, visits)
        return Datasets(call, Layout(visits, call, program.structure), 1)

    def _predicted(self, instance: Instance, given: Values) -> Values:
        if instance.structure.autoregressive_args:
            visits = forecast(instance, partial(Extending, members=self.members), given, self.gaps)
        else:
            visits = instance.run_with(Extending(instance, given, self.members))
        return {name: visits[name].value for name in self.names}


def _require_usable(part: Draws, call: Call) -> None:
    structure = part.program.structure
    if any(
        isinstance(v.base, Simulated) and not v.base.can_simulate for v in part.program.probe.visits.values()
    ):
        raise UnsupportedModelError(f"Predictions are impossible, because {structure.no_simulator}.")
    # Indices may go beyond the fitted groups, and data may be left out or be placeholders.
    loose = replace(
        structure,
        axes=[replace(axis, labels={}) for axis in structure.axes],
        mask_arguments=[name for name in structure.mask_arguments if name not in structure.data],
    )
    if problems := check_arguments(loose, call, {}):
        raise DataError(f"The new inputs do not fit the model. {problems[0]}")
    for name in structure.covariates:
        if (
            name not in structure.data
            and not call.leaf(name).isfinite().all()
            and part.data.leaf(name).isfinite().all()
        ):
            raise DataError(f"The argument '{name}' holds NaN or inf. Drop those rows, or fill them in.")


def _require_alike(name: str, visits: Visits, dim: int) -> None:
    """A member beyond a plate's fixed size has a prior only if all in the plate have the same."""
    base, value = visits[name].base, visits[name].value
    terms = base.log_prob(value.narrow(dim, 0, 1).expand(base.batch_shape + base.event_shape))
    if dim >= terms.dim() or not torch.allclose(terms, terms.narrow(dim, 0, 1).expand_as(terms)):
        raise DataError(
            f"The new inputs index more members of '{name}' than the model makes, and its members differ in "
            "their priors. Let the size of its plate follow the arguments."
        )


class _Array:
    """One site's predictions, (draws, data sets, *site). Those of a skipped data set are NaN."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, has_blanks: bool) -> None:
        kind = torch.empty(0, dtype=dtype).numpy().dtype
        self.shape, self.dtype = shape, np.result_type(kind, np.float32) if has_blanks else kind
        self.file = self.values = None
        if math.prod(shape) * self.dtype.itemsize > MAX_BYTES_IN_MEMORY:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115  It lasts as long as a map of it.
            self.file.truncate(math.prod(shape) * self.dtype.itemsize)
        else:
            self.values = np.empty(shape, self.dtype)
        for draw in range(shape[0]) if has_blanks else ():
            self._opened()[draw] = np.nan

    def write(self, draws: slice, positions: np.ndarray, values: Tensor) -> None:
        if values.shape[2:] != self.shape[2:]:
            raise DataError(
                "The new inputs give a site another shape in each data set. Predict for one at a time."
            )
        self._opened()[draws, positions] = values.transpose(0, 1).numpy(force=True)

    def read(self, num_chains: int, many: bool) -> np.ndarray:
        values = self._opened().reshape(num_chains, -1, *self.shape[1:])
        if self.file:
            self.file.close()
        return values if many else values[:, :, 0]

    def _opened(self) -> np.ndarray:
        """A map is made anew each time, so that what was written leaves the memory."""
        return np.memmap(self.file, self.dtype, "r+", shape=self.shape) if self.file else self.values  # type: ignore[return-value]
