"""Finding a model's latent field: the effects or states that are near normal once their scales are given."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_amortize.errors import unless_invalid
from pyro_amortize.program import supports
from pyro_amortize.program.execution import Kind
from pyro_amortize.program.layout import Layout, take
from pyro_amortize.program.probing import groups_are_independent
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import seeded
from pyro_amortize.samplers.interfaces import Split

Parameters = dict[tuple[str, str], Tensor]  # by site and name


@dataclass(frozen=True)
class Field:
    """Which latent sites are the field. It holds names and no sizes, so it serves any number of groups.

    Attributes:
        hyper: The sites outside the field: its scales, correlations and other hyperparameters.
        grouped: The field's sites that fall into independent groups, with the dimension that runs over them.
    """

    hyper: list[str]
    grouped: dict[str, int]

    def split(self, layout: Layout, device: torch.device) -> Split:
        """Positions in z. The field's other sites are the border."""
        order = torch.arange(layout.size, dtype=layout.dtype, device=device)
        at = {name: value[0, 0].long() for name, value in layout.unpack(order[None, None]).items()}
        others = [value.flatten() for name, value in at.items() if name not in {*self.hyper, *self.grouped}]
        border = torch.cat([order[:0].long(), *others]).flip(0)  # a factor draws its last coordinates first
        rows = [
            at[name].movedim(dim, -1).reshape(-1, at[name].shape[dim]) for name, dim in self.grouped.items()
        ]
        hyper = torch.cat([at[name].flatten() for name in self.hyper])
        return Split(
            hyper, torch.cat([border, *(row.flatten() for row in rows)]), len(border), sum(map(len, rows))
        )


def find_field(program: Program, max_hyper: int = 16, max_site: int = 6) -> Field | None:
    """The model's field, or None unless it is a hierarchy with at most `max_hyper` hyperparameters.

    Sites that belong to groups, or have more than `max_site` coordinates, are in the field, and small
    constrained ones are not. Any other joins it unless it scales the field, which shows in the parameters of
    the distributions: it moves the spread of a site that the field is in or moves (a centred model), or its
    effect and the field's do not add up (a non-centred one). This is a guess, which only chooses a guide.
    """
    layout = program.example.layout
    if not program.is_differentiable:
        return None
    real = [name for name, site in layout.latent.items() if site.support is constraints.real]
    field = [
        name
        for name, site in layout.latent.items()
        if name in layout.local or (layout.sizes[name] > max_site and (name in real or site.batch_dim))
    ]
    field = field or sorted(real, key=layout.sizes.__getitem__)[-1:]
    found = None  # also if the model rejects the experiment's values
    with seeded(0), torch.no_grad(), program.model.isolated(), unless_invalid():
        experiment = _Experiment(program)
        candidates = [[name for name in real if name not in field]]
        while candidates:  # by halves, since a series may be hundreds of sites
            names = candidates.pop()
            first, second = names[: len(names) // 2], names[len(names) // 2 :]
            if not experiment.scales(second, field) and not experiment.scales(first, field + second):
                field += names
            elif first:
                candidates += [first, second]
        hyper = [name for name in layout.latent if name not in field]
        size = sum(layout.sizes[name] for name in hyper)
        if 0 < size <= min(max_hyper, layout.size - 3) and experiment.scales(hyper, field, with_noise=False):
            found = Field(hyper, {})
    with seeded(0), torch.no_grad(), program.model.isolated():
        return found and _grouped(program, found)


def _grouped(program: Program, field: Field, max_tried: int = 8) -> Field:
    """The grouping of fewest colours whose groups are independent."""
    layout, device = program.example.layout, program.model.device
    candidates: dict[object, dict[str, int]] = {}
    for name in (name for name in layout.latent if name not in field.hyper):
        for dim, (length, plate) in enumerate(
            zip(layout.unconstrained_shapes[name], layout.sites[name].plates, strict=False)
        ):
            for key in (length, (length, plate), (name, dim)) if length > 1 else ():
                candidates.setdefault(key, {}).setdefault(name, dim)
    fields = [replace(field, grouped=dict(sorted(grouped.items()))) for grouped in candidates.values()]
    fields.sort(
        key=lambda candidate: (candidate.split(layout, device).colours, list(candidate.grouped.items()))
    )
    return next(
        (own for own in fields[:max_tried] if groups_are_independent(program.probe, own.grouped)), field
    )


class _Experiment:
    """The parameters of every site's distribution, with some latents moved from a point near the origin."""

    def __init__(self, program: Program) -> None:
        self.program, layout = program, program.example.layout
        z = 0.3 * torch.randn(1, 2, layout.size, dtype=layout.dtype, device=program.model.device)
        z[:, 1] = z[:, 0] + 0.2 * z[:, 1].sign() + z[:, 1] / 3
        self.free = take(layout.unpack(z), 0)
        self.still = self._run([])

    def scales(self, names: list[str], field: list[str], with_noise: bool = True) -> bool:
        """Whether these sites scale the field; or, `with_noise`, the noise on what the field predicts."""
        by_names, by_field, by_both = self._run(names), self._run(field), self._run(names + field)
        field_moves = {key for key, value in by_field.items() if not value.equal(self.still[key])}
        touched = {*field, *(site for site, _ in field_moves if with_noise)}
        for key, still in self.still.items():
            first, second, both = (moved[key] - still for moved in (by_names, by_field, by_both))
            if key in field_moves:
                if (both - first - second).norm() > 1e-3 * first.norm() + 1e-5 * (still.norm() + both.norm()):
                    return True
            elif key[0] in touched and key[1] != "loc" and first.any():
                return True
        return False

    def _run(self, moved: list[str]) -> Parameters:
        program, chosen = self.program, set(moved)
        given = program.probe.points[0] | {
            name: pair[int(name in chosen)] for name, pair in self.free.items()
        }
        visits = program.probe.instance.run(given, self.free)
        return {
            (site, name): value.double().nan_to_num(0, 0, 0)
            for site, visit in visits.items()
            if visit.kind in (Kind.LATENT, Kind.OBSERVED)
            for name, value in _linked(visit.base).items()
        }


def _linked(distribution: Any) -> dict[str, Tensor]:
    """A distribution's parameters on the scale of their usual link: the logarithm, the logit, or none."""
    found: dict[str, Tensor] = {}
    for name, value in vars(distribution).items():
        if isinstance(value, Distribution):
            found |= _linked(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            lower, upper = supports.bounds(
                getattr(distribution, "arg_constraints", {}).get(name, constraints.real)
            )
            found[name] = value if lower is None else value.log() if upper is None else value.logit()
    return found
