"""Import torch, and prove on each device that its kernels run and give the right answer."""

from __future__ import annotations

from collections.abc import Iterator

from gpuready.workers.protocol import Message, explain


def handle(request: Message) -> Iterator[Message]:
    try:
        import torch
    except Exception as error:
        yield {"step": "import", "error": explain(error)}
        return
    yield {"step": "import", "version": torch.__version__}

    from gpuready.workers import numerics

    try:
        devices = numerics.devices(request["device"])
    except Exception as error:
        yield {"step": "launch", "device": request["device"], "error": explain(error)}
        return
    for device in devices:
        try:
            numerics.smoke(device)
        except Exception as error:
            yield {"step": "launch", "device": str(device), "error": explain(error)}
            return  # CUDA errors are sticky, so later devices would only repeat this one
        yield {"step": "launch", "device": str(device)}
