"""What the driver's Xid errors mean, after NVIDIA's Xid catalog. Whose fault is our judgement."""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal[
    "hardware",  # the GPU, its firmware or the host
    "wear",  # the GPU has corrected or fenced off an error, and goes on
    "program",  # usually the program's own fault, and the GPU's only if sound programs meet it too
    "follow-up",  # says nothing by itself: read the Xid beside it
    "unknown",
]

_REMEDIES: dict[Kind, str] = {
    "hardware": "reboot the host; if it comes back, ask for another machine",
    "wear": "go on, and ask for another machine if it keeps coming",
    "program": "look for the program's own error; if `gpu-check` fails too, it is the GPU",
    "follow-up": "look for an earlier Xid in `dmesg`",
    "unknown": "look it up in NVIDIA's Xid catalog",
}
_NVLINK_5 = range(144, 151)
_TABLE: tuple[tuple[tuple[int, ...], Kind, str], ...] = (
    ((8,), "program", "a kernel stalled"),
    ((13,), "program", "a kernel raised an exception"),
    ((31,), "program", "a kernel touched memory that is not its own"),
    ((32, 69), "program", "the GPU was sent a bad command"),
    ((43,), "follow-up", "the GPU stopped a program after its fault"),
    ((45,), "follow-up", "the driver cleaned up after a program or an error"),
    ((46, 158), "hardware", "the GPU timed out, and needs a reset"),
    ((48,), "hardware", "a double-bit memory error"),
    ((54,), "hardware", "a power cable is not connected"),
    ((62,), "hardware", "the GPU's internal controller halted"),
    ((63,), "wear", "a bad memory row is to be remapped"),
    ((64,), "hardware", "a bad memory row could not be remapped"),
    ((74, 136, *_NVLINK_5, 155), "hardware", "an NVLink error"),
    ((79,), "hardware", "the GPU has fallen off the bus"),
    ((92,), "wear", "many single-bit memory errors were corrected"),
    ((94,), "hardware", "a memory error that ended one program"),
    ((95,), "hardware", "a memory error that could not be contained"),
    ((109,), "hardware", "a context switch timed out"),
    ((110,), "hardware", "a security fault"),
    ((119, 120), "hardware", "the GPU's system processor timed out or failed"),
    ((140,), "hardware", "a memory error that could not be recovered"),
    ((143,), "hardware", "the GPU failed to start"),
    ((151,), "hardware", "an encryption key could not be rotated"),
    ((154,), "follow-up", "the driver has changed the recovery action that it asks for"),
    ((156,), "hardware", "a part of the GPU was retired, which needs a reset"),
    ((171,), "hardware", "a double-bit error in DRAM"),
    ((172,), "hardware", "a double-bit error in SRAM"),
)


class Xid(NamedTuple):
    number: int
    kind: Kind
    meaning: str

    def __str__(self) -> str:
        return f"Xid {self.number} ({self.meaning})"

    @property
    def proves_a_fault(self) -> bool:
        """By its number alone. The catalog says to ignore many of NVLink 5's sub-codes."""
        return self.kind == "hardware" and self.number not in _NVLINK_5

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind]


XIDS = {n: Xid(n, kind, meaning) for numbers, kind, meaning in _TABLE for n in numbers}


def look_up(number: int) -> Xid:
    return XIDS.get(number) or Xid(number, "unknown", "an error that is not in our table")
