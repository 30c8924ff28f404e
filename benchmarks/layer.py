"""Checks an MoE layer against the dense reference, then times it beside its baselines.

  python -m benchmarks.layer --experts=64 --top_k=8

Exits with status 1 if a result is wrong or moe-jax fails to run.
"""

import dataclasses
import importlib.util
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from absl import app, flags
from jax.sharding import AbstractMesh

import moe_jax
from benchmarks import devices
from benchmarks.baselines import BASELINES
from benchmarks.limits import find_limits
from benchmarks.result import HEADER
from benchmarks.runner import Case, require_memory
from benchmarks.workload import ROUTINGS, Workload
from moe_jax import _checks
from moe_jax._activations import ACTIVATIONS, ActivationLike
from moe_jax._backends import BACKEND_NAMES, choose_backend
from moe_jax._functions import experts_problem
from moe_jax._parallel.dispatch import STRATEGIES
from moe_jax._parallel.layout import Layout
from moe_jax._quant.schemes import SCHEMES

_DTYPES = {
    "bf16": "bfloat16",
    "bfloat16": "bfloat16",
    "fp16": "float16",
    "float16": "float16",
    "fp32": "float32",
    "float32": "float32",
}
_ACTIVATIONS: dict[str, ActivationLike] = {name: name for name in ACTIVATIONS}
_ACTIVATIONS["clamped_swiglu"] = moe_jax.ClampedSwiGLU()
_GPU_SIZES, _CPU_SIZES = (2048, 1024), (256, 128)
_TOKEN_COUNTS = 1, 32, 512, 8192
# On a CPU, `lax.ragged_dot` runs every row through every expert. This bounds one such call.
_CPU_FLOPS = 2e10

_EXPERTS = flags.DEFINE_integer("experts", 64, "Number of experts.")
_TOP_K = flags.DEFINE_integer("top_k", 8, "Experts per token.")
_TOKENS = flags.DEFINE_list("tokens", None, "Token counts. Default: 1,32,512,8192; fewer on a CPU.")
_HIDDEN = flags.DEFINE_integer("hidden", None, "Hidden size. Default: 2048; 256 on a CPU.")
_INTERMEDIATE = flags.DEFINE_integer(
    "intermediate", None, "An expert's inner size. Default: 1024; 128 on a CPU."
)
_DTYPE = flags.DEFINE_enum(
    "dtype",
    "bf16",
    [*_DTYPES, *SCHEMES],
    "Of tokens and weights; or a weight format, with bf16 tokens.",
    case_sensitive=False,
)
_ACTIVATION = flags.DEFINE_enum(
    "activation", "swiglu", _ACTIVATIONS, "The experts' activation.", case_sensitive=False
)
_BACKEND = flags.DEFINE_enum("backend", "auto", BACKEND_NAMES, "moe-jax's back end.")
_ROUTING = flags.DEFINE_enum("routing", "uniform", ROUTINGS, "How tokens spread over experts.")
_TRAIN = flags.DEFINE_bool("train", False, "Add the gradients of x, routing weights and matrices.")
_EP = flags.DEFINE_integer("ep", 1, "Devices that split the experts.")
_TP = flags.DEFINE_integer("tp", 1, "Devices that split the intermediate size.")
_RANK = flags.DEFINE_integer("rank", None, "Run only this rank's share, tp_rank · ep + ep_rank.")
_DISPATCH = flags.DEFINE_enum("dispatch", "auto", ["auto", *STRATEGIES], "With --ep, the strategy.")
_BASELINES = flags.DEFINE_list(
    "baselines", None, "Of ragged_dot and tokamax; empty for none. Default: those installed."
)


def _workload(has_gpu: bool) -> Workload:
    hidden, intermediate = _GPU_SIZES if has_gpu else _CPU_SIZES
    workload = Workload(
        experts=_EXPERTS.value,
        top_k=_TOP_K.value,
        hidden=hidden if _HIDDEN.value is None else _HIDDEN.value,
        intermediate=intermediate if _INTERMEDIATE.value is None else _INTERMEDIATE.value,
        dtype=jnp.dtype(_DTYPES.get(_DTYPE.value, "bfloat16")),
        activation=_ACTIVATIONS[_ACTIVATION.value],
        routing=_ROUTING.value,
        weight_format=_DTYPE.value if _DTYPE.value in SCHEMES else None,
        is_training=_TRAIN.value,
    )
    _checks.count("--experts", workload.experts, most=_checks.MAX_EXPERTS)
    _checks.count("--top_k", workload.top_k, most=workload.experts)
    _checks.count("--hidden", workload.hidden)
    _checks.count("--intermediate", workload.intermediate)
    return workload


