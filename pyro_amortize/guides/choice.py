"""The options of the four families, and the choice between the kinds of guide that they can train."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Generator, nn

from pyro_amortize.arguments import Arguments
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.fitting import Fit, trainable_copy
from pyro_amortize.guides.kind import GuideConfig
from pyro_amortize.guides.multilevel.fit import fit_multilevel, suitable_multilevel
from pyro_amortize.guides.multilevel.network import MultilevelAmortizer
from pyro_amortize.guides.npe.fit import fit_npe
from pyro_amortize.guides.npe.hopeless import is_too_large_to_try
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.rounds import fit_on_simulations
from pyro_amortize.guides.sourcing import can_start_chains
from pyro_amortize.guides.starts.amortizer import StartsAmortizer
from pyro_amortize.guides.starts.fit import fit_starts
from pyro_amortize.nn.estimators.base import EstimatorOptions
from pyro_amortize.nn.readers import DEFAULT_READERS, Readers
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.sources import Source
from pyro_amortize.summaries.base import Summary


@dataclass(frozen=True)
class PosteriorOptions(GuideConfig):
    """The arguments of `FlowGuide` and its siblings."""

    estimator: EstimatorOptions
    summary: Summary | dict[str, Summary] | None = None
    gradients: bool | str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.gradients, bool) and self.gradients != "auto":
            raise ValueError(f"gradients must be True, False or 'auto', not {self.gradients!r}.")

    def fit(
        self,
        rng: Generator,
        program: Program,
        example: Arguments,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trained[Any]:
        fit_on = partial(self.fit_on, own=own, may_start_chains=can_start_chains(program, options))
        if earlier and isinstance(earlier.amortizer, StartsAmortizer):  # it has no weights to go on from
            earlier = None
        return fit_on_simulations(rng, self, program, options, earlier, fit_on)

    def fit_on(
        self,
        fit: Fit,
        source: Source,
        earlier: Trained[Any] | None,
        own: nn.Module | None,
        may_start_chains: bool = False,
    ) -> Trained[Any]:
        """A multilevel guide for a hierarchy that suits one; else NPE; or where that is hopeless, starts."""
        readers = Readers(self.summary, own)
        if earlier and isinstance(earlier.amortizer, MultilevelAmortizer):
            return fit_multilevel(fit, source, trainable_copy(earlier.amortizer), is_resumed=True)
        is_free = (
            not earlier and self.gradients and readers == DEFAULT_READERS and not fit.options.contamination
        )
        if is_free and (multilevel := suitable_multilevel(fit, source, self.estimator)):
            return fit_multilevel(fit, source, multilevel, is_resumed=False)
        if is_free and may_start_chains and is_too_large_to_try(fit.program.example.layout):
            return fit_starts(fit, source)
        trained = fit_npe(fit, source, self.estimator, readers, self.gradients, earlier)
        if is_free and may_start_chains and trained.report.ended_early:
            return fit_starts(Fit.begin(fit.rng, fit.program, fit.options, None), source)
        return trained
