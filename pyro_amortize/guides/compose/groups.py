"""Fresh groups, simulated at chosen values of the global sites, and the features of a group's data."""

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn import functional

from pyro_amortize.density.joint import prior_draws
from pyro_amortize.density.priors import log_prior
from pyro_amortize.guides.compose.reading import RESIZING, refuse
from pyro_amortize.nn.tables import Table, describe_variable, extract
from pyro_amortize.program.execution import UNKNOWN, Instance, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Axis
from pyro_amortize.randomness import integers
from pyro_amortize.simulation import variation
from pyro_amortize.simulation.joint import JointDraws, Tally, simulate

GROUPS = 8  # in one simulation for training
MAX_KNOWN = 2000  # rows of a covariate from which its spread is taken


def axis_of(program: Program, plate: str) -> Axis:
    return next(axis for axis in program.structure.axes if axis.name == plate)


def plan_group_tables(program: Program, plate: str) -> list[Table]:
    """The covariates that all groups share, and each group's own covariates and data."""
    structure, axis = program.structure, axis_of(program, plate)
    shared = [
        describe_variable(program, n, False, []) for n in structure.covariates if n not in axis.arguments
    ]
    own = [
        describe_variable(program, n, False, [axis.arguments[n]])
        for n in structure.covariates
        if n in axis.arguments
    ]
    own += [describe_variable(program, name, True, [axis.sites[name]]) for name in structure.observed]
    return [Table("vector", None, shared), Table("groups", plate, own)]


def features(table: Table, data: Datasets) -> Tensor:
    """(data sets, groups, columns): a group's values, after the level and spread of each variable."""
    values, start = extract(table, data).values, 0
    moments = []
    for variable in table.variables:
        part, start = values[..., start : start + variable.columns], start + variable.columns
        if variable.columns > 1 and variable.classes == 1:
            mean = part.mean(-1)
            level = part.logsumexp(-1) if variable.scale in ("count", "log") else part.abs().mean(-1)
            moments += [mean, (part - mean[..., None]).square().mean(-1).sqrt(), level]
    return torch.cat([torch.stack(moments, -1), values], -1) if moments else values


class Groups:
    """Runs the model on `size` groups at a time, whose covariates are drawn from those of one data set."""

    def __init__(self, program: Program, plate: str, source: Datasets, size: int) -> None:
        self.program, self.size, self.axis = program, size, axis_of(program, plate)
        self.tally = Tally()
        structure, device = program.structure, program.model.device
        call = source.call.replace(take(source.leaves, 0))
        self.count = source.lengths(structure)[plate]
        dims = {name: dim for name, dim in self.axis.arguments.items() if name in call.arrays}
        # Data that the example left out were not seen to run over the groups.
        for name, array in call.arrays.items():
            if (
                name not in [*dims, *structure.covariates, *structure.mask_arguments]
                and self.count in array.shape
            ):
                dims[name] = array.shape.index(self.count)
        arrays = {name: call.arrays[name].to(device) for name in dims}
        rows = torch.arange(size, device=device) % self.count
        leaves = {name: array.index_select(dims[name], rows) for name, array in arrays.items()}
        try:
            self.template = program.survey(call.replace(leaves | dict.fromkeys(self.axis.counts, size)))
        except (RuntimeError, IndexError, ValueError) as error:
            refuse(plate, f"the model fails on {size} groups ({error}). {RESIZING}")
        if self.template.lengths(structure)[plate] != size:
            refuse(plate, f"its size does not follow the arguments. {RESIZING}")
        self.pool = {
            name: array.movedim(self.axis.arguments[name], 0)
            for name, array in arrays.items()
            if name in structure.covariates or name in structure.mask_arguments
        }
        self.global_sites = self.template.layout.global_sites

    def global_values(self, theta: Tensor) -> Values:
        """The global sites (1, n, *site) at their unconstrained coordinates (n, d)."""
        values = self._constrain(theta)[0]
        return {name: values[name] for name in self.global_sites}

    def log_prior(self, theta: Tensor) -> Tensor:
        """Of the global sites' unconstrained coordinates (n, d)."""
        values, log_jacobians = self._constrain(theta)
        density = log_prior(self.program, self.template, values, self.global_sites)
        return sum((log_jacobians[name] for name in self.global_sites), density)[0].to(theta.dtype)

    def prior_draws(self, rng: Generator, n: int) -> Tensor:
        return prior_draws(rng, self.program, self.template, n)[0, :, : self.template.layout.global_size]

    def simulate(self, rng: Generator, theta: Tensor, vary: bool = False) -> list[JointDraws]:
        """One simulation at each of `theta (n, d)`, less the invalid ones. `vary` perturbs the covariates."""
        given = take(self.global_values(theta), 0)
        if not self.pool:
            return simulate(rng, self.program, self.template, len(theta), given, self.tally)
        picks = integers(rng, self.count, (len(theta), self.size))
        leaves = {}
        for name, pool in self.pool.items():
            leaf = pool[picks]
            if vary and name not in self.program.structure.mask_arguments:
                known = pool[:: math.ceil(len(pool) / MAX_KNOWN)]
                leaf = variation.vary_columns(
                    rng, known.reshape(len(known), -1), leaf.reshape(*picks.shape, -1)
                ).view_as(leaf)
            leaves[name] = leaf.movedim(1, 1 + self.axis.arguments[name]).contiguous()
        design = replace(self.template[torch.zeros(len(theta), dtype=torch.long)], leaves=leaves)
        return simulate(rng, self.program, design, 1, given, self.tally)

    def log_joints(self, simulated: JointDraws, theta: Tensor, sites: list[str]) -> Tensor:
        """Each group's log density (n, m, groups) at `sites`, with the globals at `theta (n, m, d)`."""
        data, count = simulated.data, theta.shape[1]
        given = {
            name: simulated.values[name][:, None].expand(-1, count, *site.shape)
            for name, site in data.layout.of_kind(*UNKNOWN).items()
        }
        given |= {
            n: v[0].unflatten(0, theta.shape[:2]) for n, v in self.global_values(theta.flatten(0, 1)).items()
        }

        def task(instance: Instance, given: Values) -> Values:
            visits = instance.run(given)
            return {name: visits[name].log_prob() for name in sites}

        terms = self.program.evaluation.map(task, data, given, count)
        by_group = (term.movedim(2 + self.axis.sites[name], 2) for name, term in terms.items())
        return torch.stack([term.reshape(*term.shape[:3], -1).sum(-1) for term in by_group]).sum(0)

    def _constrain(self, theta: Tensor) -> tuple[Values, Values]:
        layout = self.template.layout
        z = functional.pad(theta.to(layout.dtype), (0, layout.size - layout.global_size))
        return self.program.constrain(self.template, z[None])
