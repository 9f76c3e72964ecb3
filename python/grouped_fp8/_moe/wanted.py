"""Which of a layer's gradients are asked for, and which steps those need."""

from dataclasses import dataclass

from .._linear.projection import GradientLayouts, Layout


@dataclass
class Wanted:
    """A gradient that is not wanted has no layout."""

    x: Layout | None
    routing_weights: bool
    ups: tuple[GradientLayouts, ...]
    down: GradientLayouts

    @property
    def up_wgrad(self) -> bool:
        return self.ups[0].weight is not None or self.ups[-1].weight is not None

    @property
    def up_bias(self) -> bool:
        return self.ups[0].bias is not None or self.ups[-1].bias is not None

    @property
    def up_dgrad(self) -> bool:
        return self.x is not None

    @property
    def down_wgrad(self) -> bool:
        return self.down.weight is not None

    @property
    def down_dgrad(self) -> bool:
        return self.up_dgrad or self.up_wgrad or self.up_bias or self.routing_weights
