"""ArviZ's groups for posterior draws of a model, found by running the model on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program import forward
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, values_of
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.results.building import build_result
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.run import Draws, Run, chosen


@dataclass(frozen=True)
class Wanted:
    """Which optional groups an ArviZ result gets."""

    log_likelihood: bool
    posterior_predictive: bool
    prior: bool


@torch.no_grad()
def to_arviz(run: Run, wanted: Wanted, dims: Any, coords: Any, attrs: Mapping[str, Any]) -> Any:
    """A run in ArviZ's container. The verdict is also in `attrs`, since JSON keeps no group of our own."""
    parts, positions = run.require_draws(), [part.positions for part in run.parts]
    is_ragged = len({part.data.layout.key for part in parts}) > 1
    by_part = [_drawn_groups(part, wanted, run.sites) | _data_groups(part, is_ragged) for part in parts]
    groups: dict[str, Mapping[str, np.ndarray]] = {}
    for group in by_part[0]:
        gathered = gather_datasets([part[group] for part in by_part], positions, len(run))
        if group not in ("observed_data", "constant_data"):
            gathered = run.by_chain(gathered, 1 if group.startswith("prior") else None)
        elif not run.many:
            gathered = take(gathered, 0)
        groups[group] = {name: value.cpu().numpy() for name, value in gathered.items()}
    groups["sample_stats"] = {"diverging": groups["sample_stats"]["diverging"] > 0}  # padding is -1
    if run.checks:
        groups["checks"] = run.checks if run.many else {name: row[0] for name, row in run.checks.items()}
        attrs = {**attrs, "verdict": groups["checks"]["verdict"].tolist()}
    if run.many:
        coords = {"dataset": run.coordinate(), **(coords or {})}
    else:
        _drop_masked(groups, parts[0].data)
    return build_result(groups, plates=_plates(parts), many=run.many, dims=dims, coords=coords, attrs=attrs)


def _drawn_groups(part: Draws, wanted: Wanted, sites: Sequence[str] | None) -> dict[str, Values]:
    program, data, values, layout = part.program, part.data, part.values, part.data.layout
    num_draws = next(iter(values.values())).shape[1]
    diverging = (
        torch.zeros(len(data), num_draws, dtype=torch.bool) if part.diverging is None else part.diverging
    )
    groups = {"posterior": dict(values), "sample_stats": {"diverging": diverging.cpu()}}
    missing = [name for name in layout.of_kind(*UNKNOWN) if name not in values]
    if missing and (wanted.log_likelihood or wanted.posterior_predictive):
        raise ValueError(f"That needs draws of the local sites {missing}. Run with local_sites=True.")
    if layout.of_kind(Kind.DETERMINISTIC) and not missing:
        groups["posterior"] |= program.evaluation.map(_deterministic, data, values, num_draws)
    groups["posterior"] = chosen(groups["posterior"], sites)
    if wanted.log_likelihood:
        groups["log_likelihood"] = program.log_likelihood(data, values)
        # A factor inside a plate is a likelihood written by hand.
        if factors := [name for name, site in layout.of_kind(Kind.FACTOR).items() if site.frames]:
            groups["log_likelihood"] |= program.evaluation.map(
                partial(_terms, factors), data, values, num_draws
            )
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


def _terms(names: Sequence[str], instance: Instance, given: Values) -> Values:
    visits = instance.run(given)
    return {name: visits[name].log_prob() for name in names}


def _data_groups(part: Draws, is_ragged: bool) -> dict[str, Values]:
    structure, data = part.program.structure, part.data
    names = [name for name in structure.covariates + structure.mask_arguments if name not in structure.data]
    constant = {
        name if name not in data.layout.sites else f"{name}_argument": data.leaf(name) for name in names
    }
    if is_ragged:
        constant |= {
            f"{axis}_size": torch.full((len(data),), n) for axis, n in data.lengths(structure).items()
        }
    observed = {
        name: torch.where(data.masks[name], value, torch.nan) if name in data.masks else value
        for name, value in data.observed.items()
    }
    return {"observed_data": observed, "constant_data": constant}


def _plates(parts: Sequence[Draws]) -> dict[str, list[str | None]]:
    """The plate, if any, of each dimension of the sites and of the model's arguments."""
    plates = {name: site.plates for part in parts for name, site in part.data.layout.sites.items()}
    arrays = parts[0].data.call.arrays
    for axis in parts[0].program.structure.axes:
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
