"""Running with a guide that the user named: it is trained if need be, and always used."""

import inspect
import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.guide import Guide, learner_of
from pyro_amortize.guides.learner import warn_of_change
from pyro_amortize.guides.reader import Tracked
from pyro_amortize.guides.retargeting import NewMass, new_mass
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import UNKNOWN
from pyro_amortize.program.fingerprint import Fingerprint, unread
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import Batch
from pyro_amortize.results.run import require_memory
from pyro_amortize.run.answering import Answers, PosteriorSampler
from pyro_amortize.settings import Settings
from pyro_amortize.simulation.designs import sizes_spanning


class Policy(Protocol):
    """Decides when to train, and what answers each batch. A run calls its methods in this order."""

    @property
    def guide(self) -> Guide | None: ...

    @property
    def example(self) -> Arguments | None:
        """A call of the model, if one has been seen."""

    @property
    def may_pad(self) -> bool:
        """Whether data sets that differ in length, or in scalar arguments, may share a batch."""
        return True

    @property
    def padded_axes(self) -> list[str] | None:
        """The axes that may be padded, or None for all."""
        return None

    def require_usable(self, settings: Settings) -> None:
        """Refuse options that do not go with it."""

    def program(self, example: Arguments, settings: Settings) -> Program:
        """The model that the draws are meant for, as it is now."""

    def prepare(self, example: Arguments, batches: list[Batch], settings: Settings, upcoming: int) -> bool:
        """Do any training that must come first. Returns whether `program` may have changed."""

    def sampler(self, target: Program, settings: Settings) -> PosteriorSampler: ...

    def next_round(self, sampler: PosteriorSampler, pending: list[Batch]) -> tuple[PosteriorSampler, float]:
        """What answers the next data sets, and how many of them before it is asked again."""
        return sampler, math.inf

    def adapted(self, sampler: PosteriorSampler, data: Datasets) -> PosteriorSampler:
        """For one batch, whose shapes, strings and other objects may not be the example's."""

    def note(self, answers: Answers) -> None:
        """Learn what the answers cost."""
        return


class NamedGuide(Policy):
    """Follows any change of the model, with the search for modes, and with no guide if its sites differ."""

    def __init__(self, guide: Guide) -> None:
        self._guide, self.learner = guide, learner_of(guide)
        self._now, self._other = Tracked(), Tracked()
        self._own: Program
        self._changed: list[str] = []
        self._unread: Any = None
        self._served: Program | None = None  # the last `model=` that differed only where it may
        self._new_mass: tuple[Program, NewMass | None] | None = None

    @property
    def guide(self) -> Guide:
        return self._guide

    @property
    def example(self) -> Arguments | None:
        return self.learner.example

    @property
    def may_pad(self) -> bool:
        trained = self.learner.trained
        return not self.learner.method.serves_any_size and (
            not trained or trained.amortizer.own_module is None
        )

    @property
    def padded_axes(self) -> list[str] | None:
        if self.learner.trained is None:
            return None
        tables = self.learner.trained.coverage.tables
        return [table.axis for table in tables if table.axis and table.form != "groups"]

    def require_usable(self, settings: Settings) -> None:
        if settings.local_sites is False and not self.learner.method.serves_any_size:
            raise ValueError("local_sites=False is for a guide with compose=.")

    def program(self, example: Arguments, settings: Settings) -> Program:
        learner = self.learner
        if learner.trained is None:
            return learner.read(example)
        own, _ = learner.ready(example)
        readable = learner.method.readable(learner.subject, example)
        call = own.bind(readable)
        self._changed, self._unread = learner.changed_sites(call), unread(own, call)
        if self._changed:
            warn_of_change(self._changed)
            own = self._now.current(readable, learner.reread)
        self._own = own
        if settings.model is None or settings.model is learner.subject.model:
            return own
        return self._other.current(
            readable, partial(own.retarget, settings.model), (id(own), id(settings.model))
        )

    def prepare(self, example: Arguments, batches: list[Batch], settings: Settings, upcoming: int) -> bool:
        if self.learner.trained is not None:
            return False
        options: dict[str, Any] = {"model_args": example, "seed": settings.seed}
        if batches and not self.learner.method.serves_any_size:
            if not upcoming:
                require_memory([(len(d), d.layout.of_kind(*UNKNOWN)) for _, d in batches], settings.num_draws)
            if (len(batches) > 1 or batches[0][1].padding) and not settings.fit_options.keys() & {
                "design",
                "simulations",
            }:
                options["sizes"] = sizes_spanning(self.learner.read(example), [data for _, data in batches])
        options["disable_progbar"] = settings.disable_progbar
        self.guide.fit(**options | dict(settings.fit_options))
        return True

    def sampler(self, target: Program, settings: Settings) -> PosteriorSampler:
        own, trained, mass = self._own, self.learner.trained, None
        assert trained is not None
        if self._changed and not self.learner.can_serve(own):
            return PosteriorSampler(target, settings, self._changed)
        if target is not own:
            is_checked = bool(settings.check) and not target.structure.no_density
            if (changeable := self.learner.method.changeable_sites(own, target, is_checked)) is not None:
                self._require_served(target, changeable)
            if self._new_mass is None or self._new_mass[0] is not target:
                self._new_mass = target, new_mass(own, target)
            if mass := self._new_mass[1]:
                warnings.warn(str(mass), stacklevel=5)
        leaves_support = mass is not None and mass.is_impossible
        kind = self.learner.method.sampler
        return kind(
            target, settings, self._changed, trained=trained, program=own, leaves_support=leaves_support
        )

    def adapted(self, sampler: PosteriorSampler, data: Datasets) -> PosteriorSampler:
        sampler.require_layout(data)
        given = data.own_call(0)
        if unread(self._own, given) == self._unread:
            return sampler
        call = self._own.bind(self.learner.method.readable(self.learner.subject, _arguments(given)))
        return replace(sampler, changed=self.learner.changed_sites(call))

    def _require_served(self, target: Program, changeable: list[str]) -> None:
        """A change of either model gives another `target`."""
        if target is not self._served:
            fingerprint = Fingerprint.of(target, ignoring=changeable)
            if changed := fingerprint.changed_sites(self._own, target.example.call):
                raise UnsupportedModelError(
                    f"model= differs from the guide's model at the site '{changed[0]}'. Without the "
                    f"likelihood, only the priors of {sorted(set(changeable))} may change. Train a new guide."
                )
            self._served = target


def _arguments(call: Call) -> Arguments:
    bound = inspect.BoundArguments(call.signature, call.values)  # type: ignore[arg-type]
    return Arguments(*bound.args, **bound.kwargs)
