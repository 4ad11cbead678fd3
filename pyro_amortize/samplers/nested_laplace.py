"""Nested Laplace approximations: a normal for the field x at any hyperparameters t, and one for t itself.

As in INLA (Rue, Martino and Chopin 2009, https://doi.org/10.1111/j.1467-9868.2008.00700.x), the field is
fitted at a few anchors round the mode of t's Laplace marginal. Here the fits are then interpolated, so that
they make a conditional density q(x | t) that can be drawn from and weighed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Generator, Tensor
from torch.nn import functional

from pyro_amortize.randomness import normal_like
from pyro_amortize.samplers.arrow import ArrowFactor, BlendedFactor
from pyro_amortize.samplers.conditional import CHUNK, ConditionalFit, fit_conditionals
from pyro_amortize.samplers.interfaces import LogDensity, Split

MAX_RADIUS = 15.0  # sds of t, beyond which the fits are not extrapolated
REFIT_ERROR = 0.25  # the variance of the log weight, for each colour, at which the splines are too far off
MAX_FALL = 12.0  # nats of t's marginal, beyond which a draw has too little weight to be worth a fit
MAX_SHIFT = 20.0  # sds of x, by which a draw's own gradient may move its mean
MAX_INLINED = 2**16  # numbers in one data set's anchors
# e + a (sqrt(e^2 + 4) - 2.2178) has mean 0, and like the Cornish-Fisher expansion a skewness of 1.2 a.
KNEE, MEAN_ROOT, SKEW_OF_SLANT, MAX_SLANT = 2.0, 2.2178, 1.2, 0.6

ValueAndGrad = Callable[[Tensor], tuple[Tensor, Tensor]]


def stencil(size: int, like: Tensor) -> Tensor:
    """Points (K, k) that, with the origin, determine a quadratic: +-e_i, then (e_i + e_j) / sqrt(2)."""
    axes = torch.eye(size, dtype=like.dtype, device=like.device)
    rows, columns = torch.tril_indices(size, size, -1, device=like.device)
    return torch.cat([axes, -axes, (axes[rows] + axes[columns]) / math.sqrt(2)])


def anchor_design(size: int, like: Tensor) -> Tensor:
    """The anchors, in the sds of the hyperparameters' normal. The origin is the first."""
    inner = stencil(size, like)
    return torch.cat([0 * inner[:1], 1.4 * inner, -4 * inner[: 2 * size], -2 * inner[2 * size :]])


def fitting_cost(split: Split, gradient: float, draws: int) -> float:
    """About the work of one data set's fit and of some draws, if a gradient at one point costs `gradient`."""
    size, hyper = len(split.field), len(split.hyper)
    gradient *= 3  # the count takes no account of gathering rows from their groups
    step = (2 * split.colours + 4) * (gradient + size * (2e-8 + 4e-11 * split.border))
    return 6 * (hyper + 1) * (hyper + 2) * step + draws * (3 * gradient + 7e-8 * size)


