"""Training a guide that starts chains: one posterior sets the starts, and others are searched for modes."""

from dataclasses import replace

import torch

from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.guides import assessment
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.fitting import Fit
from pyro_amortize.guides.sourcing import has_placeholders
from pyro_amortize.guides.starts.amortizer import StartsAmortizer, StartsConfig, summarise
from pyro_amortize.program.layout import Datasets
from pyro_amortize.progress import progress_bar
from pyro_amortize.samplers.chains import MIN_DRAWS
from pyro_amortize.samplers.guided_chains import RunChainsFrom, ends_apart
from pyro_amortize.samplers.job import Sampler
from pyro_amortize.samplers.ladder import run_ladder
from pyro_amortize.samplers.markov import RunChains
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.target import Meter, Target
from pyro_amortize.simulation.sources import Source

MAX_WORK = 30.0  # of one fit
SEARCHED = 8  # simulations
MAX_MEAN_GAP, MAX_SD_RATIO = 0.5, 1.6  # between two right answers, in any of thousands of coordinates


@torch.no_grad()
def fit_starts(fit: Fit, source: Source) -> Trained[StartsAmortizer]:
    """The starts come from the example's posterior, or from a simulation's if that is not to be used."""
    program, report, seen = fit.program, fit.report, source.held_out + source.train_set
    fit.note_source(source)
    data = source.held_out[0].data[:1]
    may_focus = fit.options.focus is not False and not fit.options.has_proposal
    if source.kind == "density" or (may_focus and not has_placeholders(program)):
        data, report.source = program.example, "density" if source.kind == "density" else "focused"
        report.source_detail = "focused: the starts are moments of the example's posterior"
    layouts = [data.layout, *(part.data.layout for part in seen)]
    amortizer = StartsConfig.chosen(layouts).build(None).to(program.model.device)
    report.ended_early = "training was stopped"
    with fit.until_interrupted():
        obstacle = _train(fit, amortizer, data, source)
        report.ended_early = (
            "max_seconds ran out first" if obstacle and fit.options.budget.is_late else obstacle
        )
    report.searched = not report.ended_early
    summaries = torch.cat([summarise(part.data) for part in seen])
    return fit.finish(amortizer, assessment.training_range_of(summaries, [], program, source), source.tally)


def _train(fit: Fit, amortizer: StartsAmortizer, data: Datasets, source: Source) -> str:
    """Why the starts cannot take the place of the search, if so."""
    joint, report = ProbedDensity(fit.program, data), fit.report
    plain = _answer(fit, joint, RunChains(uses_gradient=True))
    amortizer.fit(joint, plain.draws)
    if not plain.passed:
        return "the posterior that it was to learn from failed its checks"
    sampler = RunChainsFrom(amortizer(joint).q.chain_starts, plain.passed)
    guided = _answer(fit, joint, sampler)
    if not guided.passed:
        return "chains from its starts failed their checks, where those from a search passed"
    report.keeps_modes = _agree(plain, guided) and not _has_modes(fit, source)
    return "" if report.keeps_modes else "the model's posteriors may have modes that only a search finds"


def _has_modes(fit: Fit, source: Source) -> bool:
    """Whether a search ends in separate modes on some held-out data set, each taken from another part."""
    parts = source.held_out[1:] if source.kind == "density" else source.held_out  # whose parts repeat one
    rows = range(1 if source.kind == "density" else SEARCHED)
    trials = [part.data[row : row + 1] for row in rows for part in parts if row < len(part)][:SEARCHED]
    with progress_bar("Searching simulations for modes", len(trials)) as bar:
        for data in trials:
            meter, is_clear = Meter(1, replace(fit.options.planning_budget, work=MAX_WORK)), False
            with meter.until_stopped():
                is_clear = not ends_apart(Target.of(fit.rng, ProbedDensity(fit.program, data), meter))
            if meter.stopped == "interrupted":
                raise KeyboardInterrupt
            if not is_clear:
                return True
            bar.update()
    return False


def _answer(fit: Fit, joint: ProbedDensity, sampler: Sampler) -> Result:
    budget = replace(fit.options.planning_budget, work=MAX_WORK)
    return run_ladder(fit.rng, joint, None, None, MIN_DRAWS, budget=budget, samplers=[sampler])


def _agree(plain: Result, guided: Result) -> bool:
    (sd, mean), (own_sd, own_mean) = (torch.std_mean(own.draws, 1) for own in (plain, guided))
    return bool((((mean - own_mean).abs() <= MAX_MEAN_GAP * sd) & (sd <= MAX_SD_RATIO * own_sd)).all())
