"""What a sound card of each model does, from published figures. We have measured none of them."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import NamedTuple

from gpuready.machine.gpu import Gpu

_MAG = "mag-/gpu_benchmark"
_BEKMAN = "stas00/ml-engineering"
_COMMUNITY = "zzc0208's table of torch results"
_FORUM = "NVIDIA's developer forum, topic 264462"


class SoundCard(NamedTuple):
    name: str
    pattern: str  # the driver's name for it, after the brand
    bandwidth: int  # rated, GB/s
    dcgm_floor: int | None  # the bandwidth under which NVIDIA's DCGM fails it
    peak: float  # rated dense TFLOP/s in bf16 (fp16 before Ampere), accumulating in fp32
    # The best shape that someone found, in short bursts. From 37% to 113% of the peak, so no share
    # of the peak can stand in for it.
    tflops: float | None = None
    source: str | None = None
    nvlink: bool = False  # it comes on a board that joins the GPUs at 100 GB/s or more

    @property
    def published(self) -> list[float]:
        """The TFLOP/s of each card of this model that someone has timed, slowest first."""
        return sorted([self.tflops, *_OTHER_CARDS.get(self.name, ())] if self.tflops else [])

    @property
    def is_confirmed(self) -> bool:
        """Whether two of those figures agree. One alone may owe much to its shape or its host."""
        return any(slower > 0.85 * faster for slower, faster in pairwise(self.published))


SOUND_CARDS = (
    SoundCard("T4", "T4", 320, 183, 65, 24, _FORUM),
    SoundCard("V100 SXM2", r"V100-SXM2-\d+GB", 900, 607, 125, 94, _MAG),
    SoundCard("V100 PCIe", r"V100-PCIE-\d+GB", 900, 607, 112),
    # DCGM's 480 GB/s is as much as a copy reaches with ECC on.
    SoundCard("A10", "A10", 600, None, 125),
    SoundCard("A10G", "A10G", 600, 363, 70, 69.7, _MAG),
    SoundCard("L4", "L4", 300, 198, 121, 91.4, _MAG),
    SoundCard("L40", "L40", 864, None, 181, 170.3, _MAG),
    SoundCard("L40S", "L40S", 864, 525, 362, 252, _MAG),
    SoundCard("A40", "A40", 696, 424, 149.7),
    SoundCard("RTX A5000", "RTX A5000", 768, 507, 111, 93.9, _MAG),
    SoundCard("RTX A6000", "RTX A6000", 768, 506, 154.8, 131.2, _MAG),
    SoundCard("RTX 6000 Ada", "RTX 6000 Ada Generation", 960, None, 364, 278.5, _MAG),
    SoundCard("A100 PCIe 40GB", "A100-PCIE-40GB", 1555, 970, 312, 253, _BEKMAN),
    SoundCard("A100 PCIe 80GB", "A100 80GB PCIe", 1935, 1121, 312, 253, _BEKMAN),
    SoundCard("A100 SXM 40GB", "A100-SXM4-40GB", 1555, None, 312, 246, _COMMUNITY, True),
    SoundCard("A100 SXM 80GB", "A100-SXM4-80GB", 2039, 1173, 312, 271, _BEKMAN, True),
    SoundCard("H100 PCIe", "H100 PCIe", 2000, None, 756, 499.5, _MAG),
    SoundCard("H100 NVL", "H100 NVL", 3900, 2043, 835, 488.5, _MAG),
    SoundCard("H100 SXM", "H100 80GB HBM3", 3350, 1905, 989, 794.5, _BEKMAN, True),
    SoundCard("H200 SXM", "H200", 4800, None, 989, 794.5, _BEKMAN, True),
    SoundCard("H200 NVL", "H200 NVL", 4800, 2212, 835),
    SoundCard("GH200", r"GH200 \d+GB", 4000, None, 989, 852.5, _MAG),
    SoundCard("B200", "B200", 8000, 4072, 2250, 1745, _BEKMAN, True),
    SoundCard("RTX 3090", "RTX 3090", 936, None, 71, 78, _MAG),
    SoundCard("RTX 4090", "RTX 4090", 1008, None, 165.2, 178.8, _MAG),
    SoundCard("RTX 5090", "RTX 5090", 1792, None, 209.5, 236, _COMMUNITY),
    SoundCard(
        "RTX PRO 6000", "RTX PRO 6000 Blackwell (Max-Q )?Workstation Edition", 1792, 1147, 503.8
    ),
)
# Other cards of the same models, from the same sources. The T4's 24 above is under sustained load,
# and these are bursts. This L4 was timed at 4096², and the one above at a small shape.
_OTHER_CARDS: dict[str, tuple[float, ...]] = {
    "T4": (41.9, 42.7), "V100 SXM2": (94.8,), "L4": (54.9,), "L40S": (269.2,),
    "RTX A6000": (123.3,), "A100 PCIe 40GB": (234.1, 256.4), "A100 PCIe 80GB": (256.4,),
    "A100 SXM 80GB": (264.5, 267.9), "H100 PCIe": (495.9,), "H100 SXM": (783.7, 797.5, 821),
    "H200 SXM": (790.3,), "B200": (1696,), "RTX 3090": (76.3,), "RTX 4090": (160.5, 173.3),
    "RTX 5090": (221.7, 242.2),
}  # fmt: skip
# Rated, without tensor cores, which torch leaves unused for float32 unless it is told otherwise.
FLOAT32_TFLOPS = {
    "T4": 8.1, "V100 SXM2": 15.7, "V100 PCIe": 14, "A10": 31.2, "A10G": 31.5, "L4": 30.3,
    "L40": 90.5, "L40S": 91.6, "A40": 37.4, "RTX A5000": 27.8, "RTX A6000": 38.7,
    "RTX 6000 Ada": 91.1, "A100 PCIe": 19.5, "A100 SXM": 19.5, "H100 PCIe": 51, "H100 NVL": 60,
    "H100 SXM": 67, "H200 SXM": 67, "H200 NVL": 60, "GH200": 67, "B200": 75, "RTX 3090": 35.6,
    "RTX 4090": 82.6, "RTX 5090": 104.8, "RTX PRO 6000": 125,
}  # fmt: skip


def sound_card(gpu: Gpu) -> SoundCard | None:
    """By its whole name: a laptop's RTX 4090, or a slice of an A100, is another card."""
    name = re.sub(r"^(NVIDIA |Tesla |GeForce )+", "", gpu.name)
    matches = (card for card in SOUND_CARDS if re.fullmatch(card.pattern, name, re.IGNORECASE))
    return None if gpu.mig else next(matches, None)
