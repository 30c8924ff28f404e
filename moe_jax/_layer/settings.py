"""The layer's settings. Each is declared here once, for NNX, Linen and `load_layer`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.typing import Initializer
from jax.typing import DTypeLike

from moe_jax._backends.choice import BACKEND_NAMES
from moe_jax._base import checks
from moe_jax._experts.activations import Activation, ActivationLike, resolve_activation
from moe_jax._experts.weights import MATRICES, SHARED, prefix_of
from moe_jax._parallel.config import Parallel, check_batch_invariant
from moe_jax._parallel.layout import Layout
from moe_jax._quant.format import FormatLike, WeightFormat, resolve_format
from moe_jax._quant.training import check_compute_format
from moe_jax._routing.rule import DEFAULT_RULE, RoutingRule, check_rule

ONLY_TO_BUILD = "kernel_init", "down_init", "router_init", "bias_init", "param_metadata"
OF_ADAPTERS = "lora_rank", "lora_alpha", "lora_targets", "lora_dtype"
# By the prefix of some matrices' names: the setting that says how they are held.
FORMAT_SETTINGS = {"": "weight_format", SHARED: "shared_weight_format"}
_LECUN_NORMAL = jax.nn.initializers.lecun_normal()


def _setting(default: Any, check: Callable[..., Any], **options: Any) -> Any:
    """`check(name, value, **options)` raises for a bad value."""
    return dataclasses.field(
        default=default, metadata={"check": functools.partial(check, **options)}
    )


def _check_activation(_: str, activation: Any) -> None:
    resolve_activation(activation)


def _check_format(_: str, weight_format: Any) -> None:
    resolve_format(weight_format)


def _check_initializer(name: str, init: Any) -> None:
    if not callable(init):
        raise TypeError(f"{name} must be a function of (key, shape, dtype), but got {init!r}.")


def _check_targets(name: str, targets: Any) -> None:
    if not (targets if isinstance(targets, tuple) else targets in ("routed", "all")):
        raise ValueError(
            f"{name} must be 'routed', 'all' or a tuple of names such as ('w_up',), "
            f"but got {targets!r}."
        )


@dataclasses.dataclass(eq=False, repr=False)
class Settings:
    """The base of both modules, whose docstrings end with this list.

    Args:
      hidden_size: H, the width of a token.
      intermediate_size: I, the width inside an expert.
      num_experts: E.
      top_k: How many experts each token goes to.
      activation: "swiglu", "geglu", "relu", "relu2", "gelu", "silu", "identity", a
        `ClampedSwiGLU`, a `SoftcappedSwiGLU`, or an element-wise function of (up) or (gate, up).
      routing: How router logits become experts and weights.
      use_bias: Whether every expert's projections have biases, the shared expert's too.
      use_router_bias: Whether the router's logits have a trained bias.
      use_selection_bias: Whether there is a `SelectionBias`, which steers only the choice.
      use_router_norm: Whether the router's input goes through an RMS norm, `router_norm_scale`.
      needs_router_input: Whether a call must pass `router_input`, as the router does not read x.
      logit_scale: Multiplies the router's logits.
      logit_cap: If set to c, the logits then become c · tanh(logits / c).
      use_expert_scale: Whether a trained `expert_scale` multiplies each expert's routing weights.
      routing_table_size: If not 0, a `RoutingTable` of this many rows gives each token's experts
        by its id, and the router only weighs them.
      num_identity_experts: How many more experts the router can choose, after the E real ones,
        that give back their input.
      latent_size: If not 0, the routed experts work at this width rather than H, between the
        projections `w_latent_in` and `w_latent_out`.
      use_latent_norm: Whether their sum goes through an RMS norm, `latent_norm_scale`.
      shared_intermediate_size: The width inside an expert that every token goes to; 0 for none.
      use_shared_gate: Whether sigmoid(x · shared_w_router) weighs the shared expert.
      shared_activation: The shared expert's activation, by default `activation`.
      shared_scale: Multiplies the shared expert's output.
      use_output_bias: Whether `b_output` is added to the layer's output.
      use_output_norm: Whether the output then goes through an RMS norm, `output_norm_scale`.
      norm_epsilon: What the layer's norms add to the mean square.
      dtype: The dtype of the experts' arithmetic and of the output; by default the common one of
        x and the parameters. Parameters of another dtype are cast on every call.
      param_dtype: The dtype that parameters are created in.
      router_dtype: The dtype of the router's logits.
      weight_format: A `WeightFormat` or its name, to hold the routed experts quantised and frozen.
      shared_weight_format: The same for the shared expert. The two formats may differ.
      compute_format: A `WeightFormat` or its name, to train in. The parameters stay floats, and
        the forward pass is that of `quantize(layer, compute_format)`.
      batch_invariant: Whether a token's output has the same bits whatever else is in its batch.
      lora_rank: If not 0, the rank R of adapters: a matrix w then stands for w + alpha / R · A · B.
      lora_alpha: Their alpha, by default R.
      lora_targets: The matrices that have them: "routed", "all" for the shared expert's too, or a
        tuple of names such as `("w_up", "shared_w_down")`.
      lora_dtype: The dtype that adapters are created in. It has no say in the output's dtype.
      backend: "auto", "hopper", "triton", "xla" or "reference".
      parallel: A `Parallel`, to spread the layer over a mesh. The experts are created sharded.
      kernel_init: Initialises expert matrices. It is called for one expert at a time, with shape
        [1, in, out], so any of Flax's initialisers finds the right fan-in.
      down_init: Initialises the down matrices, by default as `kernel_init` does, with the names
        of its last two axes swapped.
      router_init: Initialises `w_router` and `shared_w_router`.
      bias_init: Initialises biases.
      param_metadata: Metadata by parameter name, such as
        `{"w_up": {"out_sharding": ("expert", None, None)}}`.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    activation: ActivationLike = _setting("swiglu", _check_activation)
    routing: RoutingRule = _setting(DEFAULT_RULE, checks.instance, kind=RoutingRule)
    use_bias: bool = _setting(False, checks.flag)
    use_router_bias: bool = _setting(False, checks.flag)
    use_selection_bias: bool = _setting(False, checks.flag)
    use_router_norm: bool = _setting(False, checks.flag)
    needs_router_input: bool = _setting(False, checks.flag)
    logit_scale: float = _setting(1.0, checks.positive)
    logit_cap: float | None = _setting(None, checks.positive)
    use_expert_scale: bool = _setting(False, checks.flag)
    routing_table_size: int = _setting(0, checks.count, least=0)
    num_identity_experts: int = _setting(0, checks.count, least=0)
    latent_size: int = _setting(0, checks.count, least=0)
    use_latent_norm: bool = _setting(False, checks.flag)
    shared_intermediate_size: int = _setting(0, checks.count, least=0)
    use_shared_gate: bool = _setting(False, checks.flag)
    shared_activation: ActivationLike | None = _setting(None, _check_activation)
    shared_scale: float = _setting(1.0, checks.number)
    use_output_bias: bool = _setting(False, checks.flag)
    use_output_norm: bool = _setting(False, checks.flag)
    norm_epsilon: float = _setting(1e-6, checks.positive)
    dtype: DTypeLike | None = _setting(None, checks.float_dtype)
    param_dtype: DTypeLike = _setting(jnp.float32, checks.float_dtype)
    router_dtype: DTypeLike = _setting(jnp.float32, checks.float_dtype)
    weight_format: FormatLike | None = _setting(None, _check_format)
    shared_weight_format: FormatLike | None = _setting(None, _check_format)
    compute_format: FormatLike | None = _setting(None, _check_format)
    batch_invariant: bool = _setting(False, checks.flag)
    lora_rank: int = _setting(0, checks.count, least=0)
    lora_alpha: float | None = _setting(None, checks.positive)
    lora_targets: str | tuple[str, ...] = _setting("routed", _check_targets)
    lora_dtype: DTypeLike = _setting(jnp.float32, checks.float_dtype)
    backend: str = _setting("auto", checks.choice, options=BACKEND_NAMES)
    parallel: Parallel | None = _setting(None, checks.instance, kind=Parallel)
    kernel_init: Initializer = _setting(_LECUN_NORMAL, _check_initializer)
    down_init: Initializer | None = _setting(None, _check_initializer)
    router_init: Initializer = _setting(_LECUN_NORMAL, _check_initializer)
    bias_init: Initializer = _setting(jax.nn.initializers.zeros, _check_initializer)
    param_metadata: Mapping[str, Mapping[str, Any]] | None = _setting(None, checks.mapping)


