"""Fitting a guide: choosing what to train on, training, and measuring the result."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.estimators import Estimator, EstimatorOptions
from pyro_amortize.guides import correction, effort
from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.guides.coverage import REFERENCE, Coverage
from pyro_amortize.guides.curriculum import Curriculum, Request, choose_curriculum
from pyro_amortize.guides.encoder import Encoder, Inputs
from pyro_amortize.guides.network import Network
from pyro_amortize.guides.seeds import rank
from pyro_amortize.guides.supply import merged, size_of, split, stream
from pyro_amortize.guides.unframed import worst_log_density
from pyro_amortize.program.layout import take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed, seeded
from pyro_amortize.simulation.joint import Simulated
from pyro_amortize.summaries import Summary
from pyro_amortize.training import Plan, Record, train

GOOD_EFFICIENCY = 0.93  # above this, gradients have little to add
LEAST_GAIN = 0.02  # nats, or about 4 points of efficiency: less does not pay for six more runs of the model
MOST_FITTED_COORDINATES = 100
CORRECTOR_STEPS, CORRECTOR_BATCH = 1500, 64
ASSESSED, ASSESSED_IF_SLOW = 256, 8
VALIDATION_BATCHES = 12
JUDGED = 1000
PATIENCE = 5


@dataclass
class Findings:
    """What fitting chose and measured, as JSON values."""

    training: str = ""
    from_prior: bool = True
    whitening: str = "the data's moments"
    varied: list[str] = field(default_factory=list)
    simulations: int = 0
    dropped: float = 0.0
    efficiency: float | None = None
    missed: float | None = None
    interrupted: bool = False
    changed: list[str] = field(default_factory=list)  # sites whose densities are not those of training


@dataclass
class Trained:
    network: Network
    coverage: Coverage
    findings: Findings
    history: list[Record]


class Fitting:
    """One call of `fit`."""

    def __init__(
        self,
        program: Program,
        request: Request,
        options: EstimatorOptions,
        summary: Summary | nn.Module | None,
        gradients: bool | str,
    ) -> None:
        self.program, self.request, self.clock = program, request, request.clock
        self.options, self.summary, self.gradients = options, summary, gradients
        self.history: list[Record] = []
        self.findings = Findings()

    @torch.no_grad()
    def run(self) -> Trained:
        if self.gradients is True and not self.program.is_differentiable:
            raise UnsupportedModelError(
                "gradients=True needs a log joint that autograd can differentiate, and this model's is not "
                f"({self.program.structure.no_density or 'it has discrete sites, or leaves torch'}). Use "
                "gradients='auto'."
            )
        self.curriculum = curriculum = choose_curriculum(self.program, self.request, self.summary is not None)
        encoder = Encoder.fitted(curriculum.tables, [part.data for part in curriculum.pilot], self.summary)
        pilot = self._prepare(encoder, curriculum.pilot)
        layout = self.program.example.layout
        self.network = Network.started(encoder, layout, pilot, self.options, curriculum.budget)
        may_correct = self._may_correct()
        rival = None if may_correct else self.network.unframed_rival(pilot)
        self._train_on_moments(self.network, pilot, 0.55 if may_correct else 0.4 if rival else 0.88)
        if rival and not self.findings.interrupted:
            self._try_unframed(rival, pilot)
        if not self.findings.interrupted:
            try:
                self._assess()
                if may_correct:
                    self._try_gradients()
            except KeyboardInterrupt:
                self.findings.interrupted = True
        self.network.freeze()
        self._report(curriculum)
        return Trained(self.network, self._coverage(), self.findings, self.history)

    @staticmethod
    def _prepare(encoder: Encoder, parts: list[Simulated]) -> list[Inputs]:
        return merged([encoder.prepare(part.data) | {"z": part.z} for part in parts])

    def _train_on_moments(self, network: Network, pilot: list[Inputs], time_share: float) -> None:
        curriculum = self.curriculum
        batch_size = partial(effort.batch_size, network)
        if curriculum.refill is None:
            batches = stream(lambda: pilot, 1, batch_size)
        else:
            pools, refill = [pilot], curriculum.refill
            batches = stream(
                lambda: pools.pop() if pools else self._prepare(network.encoder, refill()),
                curriculum.reuse,
                batch_size,
            )
        is_rich = curriculum.changes_shape or any(
            t.form in ("groups", "series") and not t.flat_rows for t in curriculum.tables
        )
        for estimator in network.estimators if is_rich else []:
            estimator.recipe = estimator.recipe.precise()
        steps = effort.planned_steps(network, pilot, curriculum.stored, is_rich)
        # From every part, since each may have a size of its own, and some sizes need no training at all.
        share = VALIDATION_BATCHES * max(map(batch_size, pilot)) / sum(map(len, curriculum.held_out))
        held_out = [part[: math.ceil(share * len(part))] for part in curriculum.held_out]
        validation = self._prepare(network.encoder, held_out)
        validation = [
            take(part, slice(start, start + 512))
            for part in validation
            for start in range(0, size_of(part), 512)
        ]
        if network.main.reader is not None:
            frame = network.main.frame_objective()
            frame_steps = int(steps / effort.estimator_effort(network, curriculum.stored))
            self._train("frame", frame, [frame.shape], batches, validation, frame_steps, time_share / 3)
            frame.requires_grad_(False)
        if not self.findings.interrupted:
            stage = "moments" if network.blueprint.framed else "unframed"
            self._train(stage, network, network.estimators, batches, validation, steps, time_share)

    def _try_unframed(self, rival: Network, pilot: list[Inputs]) -> None:
        self._train_on_moments(rival, pilot, 0.7)
        count = int(min(JUDGED, max(JUDGED * self.request.planning_clock.remaining / 10, 32)))
        held_out = self._prepare(rival.encoder, split(self.curriculum.held_out, count)[0])
        unframed, framed = (
            worst_log_density([(network.frame(part), part["z"]) for part in held_out])
            for network in (rival, self.network)
        )
        margin = f"{abs(unframed - framed):.2f} nats on the hardest held-out draws"
        if unframed > framed:
            self.network, self.findings.whitening = rival, f"none, which did better by {margin}"
        else:
            self.findings.whitening += f", which did better than none by {margin}"

    def _train(
        self,
        stage: str,
        objective: nn.Module,
        estimators: list[Estimator],
        batches: Iterator[Inputs],
        validation: list[Inputs],
        steps: int,
        time_share: float,
    ) -> None:
        recipe, end = estimators[0].recipe, self.clock.after(time_share)
        folder = self.request.checkpoint
        for phase, share in enumerate(recipe.phases):
            if phase == 1:  # later phases learn from the first, whose context must then stand still
                inside = {id(parameter) for estimator in estimators for parameter in estimator.parameters()}
                for parameter in objective.parameters():
                    parameter.requires_grad_(parameter.requires_grad and id(parameter) in inside)
            for estimator in estimators:
                estimator.begin_phase(phase)
            name = stage if phase == 0 else f"{stage}, phase {phase + 1}"
            deadline = end
            if end is not None:
                deadline = end - (end - (self.clock.after(0) or end)) * (
                    1 - share / sum(recipe.phases[phase:])
                )
            plan = Plan(
                steps=max(int(steps * share), 1),
                learning_rate=recipe.learning_rate,
                weight_decay=recipe.weight_decay,
                average=recipe.average,
                rotate=recipe.rotate,
                deadline=deadline,
                patience=PATIENCE if self.curriculum.stored else None,
                stage=name,
                progress_bar=self.request.progress_bar,
                checkpoint=folder and folder / f"{stage}-{phase}.safetensors",
            )
            with seeded(draw_seed() + rank()):  # each process trains on simulations of its own
                outcome = train(objective, batches, validation, plan)
            self.history += outcome.history
            if outcome.interrupted:
                self.findings.interrupted = True
                break
        objective.eval()

    def _held_out(self, count: int) -> list[Simulated]:
        """About `count` held-out simulations, from several of their shapes; fewer where each is large."""
        elements = self.program.example.layout.elements
        count = max(min(count, 200 * count // elements), 8)
        parts = self.curriculum.held_out[:16]
        return [part[: max(count // len(parts), 1)] for part in parts]

    def _assess(self) -> None:
        """Measure the guide against the density, where there is one that the budget allows."""
        program, estimator = self.program, self.network.main.estimator
        if program.structure.no_density or not estimator.has_density:
            return
        batched = program.evaluation.batches(self.curriculum.held_out[0].data)
        if self.request.num_simulations and program.evaluation.method == "loop":
            return  # each density would cost another run of a slow model
        count = ASSESSED if batched else ASSESSED_IF_SLOW
        count = int(
            min(count, count * self.request.planning_clock.remaining / 4) / estimator.recipe.effort**2
        )
        assessment = correction.assess(self.network, program, self._held_out(count))
        self.findings.efficiency, self.findings.missed = assessment.efficiency, assessment.missed

    def _may_correct(self) -> bool:
        program, network = self.program, self.network
        if self.gradients is False or (self.gradients == "auto" and self.request.num_simulations):
            return False
        if self.gradients == "auto" and (
            self.request.simulations is not None or self.request.planning_clock.remaining < 3
        ):
            return False
        fits = (network.local or network.main).size <= MOST_FITTED_COORDINATES
        return (
            fits
            and program.is_differentiable
            and program.evaluation.batches(self.curriculum.held_out[0].data)
        )

    def _try_gradients(self) -> None:
        network, program, findings, curriculum = self.network, self.program, self.findings, self.curriculum
        if (
            self.gradients == "auto"
            and (findings.efficiency or 0) >= GOOD_EFFICIENCY
            and curriculum.simulates
        ):
            return
        held_out = self._held_out(4 * ASSESSED)
        gain = correction.whitening_gain(network, program, held_out)
        if gain > -0.5:
            corrector = network.new_corrector().to(program.model.device)

            def examples(parts: list[Simulated]) -> list[Inputs]:
                return merged(
                    [correction.corrector_examples(network, corrector, program, part) for part in parts]
                )

            validation = examples(held_out)
            corrector.scaler.fit(torch.cat([part["description"] for part in validation]))
            groups = max(program.example.layout.num_groups, 1)
            count = max(min(2048, 400_000 // program.example.layout.elements, 32_768 // groups), 32)
            refill = curriculum.refill
            if refill is None:
                pool = examples(split(curriculum.pilot, 4 * count)[0])
            batches = stream(
                lambda: pool if refill is None else examples(refill(count)),
                4,
                lambda part: CORRECTOR_BATCH * correction.TARGETS // part["residual"].shape[1],
            )
            steps = int(CORRECTOR_STEPS * corrector.estimator.recipe.effort)
            self._train("gradients", corrector, [corrector.estimator], batches, validation, steps, 0.7)
            network.corrector, gain = corrector, -1.0
            try:
                gain = correction.corrector_gain(network, program, held_out)
            finally:
                least = LEAST_GAIN if self.gradients == "auto" else 0
                network.blueprint.corrected = gain > (least if curriculum.simulates else -0.1)
                network.corrector = corrector if network.blueprint.corrected else None
        if network.corrector:
            findings.whitening = (
                f"a Gaussian fitted to the density's gradients ({gain:+.2f} nats on held-out draws)"
            )
            self._assess()
        else:
            findings.whitening += f"; gradients did not pay ({gain:+.2f} nats on held-out draws)"

    def _coverage(self) -> Coverage:
        curriculum = self.curriculum
        seen = [part.data for part in curriculum.held_out + curriculum.pilot]
        reference = split(curriculum.held_out + curriculum.pilot, 2 * REFERENCE)[0]
        features = torch.cat(
            [
                Conditioned(self.network, self.program, p.data, correct=False).outlier_features()
                for p in reference
            ]
        )
        coverage = Coverage(
            curriculum.tables, curriculum.lengths(self.program), features.shape[1], not curriculum.simulates
        ).to(features.device)
        coverage.fit_ranges(seen)
        if curriculum.simulates and int(features.isfinite().all(1).sum()) >= 40:
            coverage.outliers.fit(features)
        return coverage

    def _report(self, curriculum: Curriculum) -> None:
        findings, tally = self.findings, curriculum.tally
        findings.training, findings.varied = curriculum.description, curriculum.varied
        findings.from_prior = curriculum.from_prior
        findings.simulations, findings.dropped = tally.attempted, tally.share
        if tally.share >= 0.01:
            warnings.warn(f"Dropped {tally.share:.1%} of the simulations: {tally.reason}.", stacklevel=5)
