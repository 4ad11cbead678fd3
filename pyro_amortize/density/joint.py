"""The log joint density of a program on a batch of data sets."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize.density.graph.nodes import Level
from pyro_amortize.density.native.kernel import NativeKernel
from pyro_amortize.density.per_point import per_point
from pyro_amortize.density.tilt import Tilt, deterministic_values
from pyro_amortize.density.tracing import Compile, Traced, Tracer, backend_of
from pyro_amortize.program import enumeration
from pyro_amortize.program.batching import Batching
from pyro_amortize.program.execution import Instance, Kind, RunHandler, Values, Visits, log_probs, values_of
from pyro_amortize.program.layout import Datasets, Layout, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed, seeded
from pyro_amortize.samplers.integrators import Leapfrog
from pyro_amortize.samplers.interfaces import Geometry
from pyro_amortize.samplers.tensors import nonfinite_to_neg_inf


class JointDensity:
    """log p(z, data) in unconstrained coordinates, as a `LogDensity`.

    At first each call runs the model under vmap. Once there is enough work it is traced, and runs as machine
    code (see `tracing`). A `z` that requires a gradient always takes the first way, so that autograd can
    differentiate the result, also twice.

    Args:
        tilt: A further term of the log density.
        checked: The latent or deterministic sites in which chains must converge. By default all latents must.
        extra: Further inputs that a subclass reads, with one row for each data set.
    """

    def __init__(
        self,
        program: Program,
        data: Datasets,
        compile: Compile = "auto",
        tilt: Tilt | None = None,
        checked: Sequence[str] = (),
        extra: Values | None = None,
    ) -> None:
        self.program, self.compile, self.tilt, self.checked = program, compile, tilt, checked
        self.traced = Traced(Tracer(self._at_point, program, data, extra or {}, compile), data, extra or {})
        self.tracers = [self.traced.tracer]  # with those of the densities that are made from it

    @property
    def data(self) -> Datasets:
        return self.traced.data

    @property
    def dim(self) -> int:
        return self.data.layout.size

    @property
    def is_differentiable(self) -> bool:
        return self.program.is_differentiable

    def __len__(self) -> int:
        return len(self.data)

    def __call__(self, z: Tensor) -> Tensor:
        needs_graph = z.requires_grad and torch.is_grad_enabled()
        if needs_graph or not (outputs := self._traced(z, gradient=False)):
            return self._eager(z).to(z.dtype)
        return outputs[0]

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        if outputs := self._traced(z, gradient=True):
            return outputs[0], outputs[1].contiguous()
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            value = self(z)
            # A flat density has no graph.
            (gradient,) = torch.autograd.grad(value.sum().requires_grad_(), z, materialize_grads=True)
        return value.detach(), gradient

    def select(self, rows: Tensor) -> Self:
        other = copy.copy(self)
        other.traced = self.traced.select(rows)
        return other

    def on(self, data: Datasets, extra: Values) -> Self:
        """The same function of other inputs. The data sets must be among those that it was made for."""
        other = copy.copy(self)
        other.traced = Traced(self.traced.tracer, data, extra)
        return other

    def tilted(self, tilt: Tilt) -> Self:
        """The posteriors times exp(tilt). Their evidence is then the integral of that product."""
        other = type(self)(self.program, self.data, self.compile, tilt, self.checked)
        self.tracers += other.tracers
        other.tracers = self.tracers
        return other

    def dispersed(self, rng: Generator, n: int) -> Tensor:
        return prior_draws(rng, self.program, self.data, n)

    @property
    def geometry(self) -> Geometry:
        return Geometry()

    @torch.no_grad()
    def watched(self, z: Tensor) -> Tensor:
        if not self.checked:
            return z
        values = self.program.constrain(self.data, z)[0]
        if not values.keys() >= set(self.checked):
            values |= self.program.drawing(self.data).map(deterministic_values, self.data, values, z.shape[1])
        return torch.cat([values[name].reshape(*z.shape[:2], -1).to(z) for name in self.checked], 2)

    @torch.no_grad()
    def rounded(self, z: Tensor) -> Tensor:
        latent = self.data.layout.latent
        back = self.program.unconstrain(self.data, self.program.constrain(self.data, z)[0]).to(z.dtype)
        if not any(site.support.is_discrete for site in latent.values()):
            return back
        # An integer is stored whole, and where `z` lies within its cell does not matter.
        before, after = self.data.layout.unpack(z), self.data.layout.unpack(back)
        kept = {name: (before if site.support.is_discrete else after)[name] for name, site in latent.items()}
        return self.data.layout.pack(kept).to(z.dtype)

    @property
    def leapfrog(self) -> Leapfrog | None:
        function = self.traced.function(0, gradient=True)
        return function.leapfrog if function else None

    def inlined(
        self, key: Hashable, function: Callable[..., Sequence[Tensor]], x: Tensor, data: Sequence[Tensor]
    ) -> list[Tensor] | None:
        tracer = self.traced.tracer
        if not (tracer.trace and isinstance(tracer.kernels.get(True), NativeKernel)):
            return None
        graph, inputs = tracer.trace.kernels.gradient_graph, tracer.inputs(self.data, self.traced.extra)
        is_own = [level is Level.DATA for level in tracer.trace.levels.values()]

        def whole(x: Tensor, *given: Tensor) -> Sequence[Tensor]:
            own, shared = iter(given[len(data) :]), iter(given[len(data) + sum(is_own) :])
            values = [next(own)[0] if is_it else next(shared) for is_it in is_own]

            def value_and_grad(z: Tensor) -> tuple[Tensor, Tensor]:
                each = [graph.run(point, *values) for point in z[0]]
                log_p, gradient = map(torch.stack, zip(*each, strict=True))
                return nonfinite_to_neg_inf(log_p[None].to(z.dtype)), gradient[None]

            return function(value_and_grad, x, *given[: len(data)])

        shared = [rows[0] for rows, is_it in zip(inputs, is_own, strict=True) if not is_it]
        return per_point((key, graph), whole, x, [*data, *compress(inputs, is_own)], shared)

    @property
    def backend(self) -> str:
        """What has run the density, and why if it was not machine code."""
        return backend_of(self.tracers)

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        """Announce that about so many calls lie ahead, each at `points` over all data sets."""
        self.traced.expect(calls, points, gradient)

    def cost(self, points: int) -> float:
        for gradient, factor in ((True, 1.0), (False, 2.0)):
            if kernel := self.traced.tracer.kernels.get(gradient):
                return factor * kernel.cost(points)
        evaluation, work = self.program.evaluation, self._work
        runs = 1 if evaluation.batches(self.data) else points if evaluation.method == "loop" else len(self)
        each = 4e-9 * work.elements + (5e-5 if self.tilt and not self.tilt.is_batched else 0)
        return runs * (3e-4 + 3e-5 * work.operations) + points * each

    def _eager(self, z: Tensor) -> Tensor:
        return self._tilted(self.program.log_joint(self.data, z), z)

    def _tilted(self, log_p: Tensor, z: Tensor) -> Tensor:
        """For `z` in the model's own coordinates."""
        if self.tilt is None:
            return log_p
        weight = self.tilt(self.program, self.data, self.program.constrain(self.data, z)[0])
        return (log_p + weight).nan_to_num(-math.inf, -math.inf, -math.inf)

    def _at_point(self, instance: Instance, z: Tensor, extra: Values) -> Tensor:
        """The log density of one data set at one point. Every support is read as the model gives it now."""
        layout = self.data.layout
        given = given_at(layout, z)
        if instance.structure.sums_discrete:
            total, visits = enumeration.sum_out(instance, given, layout.latent, layout.nesting)
            total = torch.stack([total, *(visits[name].log_jacobian.sum() for name in layout.latent)]).sum()
        else:
            total = log_joint_of(visits := instance.run(given, layout.latent))
        return total + self.tilt.of_run(visits).to(total.dtype) if self.tilt else total

    def _traced(self, z: Tensor, gradient: bool) -> list[Tensor] | None:
        outputs = self.traced(z, gradient)
        return outputs and [outputs[0].nan_to_num(-math.inf, -math.inf, -math.inf), *outputs[1:]]

    @cached_property
    def _work(self) -> "_Work":
        z = torch.zeros(1, 1, self.dim, dtype=self.data.layout.dtype, device=self.program.model.device)
        with _Work() as counted:
            self.program.log_joint(self.data[:1], z)
        return counted


