"""`EnsembleGuide`, and the training of its members on one source of simulations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.arguments import Arguments
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides.amortizer import Amortizer, Trained
from pyro_amortize.guides.assessment import in_time
from pyro_amortize.guides.choice import PosteriorOptions
from pyro_amortize.guides.ensemble.network import as_own, joined, own_modules, separated
from pyro_amortize.guides.fitting import Fit
from pyro_amortize.guides.guide import Guide, LastFit
from pyro_amortize.guides.kind import GuideConfig
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.rounds import fit_on_simulations
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed, seeded_with_generator
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source, split

COMPARED = 300  # held-out simulations, which put the limit where about 1 in 150 good data sets exceeds it


class EnsembleGuide(Guide):
    """The equal mixture of several guides for one model, whose disagreement is one more check.

    `fit` trains every member, and spends `num_simulations` once for them all. Where no density corrects the
    draws, a data set fails if two members' posteriors lie unusually far apart.

    >>> guide = pa.EnsembleGuide([pa.FlowGuide(model) for _ in range(3)]).fit((y,))  # doctest: +SKIP

    Args:
        guides: Two or more, of any families. If all are trained already, then so is the ensemble.
    """

    _members: Sequence[Guide] = ()  # a loaded ensemble has none

    def __init__(self, guides: Sequence[Guide]) -> None:
        if not isinstance(guides, Sequence) or not all(isinstance(guide, Guide) for guide in guides):
            raise TypeError(f"An ensemble takes a list of guides, not {guides!r}.")
        parts = [*guides, *(guide.own for guide in guides if guide.own is not None)]
        if len(guides) < 2 or len(set(parts)) < len(parts):
            raise ValueError(
                "An ensemble needs two or more separate guides, which share no summary module. Write "
                "[pa.FlowGuide(model) for _ in range(3)]."
            )
        configs = [guide.config for guide in guides if isinstance(guide.config, PosteriorOptions)]
        if len(configs) < len(guides):
            raise ValueError("A member of an ensemble can neither use compose= nor be an ensemble itself.")
        first, trained = guides[0].reader, [guide.trained for guide in guides if guide.trained]
        forms = [(t.structure.latent, t.structure.local, t.structure.observed) for t in trained]
        is_one_model = all(
            guide.model == first.model and guide.reader.device == first.device for guide in guides
        )
        if not is_one_model or any(form != forms[0] for form in forms):
            raise ValueError(
                "The members of an ensemble must be guides for one model, on one device. To choose between "
                "models, use pa.ModelClassifier."
            )
        own = as_own([guide.own for guide in guides])
        super().__init__(first.model, EnsembleOptions(configs), first.observed, first.device, own)
        self._members = list(guides)
        if len(trained) == len(guides):
            self.reader.program, self.trained, self.last_fit = (
                first.program,
                joined(trained),
                guides[0].last_fit,
            )

    def _adopt(self, program: Program, trained: Trained[Any], last_fit: LastFit) -> None:
        super()._adopt(program, trained, last_fit)
        for member, part in zip(self._members, separated(trained), strict=False):
            member._adopt(program, part, last_fit)


@dataclass(frozen=True)
class EnsembleOptions(GuideConfig):
    """Those of each member."""

    members: list[PosteriorOptions]

    def fit(
        self,
        rng: Generator,
        program: Program,
        example: Arguments,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trained[Any]:
        return fit_on_simulations(rng, self, program, options, earlier, partial(self._fit_members, own=own))

    def _fit_members(
        self, fit: Fit, source: Source, earlier: Trained[Any] | None, own: nn.Module | None
    ) -> Trained[Any]:
        """Each gets an equal share of the time. Ctrl-C leaves out those that have not begun."""
        members, count = separated(earlier) if earlier else [], len(self.members)
        seeds, modules = [draw_seed(fit.rng) for _ in self.members], own_modules(own, count)
        with fit.until_interrupted():
            for k, config in enumerate(self.members):
                if folder := fit.options.checkpoint:
                    (folder := folder / f"member-{k + 1}").mkdir(parents=True, exist_ok=True)
                options = replace(
                    fit.options, budget=fit.options.budget.share(1 / (count - k)), checkpoint=folder
                )
                before = next(iter(members[k:]), None)
                with seeded_with_generator(seeds[k], fit.rng.device) as rng:
                    member = Fit.begin(rng, fit.program, options, before)
                    members[k : k + 1] = [config.fit_on(member, source, before, modules[k])]
                if member.report.interrupted:
                    raise KeyboardInterrupt
        if not members:
            raise KeyboardInterrupt
        whole = joined(members)
        if fit.program.structure.no_density and not fit.report.interrupted:
            whole.report.usual_disagreement = _usual_disagreement(fit, whole.amortizer, source)
        whole.report.interrupted = fit.report.interrupted
        whole.report.simulations = fit.report.simulations + source.tally.attempted
        return whole


@torch.no_grad()
def _usual_disagreement(fit: Fit, amortizer: Amortizer[Any], source: Source) -> float:
    """The largest but one on held-out simulations, or zero if they are too few to show a tail."""

    def gaps(part: JointDraws) -> Tensor:
        return amortizer(JointDensity(fit.program, part.data, compile=False)).q.disagreement(fit.rng)

    found = torch.cat(in_time(gaps, split(source.held_out, COMPARED)[0], fit.time_share(0.5)))
    return float(found.topk(2).values[1]) if len(found) >= COMPARED // 2 else 0.0
