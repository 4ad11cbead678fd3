"""From the user's calls to checked batches of data sets."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pyro_amortize.arguments import Copier, as_arguments
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.program import supports
from pyro_amortize.program.batching import Outputs
from pyro_amortize.program.calls import Call, same_labels
from pyro_amortize.program.checks import check_arguments, faults, trial_points
from pyro_amortize.program.execution import Instance, Values
from pyro_amortize.program.layout import Datasets, join, take
from pyro_amortize.program.probing import moved
from pyro_amortize.program.program import Program

PlacedData = tuple[
    torch.Tensor, Datasets
]  # the positions of the data sets in the user's list, and the data sets
OnError = Callable[[int, Exception], None]


def read(
    program: Program, datasets: Iterable[object], many: bool, on_error: OnError | None = None
) -> list[PlacedData]:
    """Copy the data sets, group them by shape, and refuse bad ones.

    `on_error(index, error)` is handed each bad data set, which is then left out. Without it the error is
    raised, and with `many` it gives the data set's index.
    """
    on_error = on_error or partial(raise_error, many)
    return read_calls(program, bind_all(program, datasets, many, on_error), on_error)


def bind_all(program: Program, datasets: Iterable[object], many: bool, on_error: OnError) -> dict[int, Call]:
    """A copy of each data set as a call, by its position."""
    calls, copy = {}, Copier()
    for index, arguments in enumerate(datasets):
        try:
            calls[index] = program.bind(as_arguments(copy(arguments)))
        except (TypeError, DataError) as error:
            on_error(index, DataError(str(error)) if many else error)
    return calls


def read_calls(
    program: Program, calls: dict[int, Call], on_error: OnError, only_together: bool = False
) -> list[PlacedData]:
    """With `only_together`, calls that need a run of their own are left out."""
    batches = []
    for positions, data in _Grouping(program, calls, True, on_error).batches():
        if only_together and not program.evaluation.batches(data):
            continue
        bad = faults(program, data)
        for row, problem in sorted(bad.items()):
            on_error(int(positions[row]), DataError(problem))
        if not bad:
            batches.append((positions, data))
        elif good := [row for row in range(len(data)) if row not in bad]:
            batches.append((positions[good], data[torch.tensor(good, device="cpu")]))
    return batches


def group(
    program: Program, calls: Sequence[Call], many: bool = False, with_data: bool = True
) -> list[PlacedData]:
    """Stack calls of one shape, without checking the values of their data."""
    return _Grouping(program, dict(enumerate(calls)), with_data, partial(raise_error, many)).batches()


def raise_error(many: bool, index: int, error: Exception) -> None:
    """The default `OnError`. With `many`, the error names its data set."""
    if many and isinstance(error, DataError):
        raise DataError(f"Data set {index}: {error}") from None
    if many:
        error.add_note(f"The model raised this on data set {index}.")
    raise error


class _Grouping:
    """Stacks calls, with one run of the model for each shape where that is enough."""

    def __init__(self, program: Program, calls: dict[int, Call], with_data: bool, on_error: OnError) -> None:
        self.program, self.calls, self.with_data, self.on_error = program, calls, with_data, on_error

    def batches(self) -> list[PlacedData]:
        by_key: dict[Hashable, list[int]] = {}
        for index, call in self.calls.items():
            by_key.setdefault(call.key, []).append(index)
        return [batch for indices in by_key.values() for batch in self._of_one_key(indices)]

    def _of_one_key(self, indices: list[int]) -> list[PlacedData]:
        surveys = ((start, self._survey(index)) for start, index in enumerate(indices))
        start, first = next(((start, data) for start, data in surveys if data is not None), (0, None))
        if first is None:
            return []
        indices = indices[start:]
        if (whole := self._together(indices, first)) is not None:
            return [(torch.tensor(indices, device="cpu"), whole)]
        by_layout: dict[Any, dict[int, Datasets]] = {}
        for index in indices:
            if (data := first if index == indices[0] else self._survey(index)) is not None:
                bounds = [(type(s), *supports.ends(s).tolist()) for s in data.layout.static_supports.values()]
                by_layout.setdefault((data.layout.key, *bounds), {})[index] = data
        batches = []
        for members in by_layout.values():
            own, parts = list(members), list(members.values())
            # What spoilt the batch may be gone now.
            if len(own) == len(indices) or (whole := self._together(own, parts[0])) is None:
                observed, masks = join([p.observed for p in parts]), join([p.masks for p in parts])
                whole = replace(self._stacked(own, parts[0]), observed=observed, masks=masks, separate=True)
            batches.append((torch.tensor(own, device="cpu"), whole))
        return batches

    def _survey(self, index: int) -> Datasets | None:
        try:
            return _survey(self.program, self.calls[index], self.with_data)
        except UnsupportedModelError:
            raise
        except Exception as error:
            self.on_error(index, error)
            return None

    def _stacked(self, indices: list[int], first: Datasets) -> Datasets:
        """The calls in one batch, with the observed values of the first."""
        calls, call, device = [self.calls[index] for index in indices], first.call, self.program.model.device
        relabelled = [
            name
            for name, labels in call.labels.items()
            if not all(same_labels(labels, other.labels[name]) for other in calls[1:])
        ]
        leaves = {}
        for name, array in call.arrays.items():
            # A stand-in has no labels, so a model that reads them cannot be given another data set's.
            is_relabelled = any(name == owner or name.startswith(f"{owner}[") for owner in relabelled)
            if is_relabelled or any(other.arrays[name] is not array for other in calls):
                leaf = torch.stack([other.arrays[name] for other in calls])
                if is_relabelled or not (leaf == leaf[0]).all():
                    leaves[name] = leaf.to(device)
        return replace(
            first[torch.zeros(len(calls), dtype=torch.long)],
            call=call.hiding(relabelled),
            leaves=leaves,
            calls=calls,
            origins=torch.arange(len(calls), device=device),
            as_given=self.with_data,
            separate=any(not any(leaf.startswith(owner) for leaf in leaves) for owner in relabelled),
        )

    def _together(self, indices: list[int], first: Datasets) -> Datasets | None:
        """The data sets with their observed values, or `None` if each needs a run of its own."""
        program, data = self.program, self._stacked(indices, first)
        if not data.leaves and not data.separate:
            return data
        if not program.evaluation.batches(data):
            return None  # the values may even decide the shapes
        if check_arguments(program.structure, data.call, data.leaves):
            return None
        static = {
            n: supports.ends(s)
            for n, s in data.layout.static_supports.items()
            if supports.has_tensor_bounds(s)
        }
        unread = replace(data, observed={}, masks={}) if self.with_data else data
        names = list(data.observed) if self.with_data else []

        def task(instance: Instance, given: Values) -> Outputs:
            visits = instance.run(given)
            outputs: Outputs = {("value", name): visits[name].value for name in names}
            outputs |= {("mask", name): visits[name].spread_mask() for name in names if name in data.masks}
            return (
                outputs
                | {("ends", name): supports.ends(visits[name].support) for name in static}
                | {("ran", ""): torch.zeros(())}
            )

        if not (names or static or data.call.hidden):
            return data
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                values = program.constrain(unread, trial_points(program, data, 2))[0]
                outputs = program.evaluation.map(task, unread, values, 2)
        except Exception:  # one bad data set, or the model prepares its data in a way that vmap cannot follow
            return None
        follows_latents = any(
            not torch.equal(*outputs["value", name].nan_to_num().unbind(1)) for name in names
        )
        if (
            follows_latents
            or outputs["ran", ""].any()
            or any((outputs["ends", name] != ends).any() for name, ends in static.items())
        ):
            return None
        if not self.with_data:
            return data
        outputs = take(outputs, (slice(None), 0))
        observed = {name: outputs["value", name].contiguous() for name in names}
        if moved(take(observed, 0), take(first.observed, 0)):  # which a plain run gave
            return None
        return replace(data, observed=observed, masks={name: outputs["mask", name] for name in data.masks})


def _survey(program: Program, call: Call, with_data: bool) -> Datasets:
    if problems := check_arguments(program.structure, call, {}):
        raise DataError(problems[0])
    data, structure = program.survey(call), program.structure
    missing = [name for name in structure.observed if name not in data.observed]
    if with_data and missing:
        raise DataError(
            f"No data were given for the site '{missing[0]}'. The guide needs the data: "
            "pass them, or use guide.posterior(*data) or get_samples() to predict at new inputs."
        )
    if list(data.layout.latent) != structure.latent:
        raise DataError(
            f"These arguments give the latent sites {list(data.layout.latent)}, but the guide "
            f"was built for {structure.latent}. Train a guide on arguments like these."
        )
    return data
