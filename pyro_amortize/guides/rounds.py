"""Training in rounds, on a prior that is truncated ever nearer to the example's posterior.

Inside the truncation the prior keeps its shape, so the posterior needs no correction (Deistler et al. 2022,
https://arxiv.org/abs/2210.04815). The rounds serve `rounds=`, and the focusing of a model that has no
likelihood on an outlying example.

A truncation need not lie inside the last, so a posterior that one round cut off can grow back. Earlier
simulations are reused all the same. If they have the intensity c(z) p(z), for the prior p, a round draws from
max(level - c(z), 0) p(z) and thins out those where c(z) > level: together they follow the truncated prior.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from pyro_amortize.budget import Budget
from pyro_amortize.configs import Config
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.priors import log_prior
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides import checkpoints
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.fitting import Fit
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.sourcing import (
    can_start_chains,
    choose_source,
    example_is_outlying,
    require_trainable,
)
from pyro_amortize.nn.encoder import Encoder
from pyro_amortize.nn.training_range import REFERENCE
from pyro_amortize.nn.truncation import Truncation
from pyro_amortize.program.checks import check_values
from pyro_amortize.program.execution import Values
from pyro_amortize.program.probing import has_log_prob
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import choices, uniform
from pyro_amortize.samplers.functions import FunctionDensity
from pyro_amortize.samplers.mixture import StudentMixture, adapt
from pyro_amortize.samplers.target import Target
from pyro_amortize.simulation.contamination import ContaminatedSource
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.joint import JointDraws, Tally
from pyro_amortize.simulation.sources import Simulations, Source
from pyro_amortize.summaries.layers import squash

FitOn = Callable[[Fit, Source, Trained[Any] | None], Trained[Any]]  # the last is where training goes on from

MIN_EACH_ROUND = 100
FOCUSING = (2000, 2000, 2000, 2000, 10_000)  # simulations in each round, where the user gives no number
POSTERIOR_DRAWS = 6000
CANDIDATES, CANDIDATES_IN_A_LOOP = 40, 6  # for each simulation
NEAREST_INSIDE, MAX_WITNESSES = 24, 24  # simulations; they nearly always show a lost mode of a fifth
MIN_KEPT_SHARE = 0.5  # of a round's simulations; with fewer, its scalings no longer suit, nor its weights


def fit_on_simulations(
    rng: Generator,
    config: Config,
    program: Program,
    options: FitOptions,
    earlier: Trained[Any] | None,
    fit_on: FitOn,
) -> Trained[Any]:
    """Train in the rounds that the user asked for or that the model needs, which is mostly just one."""
    if program.has_data:
        check_values(program, program.example)
    require_trainable(program, has_network=not can_start_chains(program, options))
    if options.rounds > 1 or (earlier and earlier.coverage.truncation):
        _require_rounds(program, options)
        rounds = Rounds(rng, program, Design(program, None, None), options)
        rounds.design.varied = []
        total, count = options.num_simulations or FOCUSING[-1], options.rounds
        return rounds.run([(total + index) // count for index in range(count)], fit_on, earlier)
    if _needs_focus(rng, program, options):
        rounds = Rounds(rng, program, Design(program, None, None), options)
        rounds.cause = "because the example is an outlier among the prior's simulations"
        return rounds.run(list(FOCUSING), fit_on, earlier)
    source = choose_source(rng, program, options)
    if options.checkpoint:
        checkpoints.claim(options.checkpoint, config, program, options, source)
    if options.contamination:
        source = ContaminatedSource(rng, source, options.contamination)
    return fit_on(Fit.begin(rng, program, options, earlier), source, earlier)


@dataclass
class Rounds:
    """The simulations of all rounds so far.

    Attributes:
        levels: Each round's truncation, and the simulations that its intensity would give the whole prior.
        train_set, held_out: A simulation never changes sides, since weights outlive a round.
    """

    rng: Generator
    program: Program
    design: Design
    options: FitOptions
    cause: str = "as asked"
    levels: list[tuple[Truncation | None, float]] = field(default_factory=list)
    train_set: list[JointDraws] = field(default_factory=list)
    held_out: list[JointDraws] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)

    @torch.no_grad()
    def run(self, counts: list[int], fit_on: FitOn, trained: Trained[Any] | None) -> Trained[Any]:
        """Spend `counts` simulations in as many rounds, starting from `trained` if it is given."""
        spent, used = trained.report.simulations if trained else 0, 0
        lines: list[str] = []
        for number, count in enumerate(counts, 1):
            later = len(counts) - number
            budget = self.options.budget.share(1 / (later + 2) if later else 1)
            if lines and trained and (trained.report.interrupted or budget.is_late):
                break
            try:
                region, source, reused, line = self._simulate(trained, count, budget.share(0.4))
            except KeyboardInterrupt:
                if not (lines and trained):
                    raise
                trained.report.interrupted = True
                break
            earlier = trained if reused >= MIN_KEPT_SHARE * used else None
            options = replace(
                self.options,
                budget=budget,
                num_simulations=source.count,
                is_round=True,
                is_provisional=later > 0,
            )
            history = trained.history if trained and not earlier else []
            trained, used = (
                fit_on(Fit.begin(self.rng, self.program, options, earlier), source, earlier),
                source.count or 0,
            )
            trained.history[:0] = history
            trained.coverage.truncate(region)
            lines.append(f"round {number}: {line}" + ", and the last weights" * bool(earlier))
        assert trained is not None
        report = trained.report
        report.source, report.rounds, report.simulations = "focused", lines, spent + self.tally.attempted
        report.source_detail = (
            f"focused in rounds, {self.cause}: the prior is truncated round the example's posterior, and the "
            "guide serves only data whose posterior lies inside"
        )
        return trained

    def _simulate(
        self, trained: Trained[Any] | None, count: int, budget: Budget
    ) -> tuple[Truncation | None, Source, int, str]:
        """One round's truncation, its examples, how many of them are earlier ones, and all that in words."""
        program, region = self.program, self._truncation(trained) if trained else None
        z, weights = self._candidates(region, count) if region else (None, None)
        if z is None or weights is None or not weights.sum() ** 2 > count / 10 * weights.square().sum():
            # Too many dimensions to draw from the truncation: the whole prior is right too, from afresh.
            region, proposal, level, where = None, None, float(count), "the prior"
            if any(earlier for earlier, _ in self.levels):
                self.levels, self.train_set, self.held_out = [], [], []
            level += max((old for _, old in self.levels), default=0)
        else:
            have, order = self._intensity(z).sort()
            level = float(((count + (weights[order] * have).cumsum(0)) / weights[order].cumsum(0)).min())
            chances = weights * (level - self._intensity(z)).clamp_min(0)
            where = f"{min(float(weights.sum()), 1):.2g} of the prior's mass"

            def proposal(rng: Generator, n: int) -> Values:  # type: ignore[misc]
                values = _constrained(program, z[choices(rng, chances, n)][None])[0]
                return {name: values[name][0] for name in program.example.layout.global_sites}

        simulations = Simulations(program, self.design, proposal, self.options.n_jobs)
        new = Source.of(simulations.draw(self.rng, count, budget), simulations.tally)
        self.tally.add(new.tally)
        # Where the deadline cut the new simulations short, the earlier ones are thinned to match.
        done = new.tally.attempted / count
        self.train_set, self.held_out = (
            _thinned(self.rng, parts, lambda _: done) for parts in (self.train_set, self.held_out)
        )
        self.levels = [(old, done * height) for old, height in [*self.levels, (region, level)]]

        def chance(z: Tensor) -> Tensor:
            return done * level / self._intensity(z) * (region.depth(z) > 0 if region else 1)

        train_set, held_out = (
            _thinned(self.rng, self.train_set, chance),
            _thinned(self.rng, self.held_out, chance),
        )
        reused = sum(map(len, train_set + held_out))
        self.train_set, self.held_out = self.train_set + new.train_set, self.held_out + new.held_out
        total = reused + sum(map(len, new.train_set + new.held_out))
        source = Source(
            new.train_set + train_set, new.held_out + held_out, self.tally, total, design=self.design
        )
        line = f"{new.tally.attempted:,} simulations from {where}"
        return region, source, reused, line + f", with {reused:,} earlier ones" * bool(reused)

    def _truncation(self, trained: Trained[Any]) -> Truncation:
        program, example = self.program, self.program.example
        z = trained.amortizer(JointDensity(program, example, compile=False)).q.sample(
            self.rng, POSTERIOR_DRAWS
        )
        z = program.unconstrain(example, program.constrain(example, z)[0])[0]  # spreads integers over cells
        region = Truncation.around(z[z.isfinite().all(1), : example.layout.global_size])
        return region.joined(self._witnesses(region, trained))

    def _witnesses(self, region: Truncation, trained: Trained[Any]) -> Tensor:
        """Latents outside the region, whose data were as near the example's as the nearest from inside.

        This is rejection ABC on all simulations so far. Unlike the guide, it keeps every mode.
        """
        parts, example = self.train_set + self.held_out, self.program.example
        if not parts:
            return region.loc[:0]
        encoder = Encoder.fitted(trained.coverage.tables, [part.data for part in parts])
        features = squash(torch.cat([encoder.prepare(part.data)["features"] for part in parts]))
        distances = (features - squash(encoder.prepare(example)["features"])).norm(dim=1)
        z = torch.cat([part.z[:, 0, : example.layout.global_size] for part in parts])[distances.argsort()]
        is_inside = region.depth(z) > 0
        is_near = is_inside.cumsum(0) < is_inside.sum().clamp_max(NEAREST_INSIDE)
        return z[~is_inside & is_near][:MAX_WITNESSES]

    def _candidates(self, region: Truncation, count: int) -> tuple[Tensor, Tensor]:
        """Points (n, d) with weights that follow the truncated prior, and sum to its mass."""
        program, size = self.program, region.loc.shape[1]

        def log_density(z: Tensor, rows: Tensor | None = None) -> Tensor:
            log_p, inside = torch.full_like(z[..., 0], -math.inf), region.depth(z) > 0
            if inside.any():
                values, log_jacobians = _constrained(program, z[inside][None])
                terms = log_prior(program, program.example, values, list(values))
                log_p[inside] = sum(log_jacobians.values(), terms)[0].to(z.dtype)
            return log_p

        scale = region.scale * region.radius[:, None, None] / math.sqrt(size + 2)  # of a uniform ellipsoid
        shares = (region.log_dets + size * region.radius.log()).softmax(0)
        mixture = StudentMixture(region.loc[None], scale[None], shares[None])
        is_batched = program.evaluation.is_vectorised
        target = FunctionDensity(log_density, 1, size, lambda rng, _, n: mixture.sample(rng, n))
        n = max(count, 500) * (CANDIDATES if is_batched else CANDIDATES_IN_A_LOOP)
        z, log_q = adapt(Target.of(self.rng, target), mixture, 4 if is_batched else 2).sample_and_log_prob(
            self.rng, n
        )
        weights = (log_density(z) - log_q)[0].exp().nan_to_num(0) / n
        return z[0, weights > 0], weights[weights > 0]

    def _intensity(self, z: Tensor) -> Tensor:
        """c(z), for z (n, d)."""
        none = z.new_zeros(len(z), dtype=torch.float64)
        terms = [(none + level) * (region.depth(z) > 0 if region else 1) for region, level in self.levels]
        return torch.stack([none, *terms]).amax(0)


