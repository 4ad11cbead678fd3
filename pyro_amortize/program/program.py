"""A model read into a form that can be evaluated and simulated in batches."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pyro_amortize import internals
from pyro_amortize.arguments import Arguments, Copier
from pyro_amortize.errors import UnsupportedModelError, unless_invalid
from pyro_amortize.program import enumeration, forward, supports, verification
from pyro_amortize.program.analysis import analyse
from pyro_amortize.program.batching import AllRunsFailedError, Batching, Outputs
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, log_probs, values_of
from pyro_amortize.program.gaps import find_gaps
from pyro_amortize.program.guards import Guards, find_guards
from pyro_amortize.program.layout import Datasets, Layout, Survey, take
from pyro_amortize.program.model import Model
from pyro_amortize.program.probing import scout
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import seeded


class Program:
    """The model, its structure, and its batched density.

    Latents are passed either as values by site, of shape (data sets, draws, *site), or as unconstrained
    vectors `z`, of shape (data sets, draws, size). A given `structure` is trusted and not searched for.
    A model whose sites hold over `max_elements` values is refused at once. `incomplete` has the `gapped` and
    `ragged` of another model's structure, whose data this one is to read in the same way.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        example: Arguments | Call,
        observed: Sequence[str] = (),
        structure: Structure | None = None,
        device: torch.device | None = None,
        for_inference: bool = True,
        max_elements: float = math.inf,
        incomplete: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = Model(model, device or torch.device("cpu"))
        self.structure = known = structure or Structure(declared=list(observed))
        # A copy, since the experiments must tell arguments apart by their memory and may write into them.
        call = example if isinstance(example, Call) else self.bind(example)
        call = Call(self.model.signature, Copier()(call.values), call.named)
        self.model.writes_arguments = False
        if structure is None:
            known = find_gaps(self.model, call, replace(known, **(incomplete or {})))
        call = scout(self.model, known, call, structure is None, max_elements)
        with seeded(0), torch.no_grad(), self.model.isolated():
            self.probe = probe = analyse(self.model, call, known, structure is not None, for_inference)
            self.structure = probe.structure
            layout = Layout(probe.visits, call, self.structure)
        self.has_data = all(probe.visits[name].argument is not None for name in probe.observed)
        masks = {
            name: probe.visits[name].spread_mask() for name in self.structure.masked if name in probe.visits
        }
        self.example = Datasets(call, layout, 1, {}, take(probe.observed, None), take(masks, None))

    def restructured(self, **fields: Any) -> "Program":
        """The same model on the same example, with these fields of its structure set."""
        structure, model = replace(self.structure, **fields), self.model
        return Program(model.function, self.example.call, structure=structure, device=model.device)

    def bind(self, arguments: Arguments) -> Call:
        """The arguments by name, with their tensors on the model's device, and no minibatches.

        If Pyro's store has lost the model's parameters, this call gives them their initial values.
        """
        named = {*self.structure.inputs, *self.structure.data}
        call, device = Call.bind(self.model.signature, arguments, named), self.model.device
        away = {
            name: a.to(device)
            for name, a in call.arrays.items()
            if a.device != device and name not in call.foreign
        }
        call = call.replace(away) if away else call
        is_new = self.model.lacks_params
        return (
            scout(self.model, self.structure, call, is_new) if is_new or self.model.takes_minibatch else call
        )

    def survey(self, call: Call) -> Datasets:
        """One plain run, which gives the call's layout and data."""
        instance = Instance(self.model, self.structure, call)
        with seeded(0), torch.no_grad(), self.model.isolated():
            try:  # at values that the model is known to take
                visits = instance.run(
                    {n: v for n, v in self.probe.points[0].items() if n in self._fixed_sites}
                )
                fits = all(visit.fills_its_site for visit in visits.values())
            except (NotImplementedError, RuntimeError):
                fits = False
            visits = visits if fits else instance.run_with(Survey(instance))
        layout = Layout(visits, call, self.structure)
        given = {
            name: v.value for name, v in visits.items() if v.kind is Kind.OBSERVED and v.argument is not None
        }
        masks = {
            name: visits[name].spread_mask()
            for name in self.structure.masked
            if name in given and layout.sites[name].masked
        }
        return Datasets(call, layout, 1, {}, take(given, None), take(masks, None))

    @cached_property
    def _fixed_sites(self) -> set[str]:
        on_axes = {name for axis in self.structure.axes for name in axis.sites}
        return {name for name in self.structure.latent if name not in on_axes}

    @cached_property
    def evaluation(self) -> Batching:
        """How the model is batched when its latents are given."""

        def task(instance: Instance, given: Values) -> Outputs:
            if self.structure.no_density:
                return values_of(instance.run(given), Kind.OBSERVED, Kind.DETERMINISTIC)
            return self.terms(instance, given, (), self.example.layout)

        agrees = partial(verification.evaluation_agrees, task, self.probe)
        with seeded(0), torch.no_grad(), self.model.isolated():
            return verification.with_scalars(self._fastest(agrees, may_stand_in=True), self.example, agrees)

    @cached_property
    def simulation(self) -> Batching:
        """How the model is batched when it draws."""
        if self.structure.no_simulator:
            return self.prior
        task = partial(forward.simulate, layout=self.example.layout, num_steps=forward.TEST_STEPS)
        batching = self._fastest(partial(verification.simulation_agrees, task, self.probe))
        simulators = [v.base for v in self.probe.visits.values() if isinstance(v.base, Simulated)]
        return replace(batching, has_python_loop=not all(site.batched for site in simulators))

    @cached_property
    def prior(self) -> Batching:
        """How the model is batched when it draws latents, and keeps its data."""
        if self.structure.no_density and not self.structure.no_simulator:
            return self.simulation  # nothing to replay, so only a whole simulation shows shared noise
        return self._fastest(partial(verification.simulation_agrees, _draw_latents, self.probe))

    def _fastest(self, agrees: Callable[[Batching, Datasets], bool], may_stand_in: bool = False) -> Batching:
        """With no density, nothing would show that a simulation had computed with a stand-in's memory."""
        structure = self.structure
        plate = not (structure.no_density or structure.sums_discrete or structure.autoregressive_args)
        self.model.guards = self._guards
        with seeded(0), torch.no_grad(), self.model.isolated():
            return verification.fastest(
                Batching(self.model, structure, "loop"),
                self.example,
                agrees,
                plate,
                may_stand_in or not structure.no_density,
            )

    @cached_property
    def _guards(self) -> Guards:
        with torch.no_grad(), self.model.isolated(), unless_invalid():
            return find_guards(partial(self.probe.respond, self.probe.points[0]))
        return {}

    @cached_property
    def passes_validation(self) -> bool:
        """Whether Pyro's validation can be used. It ignores masks, and NUTS runs models that fail it."""
        visits = self.probe.visits.values()
        if self.structure.no_density or any(isinstance(visit.mask, Tensor) for visit in visits):
            return False
        with torch.no_grad(), self.model.isolated(), internals.validation(True):
            return any(self.probe.attempt(point) for point in self.probe.points)

    @cached_property
    def is_differentiable(self) -> bool:
        """Whether autograd gives the log joint's slope: `.item()` and NumPy cut it without a sound."""
        layout = self.example.layout
        if self.structure.no_density or any(site.support.is_discrete for site in layout.latent.values()):
            return False
        if self.evaluation.method != "loop" and not self.evaluation.writable:
            return True
        with seeded(0), torch.enable_grad():
            z = self.unconstrain(self.example, take(self.probe.points[0], (None, None))).requires_grad_()
            step = 1e-2 * torch.randn_like(z)
            try:
                (gradient,) = torch.autograd.grad(self.log_joint(self.example, z).sum(), z)
            except RuntimeError:
                return False
            rise = (self.log_joint(self.example, z + step) - self.log_joint(self.example, z - step)).sum() / 2
        return bool(torch.isclose((gradient * step).sum(), rise.detach().to(z.dtype), rtol=0.02, atol=1e-4))

    def terms(
        self, instance: Instance, given: Values, unconstrained: Collection[str], layout: Layout
    ) -> Outputs:
        """Those of one run's log joint by site, and the log-Jacobians by ("jacobian", site)."""
        if self.structure.sums_discrete:
            total, visits = enumeration.sum_out(instance, given, unconstrained, layout.nesting)
            terms: Outputs = {"": total}
        else:
            visits = instance.run(given, unconstrained)
            terms = dict(log_probs(visits))
        return terms | {("jacobian", name): visits[name].log_jacobian for name in unconstrained}

    def constrain_static(self, data: Datasets, z: Tensor) -> tuple[Values, Values]:
        """As `constrain`, with no run of the model: a site whose support is dynamic stays unconstrained."""
        given, log_jacobians = data.layout.unpack(z), {}
        for name, site in data.layout.latent.items():
            if name not in self.structure.dynamic_support:
                value, terms = supports.constrain(site.support, given[name])
                given[name], log_jacobians[name] = value.to(site.dtype), sum_by_draw(terms)
        return given, log_jacobians

    def log_joint(self, data: Datasets, z: Tensor) -> Tensor:
        """log p(z, data) in unconstrained coordinates, with minus infinity wherever the model fails."""
        total = self.raw_log_joint(data, z)
        return torch.where(total.isfinite(), total, -math.inf)

    def raw_log_joint(self, data: Datasets, z: Tensor) -> Tensor:
        """The same, but NaN where it takes a plain run to tell a rejection from a failure."""
        given, log_jacobians = self.constrain_static(data, z)
        given |= _placeholders(data, z)
        task = partial(self.terms, unconstrained=self.structure.dynamic_support, layout=data.layout)
        try:
            total = self.evaluation.map(task, data, given, z.shape[1], _total)[""]
        except AllRunsFailedError:
            total = z.sum(-1) * math.nan
        return sum(log_jacobians.values(), total)

    def constrain(self, data: Datasets, z: Tensor) -> tuple[Values, Values]:
        """The values of the latent sites, and each one's log-Jacobian."""
        given, log_jacobians = self.constrain_static(data, z)
        if dynamic := self.structure.dynamic_support:

            def task(instance: Instance, given: Values) -> Outputs:
                visits = instance.run(given, dynamic)
                return {n: visits[n].value for n in dynamic} | {
                    ("", n): visits[n].log_jacobian for n in dynamic
                }

            outputs = self.drawing(data).map(task, data, given, z.shape[1])
            given |= {name: outputs[name] for name in dynamic}
            log_jacobians |= {name: sum_by_draw(outputs["", name]) for name in dynamic}
        return given, log_jacobians

    def unconstrain(self, data: Datasets, values: Values) -> Tensor:
        layout, dynamic = data.layout, self.structure.dynamic_support
        fixed = {name: site for name, site in layout.latent.items() if name not in dynamic}
        unconstrained = {
            name: supports.unconstrain(site.support, values[name], layout.dtype)
            for name, site in fixed.items()
        }
        if dynamic:

            def task(instance: Instance, given: Values) -> Outputs:
                visits = instance.run(given)
                return {
                    n: supports.unconstrain(visits[n].support, visits[n].value, layout.dtype) for n in dynamic
                }

            unconstrained |= self.drawing(data).map(task, data, values, values[dynamic[0]].shape[1])
        return layout.pack(unconstrained)

    def drawing(self, data: Datasets) -> Batching:
        """How to batch a run that has the latents given, but draws any summed or imputed sites."""
        return self.prior if data.layout.of_kind(Kind.SUMMED, Kind.IMPUTED) else self.evaluation

    def complete(self, data: Datasets, z: Tensor) -> Values:
        """Every unknown site: those that `z` leaves out are drawn exactly, given it and the data."""
        values, layout = self.constrain(data, z)[0], data.layout
        if layout.of_kind(Kind.SUMMED):
            task = partial(enumeration.draw_summed, nesting=layout.nesting)
            drawn = self.evaluation.map(task, data, values | _placeholders(data, z), z.shape[1])
            # Pyro drops the dimension of a plate of size 1.
            values |= {name: v.reshape(*z.shape[:2], *layout.sites[name].shape) for name, v in drawn.items()}
        if layout.of_kind(Kind.IMPUTED):
            values |= self.map_flat(
                lambda i, given: values_of(i.run(given), Kind.IMPUTED), data, values, z.shape[1], self.prior
            )
        return {name: values[name] for name in layout.of_kind(*UNKNOWN)}

    def map_flat(
        self,
        task: Callable[[Instance, Values], Outputs],
        data: Datasets,
        values: Values,
        num_draws: int,
        batching: Batching | None = None,
    ) -> Outputs:
        """Run a task that draws, by default a simulation, on each given draw, with one level of vmap."""
        batching = batching or self.simulation
        if len(data) == 1 or not batching.batches(data):
            return batching.map(task, data, values, num_draws)
        rows = data[torch.arange(len(data), device=self.model.device).repeat_interleave(num_draws)]
        outputs = batching.map(task, rows, {k: v.flatten(0, 1)[:, None] for k, v in values.items()}, 1)
        return {key: value[:, 0].unflatten(0, (len(data), num_draws)) for key, value in outputs.items()}

    def adopt(self, data: Datasets, source: "Program") -> Datasets:
        """Data sets that another model read, as this one lays them out."""
        return data if source is self else replace(data, layout=self.survey(data.call).layout)

    def retarget(self, model: Callable[..., Any], arguments: Arguments | Call) -> "Program":
        """Another model, or this one as it is now, probed afresh. Its vectors `z` lie as this one's do.

        Raises `UnsupportedModelError` if its latents differ, since a guide then cannot draw them.
        """
        known = self.structure
        other = Program(
            model, arguments, known.observed, device=self.model.device, incomplete=known.incomplete
        )
        if other.structure.latent != self.structure.latent:
            raise UnsupportedModelError(
                f"The model has the latent sites {other.structure.latent}, but the guide has "
                f"{self.structure.latent}. Use the same sites in the same order, or train a new guide."
            )
        return other.restructured(axes=self.structure.axes, group_axis=self.structure.group_axis)


def sum_by_draw(terms: Tensor) -> Tensor:
    """From shape (data sets, draws, ...) to (data sets, draws)."""
    return terms.flatten(2).sum(-1) if terms.dim() > 2 else terms


def _total(outputs: Outputs) -> Outputs:
    return {"": sum(map(sum_by_draw, outputs.values()))}  # type: ignore[dict-item]


def _placeholders(data: Datasets, z: Tensor) -> Values:
    """Values for the imputed sites, which no density reads."""
    imputed = data.layout.of_kind(Kind.IMPUTED).items()
    return {
        name: z.new_zeros((), dtype=site.dtype).expand(*z.shape[:2], *site.shape) for name, site in imputed
    }


def _draw_latents(instance: Instance, given: Values) -> Outputs:
    visits = instance.run(given)
    values = {("value", name): value for name, value in values_of(visits, *UNKNOWN, Kind.OBSERVED).items()}
    terms = {} if instance.structure.no_density else log_probs(visits)
    return values | {("log_prob", name): value for name, value in terms.items()}
