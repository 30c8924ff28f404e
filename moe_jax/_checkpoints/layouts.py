"""The ways in which checkpoints lay out the layer's parameters."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Layout:
    """One tensor of an MoE block. By default it is in PyTorch's order, [..., outputs, inputs].

    Attributes:
      name: Its name within the block. With "{expert}" in it, each expert has a tensor of its own.
      parameters: The attributes of `MoE` that it holds, one after another along the outputs.
      is_input_major: Whether its order is [..., inputs, outputs] instead.
      is_interleaved: Whether the parameters take turns along the outputs instead.
    """

    name: str
    parameters: tuple[str, ...]
    is_input_major: bool = False
    is_interleaved: bool = False

    def outputs_of(self, parameter: str, count: int) -> slice:
        """Where this parameter's `count` outputs lie among the tensor's."""
        index = self.parameters.index(parameter)
        if self.is_interleaved:
            return slice(index, None, len(self.parameters))
        return slice(index * count, (index + 1) * count)


GATE_AND_UP = "w_gate", "w_up"


def mlp(
    module: str, prefix: str = "", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> tuple[Layout, ...]:
    """A module of three linear layers, which fill the parameters that start with `prefix`."""
    return tuple(
        Layout(f"{module}.{name}.weight", (prefix + parameter,))
        for name, parameter in zip(names, (*GATE_AND_UP, "w_down"), strict=True)
    )


def fused_experts(
    *, is_input_major: bool = False, is_interleaved: bool = False
) -> tuple[Layout, ...]:
    """All the experts in two tensors, as transformers 5 holds them."""
    return (
        Layout("experts.gate_up_proj", GATE_AND_UP, is_input_major, is_interleaved),
        Layout("experts.down_proj", ("w_down",), is_input_major),
    )
