"""ArviZ's groups for posterior draws of a model, found by running the model on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program import forward
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, values_of
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.results.building import build_result
from pyro_amortize.results.padding import gather_datasets


@dataclass
class Draws:
    """Draws (data sets, draws, *site) for data sets of one shape, and their places in the user's list."""

    positions: Tensor
    data: Datasets
    values: Values


@dataclass(frozen=True)
class Wanted:
    log_likelihood: bool
    posterior_predictive: bool
    prior: bool


@torch.no_grad()
def to_arviz(
    program: Program,
    parts: Sequence[Draws],
    num_chains: int,
    many: bool,
    wanted: Wanted,
    extra: Mapping[str, Mapping[str, np.ndarray]],
    dims: Any,
    coords: Any,
) -> Any:
    by_part = [_drawn_groups(program, part, wanted) | _data_groups(program, part, parts) for part in parts]
    positions = [part.positions for part in parts]
    groups: dict[str, Mapping[str, np.ndarray]] = {}
    for group in by_part[0]:
        arrays = {
            n: v.cpu().numpy() for n, v in gather_datasets([p[group] for p in by_part], positions).items()
        }
        if group not in ("observed_data", "constant_data"):
            chains = 1 if group.startswith("prior") else num_chains
            arrays = {
                n: np.moveaxis(a.reshape(len(a), chains, -1, *a.shape[2:]), 0, 2) for n, a in arrays.items()
            }
            groups[group] = arrays if many else {name: array[:, :, 0] for name, array in arrays.items()}
        else:
            groups[group] = arrays if many else {name: array[0] for name, array in arrays.items()}
    plates = _plates(program, parts)
    if not many:
        _drop_masked(groups, parts[0].data)
    attrs = {"inference_library": "pyro_amortize"}
    return build_result({**groups, **extra}, plates=plates, many=many, dims=dims, coords=coords, attrs=attrs)


def _drawn_groups(program: Program, part: Draws, wanted: Wanted) -> dict[str, Values]:
    data, values, layout = part.data, part.values, part.data.layout
    num_draws = next(iter(values.values())).shape[1]
    groups = {"posterior": dict(values)}
    missing = [name for name in layout.of_kind(*UNKNOWN) if name not in values]
    if missing and (wanted.log_likelihood or wanted.posterior_predictive):
        raise ValueError(f"That needs draws of the local sites {missing}. Run with local_sites=True.")
    if layout.of_kind(Kind.DETERMINISTIC) and not missing:
        groups["posterior"] |= program.evaluation.map(_deterministic, data, values, num_draws)
    if wanted.log_likelihood:
        groups["log_likelihood"] = program.log_likelihood(data, values)
    simulate = partial(forward.simulate, layout=layout)

    def simulated(given: Values, *kinds: Kind) -> list[Values]:
        try:
            outputs = program.map_flat(simulate, data, given, num_draws)
        except NotImplementedError as error:
            obstacle = program.structure.no_simulator or program.structure.no_prior_draws
            raise UnsupportedModelError(f"Predictive draws are impossible, because {obstacle}.") from error
        return [{name: outputs["value", name] for name in layout.of_kind(kind)} for kind in kinds]

    if wanted.posterior_predictive:
        (groups["posterior_predictive"],) = simulated(values, Kind.OBSERVED)
    if wanted.prior:
        if obstacle := program.structure.no_prior_draws:
            raise UnsupportedModelError(f"prior=True is impossible, because {obstacle}.")
        groups["prior_predictive"], *others = simulated({}, Kind.OBSERVED, Kind.DETERMINISTIC, *UNKNOWN)
        groups["prior"] = {name: value for sites in others[::-1] for name, value in sites.items()}
    return groups


def _deterministic(instance: Instance, given: Values) -> Values:
    return values_of(instance.run(given), Kind.DETERMINISTIC)


def _data_groups(program: Program, part: Draws, parts: Sequence[Draws]) -> dict[str, Values]:
    structure, data = program.structure, part.data
    names = [name for name in structure.covariates + structure.gaps if name not in structure.data]
    constant = {
        name if name not in data.layout.sites else f"{name}_argument": data.leaf(name) for name in names
    }
    if any(other.data.layout.key != data.layout.key for other in parts):
        constant |= {
            f"{axis}_size": torch.full((len(data),), n) for axis, n in data.lengths(structure).items()
        }
    observed = {
        name: torch.where(data.masks[name], value, torch.nan) if name in data.masks else value
        for name, value in data.observed.items()
    }
    return {"observed_data": observed, "constant_data": constant}


def _plates(program: Program, parts: Sequence[Draws]) -> dict[str, list[str | None]]:
    plates = {name: site.plates for part in parts for name, site in part.data.layout.sites.items()}
    arrays = parts[0].data.call.arrays
    for axis in program.structure.axes:
        for name, dim in axis.arguments.items():
            if axis.plated and name in arrays and name not in parts[0].data.layout.sites:
                plates.setdefault(name, [None] * arrays[name].dim())[dim] = axis.name
    return plates


def _drop_masked(groups: dict[str, Mapping[str, np.ndarray]], data: Datasets) -> None:
    """Masked points are no observations, and would break `az.loo`: the rest go on one axis of their own."""
    terms = dict(groups.get("log_likelihood", {}))
    for name, mask in data.masks.items():
        if name in terms and not mask.all():
            present = mask[0].reshape(*terms[name].shape[2:], -1)[..., 0].cpu().numpy()
            terms[f"{name}_present"] = terms.pop(name)[:, :, present]
    groups["log_likelihood"] = terms
