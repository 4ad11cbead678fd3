"""Partly centred coordinates for the latents whose prior has a location or scale that other latents move.

With a weight c for each coordinate, z = loc + scale^(1 - c) (u - c loc). A weight of 1 leaves the model as
written and 0 gives its non-centred form (Gorinova et al. 2020, https://arxiv.org/abs/1906.03028). Within a
multivariate normal, such as a random walk, `loc` and `scale` are those given the earlier coordinates.
`Coordinates` has the step that goes the other way, for effects that were written non-centred.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from pyro_amortize.density.joint import JointDensity, given_at, log_joint_of
from pyro_amortize.density.tracing import Traced, Tracer
from pyro_amortize.program import supports
from pyro_amortize.program.batching import AllRunsFailedError, Outputs
from pyro_amortize.program.checks import trial_points
from pyro_amortize.program.execution import Instance, RunHandler, Values, Visit, Visits
from pyro_amortize.program.layout import Datasets, Layout, take
from pyro_amortize.samplers.interfaces import Coordinates, Geometry

MAX_COLUMNS = 8  # of a table of effects that each have a scale, and so the most values in a site of scales
MAX_SCALES = 64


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


class _Recentring(RunHandler):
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


class Recentrable:
    """The other coordinates of one batch. Their densities share a trace, with the `Coordinates` as inputs.

    Attributes:
        sites: Those whose prior has a location or a scale that other latents move.
    """

    def __init__(self, joint: JointDensity, sites: list[str]) -> None:
        self.joint, self.sites, layout = joint, sites, joint.data.layout
        self._densities: dict[tuple[str, ...], Reparameterised] = {}
        places = take(
            layout.unpack(torch.arange(layout.size, device=joint.program.model.device)[None, None]), (0, 0)
        )
        self.effects, scales = torch.full((layout.size,), -1, device=joint.program.model.device), []
        for name, site in layout.latent.items():
            own = places[name].long()
            if site.support is constraints.real and name not in sites and own.numel() > 2:
                is_table = own.dim() > 1 and own.shape[-1] <= MAX_COLUMNS
                for block in own.unbind(-1) if is_table else [own]:
                    self.effects[block] = self.effects.max() + 1
            elif (
                sum(end is None for end in supports.bounds(site.support)) == 1 and own.numel() <= MAX_COLUMNS
            ):
                scales.append(own.flatten())
        self.scales = torch.cat([self.effects[:0], *scales])[:MAX_SCALES]

    @classmethod
    def of(cls, joint: JointDensity) -> "Recentrable | None":
        program, first = joint.program, joint.data[:1]
        if program.structure.sums_discrete or program.evaluation.method == "plate":
            return None

        def task(instance: Instance, inputs: Values) -> Outputs:
            given = given_at(first.layout, inputs["z"])
            return _priors(instance.run(given, first.layout.latent), given, list(first.layout.latent))

        try:
            with torch.no_grad():
                found = program.evaluation.map(task, first, {"z": trial_points(program, first, 3)[:, 1:]}, 2)
        except AllRunsFailedError:
            return None
        return cls(
            joint, list({name: None for (_, name), value in found.items() if not torch.equal(*value[0])})
        )

    def density(self, data: Datasets, coordinates: Coordinates) -> "Reparameterised":
        extra = {name: part for name, part in coordinates._asdict().items() if part is not None}
        if (key := tuple(extra)) not in self._densities:
            self._densities[key] = Reparameterised(self.joint, self.sites, self.effects, self._examples(key))
        return self._densities[key].on(data, extra)

    @cached_property
    def mapping(self) -> Tracer:
        """Of `_mapped`. Its graph leaves out the likelihood, which a run of the model cannot."""
        joint = self.joint
        return Tracer(self._mapped, joint.program, joint.data, self._examples(["weights"]), joint.compile, 4)

    @torch.no_grad()
    def mapped(self, data: Datasets, v: Tensor, weights: Tensor) -> list[Tensor]:
        """z, and its priors' location and scale, at the partly centred points `v`."""
        if found := Traced(self.mapping, data, {"weights": weights})(v, gradient=False):
            return found

        def task(instance: Instance, inputs: Values) -> Outputs:
            return dict(enumerate(self._mapped(instance, inputs["v"], inputs)))

        inputs = {"v": v, "weights": weights[:, None].expand_as(v)}
        return [
            x.to(v.dtype) for x in self.joint.program.evaluation.map(task, data, inputs, v.shape[1]).values()
        ]

    def _mapped(self, instance: Instance, v: Tensor, extra: Values) -> list[Tensor]:
        layout = self.joint.data.layout
        run = _recentred(instance, layout, self.sites, v, extra["weights"])
        priors = _priors(run.visits, run.z, self.sites)
        parts = [run.z] + [
            {name: priors.get((part, name), torch.full_like(run.z[name], fill)) for name in layout.latent}
            for part, fill in (("loc", 0), ("scale", 1))
        ]
        return [layout.pack(take(part, (None, None)))[0, 0] for part in parts]

    def _examples(self, names: Sequence[str]) -> Values:
        """Inputs with which a trace is made and checked."""
        blank = self.effects.new_zeros(len(self.joint), len(self.effects), dtype=self.joint.data.layout.dtype)
        blocks = blank[:, : int(self.effects.max()) + 1]
        examples = {"weights": blank + 0.3, "precisions": blank + 0.3 * (self.effects >= 0)}
        examples |= {"exponents": blocks + 1, "sources": blocks.long() + self.scales[:1].sum()}
        return {name: examples[name] for name in names}


