"""Common GPUs and drivers, for answering about a machine that is not this one."""

from __future__ import annotations

import re

from gpuready.base.errors import UserError
from gpuready.base.suggestions import suggest
from gpuready.machine.driver import Driver
from gpuready.machine.gpu import Answer, Gpu, Pair, dotted

# Name, capability, the nominal GB, and the GiB that torch is given, as its out-of-memory errors
# report them. The first of a name's sizes is meant when none is given.
_CARDS: tuple[tuple[str, Pair, int, float | None], ...] = (
    ("K80", (3, 7), 12, 11.17), ("M60", (5, 2), 8, 7.4), ("P100", (6, 0), 16, None),
    ("P40", (6, 1), 24, 22.3), ("GTX 1080", (6, 1), 8, None), ("GTX 1080 Ti", (6, 1), 11, None),
    ("V100", (7, 0), 16, 15.7), ("V100", (7, 0), 32, 31.73), ("V100 PCIe", (7, 0), 16, 15.7),
    ("V100 PCIe", (7, 0), 32, 31.73), ("T4", (7, 5), 16, 14.56), ("RTX 2080 Ti", (7, 5), 11, None),
    ("A30", (8, 0), 24, None), ("A100", (8, 0), 40, 39.49), ("A100", (8, 0), 80, 79.14),
    ("A100 PCIe", (8, 0), 40, 39.49), ("A100 PCIe", (8, 0), 80, 79.14), ("A800", (8, 0), 80, 79.14),
    ("RTX 3060", (8, 6), 12, None), ("RTX 3060 Ti", (8, 6), 8, None), ("RTX 3070", (8, 6), 8, None),
    ("RTX 3070 Ti", (8, 6), 8, None), ("RTX 3080", (8, 6), 10, None),
    ("RTX 3080 Ti", (8, 6), 12, None), ("RTX 3090", (8, 6), 24, 23.56),
    ("RTX 3090 Ti", (8, 6), 24, 23.56), ("RTX A4000", (8, 6), 16, None),
    ("RTX A5000", (8, 6), 24, 23.55), ("RTX A6000", (8, 6), 48, 47.4), ("A10", (8, 6), 24, 21.98),
    ("A10G", (8, 6), 24, 21.98), ("A40", (8, 6), 48, 44.34), ("RTX 4060", (8, 9), 8, None),
    ("RTX 4060 Ti", (8, 9), 8, None), ("RTX 4070", (8, 9), 12, None),
    ("RTX 4070 Super", (8, 9), 12, None), ("RTX 4070 Ti", (8, 9), 12, None),
    ("RTX 4070 Ti Super", (8, 9), 16, None), ("RTX 4080", (8, 9), 16, None),
    ("RTX 4080 Super", (8, 9), 16, None), ("RTX 4090", (8, 9), 24, 23.52),
    ("RTX 6000 Ada", (8, 9), 48, 47.37), ("L4", (8, 9), 24, 21.95), ("L40", (8, 9), 48, 44.39),
    ("L40S", (8, 9), 48, 44.39), ("H100", (9, 0), 80, 79.1), ("H100 PCIe", (9, 0), 80, 79.1),
    ("H100 NVL", (9, 0), 94, 93.09), ("H800", (9, 0), 80, 79.1), ("H200", (9, 0), 141, 139.72),
    ("H200 NVL", (9, 0), 141, 139.72), ("GH200", (9, 0), 96, 94.5), ("GH200", (9, 0), 144, None),
    ("B200", (10, 0), 180, 178.35), ("RTX 5060", (12, 0), 8, None),
    ("RTX 5060 Ti", (12, 0), 8, None), ("RTX 5070", (12, 0), 12, None),
    ("RTX 5070 Ti", (12, 0), 16, None), ("RTX 5080", (12, 0), 16, None),
    ("RTX 5090", (12, 0), 32, 31.36), ("RTX PRO 6000", (12, 0), 96, 94.97),
    ("GB10", (12, 1), 128, 119.6), ("DGX Spark", (12, 1), 128, 119.6),
)  # fmt: skip
# The driver branch with which each CUDA version shipped.
_BRANCHES: dict[int, Pair] = {
    0: (10, 2), 450: (11, 0), 470: (11, 4), 510: (11, 6), 520: (11, 8), 525: (12, 0), 530: (12, 1),
    535: (12, 2), 545: (12, 3), 550: (12, 4), 555: (12, 5), 560: (12, 6), 570: (12, 8),
    575: (12, 9), 580: (13, 0), 590: (13, 1), 595: (13, 2), 610: (13, 3),
}  # fmt: skip
# Words that make a name another card's, with other memory. 4Q and 20C are vGPU profiles.
_VARIANT = re.compile(r"ti|super|laptop|mobile|mig|v2|\d+[qc]")
# nvidia-smi names a GH200 for the memory of its CPU.
_GH200_OF_CPU = re.compile(r"\b(480|240|120)\s*gb", re.IGNORECASE)


