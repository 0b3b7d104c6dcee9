"""Import torch, and prove on each device that its kernels run and give the right answer."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gpuready.workers.messages.proofs import KERNELS, KernelRequest, Launched
from gpuready.workers.protocol import Stage


@KERNELS.handler
def handle(request: KernelRequest) -> Iterator[Launched | Stage]:
    version, proven = torch.__version__, list[str]()
    yield {"version": version, "devices": []}
    yield Stage(request["device"])
    from gpuready.workers import numerics  # an error here is not one of `import torch`

    for device in numerics.devices(request["device"]):
        yield Stage(str(device))
        numerics.smoke(device)
        proven.append(str(device))
        yield {"version": version, "devices": proven}
