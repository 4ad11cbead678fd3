"""Classifier two-sample tests (Lopez-Paz and Oquab 2017): 0.5 is indistinguishable, 1 is separable."""

import warnings

import numpy as np
import torch
from numpy.typing import ArrayLike

from pyro_amortize.diagnostics.reports import compress, nonzero

MIN_DRAWS = 20
_FOLDS = 5
_MAX_QUICK_DRAWS = 2000


def c2st(reference: ArrayLike, draws: ArrayLike) -> float:
    """The C2ST of sbibm (Lueckmann et al. 2021, "Benchmarking simulation-based inference").

    Both samples, `(n, d)` or `(n,)`, are standardised by the reference. The score is the mean held-out
    accuracy of a network with two hidden layers of 10 d units, over five shuffled folds. It assumes
    independent draws, and is comparable only at equal n; the benchmark uses 10,000. For repeated or
    autocorrelated draws, use `compare`.
    """
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    first, second = _as_rows("reference", reference), _as_rows("draws", draws)
    if first.shape != second.shape:
        raise ValueError(
            f"For chance to be 0.5 the samples need one shape, but have {first.shape} and {second.shape}."
        )
    sd = first.std(0, ddof=1)
    inputs = (np.concatenate([first, second]) - first.mean(0)) / np.where(np.ptp(first, axis=0) > 0, sd, 1)
    width = 10 * first.shape[1]
    network = MLPClassifier((width, width), activation="relu", solver="adam", max_iter=10000, random_state=1)
    folds = KFold(_FOLDS, shuffle=True, random_state=1)
    labels = np.repeat([0, 1], len(first))
    return float(cross_val_score(network, inputs, labels, cv=folds, scoring="accuracy").mean())


def blocked_c2st(first: np.ndarray, second: np.ndarray) -> float:
    """A quick C2ST for `(n, d)` samples that may be chains or hold repeated draws.

    A classifier that meets a held-out draw's copy or neighbour in training scores by memory. So the folds
    are runs of consecutive draws, and copies share a fold.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.neural_network import MLPClassifier

    count = min(len(first), len(second), _MAX_QUICK_DRAWS)
    rows = np.concatenate([s[np.linspace(0, len(s) - 1, count).astype(int)] for s in (first, second)])
    rows = rows[:, np.ptp(rows, axis=0) > 0]
    if not rows.size:
        return 0.5
    ids = np.unique(rows, axis=0, return_inverse=True)[1].reshape(2, count)
    folds = np.concatenate([_folds(ids[0], ids[1]), _folds(ids[1], ids[0])])
    inputs = compress(rows)
    inputs = (inputs - inputs.mean(0)) / nonzero(inputs.std(0))
    labels = np.repeat([0, 1], count)
    # A short, fixed training of about 150 steps is what makes it quick.
    network = MLPClassifier(
        (32, 32), batch_size=count // 8, learning_rate_init=0.005, max_iter=12, random_state=1
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        predicted = cross_val_predict(network, inputs, labels, cv=PredefinedSplit(folds))
    return float(np.mean(predicted == labels))


def _folds(ids: np.ndarray, other_ids: np.ndarray) -> np.ndarray:
    """Cut a sample into equal runs, after moving each copy next to its first occurrence."""
    count = len(ids)
    _, first, inverse, copies = np.unique(ids, return_index=True, return_inverse=True, return_counts=True)
    # A value that both samples hold, or that is this common, is a true atom for the classifier to learn.
    is_atom = np.isin(ids, other_ids) | (copies[inverse] > max(count // 10, 5))
    position = np.where(is_atom, np.arange(count), first[inverse])
    return np.searchsorted(np.sort(position), position) * _FOLDS // count


def _as_rows(name: str, sample: ArrayLike) -> np.ndarray:
    rows = sample.detach().cpu().numpy() if isinstance(sample, torch.Tensor) else np.asarray(sample)
    if rows.ndim not in (1, 2) or len(rows) < MIN_DRAWS:
        raise ValueError(f"{name} must be (n, d) with at least {MIN_DRAWS} draws, but is {rows.shape}.")
    if not np.isfinite(rows).all():
        raise ValueError(f"{name} has NaN or infinite values.")
    return rows.reshape(len(rows), -1).astype(np.result_type(rows.dtype, np.float32))
