"""One run of the model on one data set, with chosen values at its sites."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from pyro_amortize import internals
from pyro_amortize.arguments import Copier
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.program import minibatches, supports
from pyro_amortize.program.arithmetic import Arithmetic, AsWritten
from pyro_amortize.program.calls import Call
from pyro_amortize.program.gaps import as_data, masked_event_dims, padded
from pyro_amortize.program.learned import Learned, noticing, stacked
from pyro_amortize.program.model import Model
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.structure import Structure
from pyro_amortize.program.supports import support_of
from pyro_amortize.program.validity import invalid_parameters

Values = dict[str, Tensor]


class Kind(StrEnum):
    """The role of a site, in the words of `explain()`."""

    LATENT = "latent"
    SUMMED = "discrete latent, summed out"
    IMPUTED = "missing values"
    OBSERVED = "observed"
    FACTOR = "factor"
    DETERMINISTIC = "deterministic"


UNKNOWN = (Kind.LATENT, Kind.SUMMED, Kind.IMPUTED)


@dataclass
class Visit:
    """A site as one run met it. `base` is its distribution without `to_event` and masks."""

    kind: Kind
    base: Any
    mask: Any  # None, False, or a tensor over the batch dimensions of `base`
    scale: Any
    event_dim: int
    frames: tuple[Any, ...]
    arithmetic: Arithmetic = field(default_factory=AsWritten)
    is_marked: bool = False  # for enumeration, by the model itself
    masked_event_dims: int = 0  # a simulator's mask may also run along these
    value: Tensor = field(init=False)
    argument: Tensor | None = None  # the observed value as the model passed it
    weights: Tensor | None = None  # of its terms, where the data are padded: numbers, or a mask
    log_jacobian: Tensor = field(init=False)  # only of a value that was given unconstrained

    @cached_property
    def support(self) -> Constraint:
        return support_of(self.base, is_data=self.kind not in UNKNOWN)

    @property
    def is_scored(self) -> bool:
        """Whether the log joint has a term for it. A `Delta` may carry one, as Pyro's reparameterisers do."""
        if self.kind is Kind.DETERMINISTIC:
            return isinstance(self.base, dist.Delta) and self.mask is not False
        return self.kind is not Kind.IMPUTED

    @property
    def fills_its_site(self) -> bool:
        """Whether a latent's value has the shape of a draw. Another shape might broadcast unnoticed."""
        if self.kind is not Kind.LATENT or not isinstance(self.base, torch.distributions.Distribution):
            return True
        return self.value.shape == self.base.batch_shape + self.base.event_shape

    def is_inside(self, value: Tensor) -> Tensor:
        """Whether the value is in the support, once for each event."""
        inside = self.support.check(value)
        event_dims = len(getattr(self.base, "event_shape", ())) - self.support.event_dim
        return inside.flatten(-event_dims).all(-1) if event_dims > 0 else inside

    def spread_mask(self) -> Tensor:
        """The mask in the value's shape."""
        mask = self.mask.reshape(
            self.mask.shape + (1,) * (len(self.base.event_shape) - self.masked_event_dims)
        )
        if (extra := mask.dim() - self.value.dim()) > 0:  # a plate has spread it over enumerated labels
            mask = mask.flatten(0, extra - 1).any(0)
        return mask.expand(self.value.shape)

    def filled(self) -> Tensor:
        """The value as the density needs it: real, and harmless under the mask, as NaN spoils gradients."""
        value = self.value
        if self.kind is not Kind.OBSERVED:
            return value
        if (
            not value.is_floating_point()
            and is_library(self.base)
            and not isinstance(self.base, torch.distributions.Categorical)
        ):
            value = value.to(torch.get_default_dtype())
        if not isinstance(self.mask, Tensor):
            return value
        if self.support.is_discrete:
            return torch.where(self.spread_mask(), value, 0)
        zeros = torch.zeros(
            supports.unconstrained_shape(self.support, self.value.shape), device=self.value.device
        )
        return torch.where(self.spread_mask(), value, supports.constrain(self.support, zeros)[0].detach())

    def log_prob(self) -> Tensor:
        """Pointwise, and minus infinity where a parameter is invalid.

        A latent's masked entries keep their prior, which integrates to one.
        """
        with self.arithmetic:
            return self.arithmetic.precise(self._scored(invalid_parameters(self.base)))

    def unchecked_log_prob(self) -> Tensor:
        """The same whatever the parameters, for experiments with made-up values."""
        with self.arithmetic:
            return self.arithmetic.precise(self._scored(None))

    def _scored(self, invalid: Tensor | None) -> Tensor:
        if self.mask is False:
            return torch.zeros((), device=self.value.device)
        value = self.filled()
        log_prob = self.base.log_density if self.kind is Kind.DETERMINISTIC else self.base.log_prob(value)
        if invalid is not None:
            log_prob = torch.where(invalid, -math.inf, log_prob)
        may_leave = self.kind is Kind.OBSERVED and supports.has_tensor_bounds(self.support)
        if may_leave or (self.kind is Kind.FACTOR and not isinstance(self.base, dist.Unit)):
            log_prob = torch.where(self.is_inside(value), log_prob, -math.inf)
        if self.mask is not None and self.kind not in UNKNOWN:
            log_prob = torch.where(self.mask, log_prob, 0)
        if (weights := self.weights) is not None:
            log_prob = log_prob * weights if weights.is_floating_point() else log_prob.where(weights, 0)
        return log_prob if isinstance(self.scale, float) and self.scale == 1 else log_prob * self.scale


