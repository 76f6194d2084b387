"""Gaussian process regression on the unit cube, for targets of about unit variance.

scikit-learn's has no prior on its length scales, which a search with twenty results needs, and
BoTorch would make the driver of a script's sweep import PyTorch.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize

Array: TypeAlias = NDArray[np.float64]
_ROOT_5, _LEAST_NOISE = 5**0.5, 1e-3


@dataclass(frozen=True)
class Kernel:
    """Matérn 5/2, with a length scale for each column."""

    lengths: Array
    signal: float
    noise: float

    def __call__(self, first: Array, second: Array) -> Array:
        r = _ROOT_5 * _distances(first / self.lengths, second / self.lengths)
        return np.asarray(self.signal * (1 + r + r * r / 3) * np.exp(-r))


def _distances(first: Array, second: Array) -> Array:
    squares = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def fitted_kernel(x: Array, y: Array) -> Kernel:
    """The most probable one. The same data is fitted only once."""
    return _fitted(x.tobytes(), y.tobytes(), x.shape[1])


@lru_cache(64)
def _fitted(x_bytes: bytes, y_bytes: bytes, columns: int) -> Kernel:
    x, y = np.frombuffer(x_bytes).reshape(-1, columns), np.frombuffer(y_bytes)
    # Points lie further apart in more dimensions, so the lengths that are expected grow too.
    prior = np.log([0.4 * columns**0.5] * columns + [1.0, 0.1])
    spread = np.array([0.8] * columns + [0.7, 1.5])

    def cost(logs: Array) -> tuple[float, Array]:
        scaled, (signal, noise) = x / np.exp(logs[:-2]), np.exp(logs[-2:])
        r = _ROOT_5 * _distances(scaled, scaled)
        decay = signal * np.exp(-r)
        gram, identity = (1 + r + r * r / 3) * decay, np.eye(len(y))
        factor = cho_factor(gram + (noise + _LEAST_NOISE) * identity, lower=True)
        inverse = cho_solve(factor, identity)
        weights = inverse @ y
        misfit = inverse - np.outer(weights, weights)
        pull = misfit * (5 / 3) * (1 + r) * decay
        by_length = pull.sum(1) @ scaled**2 - (scaled * (pull @ scaled)).sum(0)
        slope = np.append(by_length, [(misfit * gram).sum() / 2, noise * misfit.trace() / 2])
        off = (logs - prior) / spread
        value = y @ weights / 2 + np.log(factor[0].diagonal()).sum() + off @ off / 2
        return value, slope + off / spread

    logs = prior
    if len(y) > 1:
        bounds = list(zip(prior - 4 * spread, prior + 4 * spread, strict=True))
        logs = minimize(cost, prior, jac=True, bounds=bounds, options={"maxiter": 20}).x
    return Kernel(np.exp(logs[:-2]), float(np.exp(logs[-2])), np.exp(logs[-1]) + _LEAST_NOISE)


class Posterior:
    """Of the kernel's process plus a sum of `trends`, whose weights are standard normal."""

    def __init__(self, kernel: Kernel, x: Array, y: Array, trends: Array) -> None:
        self._kernel, self._x, self._trends = kernel, x, trends
        gram = kernel(x, x) + trends @ trends.T + kernel.noise * np.eye(len(x))
        self._factor = np.linalg.cholesky(gram)
        self._weights = cho_solve((self._factor, True), y)

    def _cross(self, x: Array, trends: Array) -> Array:
        return np.asarray(self._kernel(x, self._x) + trends @ self._trends.T)

    def mean(self, x: Array, trends: Array) -> Array:
        return np.asarray(self._cross(x, trends) @ self._weights)

    def mean_and_deviation(self, x: Array, trends: Array) -> tuple[Array, Array]:
        cross = self._cross(x, trends)
        explained = solve_triangular(self._factor, cross.T, lower=True, check_finite=False)
        variance = self._kernel.signal + (trends**2).sum(1) - (explained**2).sum(0)
        return cross @ self._weights, np.sqrt(np.maximum(variance, 1e-9))
