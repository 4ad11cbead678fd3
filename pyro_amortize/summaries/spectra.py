"""Fixed features of series and images: correlations, spectra and cycles."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pyro_amortize.summaries.moments import FLOOR

SERIES_BANDS, IMAGE_BANDS, THUMBNAIL = 10, 24, 4
MAX_CYCLES, PEAK_RATIO, OVERSAMPLING = 3, 4.0, 16


def autocorrelations(standard: Tensor, present: Tensor, lags: int) -> Tensor:
    """Of standardised rows (B, N, C) at the lags 1 to `lags`, each from the pairs that are present."""
    length = standard.shape[1] + lags

    def products(rows: Tensor) -> Tensor:
        power = torch.fft.rfft(rows, length, 1).abs().square()
        return torch.fft.irfft(power, length, 1)[:, 1 : lags + 1]

    pairs = products(present[..., None].to(standard.dtype))
    return (products(standard) / (pairs + 1)).flatten(1)


def series_spectrum(standard: Tensor) -> Tensor:
    """The log power of rows (B, N, C) in bands of frequency, whose widths grow geometrically."""
    power = torch.fft.rfft(standard, dim=1, norm="ortho").abs().square()
    return _banded(power, torch.arange(power.shape[1], device=power.device).double(), SERIES_BANDS)


def image_features(standard: Tensor) -> Tensor:
    """Of standardised images (B, H, W, C): the radial spectrum, roughness by direction, and centroid."""
    images, (height, width) = standard.movedim(3, 1), standard.shape[1:3]
    power = torch.fft.rfft2(images, norm="ortho").abs().square()
    down, across = (
        torch.fft.fftfreq(height, device=power.device),
        torch.fft.rfftfreq(width, device=power.device),
    )
    radius = min(height, width) * down[:, None].double().hypot(across.double())
    # Differences do not assume that the edges join, as a Fourier transform does.
    steps = [images.diff(n=order, dim=dim) for order in (1, 2) for dim in (2, 3)]
    steps += [images[..., 1:, 1:] - images[..., :-1, :-1], images[..., 1:, :-1] - images[..., :-1, 1:]]
    parts = [_banded(power.flatten(2).mT, radius.flatten(), IMAGE_BANDS)]
    parts += [(step.square().mean((2, 3)) + FLOOR).log() for step in steps]
    weights = functional.avg_pool2d(images, 3, 1, 1) ** 4 + FLOOR
    for mass in (weights.sum(3), weights.sum(2)):
        mass, places = mass / mass.sum(2, keepdim=True), torch.linspace(-1, 1, mass.shape[2]).to(mass)
        centre = mass @ places
        parts += [centre, ((mass @ places.square() - centre.square()).clamp_min(0) + 1e-6).log()]
    return torch.cat(parts, 1)


def thumbnail(images: Tensor) -> Tensor:
    """The means of a coarse grid of blocks of images (B, H, W, C)."""
    return functional.adaptive_avg_pool2d(images.movedim(3, 1), THUMBNAIL).flatten(1)


def _banded(power: Tensor, frequency: Tensor, bands: int) -> Tensor:
    """The log of the mean power (B, K, C) in each band that has any, as (B, k), without frequency zero."""
    band = (bands * frequency.clamp_min(1).log() / (frequency.max() + 1).log()).long()
    members = functional.one_hot(band, bands).to(power.dtype) * (frequency > 0)[:, None]
    members = members[:, members.any(0)]
    return ((members / members.sum(0)).T @ power + FLOOR).log().flatten(1)


def common_frequencies(standard: Tensor) -> list[float]:
    """The cycles per step at which series (B, N, C) share a sharp peak of power, as under a fixed season."""
    length = standard.shape[1]
    sample = standard[: max(2**22 // (OVERSAMPLING * standard[0].numel()), 16)]
    power = torch.fft.rfft(sample, OVERSAMPLING * length, 1).abs().square().mean(0).amax(1)
    found, reach = list[float](), 3 * OVERSAMPLING
    sides = functional.pad(power, (reach, reach), value=math.inf)
    height = power / (sides[: -2 * reach].maximum(sides[2 * reach :]) + FLOOR)
    is_peak = power == functional.max_pool1d(power[None], 2 * reach + 1, 1, reach)[0]
    for place in (height * is_peak).topk(min(MAX_CYCLES, len(power))).indices.tolist():
        if is_peak[place] and height[place] > PEAK_RATIO:
            period = OVERSAMPLING * length / place
            is_whole = abs(period - round(period)) < period**2 / (OVERSAMPLING * length)
            found.append(1 / (round(period) if is_whole else period))
    return found