def _constrained(program: Program, z: Tensor) -> tuple[Values, Values]:
    """The global sites' values and log-Jacobians, for their coordinates z (1, n, d)."""
    layout = program.example.layout
    padded = functional.pad(z.to(layout.dtype), (0, layout.size - layout.global_size))
    values, terms = program.constrain(program.example, padded)
    return {name: values[name] for name in layout.global_sites}, {n: terms[n] for n in layout.global_sites}


def _thinned(
    rng: Generator, parts: list[JointDraws], chance: Callable[[Tensor], Tensor | float]
) -> list[JointDraws]:
    rows = [(uniform(rng, len(p)) < chance(p.z[:, 0])).nonzero()[:, 0] for p in parts]
    return [part[kept] for part, kept in zip(parts, rows, strict=True) if len(kept)]


def _obstacle(program: Program) -> str | None:
    """Why the prior cannot be truncated round the example's posterior."""
    structure, sites = program.structure, program.example.layout.global_sites
    if not program.has_data:
        return "the example has no data"
    if not sites:
        return "the model has no latent site outside its groups"
    if missing := [name for name in sites if not has_log_prob(program.probe.visits[name])]:
        return f"the priors of {missing} have no density"
    return structure.no_simulator or structure.no_prior_draws or None


def _require_rounds(program: Program, options: FitOptions) -> None:
    given = {name: getattr(options, name) is not None for name in ("sizes", "design", "simulations")}
    given |= {"focus": options.has_proposal, "checkpoint": options.checkpoint is not None}
    given["contamination"] = options.contamination > 0
    if names := [f"{name}=" for name, is_given in given.items() if is_given]:
        raise ValueError(
            "A guide that is trained in rounds makes its own simulations for one example, so it takes no "
            f"{' or '.join(names)}."
        )
    if options.rounds > 1 and (options.num_simulations or 0) < MIN_EACH_ROUND * options.rounds:
        raise ValueError(
            f"rounds={options.rounds} divides num_simulations among the rounds, so give at least "
            f"num_simulations={MIN_EACH_ROUND * options.rounds}."
        )
    if obstacle := _obstacle(program):
        raise UnsupportedModelError(
            f"Rounds truncate the prior round the example's posterior, but {obstacle}. Leave rounds= out."
        )


def _needs_focus(rng: Generator, program: Program, options: FitOptions) -> bool:
    is_free = options.focus == "auto" and options.simulations is None and options.num_simulations is None
    is_free = is_free and not options.contamination
    if (
        not (program.structure.no_density and is_free)
        or options.sizes
        or options.design
        or _obstacle(program)
    ):
        return False
    simulations = Simulations(program, Design(program, None, None), None, options.n_jobs)
    trial = simulations.draw(rng, 2 * REFERENCE, options.planning_budget.share(0.1))
    return example_is_outlying(program, Source(trial, [], simulations.tally, None))