def _card(name: str, capability: Pair | None, gb: int, gib: float | None = None) -> Gpu:
    """Without a reading, the driver is taken to keep what it does of the cards that have one."""
    total = int((gib or gb - max(0.5, 0.015 * gb)) * 2**30)
    return Gpu(0, f"{name} {gb}GB", capability=capability, total=total, used=0)


def model_of(card: Gpu) -> str:
    """For one of ours, whose name ends in its memory."""
    return card.name.rpartition(" ")[0]


def nominal_gb(card: Gpu) -> int:
    return int(card.name.rpartition(" ")[2].removesuffix("GB"))


CARDS = tuple(_card(*card) for card in _CARDS)


def oldest_driver(cuda_major: int) -> int | None:
    return min(
        (branch for branch, cuda in _BRANCHES.items() if cuda[0] == cuda_major), default=None
    )


def split_count(name: str) -> tuple[int | None, str]:
    """The number of cards, as in 4x RTX 4090, 8xH100 or A100 x 2, and the rest of the name."""
    times, count = "[xX*\N{MULTIPLICATION SIGN}]", "([1-9][0-9]{0,3})"
    if match := re.match(rf"\s*{count}\s*{times}", name):
        return int(match[1]), name[match.end() :].strip()
    if match := re.search(rf"(?<![Tt]){times}\s*{count}\s*$", name):
        return int(match[1]), name[: match.start()].strip()
    return None, name


def find_card(name: str) -> Gpu:
    """From a name as people or nvidia-smi write it: 4090, A100 80GB, NVIDIA A100-SXM4-80GB."""
    asked = _words(_GH200_OF_CPU.sub("", name) if "gh200" in name.lower() else name)
    matches = [card for card in CARDS if _words(model_of(card)) <= asked]
    if not matches:
        raise UserError(f"--for-gpu does not know {name!r}", suggest(name, (c.name for c in CARDS)))
    card = max(matches, key=lambda card: (len(_words(model_of(card))), _words(card.name) <= asked))
    # One name is sold with several amounts of memory, and too much would give a wrong "ready".
    if stated := [int(word[:-2]) for word in asked if re.fullmatch(r"[1-9]\d*gb", word)]:
        is_known = min(stated) == nominal_gb(card)
        return card if is_known else _card(model_of(card), card.capability, min(stated))
    if any(map(_VARIANT.fullmatch, asked - _words(card.name))):
        raise UserError(
            f"--for-gpu cannot tell how much memory {name!r} has", f"add it, as in '{name} 8GB'"
        )
    return card


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(\d)(\s*gi?b|g(?= hbm))\b", r"\1gb", name.lower())
    spaced = re.sub(r"(rtx|gtx|(?<=rtx)pro|\bpro)(?=a?\d|pro)", r"\1 ", spaced)
    spaced = re.sub(r"(?<=\d)(?=ti|super|ada|ws)", " ", spaced)
    return set(re.findall(r"[a-z0-9]+", spaced)) - {"rtx", "gtx"}


def imagine_driver(gpus: tuple[Gpu, ...], version: str) -> Driver:
    if not re.fullmatch(r"\d{3}(\.\d+)*", version):
        raise UserError(
            f"--for-driver cannot be {version!r}", "use a version such as 550 or 550.54.14"
        )
    cuda = _BRANCHES[max(branch for branch in _BRANCHES if branch <= int(version[:3]))]
    return Driver(
        Answer("NVML", "ok", version=version, gpus=gpus),
        Answer("libcuda", "ok", version=dotted(cuda), gpus=gpus),
    )