def documents_settings[T: type](module: T) -> T:
    module.__doc__ = (module.__doc__ or "").rstrip() + (Settings.__doc__ or "").partition("list.")[
        2
    ]
    return module


def check_settings(settings: Settings) -> None:
    """Every call does this again, since users may change a module's attributes."""
    checks.count("hidden_size", settings.hidden_size)
    checks.count("intermediate_size", settings.intermediate_size)
    checks.count("num_experts", settings.num_experts, most=checks.MAX_EXPERTS)
    for field in dataclasses.fields(Settings):
        if field.kw_only and (value := getattr(settings, field.name)) is not field.default:
            field.metadata["check"](field.name, value)
    check_rule(settings.routing, choices_of(settings), settings.top_k)
    if settings.use_shared_gate and not settings.shared_intermediate_size:
        raise ValueError(
            "use_shared_gate=True needs a shared expert, but shared_intermediate_size is 0."
        )
    if settings.shared_weight_format is not None and not settings.shared_intermediate_size:
        raise ValueError("There is no shared expert to quantise, as shared_intermediate_size is 0.")
    if settings.use_latent_norm and not settings.latent_size:
        raise ValueError("use_latent_norm=True needs a latent space, but latent_size is 0.")
    if settings.use_selection_bias and settings.routing_table_size:
        raise ValueError("A routing table makes the choice, so use_selection_bias must be False.")
    if settings.weight_format is not None and settings.compute_format is not None:
        raise ValueError(
            "compute_format rounds float parameters, but with a weight_format they are quantised "
            "already. Set only one of the two."
        )
    if (compute_format := resolve_format(settings.compute_format)) is not None:
        check_compute_format(compute_format, sizes_of(settings)["H"], settings.intermediate_size)
    if settings.batch_invariant and settings.parallel is not None:
        check_batch_invariant(settings.parallel)
    if not settings.lora_rank and (settings.lora_alpha or settings.lora_targets != "routed"):
        raise ValueError("lora_alpha and lora_targets describe adapters, but lora_rank is 0.")
    if isinstance(settings.lora_targets, tuple):
        for name in settings.lora_targets:
            checks.choice("Each of lora_targets", name, matrices_of(settings))


