"""A network that names the model behind a data set, and its training.

Under the cross-entropy loss on simulations of equally likely models, its best answer is the posterior
p(model | data) (Radev et al. 2021, https://arxiv.org/abs/2004.10629).
"""

import math
import warnings
from contextlib import suppress

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from pyro_amortize.arguments import Arguments
from pyro_amortize.classifier.models import Candidates, CandidateSimulations
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.errors import DataError, PosteriorWarning
from pyro_amortize.guides.assessment import training_range_of
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.nn.encoder import Encoder, Inputs
from pyro_amortize.nn.tables import Table, plan_tables
from pyro_amortize.program.checks import faults
from pyro_amortize.program.execution import Kind
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.reading import group
from pyro_amortize.randomness import permutation
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source
from pyro_amortize.summaries import Summary
from pyro_amortize.summaries.layers import GatedMLP, squash
from pyro_amortize.training.examples import Batch, Examples, cut, merged
from pyro_amortize.training.stages import Stages

DEFAULT_SIMULATIONS, MAX_ELEMENTS = 30_000, 2**24
STEPS_PER_ROOT_SIMULATION, BATCH, ELEMENTS_IN_A_BATCH = 10, 128, 2**15
MOMENTS = 96  # by which outliers are known


class Classifier(nn.Module):
    """`example` is some output of the encoder's `prepare`."""

    def __init__(self, encoder: Encoder, example: Inputs, classes: int, width: int = 32) -> None:
        super().__init__()
        self.encoder = encoder
        inputs = self._read({name: value[:2] for name, value in example.items()}).shape[1]
        self.head = nn.Sequential(GatedMLP(inputs, width, 2), nn.Linear(width, classes, dtype=torch.float32))

    def forward(self, inputs: Inputs) -> Tensor:
        """The models' logits, (B, classes)."""
        return self.head(self._read(inputs))

    def loss(self, rng: Generator, batch: Inputs, progress: float) -> Tensor:
        return functional.cross_entropy(self(batch), batch["model"], reduction="none")

    def _read(self, inputs: Inputs) -> Tensor:
        return torch.cat([squash(inputs["features"]), self.encoder(inputs)[0]], 1)


class Classification:
    """A classifier that is trained as it is made.

    Attributes:
        truths, probabilities: The model behind each held-out simulation, and what the classifier says of it.
    """

    @torch.no_grad()
    def __init__(
        self, rng: Generator, candidates: Candidates, options: FitOptions, summary: Summary | nn.Module | None
    ) -> None:
        self.candidates, common = candidates, candidates.common
        self._fingerprints = [Fingerprint.of(program) for program in candidates.programs.values()]
        design, elements = Design(common, options.sizes, options.design), common.example.elements
        simulations = CandidateSimulations(common, design, None, options.n_jobs, candidates=candidates)
        count = options.num_simulations or min(DEFAULT_SIMULATIONS, max(MAX_ELEMENTS // elements, 1000))
        source = Source.of(simulations.draw(rng, count, options.budget.share(0.4)), simulations.tally)
        source.design = design
        source.tally.warn_of_dropped("the models")

        tables = self._on_shared_scales(plan_tables(common, source.resized(common), summary is not None))
        encoder = Encoder.fitted(tables, [part.data for part in source.train_set], summary)

        def prepared(parts: list[JointDraws]) -> list[Batch]:
            return merged([encoder.prepare(part.data) | {"model": part.z.flatten()} for part in parts])

        train_set, held_out = prepared(source.train_set), prepared(source.held_out)
        self._network = Classifier(encoder, train_set[0], len(candidates.programs)).to(common.model.device)
        steps = options.capped(STEPS_PER_ROOT_SIMULATION * math.sqrt(source.count or 0))
        size = min(BATCH, max(ELEMENTS_IN_A_BATCH // elements, 16))
        examples = Examples(train_set, cut(held_out, 512), lambda _: size, source.count)
        with suppress(KeyboardInterrupt):  # the best weights so far are kept
            Stages(rng).run("models", self._network, examples, steps, options.budget)
        self._network.requires_grad_(False)
        self.truths = torch.cat([batch["model"] for batch in held_out]).cpu()
        self.probabilities = torch.cat([self._network(b).softmax(1) for b in cut(held_out, 512)]).cpu()
        moments = torch.cat([batch["features"][:, :MOMENTS] for batch in held_out + train_set]).float()
        self._coverage = training_range_of(moments[permutation(rng, len(moments))], tables, common, source)

    @torch.no_grad()
    def __call__(self, arguments: Arguments) -> Tensor:
        """The models' probabilities. One whose support does not hold the data gets none."""
        doubts, problems = [], []
        for (name, program), known in zip(self.candidates.programs.items(), self._fingerprints, strict=True):
            ((_, own),) = group(program, [program.bind(arguments)])
            problems.append(faults(program, own).get(0))
            if known.changed_sites(program, own.call):
                doubts.append(f"The model '{name}' has changed since training. Fit the classifier again.")
        if all(problems):
            raise DataError(problems[0])
        data = self.candidates.translated(own, program, self.candidates.common.survey(own.call).layout)
        inputs = self._network.encoder.prepare(data)
        if not self._coverage.in_range(self.candidates.common.structure, data):
            doubts.append("The sizes or covariates lie outside the range of training. Use sizes= or design=.")
        if (
            p := float(self._coverage.outlier_p(inputs["features"][:, :MOMENTS].float()))
        ) < CRITERIA.min_outlier_p:
            doubts.append(f"The data are unlike every model's simulations (p = {p:.1g}).")
        if doubts:
            warnings.warn(f"Do not trust these probabilities. {doubts[0]}", PosteriorWarning, stacklevel=4)
        is_impossible = torch.tensor([bool(problem) for problem in problems])
        return self._network(inputs)[0].double().masked_fill(is_impossible, -math.inf).softmax(0).cpu()

    def _on_shared_scales(self, tables: list[Table]) -> list[Table]:
        """A logarithm suits the data only if every model keeps them positive, and so on."""
        layouts = [program.example.layout for program in self.candidates.programs.values()]
        supports = [[str(site.support) for site in own.of_kind(Kind.OBSERVED).values()] for own in layouts]
        if any(
            set(own) != set(supports[0]) or (own != supports[0] and len(set(own)) > 1) for own in supports
        ):
            for variable in (variable for table in tables for variable in table.variables):
                variable.scale, variable.classes = "linear", 1
        return tables
