"""The state behind a guide: its model, its method, and what it has learned."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pyro_amortize.arguments import Arguments, Copier
from pyro_amortize.devices import as_device, placed
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.guides.amortizer import FitReport, Trained
from pyro_amortize.guides.methods import Method
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.reader import Subject
from pyro_amortize.guides.rounds import fit_in_rounds
from pyro_amortize.guides.trainer import Trainer
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import UNKNOWN, Kind
from pyro_amortize.program.program import Program

MIN_USEFUL_EFFICIENCY, MAX_USEFUL_MISSED = 0.05, 0.2


class Learner:
    """Fits an amortizer to a model, and notices when the two no longer belong together.

    Attributes:
        own: The user's own summary module.
        program: The model as it was read for training, or for a loaded guide at its first call.
        example, options: Those of the last fit in this process.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        method: Method,
        observed: Sequence[str] | None = None,
        device: torch.device | str | None = None,
        own: nn.Module | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"The model must be callable, not {type(model).__name__}.")
        names = [observed] if isinstance(observed, str) else list(observed or ())
        self.subject, self.method, self.own = (
            Subject(model, names, as_device(device)),
            method,
            own,
        )
        self.program: Program | None = None
        self.trained: Trained[Any] | None = None
        self.example: Arguments | None = None
        self.options: FitOptions | None = None

    def read(self, example: Arguments) -> Program:
        """The model as it is now."""
        return self.method.read(self.subject, example)

    def fit(self, example: Arguments, options: FitOptions, resume: bool = False) -> None:
        """Train to the end. After an error everything is as it was, the user's own module included."""
        own = self.own or nn.Identity()
        before, earlier = copy.deepcopy(own.state_dict()), self.trained if resume else None
        try:
            with placed(self.subject.device):
                program = self.resumable(example) if earlier else self.read(example)

                def run(options: FitOptions, earlier: Trained[Any] | None = None) -> Trained[Any]:
                    trainer = self.trainer(program, example, options, earlier)
                    trainer.advance(options.budget)
                    return trainer.snapshot()

                if not self.method.serves_any_size:
                    trained = fit_in_rounds(program, options, run, earlier)
                elif options.rounds > 1:
                    raise ValueError("rounds= serves one data set, so it cannot be combined with compose=.")
                else:
                    trained = run(options, earlier)
        except BaseException:
            own.load_state_dict(before)
            raise
        self.adopt(program, trained, example, options)
        _warn_of(trained.report)

    def trainer(
        self, program: Program, example: Arguments, options: FitOptions, earlier: Trained[Any] | None = None
    ) -> Trainer:
        return self.method.trainer(program, example, options, self.own, earlier)

    def adopt(self, program: Program, trained: Trained[Any], example: Arguments, options: FitOptions) -> None:
        self.program, self.trained, self.example = program, trained, Copier()(example)
        self.options = replace(options, simulations=None)

    def resumable(self, example: Arguments) -> Program:
        """The model as it is now, laid out as the trained networks expect."""
        program, _ = self.ready(example)
        readable = self.method.readable(self.subject, example)
        if not self.changed_sites(program.bind(readable)):
            return Program(
                self.subject.model, readable, structure=program.structure, device=self.subject.device
            )
        if not self.can_serve(now := self.reread(readable)):
            raise UnsupportedModelError(
                "resume=True needs the sites that the guide was trained on. Leave it out."
            )
        return now

    def ready(self, arguments: Arguments) -> tuple[Program, Trained[Any]]:
        """The model as the networks know it, and the networks."""
        if self.trained is None:
            raise RuntimeError(
                "The guide is not trained. Call guide.fit(...), or run it through pa.Amortized."
            )
        if self.program is None:
            self.program = self._traced(self.trained, self.method.readable(self.subject, arguments))
        return self.program, self.trained

    def changed_sites(self, call: Call) -> list[str]:
        """Those at which the model, with the strings and other objects of `call`, is not that of training."""
        assert self.program is not None and self.trained is not None
        return self.trained.report.stale or self.trained.fingerprint.changed_sites(self.program, call)

    def reread(self, arguments: Arguments) -> Program:
        """The changed model, laid out as the networks expect if its latents are still the same."""
        try:
            return self.ready(arguments)[0].retarget(self.subject.model, arguments)
        except UnsupportedModelError:
            return self.subject.read(arguments)

    def can_serve(self, changed: Program) -> bool:
        """Whether the networks can still read a changed model's data, and draw its latents."""
        assert self.trained is not None
        known, example = self.trained.structure, changed.example
        offered = {*example.observed, *example.call.arrays, *example.call.numbers}
        if changed.structure.latent != known.latent or not {*known.observed, *known.covariates} <= offered:
            return False
        try:
            self.trained.amortizer.require_layout(example.layout)
        except DataError:
            return False
        return True

    def _traced(self, trained: Trained[Any], arguments: Arguments) -> Program:
        """A loaded guide's model, which may have gained sites but must not have lost any."""
        saved, subject = trained.structure, self.subject
        program = Program(
            subject.model, arguments, structure=saved, device=subject.device, for_inference=False
        )
        layout = program.example.layout
        latent, observed = list(layout.of_kind(*UNKNOWN)), list(layout.of_kind(Kind.OBSERVED))
        if not (set(saved.latent) <= set(latent) and set(saved.observed) <= set(observed)):
            raise UnsupportedModelError(
                f"The guide was saved for the latent sites {saved.latent} and the observed sites "
                f"{saved.observed}, but this model has {latent} and {observed}. Load it with its own model."
            )
        return program


def is_useful(report: FitReport) -> bool:
    """Whether the guide's draws can be weighed, as far as held-out simulations show."""
    if report.efficiency is None or report.missed is None:
        return True
    return report.efficiency >= MIN_USEFUL_EFFICIENCY and report.missed <= MAX_USEFUL_MISSED


def warn_of_change(sites: list[str]) -> None:
    warnings.warn(
        f"The model has changed since the guide was trained: the densities at {sites} differ. Refined draws "
        "follow the model as it is now; the guide's own do not. Train it again.",
        stacklevel=4,
    )


def _warn_of(report: FitReport) -> None:
    if report.dropped >= 0.01:
        warnings.warn(
            f"Dropped {report.dropped:.1%} of the simulations: {report.dropped_because}.", stacklevel=4
        )
    if not is_useful(report) and not report.interrupted:
        warnings.warn(
            f"The guide is of little use: on held-out simulations its importance efficiency is "
            f"{report.efficiency:.1%}, and it misses the true values in {report.missed:.0%}. Checked draws "
            "will come from chains. Train longer with resume=True, or use pa.Amortized(model).",
            stacklevel=4,
        )