Visits = dict[str, Visit]


def log_probs(visits: Visits) -> Values:
    """The pointwise terms of the log joint."""
    return {name: visit.log_prob() for name, visit in visits.items() if visit.is_scored}


def values_of(visits: Visits, *kinds: Kind) -> Values:
    """The values of the sites of these kinds."""
    return {name: visit.value for name, visit in visits.items() if visit.kind in kinds}


def is_library(distribution: Any) -> bool:
    """Whether torch or Pyro, and not the user, wrote this distribution."""
    while isinstance(distribution, dist.torch_distribution.ExpandedDistribution):
        distribution = distribution.base_dist
    return type(distribution).__module__.startswith(("pyro.", "torch."))


def draw_plainly(distribution: Any) -> Tensor:
    return distribution.sample()


@dataclass
class Instance:
    """The model on one data set: a call, with some leaves and observed values replaced."""

    model: Model
    structure: Structure
    call: Call
    leaves: Mapping[str, Any] = field(default_factory=dict)
    observed: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    draw: Callable[[Any], Tensor] = draw_plainly
    zero: Tensor | None = None  # under vmap, a batched zero
    plate: tuple[int, int] | None = None  # the size and dimension of an outer plate
    snapshots: bool = False  # whether sites get copies of their tensors, even if no write to them is known

    def run(self, given: Mapping[str, Tensor], unconstrained: Collection[str] = ()) -> Visits:
        """Run with the `given` latents, and draw the rest. Those in `unconstrained` are given as `z`."""
        return self.run_with(RunHandler(self, given, unconstrained))

    def run_with(self, handler: "RunHandler", arguments: dict[str, Any] | None = None) -> Visits:
        """The model gets `arguments` themselves, or by default those of the call."""
        if arguments is None:
            arguments = self.call.arguments(self.leaves)
            arguments = Copier()(arguments) if self.model.writes_arguments else arguments
        with handler, noticing() as handler.learned, handler.arithmetic, handler.contexts as stack:
            if self.plate:
                stack.enter_context(pyro.plate("_batch", self.plate[0], dim=self.plate[1]))
            try:
                self.call.invoke(self.model.function, arguments)
            except (RuntimeError, ValueError, IndexError) as error:
                if handler.plates.replaced and not isinstance(error, UnsupportedModelError):
                    error.add_note(minibatches.REMEDY)
                raise
        self.model.has_learned |= bool(handler.learned)
        return handler.visits