def fit_marginal(
    target: LogDensity, split: Split, start: Tensor, max_steps: int = 25, max_scale: float = 1.5
) -> tuple[Tensor, Tensor, ConditionalFit]:
    """The location (B, k) and triangular scale of a normal fit to t's Laplace marginal, and x's fit there.

    Newton's method from the points `start` (B, d), within a trust region. The quadratic is taken over one sd
    each way, so it follows the marginal's mass where that is skewed or flat.
    """
    loc, field = split.part(start)
    loc, size = loc.clone(), loc.shape[1]
    centre = fit_field(target, split, loc, field)
    scale = torch.full_like(loc, 0.2).diag_embed()
    trust, offsets = torch.ones_like(loc[:, 0]), stencil(size, loc)
    rows = torch.arange(len(loc), device=loc.device)
    for _ in range(max_steps):
        own, here, basis = target.select(rows), centre.select(rows), scale[rows]
        around = fit_conditionals(own, split, loc[rows, None] + offsets @ basis.mT, here, 4).log_marginal
        rises = (around - here.log_marginal[:, None]).double().nan_to_num(-100, -100, -100)
        slope, precision = _quadratic(rises, size)
        values, vectors = torch.linalg.eigh(precision)
        values = values.abs().clamp(1 / 16, 1e4)
        root = basis.double() @ vectors * values.rsqrt()[:, None]
        whitened = (slope[:, None] @ vectors)[:, 0] * values.rsqrt()
        step = (root @ whitened[..., None])[..., 0].to(loc.dtype)
        reach = step.abs().amax(1)
        step = step * (trust[rows] / reach).clamp_max(1)[:, None]
        root = root * (max_scale / root.norm(dim=2, keepdim=True)).clamp_max(1)
        scale[rows] = new = _triangular(root).to(loc.dtype)
        change = (new.diagonal(dim1=1, dim2=2) / basis.diagonal(dim1=1, dim2=2)).log().abs().amax(1)

        there = _fit_at(own, split, loc[rows] + step, here, 10)
        is_better = there.log_marginal > here.log_marginal - 0.5
        loc[rows[is_better]] += step[is_better]
        centre.put(rows[is_better], there.select(is_better))
        trust[rows] = torch.where(is_better, 1.5, 0.3) * trust[rows].minimum(reach.clamp_min(0.5))
        is_done = (whitened.abs().amax(1) < 0.7) & (change < 0.5)
        if not len(rows := rows[~is_done & here.log_marginal.isfinite()]):
            break
    return loc, scale, centre


def fit_field(target: LogDensity, split: Split, hyper: Tensor, start: Tensor) -> ConditionalFit:
    """x's fit at `hyper` (B, k), from the fields `start` (B, size) with nothing known of the curvature."""
    narrow = ArrowFactor.diagonal_of(torch.full_like(start, 0.1), split.border, split.block)
    return _fit_at(target, split, hyper, ConditionalFit.start(start, narrow.columns), 30)


def _fit_at(
    target: LogDensity, split: Split, hyper: Tensor, start: ConditionalFit, steps: int
) -> ConditionalFit:
    return ConditionalFit(
        *(entry[:, 0] for entry in fit_conditionals(target, split, hyper[:, None], start, steps))
    )


