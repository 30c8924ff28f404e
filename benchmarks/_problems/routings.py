"""How tokens spread over experts."""

import dataclasses
import math
import zlib

import numpy as np

from moe_jax._benchmarking import instruments

BUILT_IN = "uniform", "balanced", "skewed", "real"
# How many of 1,024 tokens chose each expert in layer 23 of granite-3.1-1b-a400m-instruct.
_REAL_COUNTS = (
    *(6, 18, 23, 26, 29, 39, 41, 64, 72, 92, 92, 106, 147, 195, 215, 223),
    *(232, 245, 295, 308, 311, 328, 346, 357, 384, 384, 422, 470, 501, 661, 699, 861),
)


@dataclasses.dataclass(frozen=True)
class Routing:
    """One that is built in, or else one with `weights` or with `ids`."""

    name: str
    weights: tuple[float, ...] = ()  # For each expert, unnormalised.
    ids: tuple[int, ...] = ()  # `top_k` for each token, repeated as needed.

    @property
    def checksum(self) -> str:
        """Tells apart, in result files, users' routings that have one name."""
        values = self.weights, self.ids
        return f"{zlib.crc32(repr(values).encode()):08x}" if any(values) else ""

    def fitting(self, experts: int, top_k: int) -> "Routing":
        """Itself, if a layer of these sizes can have it."""
        if len(self.ids) % top_k:
            raise ValueError(f"has {len(self.ids)} ids, which is no multiple of k = {top_k}")
        if max(self.ids, default=0) >= experts:
            raise ValueError(f"has the id {max(self.ids)}, but the last expert is {experts - 1}")
        if self.weights and len(self.weights) != experts:
            raise ValueError(f"has {len(self.weights)} weights for {experts} experts")
        if self.weights and (positive := np.count_nonzero(self.weights)) < top_k:
            raise ValueError(f"has {positive} positive weights, but a token needs {top_k} experts")
        return self

    def draw(self, rng: np.random.Generator, tokens: int, experts: int, top_k: int) -> np.ndarray:
        """[tokens, top_k]"""
        if self.ids:
            return np.resize(self.ids, (tokens, top_k))
        if self.weights:
            return _without_replacement(rng, tokens, np.array(self.weights), top_k)
        if self.name == "skewed":  # Zipf's law: the n-th most popular expert has a weight of 1/n.
            return _without_replacement(rng, tokens, 1 / (1 + rng.permutation(experts)), top_k)
        if self.name == "real":  # Any number of experts gets the same spread.
            places = (rng.permutation(experts) + 0.5) / experts
            weights = np.quantile(_REAL_COUNTS, places, method="hazen")
            return _without_replacement(rng, tokens, weights, top_k)
        if self.name == "balanced":  # TensorRT-LLM's.
            stride = math.ceil(experts / top_k)
            return (np.arange(tokens)[:, None] + stride * np.arange(top_k)) % experts
        return instruments.uniform_ids(rng, tokens, experts, top_k)


UNIFORM = Routing("uniform")


def _without_replacement(
    rng: np.random.Generator, tokens: int, weights: np.ndarray, top_k: int
) -> np.ndarray:
    """The first experts to finish a race whose times are exponential, at these rates."""
    with np.errstate(divide="ignore"):
        log_times = np.log(rng.exponential(size=(tokens, len(weights)))) - np.log(weights)
    return np.argsort(log_times)[:, :top_k]
