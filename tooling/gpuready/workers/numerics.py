"""Computations on a device, each compared with the same in float64 on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Device = Any
Tensor = Any

# Root-mean-square error over the result's own. cuDNN may use TF32 for float32, with 10 bits.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 5e-3
_NF4_TOLERANCE = 0.15  # four bits lose about 9% of normally distributed weights


class WrongResult(Exception):
    pass


class Unsupported(Exception):
    """The device cannot do this by design, which is no fault."""


def devices(kind: str) -> list[Device]:
    if kind == "cpu":
        return [torch.device("cpu")]
    torch.cuda.init()  # raises with the reason, where `is_available` only says no
    torch.backends.cuda.matmul.allow_tf32 = False
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def sample(*shape: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def compare(what: str, result: Tensor | None, expected: Tensor, tolerance: float) -> float:
    if result is None:
        raise WrongResult(f"{what} is missing")
    result = result.detach().cpu().double()
    if not bool(torch.isfinite(result).all()):
        raise WrongResult(f"{what} holds NaN or infinity")
    error = float((result - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise WrongResult(
            f"{what} is off by {error:.1e} from the CPU's; the limit is {tolerance:.0e}"
        )
    return error


def agree(
    what: str,
    function: Callable[..., Tensor],
    inputs: list[Tensor],
    device: Device,
    dtype: Any = torch.float32,
    tolerance: float | None = None,
) -> str:
    rounded = [tensor.to(dtype) for tensor in inputs]
    result = function(*(tensor.to(device) for tensor in rounded))
    expected = function(*(tensor.double() for tensor in rounded))
    return f"{what}: error {compare(what, result, expected, tolerance or TOLERANCES[dtype]):.0e}"


def smoke(device: Device) -> None:
    """torch's own kernels, cuBLAS and cuDNN, each of which can be broken alone."""
    agree(
        "a small matmul", lambda a, b: (a @ b).tanh(), [sample(64, 32) / 4, sample(32, 48)], device
    )
    convolution(device)


def matmul(device: Device) -> str:
    return agree("1000 x 1000", torch.matmul, [sample(1000, 1000), sample(1000, 1000).T], device)


def reduction(device: Device) -> str:
    side = 10_000
    if device.type == "cuda":
        side = min(side, int((torch.cuda.mem_get_info(device)[0] / 4 / 4) ** 0.5))
    values = torch.rand(side, side, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([rows.sum(dtype=torch.float64) for rows in values.split(500)]).sum()
    error = compare("the sum", values.to(device).sum(), expected, TOLERANCES[torch.float32])
    return f"{side} x {side}: error {error:.0e}"


def gradients(device: Device) -> str:
    def leaves_after_backward(place: Device, dtype: Any) -> list[Tensor]:
        leaves = [
            t.to(place, dtype).requires_grad_() for t in (sample(64, 96), sample(96, 32) / 10)
        ]
        (leaves[0] @ leaves[1]).tanh().square().mean().backward()
        return leaves

    pairs = zip(
        leaves_after_backward(device, torch.float32),
        leaves_after_backward("cpu", torch.float64),
        strict=True,
    )
    errors = [
        compare("a leaf's gradient", got.grad, want.grad, TOLERANCES[torch.float32])
        for got, want in pairs
    ]
    return f"{len(errors)} leaf tensors: error {max(errors):.0e}"


def fp16(device: Device) -> str:
    return agree("matmul", torch.matmul, [sample(128, 256), sample(256, 64)], device, torch.float16)


def bf16(device: Device) -> str:
    if not has_bf16(device):
        raise Unsupported("bf16 needs capability 8.0")
    return agree(
        "matmul", torch.matmul, [sample(128, 256), sample(256, 64)], device, torch.bfloat16
    )


def has_bf16(device: Device) -> bool:
    """`torch.cuda.is_bf16_supported` counts emulation too."""
    return bool(device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0))


def attention(device: Device) -> str:
    """In half precision, because the fused kernels that training uses take nothing else."""
    *inputs, upstream = sample(4, 2, 4, 512, 64).half()

    def forward_and_backward(place: Device, dtype: Any) -> list[Tensor]:
        leaves = [tensor.to(place, dtype, copy=True).requires_grad_() for tensor in inputs]
        output = functional.scaled_dot_product_attention(*leaves, is_causal=True)
        output.backward(upstream.to(place, dtype))
        return [output.detach(), *(leaf.grad for leaf in leaves)]

    names = ("output", "query gradient", "key gradient", "value gradient")
    results = forward_and_backward(device, torch.float16)
    errors = [
        compare(f"attention's {name}", got, wanted, TOLERANCES[torch.float16])
        for name, got, wanted in zip(
            names, results, forward_and_backward("cpu", torch.float64), strict=True
        )
    ]
    return f"causal, fp16, forward and backward: error {max(errors):.0e}"


def convolution(device: Device) -> str:
    if device.type == "cuda" and not torch.backends.cudnn.is_available():
        raise RuntimeError("this torch has no cuDNN")
    inputs = [sample(2, 8, 32, 32), sample(16, 8, 3, 3)]
    return agree("3 x 3 convolution", functional.conv2d, inputs, device, tolerance=_TF32_TOLERANCE)


def nf4(device: Device) -> str:
    import bitsandbytes

    weight, inputs = sample(256, 512), sample(8, 512)
    layer = bitsandbytes.nn.Linear4bit(
        512, 256, bias=False, compute_dtype=torch.float32, quant_type="nf4"
    )
    layer.weight = bitsandbytes.nn.Params4bit(weight.clone(), requires_grad=False, quant_type="nf4")
    result = layer.to(device)(inputs.to(device))
    error = compare("the NF4 layer", result, inputs.double() @ weight.double().T, _NF4_TOLERANCE)
    return f"bitsandbytes {bitsandbytes.__version__}: {error:.0%} from full precision"
