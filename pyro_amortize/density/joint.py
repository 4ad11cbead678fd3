"""The log joint density of a program on a batch of data sets."""

import copy
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize.base import Centring, Labels
from pyro_amortize.density.graph.kernels import Kernel
from pyro_amortize.density.labels import SiteLabels
from pyro_amortize.density.tracing import Compile, Tracer
from pyro_amortize.program import enumeration
from pyro_amortize.program.execution import Instance, Kind, Values, Visits, log_probs, values_of
from pyro_amortize.program.layout import Datasets, Layout, take
from pyro_amortize.program.program import Program

if TYPE_CHECKING:
    from pyro_amortize.density.reparameterised import PartialCentring

__all__ = ["Compile", "JointDensity", "prior_draws"]


class JointDensity:
    """log p(z, data) in unconstrained coordinates, as a `LogDensity`.

    At first each call runs the model under vmap. Once there is enough work it is traced, and with much more
    it is compiled (see `tracing`). A `z` that requires a gradient always takes the first way, so that
    autograd can differentiate the result, also twice.

    Attributes:
        global_size: In a hierarchy, the number of coordinates that come before the groups'.
        group_size: The coordinates of each group, which given the global ones is independent of the rest.
        extra: Further inputs that a subclass reads, with one row for each data set.
    """

    def __init__(
        self, program: Program, data: Datasets, compile: Compile = "auto", extra: Values | None = None
    ) -> None:
        self.program, self.data, self.compile, self.extra = program, data, compile, extra or {}
        self.global_size, self.group_size = data.layout.global_size, data.layout.local_size
        self._tracer = Tracer(self._at_point, program, data, self.extra, compile)  # shared by all selections
        self._whole = self
        self._prepared: dict[Kernel, tuple[Tensor, ...]] = {}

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
            return outputs[0], outputs[1].to(z.dtype).contiguous()
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            value = self(z)
            # A flat density has no graph.
            (gradient,) = torch.autograd.grad(value.sum().requires_grad_(), z, materialize_grads=True)
        return value.detach(), gradient

    def select(self, rows: Tensor) -> Self:
        return self.on(self.data[rows], take(self.extra, rows))

    def on(self, data: Datasets, extra: Values) -> Self:
        """The same function of other inputs. The data sets must be among those that it was made for."""
        other = copy.copy(self)
        other.data, other.extra, other._prepared = data, extra, {}
        return other

    def dispersed(self, n: int) -> Tensor:
        return prior_draws(self.program, self.data, n)

    @property
    def centring(self) -> Centring | None:
        return self._whole._centring and self._whole._centring.on(self)

    @cached_property
    def _centring(self) -> "PartialCentring | None":
        from pyro_amortize.density.reparameterised import PartialCentring  # its densities are of this class

        return PartialCentring.of(self)

    @property
    def labels(self) -> Labels | None:
        # A subclass has another density than the program's, which the labels are checked against.
        found = self._whole._labels if type(self) is JointDensity else None
        return found and SiteLabels(self.program, self.data, found.axes)

    @cached_property
    def _labels(self) -> SiteLabels | None:
        return SiteLabels.of(self.program, self.data)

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

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        """Announce that about so many calls lie ahead, each at `points` over all data sets."""
        self._kernel(calls, points, gradient, is_ahead=True)

    def cost(self, points: int) -> float:
        for gradient, factor in ((True, 1.0), (False, 2.5)):
            if kernel := self._tracer.kernels.get(gradient):
                return factor * kernel.cost(points, self._tracer.compiles(gradient))
        evaluation, work = self.program.evaluation, self._work
        runs = 1 if evaluation.batches(self.data) else points if evaluation.method == "loop" else len(self)
        return runs * (3e-4 + 3e-5 * work.operations) + 4e-9 * points * work.elements

    def _eager(self, z: Tensor) -> Tensor:
        return self.program.log_joint(self.data, z)

    def _at_point(self, instance: Instance, z: Tensor, extra: Values) -> Tensor:
        """The log density of one data set at one point. Every support is read as the model gives it now."""
        layout = self.data.layout
        given = given_at(layout, z)
        if not instance.structure.sums_discrete:
            return log_joint_of(instance.run(given, layout.latent))
        total, visits = enumeration.sum_out(instance, given, layout.latent, layout.nesting)
        return sum((visits[name].log_jacobian.sum() for name in layout.latent), total)

    def _kernel(self, calls: int, points: int, gradient: bool, is_ahead: bool = False) -> Kernel | None:
        # A run of the model takes about as long in Python as its arithmetic on 100,000 site elements.
        runs = calls * (1 + 1e-5 * points * self.data.elements) * (2 if gradient else 1)
        if kernel := self._tracer.kernel(gradient, runs):
            plain = kernel.cost(points)
            self._tracer.count(gradient, calls * min(plain / 2, plain - kernel.cost(points, True)), is_ahead)
        return kernel

    def _traced(self, z: Tensor, gradient: bool) -> list[Tensor] | None:
        points, trace = z.shape[0] * z.shape[1], self._tracer
        if not points or not (kernel := self._kernel(1, points, gradient)):
            return None
        try:
            if kernel not in self._prepared:
                self._prepared[kernel] = kernel.prepare(len(self), trace.inputs(self.data, self.extra))
            value, *rest = kernel(
                z.to(self.data.layout.dtype), self._prepared[kernel], trace.compiles(gradient)
            )
        except (RuntimeError, IndexError):  # a singular matrix, say: the eager path finds the points at fault
            return None
        return [value.to(z.dtype).nan_to_num(-math.inf, -math.inf, -math.inf), *rest]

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
def prior_draws(program: Program, data: Datasets, n: int, spread: float = 3.0) -> Tensor:
    """Unconstrained prior draws (B, n, d), or normal ones of sd `spread` if the prior has no draws."""
    layout, device = data.layout, program.model.device

    def task(instance: Instance, given: Values) -> Values:
        return values_of(instance.run({}), Kind.LATENT)

    if not program.structure.no_prior_draws:
        try:
            return program.unconstrain(data, program.map_flat(task, data, {}, n, program.prior))
        except (RuntimeError, ValueError):  # a prior so wide that the model breaks on it
            pass
    return spread * torch.randn(len(data), n, layout.size, dtype=layout.dtype, device=device)
