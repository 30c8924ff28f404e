from moe_jax._activations import ClampedSwiGLU
from moe_jax._experts import Experts
from moe_jax._functions import apply_experts, grouped_matmul, route
from moe_jax._rule import RoutingRule