def matrices_of(settings: Settings) -> list[str]:
    """The names of the experts' matrices, the shared expert's last."""
    activations = {"": resolve_activation(settings.activation)}
    if settings.shared_intermediate_size:
        activations[SHARED] = shared_activation_of(settings)
    return [
        prefix + name
        for prefix, activation in activations.items()
        for name in MATRICES
        if activation.is_gated or name != "w_gate"
    ]


def held_format(settings: Settings, name: str) -> WeightFormat | None:
    """That of the parameter with this name. Only the experts' matrices can have one."""
    prefix = prefix_of(name)
    is_matrix = name.removeprefix(prefix) in MATRICES
    return resolve_format(getattr(settings, FORMAT_SETTINGS[prefix])) if is_matrix else None


def adapted_matrices(settings: Settings) -> list[str]:
    """The names of the matrices that have adapters."""
    if not settings.lora_rank:
        return []
    matrices, targets = matrices_of(settings), settings.lora_targets
    chosen = {"routed": MATRICES, "all": matrices}[targets] if isinstance(targets, str) else targets
    return [name for name in matrices if name in chosen]


def lora_scale(settings: Settings) -> float:
    return float(settings.lora_alpha or settings.lora_rank) / int(settings.lora_rank)


def choices_of(settings: Settings) -> int:
    """How many experts the router chooses among."""
    return settings.num_experts + settings.num_identity_experts


def shared_activation_of(settings: Settings) -> Activation:
    return resolve_activation(settings.shared_activation or settings.activation)


def sizes_of(settings: Settings) -> dict[str, int]:
    """Of the routed experts, so H is the width that they work at."""
    return {
        "E": settings.num_experts,
        "H": settings.latent_size or settings.hidden_size,
        "I": settings.intermediate_size,
    }


def layout_of(settings: Settings) -> Layout | None:
    """Where the arrays lie, on the mesh that is in force now."""
    if settings.parallel is None:
        return None
    layout, sizes = Layout.of(settings.parallel), sizes_of(settings)
    if (compute_format := resolve_format(settings.compute_format)) is not None:
        layout = layout.fit(sizes, compute_format).rounding_to(compute_format, sizes["E"])
    else:
        layout = layout.fit(sizes, resolve_format(settings.weight_format))
    if inner := settings.shared_intermediate_size:  # Last, or it would get the blame for both.
        shared_format = resolve_format(settings.shared_weight_format)
        return layout.fit_shared(settings.hidden_size, inner, shared_format)
    return layout


@dataclasses.dataclass(unsafe_hash=True)
class _Snapshot(Settings):
    pass


def snapshot(settings: Settings) -> Settings:
    """A copy that `jit` can take as a static argument."""
    names = {field.name for field in dataclasses.fields(Settings)} - set(ONLY_TO_BUILD)
    return _Snapshot(**{name: getattr(settings, name) for name in names})
