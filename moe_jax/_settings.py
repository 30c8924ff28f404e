"""The layer's settings, which the NNX and Linen modules share."""

import dataclasses
from typing import Any, Self

from jax.typing import DTypeLike

from moe_jax import _checks
from moe_jax._activations import ActivationLike, resolve_activation
from moe_jax._backends import BACKEND_NAMES
from moe_jax._parallel.config import Parallel
from moe_jax._parallel.layout import Layout
from moe_jax._quant.format import FormatLike, resolve_format
from moe_jax._rule import RoutingRule, check_rule


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked on construction. `moe_jax.MoE` says what each one means."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    activation: ActivationLike
    routing: RoutingRule
    use_bias: bool
    use_router_bias: bool
    use_selection_bias: bool
    shared_intermediate_size: int
    use_shared_gate: bool
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    router_dtype: DTypeLike
    weight_format: FormatLike | None
    backend: str
    parallel: Parallel | None

    @property
    def sizes(self) -> dict[str, int]:
        return {"E": self.num_experts, "H": self.hidden_size, "I": self.intermediate_size}

    @property
    def layout(self) -> Layout | None:
        """Where the arrays lie, on the mesh that is in force now."""
        if self.parallel is None:
            return None
        layout = Layout.of(self.parallel)
        layout.check(self.sizes, resolve_format(self.weight_format))
        return layout

    @classmethod
    def of(cls, module: Any) -> Self:
        """Reads them afresh, since users may change a module's attributes after building it."""
        return cls(**{field.name: getattr(module, field.name) for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        _checks.count("hidden_size", self.hidden_size)
        _checks.count("intermediate_size", self.intermediate_size)
        _checks.count("num_experts", self.num_experts, most=_checks.MAX_EXPERTS)
        _checks.count("shared_intermediate_size", self.shared_intermediate_size, least=0)
        _checks.instance("routing", self.routing, RoutingRule)
        check_rule(self.routing, self.num_experts, self.top_k)
        resolve_activation(self.activation)
        for name in ("use_bias", "use_router_bias", "use_selection_bias", "use_shared_gate"):
            _checks.flag(name, getattr(self, name))
        if self.use_shared_gate and not self.shared_intermediate_size:
            raise ValueError(
                "use_shared_gate=True needs a shared expert, but shared_intermediate_size is 0."
            )
        if self.dtype is not None:
            _checks.float_dtype("dtype", self.dtype)
        _checks.float_dtype("param_dtype", self.param_dtype)
        _checks.float_dtype("router_dtype", self.router_dtype)
        resolve_format(self.weight_format)
        _checks.choice("backend", self.backend, BACKEND_NAMES)
        if self.parallel is not None:
            _checks.instance("parallel", self.parallel, Parallel)
