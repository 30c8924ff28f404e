"""The weights of a set of experts."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.typing import DTypeLike

from moe_jax._base import checks
from moe_jax._experts.activations import ActivationLike, resolve_activation
from moe_jax._quant.array import Matrix, checked_matrix, is_quantized

MATRICES = "w_gate", "w_up", "w_down"
SHARED = "shared_"  # Starts the names of the shared expert's arrays, which lack the axis E.
# E experts, hidden size H, intermediate size I.
AXES = {
    "w_gate": "EHI",
    "w_up": "EHI",
    "w_down": "EIH",
    "b_gate": "EI",
    "b_up": "EI",
    "b_down": "EH",
}
# Adapters of rank R. A matrix that has them stands for w + A · B.
ADAPTER_AXES = {
    "lora_a_gate": "EHR",
    "lora_b_gate": "ERI",
    "lora_a_up": "EHR",
    "lora_b_up": "ERI",
    "lora_a_down": "EIR",
    "lora_b_down": "ERH",
}
EVERY_AXES = AXES | ADAPTER_AXES

type Adapter = tuple[jax.Array, jax.Array]  # A and B.
# For an array's name: into how many parts a `shard_map` has split each of its axes.
type Shards = Callable[[str], tuple[int, ...]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """A pytree of E stacked MLPs, with matrices in Flax's [in, out] order.

    Each matrix is an array or a `QuantizedArray`.

    Attributes:
      w_gate: [E, H, I], or None for an ungated activation.
      w_up: [E, H, I].
      w_down: [E, I, H].
      b_gate: [E, I], or None.
      b_up: [E, I], or None.
      b_down: [E, H], or None.
      lora_a_gate: [E, H, R], or None. With it, the gate's matrix stands for `w_gate` + A · B.
      lora_b_gate: [E, R, I], or None. Any factor such as alpha / rank is part of it.
      lora_a_up: [E, H, R], or None.
      lora_b_up: [E, R, I], or None.
      lora_a_down: [E, I, R], or None.
      lora_b_down: [E, R, H], or None.
    """

    w_gate: Matrix | None
    w_up: Matrix
    w_down: Matrix
    b_gate: jax.Array | None = None
    b_up: jax.Array | None = None
    b_down: jax.Array | None = None
    _: dataclasses.KW_ONLY
    lora_a_gate: jax.Array | None = None
    lora_b_gate: jax.Array | None = None
    lora_a_up: jax.Array | None = None
    lora_b_up: jax.Array | None = None
    lora_a_down: jax.Array | None = None
    lora_b_down: jax.Array | None = None

    @property
    def num_experts(self) -> int:
        return self.w_up.shape[-3]

    @property
    def hidden_size(self) -> int:
        return self.w_up.shape[-2]

    @property
    def intermediate_size(self) -> int:
        return self.w_up.shape[-1]


def matrices_in(experts: Experts) -> dict[str, Any]:
    return {name: w for name in MATRICES if (w := getattr(experts, name)) is not None}


def up_projections(experts: Experts) -> list[tuple[Matrix, jax.Array | None]]:
    """The (matrix, bias) pairs whose results are the activation's arguments, in order."""
    gate = [] if experts.w_gate is None else [(experts.w_gate, experts.b_gate)]
    return [*gate, (experts.w_up, experts.b_up)]


def prefix_of(name: str) -> str:
    """`SHARED` for one of the shared expert's arrays, and otherwise nothing."""
    return SHARED if name.startswith(SHARED) else ""


def adapter_names(matrix: str) -> tuple[str, str]:
    """Those of A and B, for a matrix such as "w_up" or "shared_w_up"."""
    return matrix.replace("w_", "lora_a_"), matrix.replace("w_", "lora_b_")


def adapter_of(experts: Experts, matrix: str) -> Adapter | None:
    """For one of `MATRICES`."""
    a, b = (getattr(experts, name) for name in adapter_names(matrix))
    return None if a is None else (a, b)


def cast_experts(experts: Experts, dtype: DTypeLike | None) -> Experts:
    """Quantised matrices stay as they are, and with no `dtype` everything does."""

    def cast(w: Any) -> Any:
        return w if dtype is None or is_quantized(w) else w.astype(dtype)

    return jax.tree.map(cast, experts, is_leaf=is_quantized)


def whole_sizes(w_up: Matrix, shards: Shards | None) -> dict[str, int]:
    """E, H and I of the whole layer."""
    parts = shards("w_up") if shards else (1, 1, 1)
    return {axis: size * n for axis, size, n in zip("EHI", w_up.shape, parts, strict=True)}


def shape_of(name: str, sizes: dict[str, int], shards: Shards | None) -> tuple[int, ...]:
    parts = shards(name) if shards else (1, 1, 1)
    return tuple(sizes[axis] // n for axis, n in zip(EVERY_AXES[name], parts, strict=False))


def checked_experts(
    experts: Experts, activation: ActivationLike, shards: Shards | None = None
) -> Experts:
    """Returns `experts` with JAX arrays in it, or raises.

    The constructor cannot check, because a pytree must take any leaves: specs, masks, stacks.
    """
    checks.instance("experts", experts, Experts)
    if resolve_activation(activation).is_gated:
        if experts.w_gate is None:
            raise ValueError(
                f"activation {activation!r} is gated, but experts.w_gate is None. "
                "Give a w_gate, or use an ungated activation such as 'gelu'."
            )
    elif experts.w_gate is not None or experts.b_gate is not None:
        raise ValueError(
            f"activation {activation!r} is ungated, so experts.w_gate and experts.b_gate must be "
            "None. To use them, choose a gated activation such as 'swiglu'."
        )
    arrays: dict[str, Any] = {
        name: (checked_matrix if name in MATRICES else checks.floats)(
            f"experts.{name}", getattr(experts, name)
        )
        for name in EVERY_AXES
        if getattr(experts, name) is not None or name in ("w_up", "w_down")
    }
    checks.rank("experts.w_up", arrays["w_up"], 3, "[E, H, I]")
    sizes = whole_sizes(arrays["w_up"], shards)
    checks.count("E, the number of experts,", sizes["E"], most=checks.MAX_EXPERTS)
    checks.count("H, the hidden size of experts.w_up,", sizes["H"])
    checks.count("I, the intermediate size of experts.w_up,", sizes["I"])
    if adapters := [name for name in arrays if name in ADAPTER_AXES]:
        _check_pairs(arrays)
        axes = ADAPTER_AXES[first := adapters[0]]
        checks.rank(f"experts.{first}", arrays[first], 3, f"[{', '.join(axes)}]")
        sizes["R"] = arrays[first].shape[axes.index("R")]
        checks.count(f"R, the rank of experts.{first},", sizes["R"])
    for name, array in arrays.items():
        expected = shape_of(name, sizes, shards)
        checks.shape(f"experts.{name}", array, expected, f"[{', '.join(EVERY_AXES[name])}]")
    return dataclasses.replace(experts, **arrays)


def _check_pairs(names: Collection[str]) -> None:
    for matrix in MATRICES:
        a, b = adapter_names(matrix)
        for given, needed in (a, b), (b, a), (a, matrix):
            if given in names and needed not in names:
                raise ValueError(
                    f"experts.{given} is set, but experts.{needed} is None. An adapter is a pair "
                    "A and B, beside the matrix that it adds to."
                )
