"""The ways in which checkpoints lay out the layer's parameters."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Layout:
    """One tensor of an MoE block. By default it is in PyTorch's order, [..., outputs, inputs].

    Attributes:
      name: Its name within the block, or after a "/" within the decoder layer. With "{expert}" in
        it, each expert has a tensor of its own.
      parameters: The attributes of `MoE` that it holds, one after another along the outputs.
      is_input_major: Whether its order is [..., inputs, outputs] instead. With None, shapes tell.
      is_interleaved: Whether the parameters take turns along the outputs instead.
      is_flat: Whether the experts' axis is merged with the next.
    """

    name: str
    parameters: tuple[str, ...]
    is_input_major: bool | None = False
    is_interleaved: bool = False
    is_flat: bool = False

    def outputs_of(self, parameter: str, count: int) -> range:
        """Where this parameter's `count` outputs lie among the tensor's."""
        index, parts = self.parameters.index(parameter), len(self.parameters)
        if self.is_interleaved:
            return range(index, parts * count, parts)
        return range(index * count, (index + 1) * count)


type Layouts = tuple[Layout, ...]

GATE_AND_UP = "w_gate", "w_up"
NUMBERED = "w1", "w3", "w2"


def named(parameter: str, *names: str) -> Layouts:
    """The tensors that may each hold just this parameter."""
    return tuple(Layout(name, (parameter,)) for name in names)


def mlp(
    module: str, prefix: str = "", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Layouts:
    """A module of three linear layers, which fill the parameters that start with `prefix`."""
    return tuple(
        Layout(f"{module}.{name}.weight".lstrip("."), (prefix + parameter,))
        for name, parameter in zip(names, (*GATE_AND_UP, "w_down"), strict=True)
    )


def fused(
    gate_and_up: str = "experts.gate_up_proj",
    down: str = "experts.down_proj",
    prefix: str = "",
    *,
    is_input_major: bool | None = False,
    is_interleaved: bool = False,
) -> Layouts:
    """Two tensors: by default all the experts, as transformers 5 holds them."""
    pair = tuple(prefix + parameter for parameter in GATE_AND_UP)
    return (
        Layout(gate_and_up, pair, is_input_major, is_interleaved),
        Layout(down, (prefix + "w_down",), is_input_major),
    )


def with_biases(*layouts: Layout) -> Layouts:
    def bias_of(layout: Layout) -> Layout:
        module = layout.name.removesuffix("weight")
        name = f"{module}_bias" if module == layout.name else f"{module}bias"
        parameters = tuple(parameter.replace("w_", "b_") for parameter in layout.parameters)
        return Layout(name, parameters, is_interleaved=layout.is_interleaved)

    return *layouts, *map(bias_of, layouts)


def beside_the_block(*layouts: Layout) -> Layouts:
    return tuple(dataclasses.replace(layout, name=f"/{layout.name}") for layout in layouts)


# What any family may use, unless it gives one of these names another layout.
USUAL = (
    *named("w_router", "gate.weight", "router.weight"),
    *named("selection_bias", "gate.e_score_correction_bias", "e_score_correction_bias"),
    *named("selection_bias", "gate.expert_bias", "expert_bias"),
    *mlp("experts.{expert}"),
    *fused(),
    *mlp("experts.{expert}", names=NUMBERED),
    *mlp("shared_experts", "shared_"),
    *mlp("shared_expert", "shared_"),
    *mlp("shared_mlp", "shared_"),
    *named("shared_w_router", "shared_expert_gate.weight"),
)
