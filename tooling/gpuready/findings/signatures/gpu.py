"""Errors of the GPU, its driver, and a torch that does not suit them."""

from __future__ import annotations

from gpuready.findings.signatures.signature import ANYTHING, NO_CUDA, UNKNOWN, Signature
from gpuready.findings.xid import XIDS

_REPLACE = "reboot the host; if that does not clear it, ask for another machine"
_FIX_TORCH = "run `gpuready fix-torch` in that environment"
_FREE_THE_GPU = "stop what `nvidia-smi` shows to be using the GPU"
_KERNEL_CAUSES = ("gpu.unhealthy", "model.vocab-mismatch", "run.out-of-memory", "torch.")
_XID_CODES = {"hardware": "gpu.unhealthy", "program": "gpu.kernel-failed"}

SIGNATURES = (
    *(
        Signature(
            _XID_CODES[xid.kind],
            f"the driver reported {xid}",
            (rf"\bXid(?: error)?(?: \([\w:.]+\))?[:= ]+{xid.number}\b",),
            xid.remedy,
            role="fatal" if xid.kind == "hardware" else "error",
            unless=() if xid.kind == "hardware" else _KERNEL_CAUSES,
        )
        for xid in XIDS.values()
        if xid.kind in _XID_CODES
    ),
    Signature(
        "gpu.unhealthy",
        "the GPU's memory had an error that ECC could not correct",
        ("uncorrectable ECC|ECC_?Uncorrectable|double.bit ECC|ECC error (?:enc|det)",),
        _REPLACE,
        role="fatal",
    ),
    Signature(
        "gpu.unhealthy",
        "an NVLink failed",
        ("uncorrectable NVLink|NVLink_?Uncorrectable|over nvlink or a hardware error",),
        _REPLACE,
        role="fatal",
    ),
    Signature(
        "gpu.unhealthy",
        "the driver has lost the GPU",
        (
            "fallen off the bus|GPU is lost|GpuIsLost|GPU_IS_LOST|GPU requires reset",
            "Unable to determine the device handle for GPU|RmInitAdapter failed",
        ),
        _REPLACE,
        role="fatal",
    ),
    Signature(
        "driver.fabric",
        "CUDA waits for Fabric Manager, which this NVSwitch machine is not running",
        ("system not yet initialized|SYSTEM_NOT_READY|cudaErrorSystemNotReady|Error 802:",),
    ),
    Signature(
        "driver.compat",
        "a forward-compatibility libcuda is in use on a GPU that does not support it",
        ("forward compatibility was attempted|COMPAT_?NOT_?SUPPORTED|Error 804:",),
    ),
    Signature(
        "driver.library-mismatch",
        "the driver's libraries and its kernel module are of different versions",
        (
            "Driver/library version mismatch|LibRmVersionMismatch|NVRM: API mismatch",
            "unsupported display driver|SYSTEM_?DRIVER_?MISMATCH|Error 803:",
        ),
        "reboot the host; in a container, first take any CUDA `compat` folder off the library path",
    ),
    Signature(
        "driver.stub",
        "the toolkit's stub was loaded in place of the driver's libcuda",
        ("driver is a stub library|STUB_LIBRARY",),
    ),
    Signature(
        "torch.driver-too-old",
        "torch was built for a newer CUDA than the driver runs",
        (
            "driver on your system is too old|driver version is insufficient",
            "cudaErrorInsufficientDriver|unsatisfied condition: cuda>=",
        ),
        _FIX_TORCH,
    ),
    Signature(
        "stack.bitsandbytes",
        "bitsandbytes has no kernel that runs on this GPU",
        (r"(?:device|found|function) at line \d+ in file \S*(?:ops\.cu|pythonInterface\.c)",),
        role="fatal",
        unless=_KERNEL_CAUSES,
    ),
    Signature(
        "torch.arch",
        "torch holds no code that this GPU can run",
        (
            "no kernel image|unsupported toolchain|NoKernelImageForDevice",
            "CUDA error: invalid device function|CU(?:BLAS|DNN)_STATUS_ARCH_MISMATCH",
            r"capability sm_\d+ is not compatible|no longer supports this GPU",
            r"which is of (?:cuda capability|compute capability \(CC)",
        ),
        _FIX_TORCH,
    ),
    Signature(
        "torch.cpu-build",
        "this torch was built without CUDA",
        (
            "not compiled with CUDA|compiled without CUDA support|not linked with support for cuda",
            "doesn't have NCCL built in|'torch._C' has no attribute '_cuda_",
        ),
        _FIX_TORCH,
    ),
    Signature(
        "driver.not-loaded",
        "no NVIDIA driver is running",
        ("couldn't communicate with the NVIDIA driver|NVML(?:Error_|: )Driver ?Not ?Loaded",),
    ),
    Signature(
        "driver.container",
        "no NVIDIA driver can be reached, as in a container that was started without the GPU",
        (
            "Found no NVIDIA driver|NVIDIA Driver was not detected|Can't initialize NVML",
            "libcuda.so cannot found|NVML Shared Library Not Found",
            r"lib(?:cuda|nvidia-ml)\.so(?:\.1)?: cannot open shared",
            r"could not select device driver \S+ with|Failed to initialize NVML: Unknown Error",
        ),
        "create the container again with `--gpus all`; outside of one, install the driver",
        unless=NO_CUDA,
    ),
    Signature(
        "driver.uvm",
        "CUDA could not start, as when the nvidia_uvm module is missing or broken",
        ("CUDA unknown error - this may be|Error 999: unknown",),
        unless=("gpu.unhealthy",),
    ),
    Signature(
        "gpu.busy",
        "another process holds the GPU, and its compute mode shuts others out",
        ("busy or unavailable|DevicesUnavailable|DEVICE_UNAVAILABLE|exclusive-thread device",),
        _FREE_THE_GPU,
        unless=("gpu.unhealthy",),
    ),
    Signature(
        "gpu.busy",
        "other processes hold much of the GPU's memory",
        ("on startup is less than desired GPU memory",),
        _FREE_THE_GPU,
    ),
    Signature(
        "gpu.no-peer-access",
        "the GPUs cannot reach each other's memory",
        (
            "peer access is not supported|PeerAccessUnsupported|Cuda failure 217",
            "peer mapping resources exhausted|failed to open CUDA IPC handle",
            "doesn't support faster communication broadband|NCCL WARN P2P is disabled between",
        ),
        "set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 for every rank",
    ),
    Signature(
        "run.too-many-ranks",
        "there are more processes than GPUs, or two on one",
        (
            "Duplicate GPU detected|invalid device ordinal|AssertionError: Invalid device id",
            r"device >= 0 && device < num_gpus|But your machine only has",
            r"device_id cuda:\d+ is out of range|No slot '\d+' specified on host",
        ),
        "start no more processes on a node than it has visible GPUs, each on its LOCAL_RANK",
    ),
    Signature(
        "run.out-of-memory",
        "the GPU ran out of memory",
        (
            r"(?:CUDA|HIP|GPU|XPU|NPU|MPS backend) out of memory",
            r"CUDA (?:runtime |driver )?error[ (2):]*out of memory",
            "Cuda failure (?:2 )?.out of memory",
            r"cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY",
            r"torch\.(?:cuda\.)?OutOfMemoryError|OOM when allocating tensor",
            "Ran out of memory in memory space",
            "RESOURCE_EXHAUSTED: Out of memory|Command buffer execution failed: Insufficient Mem",
            r"CU(?:BLAS|DNN|SPARSE)_STATUS_ALLOC_FAILED|Failed to CUDA (?:calloc|malloc)",
            r"Triton Error \[CUDA\]: out of memory|Error out of memory at line",
            "modules are dispatched on the CPU or the disk|No executable batch size found",
        ),
    ),
    Signature(
        "run.out-of-memory",
        "vLLM has too little GPU memory for its cache",
        (
            "No available memory for the cache blocks|tokens that can be stored in KV cache",
            "KV cache is needed, which is larger than",
        ),
        "raise `gpu_memory_utilization`, or lower `max_model_len`",
    ),
    Signature(
        "model.vocab-mismatch",
        "a token id or a label is beyond the model's embedding",
        (
            "srcIndex < srcSelectDimSize|vectorized gather kernel index out of bounds",
            r"Assertion `index out of bounds: 0 <= \w+ < \d{5,6}`",
            "t >= 0 && t < n_classes|cur_target >= 0 && cur_target < n_classes",
        ),
        "call `model.resize_token_embeddings(len(tokenizer))` after adding tokens, or use the"
        " model's own tokenizer; with learnt positions, also keep {max_seq_length} within them",
        role="fatal",
    ),
    Signature(
        "run.diverged",
        "the model's outputs are NaN or infinite",
        ("probability tensor contains either",),
        role="fatal",
    ),
    Signature(
        "config.unsupported-on-gpu",
        "the GPU is too old for FlashAttention",
        (
            r"FlashAttention\S* only supports? (?:Ampere|Hopper)|Expected is_sm8",
            r"FlashAttention\S* requires compute capability",
        ),
        "set {attention} to sdpa",
    ),
    Signature(
        "config.unsupported-on-gpu",
        "the run asks for bf16 or tf32, which this GPU lacks",
        (
            "setup doesn't support bf16|tf32 requires Ampere|Device does not support bfloat16",
            "bf16 mixed precision requires|Bfloat16 is only supported on GPUs",
            r"bf16' requires \.target|bf16 requested, but AMP is not supported",
            r"Type bf16 is not supported|bf16 precision is not supported on this hardware",
        ),
        "turn bf16 and tf32 off and fp16 on, or use an Ampere or newer GPU",
        unless=NO_CUDA,
    ),
    Signature(
        "gpu.hidden",
        "CUDA offers no GPU",
        (
            "No CUDA GPUs are available|no CUDA-capable device is detected",
            "only supported with GPUs, no GPUs found|No GPU found. A GPU is needed",
            "cannot find any torch accelerator|Unsloth: No NVIDIA GPU found",
        ),
        "see that `nvidia-smi` lists a GPU and that CUDA_VISIBLE_DEVICES selects it",
        unless=NO_CUDA,
    ),
    Signature(
        "gpu.kernel-failed",
        "a kernel crashed",
        (
            "an illegal (?:memory access|instruction) was encountered|misaligned address",
            "unspecified launch failure|launch timed out and was terminated",
            "cudaError(?:IllegalAddress|LaunchFailure)",
            "CUDA_ERROR_(?:ILLEGAL_ADDRESS|LAUNCH_FAILED)",
        ),
        "run again with CUDA_LAUNCH_BLOCKING=1 to find the kernel; `gpuready gpu-check` shows"
        " whether the GPU itself is sound",
        role="fatal",
        unless=_KERNEL_CAUSES,
    ),
    Signature(
        "gpu.kernel-failed",
        "a kernel's assertion failed, most often for a token id or a label that is out of range",
        ("device-side assert",),
        "compare the largest token id and label with the model's sizes; one step on the CPU, or"
        " with CUDA_LAUNCH_BLOCKING=1, raises the error where it happens",
        unless=(*_KERNEL_CAUSES, "run.diverged"),
    ),
    Signature(
        "run.out-of-memory",
        "cuBLAS could not start, which most often means that the GPU's memory is full",
        ("CUBLAS_STATUS_NOT_INITIALIZED when calling .cublasCreate",),
        unless=(*_KERNEL_CAUSES, *NO_CUDA),
    ),
    Signature(
        UNKNOWN,
        "a GPU call failed, possibly for an earlier kernel's fault",
        (
            r"CU(?:BLAS|DNN|SPARSE)_STATUS_|CUDA (?:driver )?error: ",
            r"unable to find an engine|Unable to find a valid cuDNN|cuDNN Frontend error",
        ),
        "run again with CUDA_LAUNCH_BLOCKING=1, so that the error is raised where it happens",
        unless=ANYTHING,
    ),
    Signature(
        UNKNOWN,
        "torch is running without a GPU",
        (
            r"torch\.cuda\.is_available\(\) is False|CUDA driver initialization failed",
            "can only be used on CUDA|mixed precision requires a GPU|not implemented for 'Half'",
            "not available on CPU|No supported gpu backend|0 active drivers",
            "Expected a cuda device, but got: cpu|Cannot access accelerator device",
            "only works on NVIDIA|GPU is required to",
        ),
        "run `gpuready preflight` on that machine",
        unless=NO_CUDA,
    ),
)