class RunHandler(Messenger):
    """Classifies each site, gives it its value, and records it."""

    def __init__(
        self, instance: Instance, given: Mapping[str, Tensor], unconstrained: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.instance = instance
        self.given = given
        self.unconstrained = unconstrained
        self.visits: Visits = {}
        self.learned: list[Learned] = []
        self.arithmetic = instance.model.arithmetic()
        self.plates = minibatches.WholePlates()
        self.contexts = ExitStack()  # which last until the model returns
        self.snapshots = instance.snapshots or instance.model.writes_sites
        self.copies: list[tuple[Tensor, Tensor]] = []  # the model's tensors, each with a site's copy of it

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if msg["value"] is not None and len(msg["value"]) != msg["fn"].size:
                if not self.plates.replaced:
                    self.contexts.enter_context(self.plates)
                msg["value"] = self.plates.replace(name, msg["value"], msg["fn"].size)
            return
        if self.snapshots and not internals.is_deterministic(msg):
            msg["fn"], msg["mask"], msg["scale"] = snapshot(
                (msg["fn"], msg["mask"], msg["scale"]), self.copies
            )
        if name in self.visits:
            raise UnsupportedModelError(f"The site '{name}' is sampled twice. Give each site its own name.")
        twin = self.visits.get(name.removesuffix("_unobserved") + "_observed")
        if twin and twin.masked_event_dims and name.endswith("_unobserved"):
            # The gaps of `obs_mask` belong to the same simulation, so they cannot be drawn apart.
            msg["value"], msg["done"] = twin.value, True
            return
        base, mask = _unwrap(msg["fn"], msg["mask"])
        kind = _classify(msg, base, mask, self.instance.structure)
        if name in self.instance.structure.declared and mask is False:
            mask = None
        if isinstance(msg["value"], pd.DataFrame):
            raise DataError(
                f"The site '{name}' observes a DataFrame, and Pyro needs a tensor. In the model, write "
                "obs=torch.tensor(frame[columns].to_numpy())."
            )
        if isinstance(base, Learned) and isinstance(msg["value"], tuple):
            msg["value"] = stacked(msg["value"])
        if isinstance(base, Simulated):
            self._settle(name, base, msg)
        event_dim = len(getattr(msg["fn"], "event_shape", ()))
        frames, is_marked = msg["cond_indep_stack"], bool(msg["infer"].get("enumerate"))
        visit = Visit(kind, base, mask, msg["scale"], event_dim, frames, self.arithmetic, is_marked)
        self.visits[name] = visit
        visit.weights = self.instance.weights.get(name)
        if kind is Kind.OBSERVED:
            if msg["value"] is not None and not _is_computed(msg, base):
                visit.argument = torch.as_tensor(msg["value"])
                if self.plates.replaced:
                    self.plates.require_whole(
                        name, visit.argument.shape[: visit.argument.dim() - event_dim], frames
                    )
            msg["is_observed"] = True
            msg["value"] = observed = self.observe(name, visit)
            if isinstance(base, Simulated):
                self._mask_gaps(name, visit, observed)
        elif kind in UNKNOWN:
            value = self.choose(name, visit, msg)
            msg["value"] = self.arithmetic.precise(value) if isinstance(value, Tensor) else value

    def _settle(self, name: str, site: Simulated, msg: Any) -> None:
        structure, value = self.instance.structure, as_data(msg["value"])
        if name in structure.ragged:
            site.pad_to(structure.ragged[name])
            value = None if value is None else padded(name, value, structure.ragged)
        known = self.instance.observed.get(name) if value is None else torch.as_tensor(value)
        memos = self.instance.model.memos.setdefault(name, {})
        site.settle(None if known is None else known.shape, memos, structure.simulated.get(name, ()))
        msg["value"] = value

    def _mask_gaps(self, name: str, visit: Visit, value: Tensor) -> None:
        """A simulation has its own length, but the gaps of the argument."""
        structure = self.instance.structure
        if name in structure.ragged or name in structure.gapped:
            is_own = name in structure.ragged or visit.argument is None
            visit.mask = ~(value if is_own else visit.argument).isnan()  # type: ignore[union-attr]
        visit.masked_event_dims = visit.base.masked_event_dims = masked_event_dims(
            name, visit.mask, visit.base
        )

    def _pyro_post_param(self, msg: Any) -> None:
        self.instance.model.note_param(msg["name"])
        # A parameter holds a weak reference, with which nothing that keeps it could be sent to a worker.
        if hasattr(value := msg["value"], "unconstrained") and not self.instance.model.learns_params:
            msg["value"] = value.detach()
            msg["value"].unconstrained = partial(torch.detach, value.unconstrained().detach())

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) or (visit := self.visits.get(msg["name"])) is None:
            return
        visit.value = torch.as_tensor(msg["value"])
        # The model may write to what it is handed, as in `mu += 1`, and that must not change the site.
        if visit.kind in UNKNOWN or (visit.kind is Kind.OBSERVED and self.instance.model.writes_arguments):
            msg["value"], visit.value = visit.value.clone(), visit.value
        if self.snapshots and visit.kind not in UNKNOWN:
            own = snapshot(visit.value, self.copies)
            visit.value = own if self.instance.model.writes_sites else visit.value

    def observe(self, name: str, visit: Visit) -> Tensor:
        value = self.instance.observed.get(name, visit.argument)
        return self.instance.draw(visit.base) if value is None else value

    def choose(self, name: str, visit: Visit, msg: Any) -> Tensor | None:
        if name not in self.given:
            return self.instance.draw(visit.base)
        if name not in self.unconstrained:
            return self.given[name]
        weight = 0.0 if visit.mask is False else visit.scale
        value, visit.log_jacobian = self.arithmetic.constrain(
            visit.support, self.given[name], visit.base, weight
        )
        return value.long() if isinstance(visit.base, torch.distributions.Categorical) else value