@dataclass(frozen=True)
class SiteCentring:
    """The `Centring` of a joint density."""

    found: Recentrable
    joint: JointDensity

    @property
    def has_priors(self) -> bool:
        return bool(self.found.sites)

    @property
    def effects(self) -> Tensor:
        return self.found.effects

    @property
    def scales(self) -> Tensor:
        return self.found.scales

    def location_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        _, loc, scale = self.found.mapped(self.joint.data, z, torch.ones_like(z[:, 0]))
        return loc, scale

    def density(self, coordinates: Coordinates) -> "Reparameterised":
        return self.found.density(self.joint.data, coordinates)

    def to_original(self, u: Tensor, coordinates: Coordinates) -> Tensor:
        if coordinates.precisions is not None:
            u = coordinates.squared_factors(u, self.effects).rsqrt_().mul_(u)
        weights = coordinates.weights
        return u if weights is None else self.found.mapped(self.joint.data, u, weights)[0]


class Reparameterised(JointDensity):
    """The posteriors of u, for the fields of `Coordinates` in `extra`. Only chains use it."""

    def __init__(self, joint: JointDensity, sites: list[str], effects: Tensor, extra: Values) -> None:
        self.sites, self.blocks = sites, effects.clamp_min(0)
        super().__init__(joint.program, joint.data, joint.compile, joint.tilt, extra=extra)
        joint.tracers.append(self.traced.tracer)

    @property
    def geometry(self) -> Geometry:
        return Geometry()

    def _eager(self, z: Tensor) -> Tensor:
        def task(instance: Instance, inputs: Values) -> Outputs:
            total, run = self._run(instance, inputs["u"], inputs)
            return {"": total} | ({("z", name): run.z[name] for name in layout.latent} if self.tilt else {})

        layout = self.data.layout
        inputs = {name: x[:, None].expand(*z.shape[:2], -1) for name, x in self.traced.extra.items()}
        try:
            found = self.program.evaluation.map(task, self.data, {"u": z, **inputs}, z.shape[1])
        except AllRunsFailedError:
            return z.sum(-1) * 0 - torch.inf
        total = torch.where(found[""].isfinite(), found[""], -torch.inf)
        return (
            self._tilted(total, layout.pack({name: found["z", name] for name in layout.latent}))
            if self.tilt
            else total
        )

    def _at_point(self, instance: Instance, z: Tensor, extra: Values) -> Tensor:
        total, run = self._run(instance, z, extra)
        return total + self.tilt.of_run(run.visits).to(total.dtype) if self.tilt else total

    def _run(self, instance: Instance, u: Tensor, extra: Values) -> tuple[Tensor, _Recentring]:
        log_jacobians = []
        if "precisions" in extra:
            squares = (2 * extra["exponents"] * u[extra["sources"]]).exp()
            factors = 1 + extra["precisions"] * squares[self.blocks]
            u, log_jacobians = u * factors.rsqrt(), [-0.5 * factors.log()]
        run = _recentred(instance, self.data.layout, self.sites, u, extra.get("weights"))
        return log_joint_of(run.visits, *run.log_jacobians, *log_jacobians), run


def _recentred(
    instance: Instance, layout: Layout, sites: list[str], v: Tensor, weights: Tensor | None
) -> _Recentring:
    by_site = {} if weights is None else take(layout.unpack(weights[None, None]), (0, 0))
    own = {name: by_site[name] for name in sites if by_site}
    run = _Recentring(instance, given_at(layout, v), layout.latent, own)
    instance.run_with(run)
    return run


def _priors(visits: Visits, z: Values, sites: list[str]) -> Outputs:
    """The location and scale of each of these sites that has them."""
    outputs: Outputs = {}
    for name in sites:
        if family := family_of(visits[name].base):
            outputs["loc", name] = family.location(z[name]).expand_as(z[name])
            outputs["scale", name] = family.scale.expand_as(z[name])
    return outputs
