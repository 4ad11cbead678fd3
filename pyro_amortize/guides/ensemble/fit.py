"""Training the members of an ensemble, one after another, on one source of simulations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.ensemble.network import joined, own_modules, separated
from pyro_amortize.guides.methods import PosteriorMethod, SimulatingMethod
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.trainer import Trainer
from pyro_amortize.nn.coverage import Coverage
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed, seeded
from pyro_amortize.simulation.joint import Tally
from pyro_amortize.simulation.sources import Source


@dataclass(frozen=True)
class EnsembleMethod(SimulatingMethod):
    """Several posterior estimators, trained on the same simulations."""

    members: list[PosteriorMethod]

    def trainer_on(
        self,
        source: Source,
        program: Program,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trainer:
        pairs = zip(self.members, own_modules(own, len(self.members)), strict=True)
        starts = [partial(member.trainer_on, source, program, own=module) for member, module in pairs]
        return EnsembleTrainer(program, options, earlier, starts, source.tally)


class EnsembleTrainer(Trainer):
    """Each member is a stage, with an equal share of the time. Ctrl-C leaves out those not yet begun."""

    def __init__(
        self,
        program: Program,
        options: FitOptions,
        earlier: Trained[Any] | None,
        starts: Sequence[Callable[..., Trainer]],
        tally: Tally,
    ) -> None:
        super().__init__(program, options, earlier)
        self._starts, self.tally = starts, tally
        self._members = separated(earlier) if earlier else []

    def _stages(self) -> Iterator[float]:
        for k, seed in enumerate([draw_seed() for _ in self._starts]):
            budget, folder = self.budget.share(1 / (len(self._starts) - k)), self.options.checkpoint
            if folder:
                (folder := folder / f"member-{k + 1}").mkdir(parents=True, exist_ok=True)
            options = replace(self.options, budget=budget, checkpoint=folder)
            with seeded(seed):
                trainer = self._starts[k](options, earlier=next(iter(self._members[k:]), None))
                spent = trainer.advance(budget)
                self._members[k : k + 1] = [trainer.snapshot()]
            if trainer.report.interrupted:
                raise KeyboardInterrupt
            yield spent

    def snapshot(self) -> Trained[Any]:
        if not self._members:
            raise KeyboardInterrupt
        whole = joined(self._members)
        self.amortizer, self.history = whole.amortizer, whole.history
        self.report = replace(whole.report, interrupted=self.report.interrupted)
        return super().snapshot()

    def _coverage(self) -> Coverage:
        return joined(self._members).coverage
