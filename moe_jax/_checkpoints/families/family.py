"""What describes a family."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.families.layers import usual_layers
from moe_jax._checkpoints.families.traits import Trait, gated, sizes
from moe_jax._checkpoints.families.unread import refuse_unread
from moe_jax._checkpoints.layouts import USUAL, Layouts, mlp
from moe_jax._routing.rule import RoutingRule

_OF_THE_RULE = [field.name for field in dataclasses.fields(RoutingRule)]
_SHARED = mlp("shared_experts", "shared_")


@dataclasses.dataclass(frozen=True)
class Held:
    """How transformers 5 holds a family's experts in memory, which is what PEFT adapts.

    Attributes:
      routed: The names of the routed experts' layouts.
      shared: The shared expert's layouts.
      nest: Where a multimodal model has its language model.
      hides_order: Whether its input-major matrices are unmarked, so that PEFT transposes them.
      respelled: Parts of names that PEFT would garble as it loads, and what it turns into them.
      obstacle: Why PEFT cannot give each expert an adapter, if it cannot.
    """

    routed: tuple[str, ...] = "experts.gate_up_proj", "experts.down_proj"
    shared: Layouts = _SHARED
    nest: str = "model.language_model"
    hides_order: bool = False
    respelled: tuple[tuple[str, str], ...] = ()
    obstacle: str | None = None


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
      traits: Give `MoE`'s arguments, in turn.
      activation: The trait that gives the activation.
      width: The setting that has the routed experts' intermediate size.
      defaults: transformers' values of the settings that real checkpoints omit.
      section: An object in config.json that has more of the block's settings.
      layers: Says for each layer whether it has an MoE block.
      prediction_layers: How many multi-token-prediction blocks may follow, unless config.json says.
      blocks: What the MoE block may be called within a decoder layer. transformers uses the last.
      tensors: Its layouts beyond the usual ones. Those for one parameter are alternatives.
      held: How transformers holds the experts once it has loaded them.
    """

    traits: tuple[Trait, ...]
    activation: Trait = dataclasses.field(default_factory=gated)
    width: str = "moe_intermediate_size"
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    section: str | None = None
    layers: Callable[[Config], list[bool]] = usual_layers
    prediction_layers: int = 0
    blocks: tuple[str, ...] = ("mlp",)
    tensors: Layouts = ()
    held: Held = Held()

    def but(self, *traits: Trait, **changes: Any) -> "Family":
        """With more traits and defaults, and other fields replaced."""
        defaults = {**self.defaults, **changes.pop("defaults", {})}
        return dataclasses.replace(self, traits=self.traits + traits, defaults=defaults, **changes)

    @property
    def layouts(self) -> Layouts:
        own = {layout.name for layout in self.tensors}
        return *self.tensors, *(layout for layout in USUAL if layout.name not in own)

    @property
    def held_layouts(self) -> Layouts:
        by_name = {layout.name.lstrip("/"): layout for layout in reversed(self.layouts)}
        return *(by_name[name] for name in self.held.routed), *self.held.shared

    def completed(self, config: Config) -> Config:
        more = config.section(self.section).values if self.section else {}
        return dataclasses.replace(config, values={**more, **config.values}, defaults=self.defaults)

    def arguments(self, config: Config, ignored: Collection[str]) -> dict[str, Any]:
        """Those of `MoE`, for `config.layer`."""
        found: dict[str, Any] = sizes(config, self.width) | {"normalize": True}
        for trait in self.activation, *self.traits:
            found |= trait.read(config, found)
        refuse_unread(config, found, ignored)
        rule = RoutingRule(**{name: found.pop(name) for name in _OF_THE_RULE if name in found})
        return found | {"routing": rule}
