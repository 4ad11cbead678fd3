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
# e + a (sqrt(e^2 + 4) - 2.2178) has mean 0, and like the Cornish-Fisher expansion a skewness of 1.2 a.
KNEE, MEAN_ROOT, SKEW_OF_SLANT, MAX_SLANT = 2.0, 2.2178, 1.2, 0.6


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
        return self._completed(hyper, lambda block, loc: normal_like(rng, loc))

    def transport(self, hyper: Tensor, noise: Tensor) -> Tensor:
        """The same draws as a function of the field's standard normal `noise`."""
        return self._completed(hyper, lambda block, loc: noise[block])[0]

    def _completed(self, hyper: Tensor, noise: Callable[[Any, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        z, log_q = hyper.new_empty(*hyper.shape[:2], self.target.dim), torch.empty_like(hyper[..., 0])
        for block, at in self._blocks(hyper, 1):
            own = noise(block, at.loc)
            root = own.square().add_(KNEE**2).sqrt_()
            log_q[block] = at.log_density(own, root)
            skewed = torch.addcmul(at.shift, at.slant, root.sub_(MEAN_ROOT)).add_(own)
            z[block] = self.split.join(
                hyper[block], at.loc.addcmul(at.left, at.factor.times(at.right * skewed))
            )
        return z, log_q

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
        split, points = self.split, max(CHUNK // (copies * self.target.dim), 1)
        draws, count = min(hyper.shape[1], points), max(points // hyper.shape[1], 1)
        weights, doubts = _spline_weights(self.whiten(hyper)), []
        for row in range(0, len(self), count):
            rows = slice(row, row + count)
            target = self.target.select(torch.arange(len(self), device=hyper.device)[rows])
            for draw in range(0, hyper.shape[1], draws):
                block = rows, slice(draw, draw + draws)
                loc, left, right, drift, slant = (weights[block] @ v for v in self.vectors[rows].unbind(2))
                right = right.exp_().maximum(_least_sd(loc).div_(left.exp_()))
                log_det = (left * right).log_().sum(2)
                factor = BlendedFactor(self.columns[rows], weights[block], split.border)
                at = _Conditionals(loc, left, factor, right, drift, slant.clamp_(-0.9, 0.9), log_det)
                step, log_marginal, error = at.tested(target, split, hyper[block])
                # A poor T understates the marginal, so the anchors' own have a say.
                log_marginal = log_marginal.fmax((weights[block] @ self.log_marginal[rows, :, None])[..., 0])
                is_off = error > REFIT_ERROR * split.colours
                is_off &= log_marginal > self.log_marginal[rows, :1] - MAX_FALL
                shift = step.add_(drift).nan_to_num_(0).clamp_(-MAX_SHIFT, MAX_SHIFT)
                yield block, at._replace(shift=shift)
                if is_off.any():
                    off = is_off.nonzero()
                    columns = factor.formed(is_off).stretched(left[is_off], right[is_off]).columns
                    doubts.append((off[:, 0] + row, off[:, 1] + draw, loc[is_off], columns))
                if sum(columns.numel() for *_, columns in doubts) > 4 * CHUNK:
                    yield self._refitted(hyper, *map(torch.cat, zip(*doubts, strict=True)))
                    doubts = []
        if doubts:
            yield self._refitted(hyper, *map(torch.cat, zip(*doubts, strict=True)))

    def _refitted(
        self, hyper: Tensor, rows: Tensor, draws: Tensor, loc: Tensor, columns: Tensor
    ) -> tuple[Any, "_Conditionals"]:
        index, start = (rows[:, None], draws[:, None]), ConditionalFit.start(loc, columns)
        fits = fit_conditionals(self.target.select(rows), self.split, hyper[index], start, 6)
        factor, (widening, drift, slant) = ArrowFactor(fits.columns[:, 0], self.split.border), _skewed(fits)
        right = widening.exp().maximum(_least_sd(fits.loc) / factor.diagonal[:, None])
        log_det = (factor.diagonal[:, None] * right).log().sum(2)
        return index, _Conditionals(fits.loc, loc.new_ones(()), factor, right, drift, slant, log_det)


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
        self, target: LogDensity, split: Split, hyper: Tensor, width: float = 0.1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The Newton step from `loc` in T's units, the Laplace marginal, and about the log weight's variance.

        That is |step|^2 + |E|^2 / 2 for E = T' H T - I, and E times fixed signs estimates |E|.
        """
        signs = (torch.arange(self.loc.shape[2], device=hyper.device).square() % 101 < 50) * 2 - 1
        probe = self.left * self.factor.times(self.right * signs)
        points = torch.cat([self.loc, self.loc.add(probe, alpha=width)], 1)
        values, gradients = target.value_and_grad(split.join(hyper.repeat(1, 2, 1), points))
        step, beside = (
            self.factor.transposed_times(gradient * self.left).mul_(self.right)
            for gradient in split.part(gradients)[1].chunk(2, 1)
        )
        excess = (step - beside) / width - signs * (2 * _widening(self.slant)).exp()
        rise = step.square().sum(2) / 2
        return step, values.chunk(2, 1)[0] + self.log_det + rise, 2 * rise + excess.square().sum(2) / 2

    def log_density(self, noise: Tensor, root: Tensor) -> Tensor:
        terms = (self.slant * noise).div_(root).add_(1).log_().addcmul_(noise, noise, value=0.5)
        return -terms.sum(2) - self.log_det - noise.shape[2] * math.log(2 * math.pi) / 2


def _spline_weights(points: Tensor) -> Tensor:
    """The anchors' weights (B, n, anchors) in the cubic polyharmonic spline (Duchon 1977) at whitened t."""
    design = anchor_design(points.shape[2], points).double()

    def basis(at: Tensor) -> Tensor:
        return torch.cat([torch.cdist(at, design).pow_(3), at, torch.ones_like(at[:, :1])], 1)

    known = basis(design)
    system = torch.cat([known, functional.pad(known[:, len(design) :].T, (0, points.shape[2] + 1))])
    near = points * (MAX_RADIUS / points.norm(dim=2, keepdim=True)).clamp_max(1)
    weights = basis(near.flatten(0, 1).double()) @ system.inverse()[:, : len(design)]
    return weights.to(points.dtype).unflatten(0, points.shape[:2])
