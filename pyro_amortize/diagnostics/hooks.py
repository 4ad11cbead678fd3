"""What the diagnostics need from an `Amortized`: fresh simulations with their fits, and summaries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import take
from pyro_amortize.program.program import Program
from pyro_amortize.program.stored_model import StoredModel
from pyro_amortize.progress import silenced
from pyro_amortize.randomness import draw_seed, generator
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.pointwise import total_log_likelihood
from pyro_amortize.run.amortized import Amortized, driver_of, last_run
from pyro_amortize.run.driver import Given, Window, counting
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Simulations, split
from pyro_amortize.simulation.stored import first_stored


@dataclass
class Fitted:
    """Simulated data sets, with the latents that made them and their posterior draws."""

    truth: Values
    draws: Values
    observed: Values
    summaries: Tensor
    log_likelihood: Callable[[], tuple[Tensor, Tensor]] | None


def simulate_and_fit(
    rng: Generator,
    amortized: Amortized,
    model_args: Any,
    model_kwargs: Mapping[str, Any] | None,
    count: int,
    stored: Any = None,
) -> Fitted:
    """With arguments, covariates stay as given; without, they are drawn as in training."""
    driver, settings = driver_of(amortized)
    if settings.tilt is not None:
        raise UnsupportedModelError(
            "Calibration simulates from the prior, and the draws under tilt= follow another one. Leave tilt= "
            "out, or write the tilted prior into the model."
        )
    chooser = driver.chooser
    last_fit = chooser.guide.last_fit if chooser.guide else None
    is_given = model_args is not None or model_kwargs is not None
    known = last_fit.example if last_fit else chooser.example
    known = known or (chooser.model.example if isinstance(chooser.model, StoredModel) else None)
    arguments = as_arguments(model_args or (), model_kwargs) if is_given else known
    if arguments is None:
        raise ValueError("calibrate needs model_args, since nothing has been fitted or run in this process.")
    if chooser.must_train(proposer := chooser.proposer(arguments, settings)):
        chooser.train(proposer, arguments, [])
        proposer = chooser.proposer(arguments, settings)
    target = proposer.target
    options = last_fit.options if last_fit and not is_given else None
    parts = unseen_simulations(rng, target, chooser.guide, arguments, count, options, stored, is_given)
    count = sum(map(len, parts))
    positions = list(torch.arange(count).split([len(part) for part in parts]))
    batches = [(at, part.data) for at, part in zip(positions, parts, strict=True)]
    with silenced(settings.disable_progbar), counting(count) as advance:
        run = driver.answer(
            rng, Window(Given(range(count)), proposer, arguments, batches), advance, may_train=False
        )
    owners = [(part, int(at[0])) for at, part in zip(positions, parts, strict=True) for _ in at]
    truths = []
    for drawn in run.parts:
        part, start = owners[int(drawn.positions[0])]
        truths.append({name: part.values[name][drawn.positions - start] for name in drawn.values})
    fixed = [
        name for name in truths[0] if len({t[name].shape[1:] if name in t else None for t in truths}) == 1
    ]

    def gathered(values: list[Values]) -> Values:
        whole = gather_datasets(
            [{name: part[name] for name in fixed} for part in values], [p.positions for p in run.parts]
        )
        sites = parts[0].data.layout.sites
        return {
            name: value.long() if sites[name].support.is_discrete else value for name, value in whole.items()
        }

    def log_likelihood() -> tuple[Tensor, Tensor]:
        totals = []
        for truth, drawn in zip(truths, run.parts, strict=True):
            both = {
                n: torch.cat([v, drawn.values[n]], 1) for n, v in take(truth, (slice(None), None)).items()
            }
            totals.append(total_log_likelihood(replace(drawn, values=both)))
        total = torch.cat(totals)[torch.cat([p.positions for p in run.parts]).argsort()]
        return total[:, 0], total[:, 1:]

    observed = gather_datasets([part.data.observed for part in parts], positions)
    draws = gathered([drawn.values for drawn in run.parts])
    return Fitted(
        gathered(truths), draws, observed, run.summaries, log_likelihood if proposer.has_density else None
    )


def unseen_simulations(
    rng: Generator,
    target: Program,
    guide: Guide | None,
    arguments: Arguments,
    count: int,
    options: FitOptions | None = None,
    stored: Any = None,
    keeps_covariates: bool = True,
) -> list[JointDraws]:
    """Those `stored`, or new ones on the design of `options`; with no simulator, those that were held out."""
    model, structure = target.model.function, target.structure
    program = Program(model, arguments, structure=structure, device=target.model.device)
    rng = generator(draw_seed(rng), program.model.device)
    if stored is None and isinstance(model, StoredModel) and guide and guide.trained:
        stored, count = model.simulations, min(count, guide.trained.report.held_out)
    if stored is not None:
        return first_stored(rng, program, stored, count)
    if obstacle := structure.no_simulator or structure.no_prior_draws:
        raise UnsupportedModelError(
            f"Calibration simulates from the model, which is impossible because {obstacle}."
        )
    design = Design(program, options.sizes, options.design) if options else Design(program, None, None)
    design.varied = [] if keeps_covariates else design.varied
    simulations, parts = Simulations(program, design), list[JointDraws]()
    while (missing := count - sum(map(len, parts))) > 0:
        parts += simulations.draw(rng, missing if not parts else max(missing, 32))
    return split(parts, count)[0]


def summaries(amortized: Amortized) -> tuple[Tensor, Tensor]:
    """Those of the last run's data sets, and those of held-out simulations."""
    run, trained = last_run(amortized), amortized.guide and amortized.guide.trained
    if not trained or not run.summaries.shape[1]:
        raise ValueError("This needs a guide's summaries of the data. Run pa.Amortized(pa.FlowGuide(model)).")
    if not trained.coverage.outliers.count:
        raise ValueError(
            "The guide holds no simulations to compare with: it had too few, or was fitted to a density."
        )
    return run.summaries, trained.coverage.outliers.simulated
