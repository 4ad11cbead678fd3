"""What a store keeps of each data set's posterior, so that a later call can show that its own is the same.

That is a few points, two draws and four far beyond the draws, and what the call gave there: the log density,
the tilt and the table's deterministic sites. The far points see a constraint that was moved.
"""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyro_amortize.density.tilt import Tilt
from pyro_amortize.guides.proposing import Proposer
from pyro_amortize.program import supports
from pyro_amortize.program.batching import Outputs
from pyro_amortize.program.enumeration import sum_out
from pyro_amortize.program.execution import UNKNOWN, Instance, Values, log_probs
from pyro_amortize.program.float64 import Float64Program, widened
from pyro_amortize.program.layout import Datasets, Site, take
from pyro_amortize.program.plain import agrees_with_plain, reread
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import PlacedData
from pyro_amortize.program.sketches import ROUNDING, sketch, wave
from pyro_amortize.randomness import seeded
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.run import Run
from pyro_amortize.run.widening import wide_tilt

KEPT_DRAWS, POINTS = 2, 6
SPREAD_DRAWS, FAR = 16, 5.0  # the far points lie so many sds, of so many draws, from their mean
FIGURES = ("data", "density", "deterministic sites", "tilt")
HEAD = 2 * len(FIGURES) + 1  # a row holds each figure and its tolerance, the point's size, and then the point
JITTERS = (2, -3, 5)  # steps of a float, by which the rounding of a figure is measured


