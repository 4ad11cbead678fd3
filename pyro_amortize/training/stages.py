"""The stages of one fit. Each is an annealed run of the optimiser on one network."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Generator, nn

from pyro_amortize.budget import Budget
from pyro_amortize.nn.estimators.base import Estimator, OptimiserSettings
from pyro_amortize.randomness import draw_seed, generator
from pyro_amortize.training.examples import Examples
from pyro_amortize.training.loop import train
from pyro_amortize.training.ranks import rank
from pyro_amortize.training.schedule import Plan, Record

# Weight decay is this over the root of the number of examples, within the two limits.
DECAY_AT_ONE_EXAMPLE, MIN_DECAY, MAX_DECAY = 10.0, 0.01, 0.3
PATIENCE = 5  # validations with no improvement, after which reused examples are being overfitted
STEPS_PER_CHECK = 40  # at least, since a validation costs several steps
MAX_CHECKS, MAX_CHECKS_IF_FRESH = 25, 10  # fresh examples cannot be overfitted


@dataclass(frozen=True)
class Overrides:
    """The user's settings for the optimiser, in place of each stage's own."""

    batch_size: int | None = None
    learning_rate: float | None = None
    patience: int | None = None


@dataclass
class Stages:
    """Trains networks one after another, and keeps one history of them all.

    Attributes:
        checkpoint: A folder in which each stage keeps its state.
    """

    rng: Generator
    history: list[Record] = field(default_factory=list)
    checkpoint: Path | None = None
    overrides: Overrides = Overrides()

    def run(
        self,
        stage: str,
        objective: nn.Module,
        examples: Examples,
        steps: float,
        budget: Budget,
        estimators: Sequence[Estimator] = (),
        settings: OptimiserSettings | None = None,
        outlook: str = "",
    ) -> None:
        """Minimise `objective.loss`, through each phase of the `estimators` in it. Ctrl-C is raised again.

        Args:
            stage: Its name in the history.
            settings: By default those of the first estimator.
            outlook: What may follow it, for the progress bar.
        """
        settings = settings or (estimators[0].settings if estimators else OptimiserSettings())
        if size := self.overrides.batch_size:
            examples = replace(examples, batch_size=lambda _: size)
        inside = {parameter for estimator in estimators for parameter in estimator.parameters()}
        for phase, share in enumerate(settings.phases):
            for estimator in estimators:
                estimator.begin_phase(phase)
            deadline = budget.share(share / sum(settings.phases[phase:])).deadline
            plan = self._plan(stage, phase, max(int(steps * share), 1), deadline, settings, examples.count)
            plan = replace(plan, title=f"Training ({stage}{', ' * bool(outlook)}{outlook})")
            rng = generator(draw_seed(self.rng) + rank(), self.rng.device)  # each process has its own batches
            # Later phases learn from the first, whose context must then stand still.
            with frozen(
                parameter for parameter in objective.parameters() if phase and parameter not in inside
            ):
                outcome = train(rng, objective, examples.batches(rng), examples.held_out, plan)
            objective.eval()
            self._record(outcome.history)
            if outcome.interrupted:
                raise KeyboardInterrupt

    def _plan(
        self,
        stage: str,
        phase: int,
        steps: int,
        deadline: float | None,
        settings: OptimiserSettings,
        count: int | None,
    ) -> Plan:
        decay = DECAY_AT_ONE_EXAMPLE / math.sqrt(count or math.inf)
        checks = min(
            max(steps // STEPS_PER_CHECK, 2),
            MAX_CHECKS if count or self.overrides.patience else MAX_CHECKS_IF_FRESH,
        )
        return Plan(
            steps=steps,
            learning_rate=self.overrides.learning_rate or settings.learning_rate,
            weight_decay=min(max(decay, MIN_DECAY), MAX_DECAY),
            average=settings.average,
            soap=settings.soap,
            deadline=deadline,
            checks=MAX_CHECKS if self.checkpoint else checks,
            patience=self.overrides.patience or (PATIENCE if count else None),
            stage=f"{stage}, phase {phase + 1}" if phase else stage,
            checkpoint=self.checkpoint and self.checkpoint / f"{stage}-{phase}.safetensors",
        )

    def _record(self, records: list[Record]) -> None:
        """A stage's steps and seconds go on from those of its earlier runs."""
        earlier = [record for record in self.history if records and record.stage == records[0].stage]
        step, seconds = (earlier[-1].step, earlier[-1].seconds) if earlier else (0, 0.0)
        self.history += [replace(r, step=r.step + step, seconds=r.seconds + seconds) for r in records]


@contextmanager
def frozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Keep these parameters out of training inside the block."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
