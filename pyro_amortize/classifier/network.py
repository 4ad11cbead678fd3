"""A network that names the model behind a data set, and its training.

Under the cross-entropy loss on simulations of equally likely models, its best answer is the posterior
p(model | data) (Radev et al. 2021, https://arxiv.org/abs/2004.10629).
"""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from pyro_amortize.arguments import Arguments
from pyro_amortize.classifier.models import Candidates, CandidateSimulations
from pyro_amortize.configs import Config
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.errors import DataError, PosteriorWarning
from pyro_amortize.guides.assessment import training_range_of
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.nn.encoder import Encoder, EncoderConfig, Inputs
from pyro_amortize.nn.planning import plan_tables
from pyro_amortize.nn.readers import Readers
from pyro_amortize.nn.tables import Table
from pyro_amortize.nn.training_range import TrainingRange
from pyro_amortize.program.checks import faults
from pyro_amortize.program.execution import Kind
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.layout import take
from pyro_amortize.program.reading import group
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import permutation
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source
from pyro_amortize.summaries.layers import GatedMLP, squash
from pyro_amortize.training.examples import Batch, Examples, cut, merged
from pyro_amortize.training.stages import Stages

DEFAULT_SIMULATIONS, MAX_ELEMENTS = 30_000, 2**24
STEPS_PER_ROOT_SIMULATION, BATCH, ELEMENTS_IN_A_BATCH = 10, 128, 2**15
MOMENTS = 96  # by which outliers are known


@dataclass(frozen=True)
class ClassifierConfig(Config):
    """The sizes of a `Classifier`. `inputs` counts the fixed features and the learned summaries."""

    encoder: EncoderConfig
    inputs: int
    classes: int
    width: int = 32


class Classifier(nn.Module):
    """An encoder of the data, and a head that gives each model a logit."""

    def __init__(self, config: ClassifierConfig, encoder: Encoder) -> None:
        super().__init__()
        self.config, self.encoder = config, encoder
        last = nn.Linear(config.width, config.classes, dtype=torch.float32)
        self.head = nn.Sequential(GatedMLP(config.inputs, config.width, 2), last)

    def forward(self, inputs: Inputs) -> Tensor:
        """The models' logits, (B, classes)."""
        return self.head(_read(self.encoder, inputs))

    def loss(self, rng: Generator, batch: Inputs, progress: float) -> Tensor:
        return functional.cross_entropy(self(batch), batch["model"], reduction="none")


def _read(encoder: Encoder, inputs: Inputs) -> Tensor:
    return torch.cat([squash(inputs["features"]), encoder(inputs)[0]], 1)


@dataclass
class Classification:
    """A trained classifier.

    Attributes:
        structures, fingerprints: Of each model, as it was in training.
        truths, probabilities: The model behind each held-out simulation, and what the classifier says of it.
    """

    network: Classifier
    coverage: TrainingRange
    structures: dict[str, Structure]
    fingerprints: dict[str, Fingerprint]
    truths: Tensor
    probabilities: Tensor

    @torch.no_grad()
    def __call__(self, candidates: Candidates, arguments: Arguments) -> Tensor:
        """The models' probabilities. One whose support does not hold the data gets none."""
        doubts, problems = [], []
        for name, program in candidates.programs.items():
            ((_, own),) = group(program, [program.bind(arguments)])
            problems.append(faults(program, own).get(0))
            if self.fingerprints[name].changed_sites(program, own.call):
                doubts.append(f"The model '{name}' has changed since training. Fit the classifier again.")
        if all(problems):
            raise DataError(problems[0])
        data = candidates.translated(own, program, candidates.common.survey(own.call).layout)
        inputs = self.network.encoder.prepare(data)
        if not self.coverage.in_range(candidates.common.structure, data):
            doubts.append("The sizes or covariates lie outside the range of training. Use sizes= or design=.")
        oddness = self.coverage.oddness(inputs["features"][:, :MOMENTS].float(), data)
        if (p := float(oddness.p)) < CRITERIA.min_outlier_p:
            finding = "".join(f": {words}" for words in oddness.findings.values())
            doubts.append(f"The data are unlike every model's simulations{finding} (p = {p:.1g}).")
        if doubts:
            warnings.warn(f"Do not trust these probabilities. {doubts[0]}", PosteriorWarning, stacklevel=3)
        is_impossible = torch.tensor([bool(problem) for problem in problems])
        return self.network(inputs)[0].double().masked_fill(is_impossible, -math.inf).softmax(0).cpu()