@dataclass(frozen=True)
class Witnesses:
    """Makes and checks the rows, (data sets, points, values), of one window. A skipped data set has NaN.

    Attributes:
        derived: The deterministic sites that the window's statistics describe.
    """

    proposer: Proposer
    batches: list[PlacedData]
    derived: Collection[str]

    @torch.no_grad()
    def of(self, run: Run) -> np.ndarray:
        if not run.parts:
            return np.full((len(run), POINTS, HEAD), np.nan)
        spaced = torch.linspace(0, self.proposer.settings.num_draws - 1, SPREAD_DRAWS).long()
        drawn = [take(part.values, (slice(None), spaced)) for part in run.parts]
        draws = gather_datasets(drawn, [part.positions for part in run.parts], len(run))
        pieces = [(self.proposer.target, *batch) for batch in self.batches]
        pieces += [
            (p.program, p.positions, p.data) for p in run.parts if p.program is not self.proposer.target
        ]
        found = []
        with seeded(0):
            for program, positions, data in pieces:
                own = {
                    name: _cropped(draws[name][positions], site) for name, site in self._sites(data).items()
                }
                points = _points(data, own)
                flat = _side_by_side(points.values())
                size = torch.full_like(flat[..., :1], flat.shape[2])
                figures = self._figures(program, data, points).flatten(2)
                found.append((positions.numpy(), torch.cat([figures, size, flat], 2).numpy()))
        rows = np.full((len(run), POINTS, max(values.shape[2] for _, values in found)), np.nan)
        for places, values in found:
            rows[places, :, : values.shape[2]] = values
        return rows

    @torch.no_grad()
    def first_difference(self, rows: np.ndarray) -> tuple[int, str] | None:
        """The position of a data set for which the present call does not give its row, and the figure."""
        stored, is_read = torch.from_numpy(rows), np.zeros(len(rows), bool)
        for positions, _ in self.batches:
            is_read[positions.numpy()] = True
        if (is_other := is_read == np.isnan(rows[:, 0, HEAD - 1])).any():
            return int(is_other.argmax()), "data"
        with seeded(0):
            for positions, data in self.batches:
                own, size = stored[positions], sum(s.shape.numel() for s in self._sites(data).values())
                if (is_resized := own[:, 0, HEAD - 1] != size).any():
                    return int(positions[is_resized][0]), "density"
                # Only the model's twin in float64 gives points that the model's own dtypes cannot hold.
                held = _side_by_side(self._unpacked(self.proposer.target, data, own).values())
                is_wide = ((held - own[..., HEAD : HEAD + size]).abs() > 0).flatten(1).any(1)
                for in_float64 in is_wide.unique().tolist():
                    some = (is_wide == in_float64).nonzero()[:, 0]
                    if found := self._first_in_batch(data[some], own[some], in_float64):
                        return int(positions[some[found[0]]]), found[1]
        return None

    def _first_in_batch(self, data: Datasets, rows: Tensor, in_float64: bool) -> tuple[int, str] | None:
        def as_answered(program: Program, data: Datasets) -> tuple[Program, Datasets]:
            return (Float64Program(program), widened(data)) if in_float64 else (program, data)

        batch = as_answered(self.proposer.target, data)
        differs = self._differing(*batch, rows)
        for row in (differs.any(1) | ~self._is_plain(*batch, rows)).nonzero()[:, 0].tolist():
            # Its draws may have come from the model as it was read for this data set alone.
            if not differs[row, 0] and self.proposer.has_density:
                alone = as_answered(*reread(self.proposer.target, data, row))
                differs[row] = self._differing(*alone, rows[row : row + 1])[0]
            if differs[row].any():
                return row, FIGURES[int(differs[row].nonzero()[0])]
        return None

    def _sites(self, data: Datasets) -> dict[str, Site]:
        return dict(sorted(self.proposer.returned(data).items()))

    def _unpacked(self, program: Program, data: Datasets, rows: Tensor, jitter: float = 0.0) -> Values:
        sites = self._sites(data)
        sizes = [site.shape.numel() for site in sites.values()]
        points = {}
        for (name, site), flat in zip(
            sites.items(), rows[..., HEAD : HEAD + sum(sizes)].split(sizes, 2), strict=True
        ):
            factor = 1 if site.support.is_discrete else 1 + jitter * torch.finfo(data.layout.dtype).eps
            points[name] = (factor * flat).reshape(*flat.shape[:2], *site.shape).to(site.dtype)
        return {name: value.to(program.model.device) for name, value in points.items()}

    def _differing(self, program: Program, data: Datasets, rows: Tensor) -> Tensor:
        """(data sets, figures)."""

        def figures(jitter: float) -> Tensor:
            with seeded(0):
                return self._figures(program, data, self._unpacked(program, data, rows, jitter))[..., 0]

        before, tolerance = rows[..., : HEAD - 1].unflatten(2, (-1, 2)).unbind(3)
        now = figures(0.0)
        differs = ~((now == before) | ((now - before).abs() <= tolerance) | before.isnan())
        if differs.any():  # terms that cancel are rounded otherwise on another machine
            noise = torch.stack([(figures(jitter) - now).abs().nan_to_num(0, 0) for jitter in JITTERS])
            differs &= ~((now - before).abs() <= 4 * noise.amax(0))
        return differs.any(1)

    def _is_plain(self, program: Program, data: Datasets, rows: Tensor) -> Tensor:
        """Whether the batched density is that of each data set's own call."""
        if not self._is_evaluable(program, data):
            return torch.ones(len(data), dtype=torch.bool, device="cpu")
        z = program.unconstrain(data, self._unpacked(program, data, rows[:, :1]))
        return agrees_with_plain(program, data, z, program.log_joint(data, z)).cpu()

    def _is_evaluable(self, program: Program, data: Datasets) -> bool:
        is_whole = len(self._sites(data)) == len(data.layout.of_kind(*UNKNOWN))
        return is_whole and not program.structure.no_density

    def _figures(self, program: Program, data: Datasets, points: Values) -> Tensor:
        """(data sets, points, figures, 2): the values and their tolerances. NaN says nothing."""
        figures = torch.zeros(len(data), POINTS, len(FIGURES), 2, dtype=torch.float64, device="cpu")
        is_evaluable, tilt = self._is_evaluable(program, data), self.proposer.tilt
        if tilt and isinstance(program, Float64Program):
            tilt = Tilt(wide_tilt(tilt.function))
        figures[:, :, 0] = torch.cat([_data_figure(own, not is_evaluable) for _, own in data.unpadded()])

        def densities(data: Datasets, given: Values) -> Tensor:
            count = next(iter(given.values())).shape[1]
            task = partial(self._terms, nesting=data.layout.nesting)
            outputs = program.evaluation.map(task, data, given, count, _reduced)
            return torch.stack([outputs["density"], outputs["other"]], 2)

        def tilts(data: Datasets, given: Values) -> Tensor:
            assert tilt is not None
            latents = {name: given[name] for name in data.layout.latent if name in given}
            return _summed([tilt(program, data, latents)])[:, :, None]

        if is_evaluable:  # a far point may leave a support that moves with another latent
            count = POINTS if data.layout.static_supports.keys() == data.layout.latent.keys() else KEPT_DRAWS
            figures[:, :count, 1:3] = _where_possible(densities, data, take(points, np.s_[:, :count]))
        if tilt:
            figures[:, :, 3:] = _where_possible(tilts, data, points)
        return figures

    def _terms(self, instance: Instance, given: Values, nesting: int) -> Outputs:
        """Labels are summed out: those of a few draws may never reach some part of the model."""
        is_summed = instance.structure.sums_discrete
        visits = instance.run(given) if self.derived or not is_summed else {}
        terms = {"": sum_out(instance, given, (), nesting)[0]} if is_summed else log_probs(visits)
        derived = {("other", name): visits[name].value for name in self.derived if name in visits}
        return {("density", name): term for name, term in terms.items()} | derived


