"""Several models of the same data: one way to read those data, and simulations of all on shared designs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Self

import torch
from torch import Generator, Tensor

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program.execution import Kind, Values
from pyro_amortize.program.layout import MAX_ELEMENTS, Datasets, Layout, join
from pyro_amortize.program.program import Program
from pyro_amortize.program.stored_model import StoredModel
from pyro_amortize.program.structure import Axis
from pyro_amortize.randomness import permutation
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.joint import CHUNK_ELEMENTS, JointDraws, Tally, simulate
from pyro_amortize.simulation.sources import Chunk, Simulations, Source, split
from pyro_amortize.simulation.stored import first_stored


class Candidates:
    """Models that take the same arguments, and observe the same data.

    Attributes:
        common: The model with the richest structure, which also reads every other's covariates, and takes an
            axis as exchangeable only if all do.
    """

    def __init__(self, programs: Mapping[str, Program]) -> None:
        self.programs, structures = dict(programs), [program.structure for program in programs.values()]
        first_name, first = next(iter(programs.items()))
        for name, program in programs.items():
            obstacle = program.structure.no_simulator or program.structure.no_prior_draws
            if obstacle and name not in self.stored:
                raise UnsupportedModelError(
                    f"The model '{name}' cannot be simulated, because {obstacle}. Compare its log_evidence."
                )
            if not _observe_alike(first, program):
                raise UnsupportedModelError(
                    f"The models '{first_name}' and '{name}' do not observe the same data, so their "
                    "probabilities cannot be compared. Give both the same values, and masks, in obs=."
                )
        lead = max(programs.values(), key=lambda p: (bool(p.structure.groups), len(p.structure.covariates)))
        axes = [_merged(axis, [a for s in structures for a in s.axes]) for axis in lead.structure.axes]
        groups = next((a.name for a in axes if a.exchangeable and a.name == lead.structure.group_axis), None)
        covariates = list(dict.fromkeys(name for structure in structures for name in structure.covariates))
        self.common = lead.restructured(axes=axes, group_axis=groups, covariates=covariates)

    @classmethod
    def read(
        cls, models: Mapping[str, Any], example: Arguments, observed: Sequence[str], device: torch.device
    ) -> Self:
        """If any model has gaps or a varying length, all are read with the same."""
        read = partial(Program, example=example, observed=observed, device=device, max_elements=MAX_ELEMENTS)
        programs = {name: read(model) for name, model in models.items()}
        structures = [program.structure for program in programs.values()]
        ragged = dict(sorted(item for structure in structures for item in structure.ragged.items()))
        gapped = sorted({name for structure in structures for name in structure.gapped})
        shared = {"gapped": gapped, "ragged": ragged}
        return cls(
            {
                name: program
                if program.structure.incomplete == shared
                else read(models[name], incomplete=shared)
                for name, program in programs.items()
            }
        )

    @property
    def stored(self) -> dict[str, StoredModel]:
        """The models that come from `from_simulations`."""
        models = {name: program.model.function for name, program in self.programs.items()}
        return {name: model for name, model in models.items() if isinstance(model, StoredModel)}

    def stored_source(self, rng: Generator, most: int, n_jobs: int | None) -> Source:
        """As many simulations of each model as the shortest store has. The others run on the example."""
        count, tally, sides = min(most // len(self.programs), *map(len, self.stored.values())), Tally(), []
        for name, program in self.programs.items():
            if name in self.stored:
                sides.append(first_stored(rng, program, self.stored[name].simulations, count))
            else:
                sides.append(
                    Simulations(program, Design(program, None, None), None, n_jobs, None, tally).draw(
                        rng, count
                    )
                )
        count, layout = min(sum(map(len, parts)) for parts in sides), self.common.example.layout
        drawn = [
            (index, self.translated(part.data, program, layout))
            for index, (program, parts) in enumerate(zip(self.programs.values(), sides, strict=True))
            for part in split(parts, count)[0]
        ]
        mixed, size = _shuffled(rng, drawn), max(CHUNK_ELEMENTS // layout.elements, 1)
        return Source.of([mixed[start : start + size] for start in range(0, len(mixed), size)], tally)

    def translated(self, data: Datasets, program: Program, layout: Layout) -> Datasets:
        """One model's data sets, with the names under which `common` reads them, and its `layout`."""
        own, leaves = _holders(program), dict(data.leaves)
        observed: dict[str, Tensor] = {}
        masks: dict[str, Tensor] = {}
        for name in program.structure.autoregressive_args:
            leaves.pop(name, None)
        for key, (is_site, name) in _holders(self.common).items():
            (observed if is_site else leaves)[name] = _value(data, *own[key])
            masks |= {name: data.masks[own[key][1]]} if own[key][1] in data.masks else {}
        return replace(data, layout=layout, observed=observed, leaves=leaves, masks=masks)


