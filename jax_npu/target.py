"""What the compiler knows of the NPU that it plans for."""

from dataclasses import dataclass
from typing import NamedTuple


class Tiles(NamedTuple):
    default: int  # What Intel's compiler takes if it is not told.
    most: int  # What the platform's largest chip has.


TILES = {
    "3720": Tiles(2, 2),  # Meteor Lake and Arrow Lake
    "4000": Tiles(4, 6),  # Lunar Lake
    "5010": Tiles(3, 3),  # Panther Lake
    "5020": Tiles(1, 1),  # Wildcat Lake
    "6010": Tiles(3, 4),  # Nova Lake
}
PLATFORMS = tuple(TILES)


@dataclass(frozen=True)
class Target:
    platform: str = "4000"  # Its name for Intel's compiler.
    tiles: int = 6  # A model may use no more than this, which a real chip reports, nor than its platform has.
    lanes: int = 16  # The array that multiplies reads this many channels at once, however few there are.
    widest_window: int = 11  # The NPU convolves with windows up to this size.
    input_limit: float = 65504.0  # Values from this magnitude up may not cross to or from the device.
    port_rank: int = 4  # Intel's compiler refuses inputs and outputs of a higher rank.

    # The cost model. docs/performance.md gives the source of each figure.
    plugin_seconds: float = 100e-6
    driver_seconds: float = 150e-6
    wake_seconds: float = 1e-3  # The kernel suspends an NPU that has been idle for 10 or 100 ms.
    share_of_calls_that_wake: float = 0.1
    host_flops_per_second: float = 100e9
    device_flops_per_second: float = 3000e9
    bytes_per_second: float = 10e9

    @property
    def tabulates_activations(self) -> bool:
        """Whether the array applies functions such as tanh to a layer's result, by a look-up table."""
        return self.platform not in ("3720", "4000")

    @property
    def fuses_attention(self) -> bool:
        """Whether one kernel computes a whole attention, which is quicker than its matmuls and its softmax apart."""
        return self.platform not in ("3720", "4000")

    @property
    def gathers_in_place(self) -> bool:
        """Whether a Gather can read just the chosen rows of a table in main memory."""
        return self.platform != "3720"

    @property
    def level_types(self) -> tuple[str, ...]:
        """The narrow types in which Intel's compiler takes weights."""
        nf4 = () if self.platform == "3720" else ("nf4",)
        fp8 = () if self.platform in ("3720", "4000") else ("float8_e4m3fn", "float8_e5m2")
        return "int4", "uint4", "int8", "uint8", *nf4, *fp8

    @property
    def is_slow_at_image_means(self) -> bool:
        """Whether a mean over both axes of a small image takes longer than one over each in turn."""
        return self.platform == "3720"

    @property
    def is_slow_at_instance_norms(self) -> bool:
        """Whether a norm over pixels takes twenty times as long if the channels come after them."""
        return self.platform not in ("3720", "4000")

    @property
    def is_slow_at_channel_scales(self) -> bool:
        """Whether the slow cores multiply one vector by scales that are an input sooner than the array does."""
        return self.platform != "5010"

    @property
    def is_slow_at_gates(self) -> bool:
        """Whether the slow cores multiply two computed vectors, as in a gated MLP, sooner than the array does."""
        return self.platform in ("3720", "4000", "5020")

    @property
    def is_slow_at_row_sums(self) -> bool:
        """Whether the sum of two vectors takes longer as a row than as channels."""
        return self.platform in ("3720", "4000")

    @property
    def is_slow_at_heads(self) -> bool:
        """Whether a token's attention takes longer head by head than as one wide head with a query for each."""
        return self.platform == "3720"

    @property
    def tokens_worth_a_mask_feature(self) -> int:
        """From this many tokens, attention is estimated to be quicker with its mask as a feature of the keys."""
        return 512 if self.platform == "4000" else 128

    @property
    def call_seconds(self) -> float:
        return self.plugin_seconds + self.driver_seconds + self.share_of_calls_that_wake * self.wake_seconds
