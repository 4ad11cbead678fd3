"""Partly centred coordinates for the latents whose prior has a location or scale that other latents move.

With a weight c for each coordinate, z = loc + scale^(1 - c) (u - c loc). A weight of 1 leaves the model as
written and 0 gives its non-centred form (Gorinova et al. 2020, https://arxiv.org/abs/1906.03028). Within a
multivariate normal, such as a random walk, `loc` and `scale` are those given the earlier coordinates.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from pyro_amortize.density.joint import JointDensity, given_at, log_joint_of
from pyro_amortize.program.batching import AllRunsFailedError, Outputs
from pyro_amortize.program.checks import trial_points
from pyro_amortize.program.execution import Instance, Run, Values, Visit
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program


class Family(Protocol):
    """A site's prior in unconstrained coordinates. Its `loc` and `scale` broadcast to the site's shape."""

    def location(self, z: Tensor) -> Tensor: ...

    @property
    def scale(self) -> Tensor: ...

    def centred(self, u: Tensor, c: Tensor) -> Tensor:
        """The z that belongs to u."""


@dataclass
class Elementwise:
    """Independent coordinates, each with a location and a scale."""

    loc: Tensor
    scale: Tensor

    def location(self, z: Tensor) -> Tensor:
        return self.loc

    def centred(self, u: Tensor, c: Tensor) -> Tensor:
        return self.loc + _power(self.scale, 1 - c) * (u - c * self.loc)


@dataclass
class Correlated:
    """z = loc + L e. Then u = (diag(scale^c) + diag(c) (L - diag(scale))) e + c loc, with scale = diag(L)."""

    loc: Tensor
    factor: Tensor

    @property
    def scale(self) -> Tensor:
        return self.factor.diagonal(dim1=-2, dim2=-1)

    def location(self, z: Tensor) -> Tensor:
        return z - self.scale * _solve(self.factor, z - self.loc)

    def centred(self, u: Tensor, c: Tensor) -> Tensor:
        matrix = c[..., None] * self.factor.tril(-1) + _power(self.scale, c).diag_embed()
        return self.loc + (self.factor * _solve(matrix, u - c * self.loc)[..., None, :]).sum(-1)


def _power(scale: Tensor, exponent: Tensor) -> Tensor:
    return (exponent * scale.log()).exp()


def _solve(lower: Tensor, vector: Tensor) -> Tensor:
    """Forward substitution. For a few coordinates it is much faster by hand than in a batch of solves."""
    if vector.shape[-1] > 4:
        return torch.linalg.solve_triangular(lower, vector[..., None], upper=False)[..., 0]
    solved: list[Tensor] = []
    for i, rest in enumerate(vector.unbind(-1)):
        solved.append((rest - sum(lower[..., i, j] * x for j, x in enumerate(solved))) / lower[..., i, i])
    return torch.stack(solved, -1)


def family_of(prior: Any) -> Family | None:
    """A wrong answer would cost only speed: any location and scale give exact coordinates."""
    if isinstance(prior, td.Normal | td.LogNormal | td.StudentT | td.Cauchy | td.Laplace | dist.Logistic):
        return Elementwise(prior.loc, prior.scale)
    if isinstance(prior, td.HalfNormal | td.HalfCauchy):  # a scale shifts the logarithm
        return Elementwise(prior.scale.log(), torch.ones_like(prior.scale))
    if isinstance(prior, td.Exponential):
        return Elementwise(-prior.rate.log(), torch.ones_like(prior.rate))
    if isinstance(prior, td.MultivariateNormal):
        return Correlated(prior.loc, prior.scale_tril)
    return None


class _Recentring(Run):
    """Turns u into z site by site, since each site's prior follows from the sites before it."""

    def __init__(self, instance: Instance, given: Values, free: Any, weights: Values) -> None:
        self.z, self.weights = dict(given), weights
        super().__init__(instance, self.z, free)
        self.log_jacobians: list[Tensor] = []

    def choose(self, name: str, visit: Visit, msg: Any) -> Tensor | None:
        if name in self.weights and (family := family_of(visit.base)):
            u, c = self.z[name], self.weights[name]
            self.z[name] = family.centred(u, c).to(u.dtype)
            self.log_jacobians.append(((1 - c) * family.scale.log()).sum())
        return super().choose(name, visit, msg)