@dataclass(kw_only=True)
class CandidateSimulations(Simulations):
    """Every model is simulated on each design, so that no design gives one away. `z` is its index."""

    candidates: Candidates

    @property
    def is_slow(self) -> bool:
        return not all(program.simulation.is_vectorised for program in self.candidates.programs.values())

    def _chunk(self, rng: Generator, task: Chunk) -> tuple[list[JointDraws], Tally, None]:
        attempts, tally, parts, programs = task[0], Tally(), [], list(self.candidates.programs.values())
        while attempts - tally.attempted >= len(programs):
            for design, repeats in self.design.draw(rng, (attempts - tally.attempted) // len(programs)):
                drawn = [
                    (index, self.candidates.translated(part.data, program, design.layout))
                    for index, program in enumerate(programs)
                    for part in simulate(
                        rng, program, program.adopt(design, self.program), repeats, {}, tally
                    )
                ]
                parts += [_shuffled(rng, drawn)] if drawn else []
        return parts, tally, None


def _shuffled(rng: Generator, drawn: list[tuple[int, Datasets]]) -> JointDraws:
    z = torch.cat([torch.full((len(data), 1, 1), index) for index, data in drawn])
    fields: dict[str, Values] = {
        name: join([getattr(data, name) for _, data in drawn]) for name in ("leaves", "observed", "masks")
    }
    data = replace(drawn[0][1], size=len(z), calls=(), origins=None, **fields)  # type: ignore[arg-type]
    return JointDraws(data, z, {})[permutation(rng, len(z))]


def _holders(program: Program) -> dict[tuple[str | int, bool], tuple[bool, str]]:
    """The site or argument that holds each piece of data, as (whether a site, its name).

    The keys do not depend on the names of sites: they are the argument that is observed, or a running number
    for data that are computed from arguments; and whether there is a mask.
    """
    example, structure, numbers = program.example, program.structure, count()
    found: dict[Any, tuple[bool, str]] = {
        (name, False): (False, name) for name in structure.autoregressive_args
    }
    for name in sorted(structure.observed):
        site = example.layout.sites[name]
        is_whole = site.holder and example.call.arrays[site.holder].shape == site.shape
        found[site.holder if is_whole else next(numbers), name in structure.masked] = True, name
    return found


def _value(data: Datasets, is_site: bool, name: str) -> torch.Tensor:
    return (data.observed[name] if is_site else data.leaf(name)).double()


def _observe_alike(*programs: Program) -> bool:
    sites = [program.example.layout.of_kind(Kind.OBSERVED).values() for program in programs]
    counts = {sum(site.shape.numel() for site in own) for own in sites}
    one, other = ({key: _value(p.example, *place) for key, place in _holders(p).items()} for p in programs)
    if len(counts) > 1 or {k: v.shape for k, v in one.items()} != {k: v.shape for k, v in other.items()}:
        return False
    return not programs[0].has_data or all(one[key].allclose(other[key], equal_nan=True) for key in one)


def _merged(axis: Axis, others: list[Axis]) -> Axis:
    same = [
        a
        for a in others
        if a.arguments.items() & axis.arguments.items() or a.sites.items() & axis.sites.items()
    ]
    return replace(
        axis,
        exchangeable=all(a.exchangeable for a in same),
        plated=any(a.plated for a in same),
        counts=list(dict.fromkeys(name for a in same for name in a.counts)),
    )
