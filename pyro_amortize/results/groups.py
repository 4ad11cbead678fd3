"""ArviZ's groups for posterior draws of a model, found by running the model on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program import forward
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.results.building import build_result
from pyro_amortize.results.labels import private_labels
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.pointwise import log_likelihoods, log_prior
from pyro_amortize.results.replaying import deterministic_values, on_first_draw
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
    if not run.is_whole and (wanted.log_likelihood or wanted.posterior_predictive):
        missing = {name for p in parts for name in p.data.layout.of_kind(*UNKNOWN) if name not in p.values}
        raise ValueError(f"That needs draws of the local sites {sorted(missing)}. Run with local_sites=True.")
    by_part = [
        _drawn_groups(part, wanted, run.sites) | _data_groups(part.program, part.data, is_ragged)
        for part in parts
    ]
    if wanted.log_likelihood:
        for own, part, terms in zip(by_part, parts, log_likelihoods(parts), strict=True):
            own |= {"log_likelihood": terms, "log_prior": log_prior(part)}
    groups: dict[str, Mapping[str, np.ndarray]] = {}
    for group in list(by_part[0]):
        gathered = gather_datasets([own.pop(group) for own in by_part], positions, len(run))
        if group not in ("observed_data", "constant_data"):
            gathered = run.by_chain(gathered, 1 if group.startswith("prior") else None)
        elif not run.many:
            gathered = take(gathered, 0)
        groups[group] = {name: value.cpu().numpy() for name, value in gathered.items()}
    groups["sample_stats"] = {name: value.numpy() for name, value in run.by_chain(run.sample_stats()).items()}
    if run.checks:
        groups["checks"] = run.checks if run.many else {name: row[0] for name, row in run.checks.items()}
        attrs = {**attrs, "verdict": groups["checks"]["verdict"].tolist(), "note": run.note or None}
    if run.many:
        coords = {"dataset": run.coordinate(), **(coords or {})}
    present = {} if run.many else present_points(parts[0].data, groups.get("log_likelihood", {}))
    return build_result(
        groups,
        plates=_plates(parts[0].program, [part.data for part in parts]),
        many=run.many,
        dims=dims,
        coords=coords,
        attrs=attrs,
        present=present,
    )


@torch.no_grad()
def prior_to_arviz(program: Program, num_draws: int) -> Any:
    """The prior's groups and the data's, for the program's example."""
    data = program.example
    drawn = {
        group: {name: x.cpu().numpy() for name, x in own.items()}
        for group, own in _prior_groups(program, data, num_draws).items()
    }
    given = _data_groups(program, data, False)
    groups = drawn | {
        group: {name: x[0].cpu().numpy() for name, x in own.items()} for group, own in given.items()
    }
    return build_result(groups, plates=_plates(program, [data]), many=False, present=present_points(data, {}))


def _drawn_groups(part: Draws, wanted: Wanted, sites: Sequence[str] | None) -> dict[str, Values]:
    program, data, layout, num_draws = part.program, part.data, part.data.layout, part.num_draws
    groups = {"posterior": chosen(part.values, sites) | deterministic_values(part, sites or layout.sites)}
    if wanted.posterior_predictive:
        find_private = partial(private_labels, nesting=layout.nesting)
        redrawn = on_first_draw(find_private, part) if layout.of_kind(Kind.SUMMED) else set()
        given = {name: value for name, value in part.values.items() if name not in redrawn}
        groups["posterior_predictive"] = chosen(
            _simulated(program, data, given, num_draws), layout.of_kind(Kind.OBSERVED)
        )
    return groups | (_prior_groups(program, data, num_draws) if wanted.prior else {})


def _prior_groups(program: Program, data: Datasets, num_draws: int) -> dict[str, Values]:
    if obstacle := program.structure.no_prior_draws:
        raise UnsupportedModelError(f"Prior draws are impossible, because {obstacle}.")
    values, of_kind = _simulated(program, data, {}, num_draws), data.layout.of_kind
    prior = chosen(values, of_kind(*UNKNOWN)) | chosen(values, of_kind(Kind.DETERMINISTIC))
    return {"prior_predictive": chosen(values, of_kind(Kind.OBSERVED)), "prior": prior}


def _simulated(program: Program, data: Datasets, given: Values, num_draws: int) -> Values:
    def task(instance: Instance, given: Values) -> Values:
        outputs = forward.simulate(instance, given, data.layout)
        return {name: value for (what, name), value in outputs.items() if what == "value"}

    try:
        return program.map_flat(task, data, given, num_draws)
    except NotImplementedError as error:
        obstacle = program.structure.no_simulator or program.structure.no_prior_draws
        raise UnsupportedModelError(f"Predictive draws are impossible, because {obstacle}.") from error


def _data_groups(program: Program, data: Datasets, is_ragged: bool) -> dict[str, Values]:
    structure = program.structure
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


def _plates(program: Program, batches: Sequence[Datasets]) -> dict[str, list[str | None]]:
    """The plate, if any, of each dimension of the sites and of the model's arguments."""
    plates = {name: site.plates for data in batches for name, site in data.layout.sites.items()}
    arrays = batches[0].call.arrays
    for axis in program.structure.axes:
        for name, dim in axis.arguments.items():
            if axis.plated and name in arrays and name not in batches[0].layout.sites:
                plates.setdefault(name, [None] * arrays[name].dim())[dim] = axis.name
    return plates


def present_points(data: Datasets, log_likelihood: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each site that has gaps, which points are observed. A multivariate event is one point."""
    present = {}
    for name, mask in take(data.masks, 0).items():
        if not mask.all():
            event_dim = data.layout.sites[name].support.event_dim
            rank = log_likelihood[name].ndim - 2 if name in log_likelihood else mask.dim() - event_dim
            present[name] = mask.reshape(*mask.shape[:rank], -1).any(-1).cpu().numpy()
    return present
