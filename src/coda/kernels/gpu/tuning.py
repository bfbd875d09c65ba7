"""The GPU kernel's launch parameters, and the facts about a card that they follow from."""

from dataclasses import dataclass

import torch
import triton

from coda.kernels.geometry import Geometry


@dataclass(frozen=True, slots=True)
class Card:
    capability: int = 80
    """As in sm_80."""
    processors: int = 4
    shared_bytes: int = 164 << 10
    """Of one multiprocessor."""

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        """The CPU, which serves under `TRITON_INTERPRET=1`, counts as a small A100."""
        if device.type != "cuda":
            return cls()
        card = torch.cuda.get_device_properties(device)
        shared_bytes = card.shared_memory_per_multiprocessor
        return cls(10 * card.major + card.minor, card.multi_processor_count, shared_bytes)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def multiplies_by_warp_group(self) -> bool:
        """Hopper and data-centre Blackwell multiply from shared memory, 64 rows at a time."""
        return 90 <= self.capability < 120


@dataclass(frozen=True, slots=True)
class Tuning:
    """The defaults are chosen to fit without spilling registers. They were never timed on a GPU."""

    rows: int
    """The query heads, of one token or several, that a program multiplies with a tile at once."""
    tile: int
    """The tokens of KV that a program reads at a time."""
    programs_per_sm: int
    num_warps: int
    num_stages: int
    """The block table's lookup takes stages too: five is the least that double-buffers the KV."""
    strip: int
    """The columns of the output that one product computes. On cards before Hopper and on sm_120,
    Triton gives each warp rows of its own, as FlashAttention 2 does, only if this is at most
    `rows`. Otherwise the warps exchange every tile's weights through shared memory."""
    min_shared: int = 1024
    """The shortest prefix, in tokens, that is worth reading for several requests at once."""

    @classmethod
    def fitting(cls, card: Card, geometry: Geometry, max_query_len: int, is_fp8: bool) -> "Tuning":
        """Two programs of four warps for each multiprocessor where they fit, or else one of eight.

        Widening FP8 takes registers, most where each warp widens a whole tile, and on sm_100.
        """
        dims, is_roomy = padded(geometry.head_size), card.shared_bytes >= 160 << 10
        rows = 128 if max_query_len * geometry.group > 64 and dims <= 128 else 64
        is_large = rows == 128 or dims > 128 or (is_fp8 and card.capability // 10 == 10)
        is_tight = dims > 128 or not (is_roomy or is_large)
        is_tight |= is_fp8 and not card.multiplies_by_warp_group
        is_tight |= is_large and not is_fp8 and card.capability >= 120
        tile = 32 if is_tight and dims >= 128 else 64
        # Heads of 256 would overfill 100 KiB of shared memory, or in FP8 Hopper's registers.
        if dims > 128 and (card.capability == 90 if is_fp8 else not is_roomy):
            tile = 16
        return cls(
            rows=rows,
            tile=tile,
            programs_per_sm=1 if is_large else 2,
            num_warps=8 if is_large else 4,
            # A third tile in flight makes up for a second program, or for FP8's smaller tiles.
            num_stages=7 if is_fp8 or (is_large and is_roomy) else 5,
            strip=dims if is_large or card.multiplies_by_warp_group else rows,
        )


def padded(size: int) -> int:
    """The side of the smallest product that Triton can make and that holds `size`."""
    return max(16, triton.next_power_of_2(size))