def given_at(layout: Layout, z: Tensor) -> Values:
    """One point by site, with values for the imputed sites, which no density reads."""
    imputed = layout.of_kind(Kind.IMPUTED).items()
    placeholders = {name: z.new_zeros(site.shape, dtype=site.dtype) for name, site in imputed}
    return take(layout.unpack(z[None, None]), (0, 0)) | placeholders


def log_joint_of(visits: Visits, *further: Tensor) -> Tensor:
    """The log density of a run whose latents were all given in unconstrained coordinates."""
    jacobians = [visit.log_jacobian for visit in visits.values() if visit.kind is Kind.LATENT]
    return torch.stack([term.sum() for term in (*log_probs(visits).values(), *jacobians, *further)]).sum()


class _Work(TorchFunctionMode):
    """Counts the operations that make tensors, and the elements that they make."""

    operations = elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.operations += 1
            self.elements += result.numel()
        return result


@torch.no_grad()
def prior_draws(rng: Generator, program: Program, data: Datasets, n: int, spread: float = 3.0) -> Tensor:
    """Unconstrained prior draws (B, n, d), or normal ones of sd `spread` if the prior has no draws."""
    layout, device = data.layout, program.model.device

    def task(instance: Instance, given: Values) -> Values:
        run = _LatentsOnly(instance, {})
        run.waiting = set(layout.latent)
        with suppress(_LatentsDrawn):
            instance.run_with(run)
        return values_of(run.visits, Kind.LATENT)

    def drawn(batching: Batching) -> Tensor:
        with seeded(draw_seed(rng)):
            return program.unconstrain(data, program.map_flat(task, data, {}, n, batching))

    if not program.structure.no_prior_draws:
        # Finding the way to batch the prior takes several whole runs, and the density's nearly always serves.
        if program.evaluation.method == "vmap" and not program.structure.no_density and n > 1:
            with suppress(RuntimeError, ValueError):
                z = drawn(replace(program.evaluation, retries=False))
                if (z[:, :1] != z[:, 1:]).any(1).all() and z.isfinite().any(1).all():
                    return z
        with suppress(RuntimeError, ValueError):  # a prior so wide that the model breaks on it
            return drawn(program.prior)
    return spread * torch.randn(len(data), n, layout.size, generator=rng, dtype=layout.dtype, device=device)


class _LatentsDrawn(BaseException):
    """Ends a run. It is no `Exception`, so that the model's own handlers leave it alone."""


class _LatentsOnly(RunHandler):
    """Stops after the last latent, since the likelihood is most of a model's work."""

    waiting: set[str]

    def _pyro_post_sample(self, msg: Any) -> None:
        super()._pyro_post_sample(msg)
        self.waiting.discard(msg["name"])
        if not self.waiting:
            raise _LatentsDrawn