def _spread(workload: Workload) -> tuple[Workload, Workload]:
    """What to run for --ep, --tp and --rank, and what one device holds of it."""
    ep, tp, rank = _EP.value, _TP.value, _RANK.value
    if rank is not None:
        _checks.count("--rank", rank, least=0, most=ep * tp - 1)
    layout = Layout.of(
        moe_jax.Parallel(AbstractMesh((tp, ep), ("tensor", "expert")), "expert", "tensor")
    )
    weight_format = workload.weight_format and moe_jax.WeightFormat(workload.weight_format)
    layout.check({"E": workload.experts, "I": workload.intermediate}, weight_format or None)
    share = workload.share(ep, tp, rank or 0)
    if rank is not None or (ep * tp == 1 and _DISPATCH.value == "auto"):
        return share, share
    mesh = devices.make_mesh(tensor=tp, expert=ep)
    parallel = moe_jax.Parallel(mesh, "expert", "tensor", dispatch=_DISPATCH.value)
    return dataclasses.replace(workload, parallel=parallel), share


def _token_counts(workload: Workload, has_gpu: bool) -> list[int]:
    if _TOKENS.value is None:
        quick = [n for n in _TOKEN_COUNTS if workload.flops(n) * workload.experts <= _CPU_FLOPS]
        return list(_TOKEN_COUNTS) if has_gpu else [n for n in quick if n <= 512] or [1]
    if not _TOKENS.value or not all(text.isdecimal() and int(text) for text in _TOKENS.value):
        given = ",".join(_TOKENS.value)
        raise ValueError(f"--tokens takes positive integers, such as 1,32,512, but got {given!r}.")
    counts = [int(text) for text in _TOKENS.value]
    _checks.rows("--tokens × --top_k", max(counts) * workload.top_k)
    return counts


def _baseline_names() -> list[str]:
    if _BASELINES.value is None:
        return [name for name, module in BASELINES.items() if importlib.util.find_spec(module)]
    for name in _BASELINES.value:
        _checks.choice("--baselines", name, BASELINES)
    return list(_BASELINES.value)


def main(argv: Sequence[str]) -> int:
    try:
        if argv[1:]:
            raise ValueError(f"Unexpected argument {argv[1]!r}; flags look like --experts=64.")
        _checks.count("--ep", _EP.value)
        _checks.count("--tp", _TP.value)
        devices.start(_EP.value * _TP.value if _RANK.value is None else 1)
        has_gpu = jax.default_backend() == "gpu"
        whole, baseline_names = _workload(has_gpu), _baseline_names()
        token_counts, (workload, share) = _token_counts(whole, has_gpu), _spread(whole)
        # Quantised weights pass through 16 bits too, but only one matrix of each expert at a time.
        per_expert = workload.hidden * workload.intermediate
        elements = workload.experts * (
            per_expert if workload.weight_format else workload.expert_size
        )
        elements += max(token_counts) * (workload.top_k * workload.hidden + workload.experts)
        require_memory(elements * workload.dtype.itemsize)
        problem = experts_problem(workload.dtype, share.abstract_experts)
        backend = choose_backend(_BACKEND.value, problem)
    except MemoryError as error:
        sys.exit(f"This layer {error}.")
    except ValueError as error:
        sys.exit(str(error))

    devices.say(f"device:   {jax.local_devices()[0].device_kind}, JAX {jax.__version__}")
    devices.say(f"back end: {backend}")
    devices.say(
        f"layer:    {whole.experts} experts, top-{workload.top_k}, hidden {workload.hidden}, "
        f"intermediate {whole.intermediate}, {workload.weight_format or workload.dtype}, "
        f"{_ACTIVATION.value}, {workload.routing} routing, "
        f"{'forward and backward' if workload.is_training else 'forward'}"
    )
    if _EP.value * _TP.value > 1:
        part = f"{_DISPATCH.value} dispatch" if _RANK.value is None else f"rank {_RANK.value} alone"
        devices.say(f"mesh:     EP {_EP.value} × TP {_TP.value}, {part}")
    if not has_gpu:
        devices.say(
            "note:     no GPU found, so the default sizes are small and times are the host's"
        )
    limits = find_limits(workload.dtype, workload.weight_format)
    if workload.parallel is not None and has_gpu:
        limits = limits.times(_EP.value * _TP.value)
    devices.say(f"limit:    {limits}\n\n{HEADER}")

    experts, statuses = workload.make_experts(), set()
    for tokens in token_counts:
        for result in Case(workload, experts, tokens).results(_BACKEND.value, baseline_names):
            devices.say(result.row(limits))
            statuses.add(result.status)
    return int(bool(statuses & {"incorrect", "failed"}))


if __name__ == "__main__":
    app.run(main)