@torch.no_grad()
def fit_classifier(
    rng: Generator, candidates: Candidates, options: FitOptions, readers: Readers
) -> Classification:
    """Simulate every model equally often, and train on that."""
    common, programs = candidates.common, candidates.programs
    fingerprints = {name: Fingerprint.of(program) for name, program in programs.items()}
    source = _simulations(rng, candidates, options)
    source.tally.warn_of_dropped("the models")
    tables = _on_shared_scales(candidates, plan_tables(common, source.resized(common), readers))
    encoder = Encoder.fitted(tables, [part.data for part in source.train_set], readers)

    def prepared(parts: list[JointDraws]) -> list[Batch]:
        return merged([encoder.prepare(part.data) | {"model": part.z.flatten()} for part in parts])

    train_set, held_out = prepared(source.train_set), prepared(source.held_out)
    config = ClassifierConfig(
        encoder.config, _read(encoder, take(train_set[0], slice(2))).shape[1], len(programs)
    )
    network = Classifier(config, encoder).to(common.model.device)
    steps = options.capped(STEPS_PER_ROOT_SIMULATION * math.sqrt(source.count or 0))
    size = min(BATCH, max(ELEMENTS_IN_A_BATCH // common.example.elements, 16))
    examples = Examples(train_set, cut(held_out, 512), lambda _: size, source.count)
    with suppress(KeyboardInterrupt):  # the best weights so far are kept
        Stages(rng, overrides=options.overrides).run("models", network, examples, steps, options.budget)
    moments = torch.cat([batch["features"][:, :MOMENTS] for batch in held_out + train_set]).float()
    return Classification(
        network.requires_grad_(False),
        training_range_of(moments[permutation(rng, len(moments))], encoder.tables, common, source),
        {name: program.structure for name, program in programs.items()},
        fingerprints,
        torch.cat([batch["model"] for batch in held_out]).cpu(),
        torch.cat([network(batch).softmax(1) for batch in cut(held_out, 512)]).cpu(),
    )


def _simulations(rng: Generator, candidates: Candidates, options: FitOptions) -> Source:
    common = candidates.common
    count = options.num_simulations or min(
        DEFAULT_SIMULATIONS, max(MAX_ELEMENTS // common.example.elements, 1000)
    )
    if candidates.stored:
        if options.sizes or options.design:
            raise ValueError("Stored simulations have their own sizes, so sizes= and design= cannot apply.")
        return candidates.stored_source(rng, count, options.n_jobs)
    design = Design(common, options.sizes, options.design)
    simulations = CandidateSimulations(common, design, None, options.n_jobs, candidates=candidates)
    source = Source.of(simulations.draw(rng, count, options.budget.share(0.4)), simulations.tally)
    source.design = design
    return source


def _on_shared_scales(candidates: Candidates, tables: list[Table]) -> list[Table]:
    """A logarithm suits the data only if every model keeps them positive, and so on."""
    layouts = [program.example.layout for program in candidates.programs.values()]
    supports = [[str(site.support) for site in own.of_kind(Kind.OBSERVED).values()] for own in layouts]
    if any(set(own) != set(supports[0]) or (own != supports[0] and len(set(own)) > 1) for own in supports):
        for variable in (variable for table in tables for variable in table.variables):
            variable.scale, variable.classes = "linear", 1
    return tables
