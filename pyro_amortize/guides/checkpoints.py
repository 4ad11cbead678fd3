"""What a checkpoint holds besides the optimiser's runs: whose it is, and the network it started from."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor, distributed

from pyro_amortize.arguments import as_arguments
from pyro_amortize.configs import Config, decode, encode
from pyro_amortize.guides import focus
from pyro_amortize.guides.amortizer import Amortizer
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.io import identity
from pyro_amortize.io.files import locked, read_tensors, write_tensors
from pyro_amortize.io.identity import RandomInput, Setup
from pyro_amortize.program.execution import Values
from pyro_amortize.program.program import Program
from pyro_amortize.program.sketches import sketch
from pyro_amortize.randomness import draw_seed, generator, generators_in, seeded, seeded_with_generator
from pyro_amortize.simulation.sources import Source
from pyro_amortize.training.ranks import is_distributed, rank

A = TypeVar("A", bound=Amortizer[Any])

SEED, START, VERSION = "checkpoint seed", "checkpoint start", 1
START_FILE, IDENTITY_FILE = "start.safetensors", "identity.safetensors"


@contextmanager
def fitting(seed: int | None, folder: Path | None, device: torch.device) -> Iterator[Generator]:
    """Hold the folder, and use the seed that several processes, or a run and its resumption, agree on."""
    with ExitStack() as stack:
        agreed = [draw_seed(torch.default_generator) if seed is None else int(seed)]
        if folder is not None and rank() == 0:
            stack.enter_context(locked(folder))
            path = folder / "seed.safetensors"
            if path.exists():
                agreed = [read_tensors(path, SEED, VERSION)[1]["seed"]]
            else:
                write_tensors(path, {}, {"seed": agreed[0]}, SEED, VERSION)
        if is_distributed():
            distributed.broadcast_object_list(agreed)
        elif seed not in (None, agreed[0]):
            raise ValueError(
                f"The checkpoint in {folder} has the seed {agreed[0]}. Use it, or another folder."
            )
        # torch's layers, like the model, take their first weights from the global generator.
        yield stack.enter_context(seeded_with_generator(agreed[0], device))


def claim(folder: Path, config: Config, program: Program, options: FitOptions, source: Source) -> None:
    """Mark an unused folder as this fit's, or raise a `ValueError` if a used one is another's."""
    with seeded(0, generators_in(options.focus)):  # so that a resumed fit goes on to the same simulations
        setup = _setup(config, program, options, source)
        if not any(any(folder.rglob(pattern)) for pattern in (START_FILE, "*-0.safetensors")):
            return identity.write_identity(folder / IDENTITY_FILE, setup)
        known = identity.read_identity(folder / IDENTITY_FILE)
        if known is None:
            raise identity.refusal(folder, "an earlier release, which did not record what it trained on")
        if other := known.difference(setup):
            raise identity.refusal(folder, other)


def started(folder: Path, program: Program, amortizer: A, steps: int) -> tuple[A, int]:
    """The untrained amortizer and planned steps of the folder's first fit; or these, if this is the first.

    Where `max_seconds` cuts a fit short both depend on the clock, so a resumed fit cannot make them again.
    """
    path = folder / START_FILE
    if not path.exists():
        metadata = {"config": encode(amortizer.config), "steps": steps}
        write_tensors(path, amortizer.state_dict(), metadata, START, VERSION)
        return amortizer, steps
    tensors, metadata, _ = read_tensors(path, START, VERSION)
    first = decode(metadata["config"]).build(amortizer.own_module).to(program.model.device)
    first.load_state_dict(tensors)
    return first, metadata["steps"]


def _setup(config: Config, program: Program, options: FitOptions, source: Source) -> Setup:
    """All that decides what the networks are trained on."""
    arrays: dict[str, Tensor] = {} if options.design else identity.covariates(program)
    random: dict[str, RandomInput] = {}
    if options.design:
        random["design="] = _design(program, options, with_data=source.kind == "density")
    if options.has_proposal:
        rng = generator(0, program.model.device)
        propose, _ = focus.from_user(rng, program, options.focus)
        random["focus="] = RandomInput(lambda _: propose(rng, 1), generators_in(options.focus))
    elif source.kind in ("focused", "density"):  # on the example's posterior
        arrays |= {f"the data at '{name}'": value for name, value in program.example.observed.items()}
        arrays |= identity.arguments(program, program.structure.data)
    if source.kind == "stored":
        parts = source.held_out + source.train_set
        arrays["simulations="] = torch.cat([sketch(x) for part in parts for x in part.values.values()])
    chosen = {
        "guide": repr(config),
        "examples": source.detail if source.kind == "stored" else source.kind,
        "design": "a function" if options.design else None,
        "focus": "a proposal" if options.has_proposal else None,
        "sizes": str(source.design.sizes if source.design else {}),
        "max_steps": options.max_steps,
        "num_simulations": options.num_simulations,
        "contamination": options.contamination,
        "batch_size": options.batch_size,
    }
    return Setup(program, chosen, arrays, random)


def _design(program: Program, options: FitOptions, with_data: bool) -> RandomInput:
    def draw(index: int) -> Values:
        assert options.design is not None
        call = program.bind(as_arguments(options.design()))
        names = [*call.arrays, *call.numbers]
        return {name: call.leaf(name) for name in names if with_data or name in program.structure.inputs}

    return RandomInput(draw, generators_in(options.design))
