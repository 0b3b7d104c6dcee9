"""The finding codes of the regressions."""

from __future__ import annotations

from gpuready.codes import Code

_BISECT = "Find the change to the engine or its compiler that brought it."

CODES = {
    "engine.crashed": Code(
        "The engine exited with an error, was killed or ran out of time.",
        "Follow its message. For a crash, build with `SANITIZE=address,undefined` and run again.",
    ),
    "engine.garbled": Code(
        "The engine's telemetry is cut off or unreadable, or lacks a figure that it must have.",
        "For a saved log, save all of stdout and stderr. Otherwise mend the engine or its parser.",
    ),
    "engine.wrong-logits": Code(
        "The logits are missing, not finite, or further from PyTorch's than the limits allow.",
        "Mend the format, kernels or path that the finding names.",
    ),
    "engine.nondeterministic": Code(
        "Two runs with the same input and seed gave different tokens, logits or hit rates.",
        "Look for a race, a sum whose order depends on the threads, or an unseeded generator.",
    ),
    "engine.cache-changes-output": Code(
        "A smaller expert cache gave different tokens or logits.",
        "Look for a slot that is used before it is read, or overwritten while in use.",
    ),
    "engine.cache-ineffective": Code(
        "The expert cache does not hit more often as it grows.", _BISECT
    ),
    "engine.bad-profile": Code(
        "In every repeat, a phase is missing or negative, or the phases do not add up.",
        "Look for time that is charged twice or not at all.",
    ),
    "engine.too-slow": Code(
        "Even the fastest repeat decoded below the floor.",
        "`bench` shows where the time goes; `engine.thresholds.tiny_tok_s_floor` moves the floor.",
    ),
    "engine.disk-bound": Code(
        "The engine waited for the disk although every expert should have been in memory.", _BISECT
    ),
    "engine.slower": Code(
        "Run in turns with the baseline, this build took over 5% longer, beyond chance.",
        "Mend the change, or accept it with `--save-baseline`.",
    ),
    "engine.more-work": Code(
        "This build has more cache misses, bytes read or kernel launches than the baseline.",
        "Mend the change, or accept it with `--save-baseline`.",
    ),
    "engine.less-work": Code(
        "This build has fewer cache misses, bytes read or kernel launches than the baseline.",
        "If that was meant, keep it with `--save-baseline`.",
    ),
    "cuda.no-toolkit": Code(
        "No nvcc suits this driver and GPU, or the C++ compiler that it needs is missing.",
        "Run the command in the finding, or name an nvcc in `CUDACXX`.",
    ),
    "cuda.compile-failed": Code(
        "The CUDA back end does not compile or link.",
        "Mend the source, or use a C++ compiler that this nvcc accepts.",
    ),
    "cuda.no-gpu": Code(
        "`--require-gpu` was given, and the machine has no NVIDIA GPU.", "Use a machine with one."
    ),
    "cuda.init-failed": Code(
        "There is a GPU, but the engine could not use it.", "`preflight` finds the cause."
    ),
    "cuda.silent-fallback": Code(
        "Asked for the GPU, the engine ran on the CPU and reported success.", _BISECT
    ),
    "cuda.not-resident": Code(
        "Some dense tensors are not in device memory, or no kernel was launched.", _BISECT
    ),
    "cuda.wrong-kernel": Code(
        "An operation of the CUDA back end, run alone, differs from its definition.",
        "Mend the kernel that the finding names. If only the real GPU fails, try another one.",
    ),
    "cuda.disagrees": Code(
        "The CUDA and CPU back ends give different logits or top tokens for the same input.",
        "If the CPU regression passes, the fault is in the CUDA back end or the GPU.",
    ),
}