@dataclass
class PartialCentring:
    """The `Centring` of a joint density. Its densities share one trace, with the weights as an input."""

    template: "Reparameterised"
    data: Datasets

    @classmethod
    def of(cls, joint: JointDensity) -> "PartialCentring | None":
        """For the sites whose location or scale differs between two points, if there are any."""
        program, data = joint.program, joint.data
        if program.structure.sums_discrete or program.evaluation.method == "plate":
            return None
        first = data[:1]
        try:
            found = _priors(program, first, list(data.layout.latent), trial_points(program, first, 3)[:, 1:])
        except AllRunsFailedError:
            return None
        sites = list({name: None for (_, name), value in found.items() if not torch.equal(*value[0])})
        return cls(Reparameterised(joint, sites), data) if sites else None

    def on(self, joint: JointDensity) -> "PartialCentring":
        return replace(self, data=joint.data)

    def location_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.template.on(self.data, {}).location_scale(z)

    def density(self, weights: Tensor) -> "Reparameterised":
        return self.template.on(
            self.data, {"weights": weights.detach().to(self.data.layout.dtype, copy=True)}
        )

    def to_original(self, u: Tensor, weights: Tensor) -> Tensor:
        return self.density(weights).to_original(u)


@torch.no_grad()
def _priors(program: Program, data: Datasets, sites: list[str], z: Tensor) -> Outputs:
    """The location and scale of each of these sites that has them."""

    def task(instance: Instance, inputs: Values) -> Outputs:
        given = given_at(data.layout, inputs["z"])
        visits, outputs = instance.run(given, data.layout.latent), {}
        for name in sites:
            if family := family_of(visits[name].base):
                outputs["loc", name] = family.location(given[name]).expand_as(given[name])
                outputs["scale", name] = family.scale.expand_as(given[name])
        return outputs

    return program.evaluation.map(task, data, {"z": z}, z.shape[1])


class Reparameterised(JointDensity):
    """The posteriors of u, for the weights (B, d) in `extra`."""

    def __init__(self, joint: JointDensity, sites: list[str]) -> None:
        self.sites, layout = sites, joint.data.layout
        weights = torch.full(
            (len(joint), layout.size), 0.3, dtype=layout.dtype, device=joint.program.model.device
        )
        super().__init__(joint.program, joint.data, joint.compile, {"weights": weights})

    @property
    def centring(self) -> None:
        return None

    @torch.no_grad()
    def to_original(self, u: Tensor) -> Tensor:
        def task(instance: Instance, inputs: Values) -> Outputs:
            return self._run(instance, inputs["u"], inputs).z

        return self.data.layout.pack(self._map(task, u)).to(u.dtype)

    def dispersed(self, n: int) -> Tensor:
        return self._from_original(super().dispersed(n))

    def rounded(self, z: Tensor) -> Tensor:
        return self._from_original(super().rounded(self.to_original(z)))

    def location_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        found, layout = _priors(self.program, self.data, self.sites, z), self.data.layout

        def packed(part: str, fill: float) -> Tensor:
            rest = layout.unpack(torch.full_like(z, fill))
            return layout.pack({name: found.get((part, name), value) for name, value in rest.items()})

        return packed("loc", 0), packed("scale", 1)

    def _from_original(self, z: Tensor) -> Tensor:
        loc, scale = self.location_scale(z)
        c = self.extra["weights"][:, None]
        return (z - loc) * _power(scale, c - 1) + c * loc

    def _eager(self, z: Tensor) -> Tensor:
        try:
            total = self._map(lambda instance, x: {"": self._at_point(instance, x["u"], x)}, z)[""]
        except AllRunsFailedError:
            total = z.sum(-1) * torch.nan
        return torch.where(total.isfinite(), total, -torch.inf)

    def _at_point(self, instance: Instance, z: Tensor, extra: Values) -> Tensor:
        run = self._run(instance, z, extra)
        return log_joint_of(run.visits, *run.log_jacobians)

    def _run(self, instance: Instance, u: Tensor, extra: Values) -> _Recentring:
        layout = self.data.layout
        weights = take(layout.unpack(extra["weights"][None, None]), (0, 0))
        run = _Recentring(
            instance, given_at(layout, u), layout.latent, {name: weights[name] for name in self.sites}
        )
        instance.run_with(run)
        return run

    def _map(self, task: Any, u: Tensor) -> Outputs:
        inputs = {"u": u, "weights": self.extra["weights"][:, None].expand_as(u)}
        return self.program.evaluation.map(task, self.data, inputs, u.shape[1])
