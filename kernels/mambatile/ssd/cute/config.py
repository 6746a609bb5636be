"""What the Hopper kernel is compiled for, and how that divides an SM's shared memory and registers."""

from dataclasses import dataclass

L = P = 64  # tokens of a chunk, and channels of a tile
TILE_BYTES = 2 * L * P
DSTATE_TILES = (64, 128, 256)

# A tile's lines of one float32 for each token of a chunk. `decays` says what they hold.
LOG_DECAY, DT, DECAY, MIX_UNIT, WEIGHT = range(5)
BLOCK = 16  # tokens of a warp's rows, and of one wgmma's sum. WEIGHT has a line for each block.
LINE_BYTES = 4 * L
VALUE_BYTES = (WEIGHT + L // BLOCK) * LINE_BYTES

LINK_ROW_BYTES = 128 * 16  # of a link of a `chain`

SHARED_BYTES = 227 * 1024
CONTROL_BYTES = 1024
MIX_STAGES = 2
MOST_STAGES = 6


@dataclass(frozen=True)
class Config:
    dtype: str  # "bfloat16" or "float16"
    dstate_tile: int
    tiles: int  # that a block walks side by side. They are of one group, and share B and C.
    gated: bool

    @property
    def is_scaled(self) -> bool:
        return self.dtype == "float16"

    @property
    def stages(self) -> int:
        """Of B, C and z. x has one more, since y takes its place until that is stored, and so have the decays."""
        extra = self.tiles * (TILE_BYTES + VALUE_BYTES)
        stage = extra + TILE_BYTES * (2 * self.dstate_tile // P + self.tiles * self.gated)
        fixed = extra + CONTROL_BYTES + MIX_STAGES * self.tiles * TILE_BYTES
        return min(MOST_STAGES, (SHARED_BYTES - fixed) // stage)

    @property
    def looks_ahead(self) -> bool:
        """Return whether a walk has the registers and the stages to prepare each chunk during the one before."""
        return self.tiles == 1 and self.stages > 2

    @property
    def walk_comes_first(self) -> bool:
        """Return whether the roles' code is laid out from the walk down.

        This configuration runs 32 KiB of instructions for each chunk, and stalls on fetching them. The order was chosen
        by timing both: it saves 7 to 10% here, and nothing in bfloat16.
        """
        return self.is_scaled and self.dstate_tile == 128 and not self.gated

    @property
    def link_bytes(self) -> int:
        """Of one tile."""
        return (self.dstate_tile // 8 + 1) * LINK_ROW_BYTES

    @property
    def registers(self) -> tuple[int, int, int]:
        """Of a thread that feeds, that mixes and that walks."""
        return (96, 152, 256) if self.tiles == 1 else (72, 72, 184)