def _quadratic(rises: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The slope and minus the Hessian of the quadratic that rises so on the `stencil`."""
    ahead, behind, across = rises.tensor_split([size, 2 * size], 1)
    slope, bend = (ahead - behind) / 2, ahead + behind
    rows, columns = torch.tril_indices(size, size, -1, device=rises.device)
    hessian = bend.diag_embed()
    along = (slope[:, rows] + slope[:, columns]) / math.sqrt(2) + (bend[:, rows] + bend[:, columns]) / 4
    limit = (
        0.9 * (bend[:, rows] * bend[:, columns]).abs().sqrt()
    )  # far from the mode, cubic terms pose as these
    hessian[:, rows, columns] = hessian[:, columns, rows] = (2 * (across - along)).clamp(-limit, limit)
    return slope, -hessian


def _triangular(root: Tensor) -> Tensor:
    """The Cholesky factor of root root'."""
    lower = torch.linalg.qr(root.mT).R.mT
    return lower * lower.diagonal(dim1=1, dim2=2).sign()[:, None]


@dataclass(frozen=True)
class NestedLaplace:
    """For B data sets, a normal for t, and q(x | t) = the law of mean(t) + T(t) s(e) for standard normal e.

    T and a first mean are cubic splines through the anchors' fits. A gradient at each t then corrects the
    mean, by a Newton step, and a second tests T. Where either is far off, as in the neck of a funnel, the
    field is fitted anew. `s` skews each coordinate as the third derivatives ask. Nothing here is random, so q
    is a proper density.

    Attributes:
        loc, scale: (B, k) and lower triangular (B, k, k), of t.
        log_marginal: (B, anchors), the Laplace approximation of log p(t, data) up to a constant.
        vectors: (B, anchors, 5, size). The mode, log l, log r, the drift and the slant of `s`.
        columns: (B, anchors, colours, size) of U, where T = diag(l) U diag(r). A hierarchy's scales mostly
            stretch T's rows or its columns, which on the log scale is linear.
    """

    target: LogDensity
    split: Split
    loc: Tensor
    scale: Tensor
    log_marginal: Tensor
    vectors: Tensor
    columns: Tensor

    @classmethod
    def fit(cls, target: LogDensity, split: Split, start: Tensor) -> Self:
        """From the points `start` (B, d)."""
        target.expect(20, len(target) * (2 * split.colours + 1) * len(split.hyper))
        loc, scale, centre = fit_marginal(target, split, start)
        anchors = loc[:, None] + anchor_design(loc.shape[1], loc) @ scale.mT
        fits = fit_conditionals(target, split, anchors, centre, 10, tolerance=0.03)
        usable = fits.log_marginal.isfinite()
        for entry, own in zip(fits[:4], centre, strict=False):
            entry[~usable] = own[(~usable).nonzero()[:, 0]]
        factor = ArrowFactor(fits.columns.flatten(0, 1), split.border)
        left = factor.columns.norm(dim=1)
        right = factor.diagonal / left
        widening, drift, slant = _skewed(fits)
        log_left, log_right = left.log().view_as(slant), right.log().view_as(slant) + widening
        vectors = torch.stack([fits.loc, log_left, log_right, drift, slant], 2)
        columns = factor.stretched(1 / left, 1 / right).columns.view_as(fits.columns)
        return cls(target, split, loc, scale, fits.log_marginal, vectors, columns)

    @property
    def mode(self) -> Tensor:
        """The field's (B, size), at `loc`."""
        return self.vectors[:, 0, 0]

    @property
    def sd(self) -> Tensor:
        """Of the field's normal at `loc`."""
        return self.vectors[:, 0, 1].exp()

    def __len__(self) -> int:
        return len(self.loc)

    def select(self, rows: Tensor) -> Self:
        tensors: Any = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, target=self.target.select(rows), **tensors)

    def whiten(self, hyper: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.scale.mT, hyper - self.loc[:, None], upper=True, left=False)

    def complete(self, rng: Generator, hyper: Tensor) -> tuple[Tensor, Tensor]:
        """Whole draws z (B, n, d) and log q(x | t), for `hyper` (B, n, k)."""
        return self._completed(hyper, normal_like(rng, self.mode[:, None].expand(-1, hyper.shape[1], -1)))

    def transport(self, hyper: Tensor, noise: Tensor) -> Tensor:
        """The same draws as a function of the field's standard normal `noise`."""
        return self._completed(hyper, noise)[0]

    def _completed(self, hyper: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        if found := self._in_machine_code(hyper, noise):
            z, log_q, is_off = found
            blocks = self._refitted(hyper, is_off)
        else:
            z, log_q = hyper.new_empty(*hyper.shape[:2], self.target.dim), torch.empty_like(hyper[..., 0])
            blocks = self._blocks(hyper, 1)
        for block, at in blocks:
            field, log_q[block] = at.drawn(noise[block])
            z[block] = self.split.join(hyper[block], field)
        return z, log_q

    def _in_machine_code(self, hyper: Tensor, noise: Tensor) -> list[Tensor] | None:
        """With the draws that must be fitted anew. torch is the faster on the products of a large field."""
        split, tensors = self.split, {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

        def drawn(value_and_grad: ValueAndGrad, x: Tensor, *own: Any) -> list[Tensor]:
            hyper, noise = x.split([len(split.hyper), len(split.field)], 2)
            at, is_off = replace(self, **dict(zip(tensors, own, strict=True)))._interpolated(
                value_and_grad, hyper
            )
            field, log_q = at.drawn(noise)
            return [split.join(hyper, field), log_q, is_off]

        if self.columns[0].numel() > MAX_INLINED:
            return None
        key = NestedLaplace, split.border, *split.hyper.tolist(), *split.field.tolist()
        return self.target.inlined(key, drawn, torch.cat([hyper, noise], 2), list(tensors.values()))

    def conditional_log_prob(self, z: Tensor) -> Tensor:
        """log q(x | t) of (B, n, d)."""
        (hyper, field), log_q = self.split.part(z), torch.empty_like(z[..., 0])
        for block, at in self._blocks(hyper, self.split.colours):
            skewed = at.factor.solve((field[block] - at.loc) / at.left) / at.right - at.shift
            skewed, flatness = skewed + at.slant * MEAN_ROOT, 1 - at.slant.square()
            noise = (skewed - at.slant * (skewed.square() + flatness * KNEE**2).sqrt()) / flatness
            log_q[block] = at.log_density(noise, (noise.square() + KNEE**2).sqrt())
        return log_q

    def _blocks(self, hyper: Tensor, copies: int) -> Iterator[tuple[Any, "_Conditionals"]]:
        """Indices into (B, n) with their conditionals. A draw that comes again has been fitted anew.

        Blocks fit the cache, when each draw takes `copies` of the field.
        """
        points = max(CHUNK // (copies * self.target.dim), 1)
        draws, count = min(hyper.shape[1], points), max(points // hyper.shape[1], 1)
        is_off = torch.zeros_like(hyper[..., 0], dtype=torch.bool)
        for rows in torch.arange(len(self), device=hyper.device).split(count):
            own = self.select(rows) if count < len(self) else self
            for draw in range(0, hyper.shape[1], draws):
                block = slice(int(rows[0]), int(rows[-1]) + 1), slice(draw, draw + draws)
                at, is_off[block] = own._interpolated(own.target.value_and_grad, hyper[block])
                yield block, at
        yield from self._refitted(hyper, is_off)

    def _interpolated(self, value_and_grad: ValueAndGrad, hyper: Tensor) -> tuple["_Conditionals", Tensor]:
        """The splines' conditionals, and where they are too far off."""
        split, weights = self.split, _spline_weights(self.whiten(hyper))
        loc, left, right, drift, slant = (weights @ vectors for vectors in self.vectors.unbind(2))
        right = right.exp_().maximum(_least_sd(loc).div_(left.exp_()))
        factor, log_det = BlendedFactor(self.columns, weights, split.border), (left * right).log_().sum(2)
        at = _Conditionals(loc, left, factor, right, drift, slant.clamp_(-0.9, 0.9), log_det)
        step, log_marginal, error = at.tested(value_and_grad, split, hyper)
        # A poor T understates the marginal, so the anchors' own have a say.
        anchored, floor = (
            (weights @ self.log_marginal[..., None])[..., 0],
            self.log_marginal[:, :1] - MAX_FALL,
        )
        is_off = (error > REFIT_ERROR * split.colours) & ((log_marginal > floor) | (anchored > floor))
        return at._replace(shift=step.add_(drift).nan_to_num_(0).clamp_(-MAX_SHIFT, MAX_SHIFT)), is_off

    def _refitted(self, hyper: Tensor, is_off: Tensor) -> Iterator[tuple[Any, "_Conditionals"]]:
        """The conditionals of these draws, by Newton's method from the splines'."""
        split, places = self.split, is_off.nonzero()
        for part in (
            places.split(max(4 * CHUNK // (split.colours * self.target.dim), 1)) if len(places) else ()
        ):
            rows, index = part[:, 0], (part[:, :1], part[:, 1:])
            offsets = (hyper[index] - self.loc[rows, None]).mT
            weights = _spline_weights(
                torch.linalg.solve_triangular(self.scale[rows], offsets, upper=False).mT
            )
            loc, left, right = _blended(self.vectors, rows, weights[:, 0]).unbind(1)[:3]
            factor = ArrowFactor(_blended(self.columns, rows, weights[:, 0]), split.border)
            factor = factor.stretched(left.exp(), right.exp().maximum(_least_sd(loc) / left.exp()))
            start = ConditionalFit.start(loc, factor.columns)
            fits = fit_conditionals(self.target.select(rows), split, hyper[index], start, 6)
            factor, (widening, drift, slant) = ArrowFactor(fits.columns[:, 0], split.border), _skewed(fits)
            right = widening.exp().maximum(_least_sd(fits.loc) / factor.diagonal[:, None])
            log_det = (factor.diagonal[:, None] * right).log().sum(2)
            yield index, _Conditionals(fits.loc, loc.new_ones(()), factor, right, drift, slant, log_det)


def _blended(anchors: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """The sums of `anchors[rows]` (m, K, ...) with `weights` (m, K), with no copy of them for each row."""
    places = rows[:, None] * anchors.shape[1] + torch.arange(anchors.shape[1], device=rows.device)
    sums = functional.embedding_bag(
        places, anchors.flatten(0, 1).flatten(1), mode="sum", per_sample_weights=weights
    )
    return sums.unflatten(1, anchors.shape[2:])


def _least_sd(loc: Tensor) -> Tensor:
    """Closer draws would round to their population's mean, where a funnel's density has a false spike."""
    return loc.abs().mul_(4 * torch.finfo(loc.dtype).eps)


def _skewed(fits: ConditionalFit) -> tuple[Tensor, Tensor, Tensor]:
    """The log of a widening of T's columns, the drift in their new units, and the slant."""
    slant = MAX_SLANT * (fits.skew / (SKEW_OF_SLANT * MAX_SLANT)).tanh()
    return _widening(slant), fits.drift / _widening(slant).exp(), slant


def _widening(slant: Tensor) -> Tensor:
    """A skewed density is wider than its curvature says: by this log factor for a Poisson count."""
    return (SKEW_OF_SLANT * slant).square() / 4


class _Conditionals(NamedTuple):
    """x = loc + left U right (shift + s(e)), for each of (B, n) draws of t."""

    loc: Tensor
    left: Tensor
    factor: BlendedFactor | ArrowFactor
    right: Tensor
    shift: Tensor
    slant: Tensor
    log_det: Tensor

    def tested(
        self, value_and_grad: ValueAndGrad, split: Split, hyper: Tensor, width: float = 0.1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The Newton step from `loc` in T's units, the Laplace marginal, and about the log weight's variance.

        That is |step|^2 + |E|^2 / 2 for E = T' H T - I, and E times fixed signs estimates |E|.
        """
        signs = (torch.arange(self.loc.shape[2], device=hyper.device).square() % 101 < 50) * 2 - 1
        probe = self.left * self.factor.times(self.right * signs)
        points = torch.cat([self.loc, self.loc.add(probe, alpha=width)], 1)
        values, gradients = value_and_grad(split.join(torch.cat([hyper, hyper], 1), points))
        step, beside = (
            self.factor.transposed_times(gradient * self.left).mul_(self.right)
            for gradient in split.part(gradients)[1].chunk(2, 1)
        )
        excess = (step - beside) / width - signs * (2 * _widening(self.slant)).exp()
        rise = step.square().sum(2) / 2
        return step, values.chunk(2, 1)[0] + self.log_det + rise, 2 * rise + excess.square().sum(2) / 2

    def drawn(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The field for this standard normal noise, and its log density."""
        root = noise.square().add_(KNEE**2).sqrt_()
        log_q = self.log_density(noise, root)
        skewed = torch.addcmul(self.shift, self.slant, root - MEAN_ROOT).add_(noise)
        return self.loc.addcmul(self.left, self.factor.times(self.right * skewed)), log_q

    def log_density(self, noise: Tensor, root: Tensor) -> Tensor:
        terms = (self.slant * noise).div_(root).add_(1).log_().addcmul_(noise, noise, value=0.5)
        return -terms.sum(2) - self.log_det - noise.shape[2] * math.log(2 * math.pi) / 2


def _spline_weights(points: Tensor) -> Tensor:
    """The anchors' weights (B, n, anchors) in the cubic polyharmonic spline (Duchon 1977) at whitened t."""
    design = anchor_design(points.shape[2], points).double()

    def basis(at: Tensor) -> Tensor:
        squares = torch.addmm(at.square().sum(1, keepdim=True) + design.square().sum(1), at, -2 * design.T)
        return torch.cat([squares.clamp_min_(0).sqrt().mul_(squares), at, torch.ones_like(at[:, :1])], 1)

    known = basis(design)
    system = torch.cat([known, functional.pad(known[:, len(design) :].T, (0, points.shape[2] + 1))])
    near = points * (MAX_RADIUS / points.square().sum(2, keepdim=True).sqrt()).clamp_max(1)
    weights = basis(near.flatten(0, 1).double()) @ system.inverse()[:, : len(design)]
    return weights.to(points.dtype).unflatten(0, points.shape[:2])
