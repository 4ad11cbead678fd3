"""What answers a run: the model as it is now, and a guide if there is one that serves it."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments
from pyro_amortize.density.field import find_field
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.devices import as_device
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.guides.families import FlowGuide
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.proposing import EarlierFit, GuideProposer, Proposer
from pyro_amortize.guides.reader import ProgramCache, can_serve, warn_of_change
from pyro_amortize.guides.retargeting import Retargeting
from pyro_amortize.nn.planning import plan_tables
from pyro_amortize.program.fingerprint import unread
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.results.run import Draws, Run
from pyro_amortize.samplers.adaptation import LARGE_DIM
from pyro_amortize.settings import Settings
from pyro_amortize.simulation.designs import sizes_spanning

PILOT = 32  # data sets of a call that are answered first, to learn what one costs
# In the unit of `LogDensity.cost`, which leaves out Python's own work, and so half of a sampler's time:
TRAINING_WORK, MULTILEVEL_WORK = 17.0, 8.0  # of a default fit, and of one for a hierarchy
SETUP_WORK, STEP_WORK = 1.0, 0.01  # of a fit whose steps are capped
# Of a data set's work, what a guide spares it: if it is weighed, and if it starts a large model's chains.
SPARED_SHARE, STARTED_SHARE = 0.9, 0.3
STARTS_FITS = 12  # whose work it takes to train the latter


class Chooser:
    """Holds the guide that the user named, or for a plain model the one that has been trained for it.

    A named guide follows any change of the model: with the search for modes, or if its sites differ, with no
    network. A plain model's guide is dropped when the model changes.

    Attributes:
        example: A call of the model, if one has been seen.
    """

    def __init__(self, guide: Guide | Callable[..., Any]) -> None:
        if not callable(guide):
            raise TypeError(
                f"Amortized takes a Pyro model, or a guide such as pa.FlowGuide(model), not "
                f"{type(guide).__name__}."
            )
        self.guide = guide if isinstance(guide, Guide) else None
        self.model: Callable[..., Any] = guide.model if isinstance(guide, Guide) else guide
        self.is_named = self.guide is not None
        self.example: Arguments | None = None
        self._programs, self._retargeting = ProgramCache(), Retargeting()
        self._others = ProgramCache()
        self._earlier: EarlierFit | None = None
        self._program: Program | None = None
        self._avoidable = 0.0  # the work so far that a guide would have spared
        self._each = 0.0  # the work of one of the last data sets
        self._has_tried = False

    @property
    def serves_any_size(self) -> bool:
        return self.guide is not None and self.guide.config.proposer.serves_any_size

    def require_usable(self, settings: Settings) -> None:
        """Refuse options that do not go with the guide."""
        if settings.local_sites is False and not self.serves_any_size:
            raise ValueError("local_sites=False is for a guide with compose=.")
        if settings.learn_params and (self.is_named or settings.needs_guide or settings.tilt):
            raise ValueError(
                "learn_params=True changes the model as it goes, so it takes the model itself and its "
                "density: no guide, tilt=, refine=False or check=False."
            )

    def proposer(self, example: Arguments, settings: Settings) -> Proposer:
        """For data sets like `example`. It has no guide while the guide is untrained."""
        if not self.is_named:
            plain = Proposer(self._plain_program(example), settings)
            trained = self.guide and self.guide.trained
            if not (trained and (trained.report.is_useful or _needs_guide(plain))):
                is_other = settings.model not in (None, self.model) and not _needs_guide(plain)
                return self._for_other_model(plain, example) if is_other else plain
        assert self.guide is not None
        reader, trained, kind = self.guide.reader, self.guide.trained, self.guide.config.proposer
        if trained is None:
            return Proposer(reader.read(example), settings)
        own, changed = reader.as_trained(trained, example), reader.changed_sites(trained, example)
        if changed:
            warn_of_change(changed)
            own = reader.as_changed(trained, example)
        target, mass = own, None
        if settings.model not in (None, self.model):
            target, mass = self._retargeting.target(own, reader.shortened(example), settings, kind)
        plain = Proposer(target, settings, changed)
        if (changed and not can_serve(trained, own)) or (
            trained.report.ended_early and not _needs_guide(plain)
        ):
            return plain
        if mass:
            warnings.warn(str(mass), stacklevel=5)
        leaves_support = mass is not None and mass.is_impossible
        return kind(target, settings, changed, trained=trained, program=own, leaves_support=leaves_support)

    def _for_other_model(self, plain: Proposer, example: Arguments) -> Proposer:
        settings, device = plain.settings, plain.target.model.device
        model = settings.model or self.model
        target = self._others.current(example, lambda call: Program(model, call, device=device), id(model))
        if target.structure.no_density:
            raise UnsupportedModelError(
                f"With no guide, model= needs a density, but {target.structure.no_density}."
            )
        return Proposer(target, settings, earlier=self._earlier)

    def note_run(self, run: Run, settings: Settings) -> None:
        """Keep one data set's checked draws from the model itself, which a later `model=` may reweigh."""
        if self.is_named or run.many or settings.model not in (None, self.model):
            return
        (part,), self._earlier = run.parts, None
        is_whole = not (settings.tilt or settings.checked_sites) and part.program is self._program
        if (
            is_whole
            and run.checks["verdict"][0] == "pass"
            and part.stats.get("lp", torch.tensor(math.nan)).isfinite().all()
        ):
            self._earlier = EarlierFit(
                part.program, part.data, part.values, part.stats["lp"], float(run.checks["ess"][0])
            )

    def for_batch(self, proposer: Proposer, example: Arguments, data: Datasets) -> Proposer:
        """For one batch, whose shapes, strings and other objects may not be the example's."""
        if not isinstance(proposer, GuideProposer):
            return proposer
        assert self.guide is not None
        program, trained, call = proposer.program, proposer.trained, data.own_call(0)
        try:
            proposer.require_layout(data)
            if not self.is_named and data.layout.key != program.example.layout.key:
                trained.amortizer(JointDensity(program, data[:1], compile=False))
        except DataError:
            if self.is_named or _needs_guide(proposer):
                raise
            return Proposer(proposer.target, proposer.settings)
        if unread(program, call) == unread(program, program.bind(example)):
            return proposer
        return replace(proposer, changed=self.guide.reader.changed_sites(trained, call.as_arguments()))

    def paddable_axes(self, proposer: Proposer) -> Collection[str] | None:
        """The axes along which data sets may be padded. None if only those of one form may share a batch."""
        settings, program, guide = proposer.settings, proposer.target, self.guide
        # Padding is checked against the model's own density, and says nothing of a tilt or a second model.
        has_two_models = settings.model and (isinstance(proposer, GuideProposer) or self.must_train(proposer))
        if settings.tilt or has_two_models or self.serves_any_size or (guide and guide.own is not None):
            return None
        names = [axis.name for axis in program.structure.axes]
        if isinstance(proposer, GuideProposer):
            tables = proposer.trained.coverage.tables
        elif self.must_train(proposer):
            tables = plan_tables(program, names)
        else:
            return names
        return [table.axis for table in tables if table.axis and table.form != "groups" and table.patch == 1]

    def must_train(self, proposer: Proposer) -> bool:
        """Whether nothing can be answered before a guide is trained."""
        return not (self.guide and self.guide.trained) and (self.is_named or _needs_guide(proposer))

    @property
    def may_train(self) -> bool:
        """Whether this is a plain model on which no training has been tried."""
        has_simulator = self._program is not None and not self._program.structure.no_simulator
        return has_simulator and self.guide is None and not self._has_tried

    def note(self, parts: Sequence[Draws]) -> float:
        """Count what a guide would have spared these data sets, and return that for one of them."""
        count = sum(len(part.data) for part in parts)
        self._each = sum(part.work for part in parts) / max(count, 1)
        avoidable = self._each * (STARTED_SHARE if self._is_large else SPARED_SHARE)
        self._avoidable += avoidable * count
        return avoidable

    def pays(self, expected: float, settings: Settings) -> bool:
        """Whether the work that a guide would have spared so far, and is `expected` to, covers its training.

        This is the ski-rental rule (Karlin et al. 1988). Over calls whose number is not known it costs at
        most twice the better choice, which no rule can beat.
        """
        if not self.may_train or settings.model or settings.learn_params:
            return False
        caps = {name: settings.fit_options.get(name) or math.inf for name in ("max_steps", "max_seconds")}
        spared = self._avoidable + expected
        if spared >= min(SETUP_WORK + STEP_WORK * caps["max_steps"], caps["max_seconds"] / 2):
            return True
        if self._is_large:
            return spared >= TRAINING_WORK + STARTS_FITS * self._each
        assert self._program is not None
        return spared >= TRAINING_WORK or (spared >= MULTILEVEL_WORK and bool(find_field(self._program)))

    @property
    def _is_large(self) -> bool:
        return self._program is not None and self._program.example.layout.size >= LARGE_DIM

    def train(self, proposer: Proposer, example: Arguments, batches: Sequence[Datasets]) -> None:
        """On the sizes of these batches. A plain model that can do without a guide survives a failure."""
        program, settings = proposer.target, proposer.settings
        options: dict[str, Any] = {"model_args": example, "seed": settings.seed}
        options["disable_progbar"] = settings.disable_progbar
        if (
            batches
            and not self.serves_any_size
            and not settings.fit_options.keys() & {"design", "simulations"}
        ):
            options["sizes"] = sizes_spanning(program, batches)
        is_optional, self._has_tried = not self.must_train(proposer), True
        guide = self.guide or FlowGuide(self.model, device=program.model.device)
        with ExitStack() as stack:
            if is_optional and not settings.fit_options:
                stack.enter_context(suppress(ValueError, FloatingPointError))
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            self.guide = guide.fit(**options | dict(settings.fit_options))
        if is_optional and guide.trained and guide.trained.report.interrupted:
            raise KeyboardInterrupt

    def _plain_program(self, example: Arguments) -> Program:
        given = (*example.args, *example.kwargs.values())
        device = as_device(next((value.device for value in given if isinstance(value, Tensor)), None))
        program = self._programs.current(example, lambda call: Program(self.model, call, device=device))
        if program is not self._program:
            self._program, self.guide, self._avoidable, self._has_tried = program, None, 0.0, False
        return program


def _needs_guide(proposer: Proposer) -> bool:
    return proposer.settings.needs_guide or not proposer.has_density