def _where_possible(figures: Callable[[Datasets, Values], Tensor], data: Datasets, points: Values) -> Tensor:
    """NaN where the user's code fails, as it may in any way far from the posterior or for a failed fit."""
    with suppress(Exception):
        return figures(data, points)
    with suppress(Exception):
        kept = figures(data, take(points, np.s_[:, :KEPT_DRAWS]))
        far = next(iter(points.values())).shape[1] - KEPT_DRAWS
        return functional.pad(kept, (0, 0, 0, 0, 0, far), value=math.nan)
    if len(data) == 1:
        return torch.full((1, 1, 1, 1), math.nan, dtype=torch.float64, device="cpu")
    halves = slice(len(data) // 2), slice(len(data) // 2, None)
    first, second = (_where_possible(figures, data[rows], take(points, rows)) for rows in halves)
    shape = np.broadcast_shapes(first.shape[1:], second.shape[1:])
    return torch.cat([first.expand(-1, *shape), second.expand(-1, *shape)])


def _cropped(values: Tensor, site: Site) -> Tensor:
    """Without the padding that larger data sets of the window gave them."""
    for dim, length in enumerate(site.shape, 2):
        values = values.narrow(dim, 0, length)
    return values.to(site.dtype)


def _points(data: Datasets, draws: Values) -> Values:
    """Two of the draws, then two opposite pairs far from them."""
    points = {}
    for index, (name, values) in enumerate(draws.items()):
        support = data.layout.static_supports.get(name)
        far = values[:, :1].expand(-1, POINTS - KEPT_DRAWS, *values.shape[2:])
        if support is not None:
            z = supports.unconstrain(support, values, data.layout.dtype)
            signs = wave(z.shape[2:], 1.0 + 3 * index).sign().to(z)
            steps = torch.stack([signs.abs(), -signs.abs(), signs, -signs])
            far = supports.constrain(support, z.mean(1, True) + FAR * z.std(1, keepdim=True) * steps)[0]
            far = torch.where(far.isfinite(), far, values[:, :1].to(far))
        points[name] = torch.cat([values[:, [0, -1]], far.to(values.dtype)], 1)
    return points


def _data_figure(data: Datasets, with_arguments: bool) -> Tensor:
    """(data sets, points, 2). Where no density reads the other arguments, they count too."""
    names = [*data.call.arrays, *data.call.numbers] if with_arguments else []
    arrays = [*data.observed.values(), *map(data.leaf, names)]
    figure = torch.zeros(len(data), POINTS, 2, dtype=torch.float64, device="cpu")
    for index, array in enumerate(arrays):  # each takes two of the points, so that a large one hides few
        found, at = sketch(array), 2 * index % POINTS
        figure[:, at : at + 2, 0] += math.sqrt(1 + index) * found[:, 1:]
        figure[:, at : at + 2, 1] += math.sqrt(1 + index) * ROUNDING * found[:, :1]
    return figure


def _reduced(outputs: Outputs) -> Outputs:
    none = torch.zeros(next(iter(outputs.values())).shape[:2])
    return {
        kind: _summed([none, *(terms for (own, _), terms in outputs.items() if own == kind)])
        for kind in ("density", "other")
    }


def _side_by_side(tensors: Iterable[Tensor]) -> Tensor:
    """(data sets, points, values), in float64."""
    return torch.cat([tensor[..., None].flatten(2).double().cpu() for tensor in tensors], 2)


def _summed(terms: list[Tensor]) -> Tensor:
    """(data sets, points, 2): the sum, and what float32 may change in it where no terms cancel."""
    flat = _side_by_side(terms)
    tolerance = 1e-5 * (1 + flat.norm(dim=2)) + 2e-7 * flat.abs().sum(2)
    return torch.stack(
        [flat.sum(2).nan_to_num(-math.inf, math.inf, -math.inf), tolerance.nan_to_num(0, 0)], 2
    )