def _unwrap(distribution: Any, mask: Any) -> tuple[Any, Any]:
    mask = None if mask is True else mask
    while True:
        if isinstance(distribution, torch.distributions.Independent):
            if isinstance(mask, Tensor):
                mask = mask.reshape(mask.shape + (1,) * distribution.reinterpreted_batch_ndims)
        elif isinstance(distribution, dist.MaskedDistribution):
            inner = internals.mask_of(distribution)
            if mask is False or inner is False:
                mask = False
            elif inner is not True:
                mask = inner if mask is None else mask & inner
        elif isinstance(distribution, Simulated) and distribution.present is not None and mask is not False:
            return distribution, distribution.present if mask is None else mask & distribution.present
        else:
            return distribution, mask
        distribution = distribution.base_dist


def _is_computed(msg: Any, base: Any) -> bool:
    """Whether a `pyro.deterministic` site that is named as observed was given no data."""
    return internals.is_deterministic(msg) and internals.is_view_of(base.v, msg["value"])


def _classify(msg: Any, base: Any, mask: Any, structure: Structure) -> Kind:
    if msg["name"] in structure.declared:
        return Kind.OBSERVED
    if msg["name"] in structure.computed:
        return Kind.DETERMINISTIC
    if isinstance(base, dist.Unit) or msg["name"] in structure.derived:
        return Kind.FACTOR
    if msg["is_observed"]:
        return Kind.DETERMINISTIC if mask is False else Kind.OBSERVED
    if msg["value"] is not None or isinstance(base, dist.Delta):
        return Kind.DETERMINISTIC
    if msg["name"] in structure.imputed:
        return Kind.IMPUTED
    if structure.sums_discrete and getattr(base, "has_enumerate_support", False):
        return Kind.SUMMED
    return Kind.LATENT


def snapshot(value: Any, copies: list[tuple[Tensor, Tensor]]) -> Any:
    """A distribution with tensors of its own. Each original is added to `copies`, with its copy."""
    made: dict[int, Any] = {}  # by the original's id: a transform and its inverse refer to each other

    def copied(part: Any) -> Any:
        if isinstance(part, Tensor):
            copies.append((part, part.clone()))
            return copies[-1][1]
        if type(part) in (list, tuple):
            return type(part)(map(copied, part))
        if not isinstance(part, Distribution | Transform) or isinstance(part, Simulated):
            return part
        if id(part) not in made:
            made[id(part)] = copy.copy(part)
            vars(made[id(part)]).update({name: copied(field) for name, field in vars(part).items()})
        return made[id(part)]

    return copied(value)
