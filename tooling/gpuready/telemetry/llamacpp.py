"""llama.cpp's `llama-bench -o json`, and the log of `llama-completion`."""

from __future__ import annotations

import re

import msgspec

from gpuready.engine.record import Count, Run, Stage

NAME = "llama.cpp"

_TIMING = re.compile(
    r": +(prompt )?eval time = +(\d{1,12}\.\d+) ms / +(\d{1,9}) (?:tokens|runs) +\(.*\)"
)


class _Test(msgspec.Struct):
    n_prompt: Count
    n_gen: Count
    n_threads: Count
    backends: str
    samples_ns: list[Count]
    gpu_info: str = ""


def recognises(stdout: str, stderr: str = "") -> bool:
    return _is_bench(stdout) or bool(re.search(r"llama[_ ]\w+|common_perf_print", stdout + stderr))


def parse(stdout: str, stderr: str = "") -> Run:
    return _parse_bench(stdout) if _is_bench(stdout) else _parse_log(stdout, stderr)


def _is_bench(stdout: str) -> bool:
    return stdout.lstrip().startswith("[") and '"build_commit"' in stdout


def _stage(tokens: int, seconds: float) -> Stage:
    return Stage(tokens=tokens, seconds=seconds, tok_s=tokens / seconds if seconds else 0)


def _parse_bench(stdout: str) -> Run:
    try:
        tests = msgspec.json.decode(stdout, type=list[_Test])
    except ValueError as error:
        return Run(engine=NAME, problems=(f"the JSON is garbled or cut off: {error}",))
    samples = [(test, ns / 1e9) for test in tests for ns in test.samples_ns]
    return Run(
        engine=NAME,
        backend=tests[0].backends.lower(),
        threads=tests[0].n_threads,
        device=tests[0].gpu_info or None,
        prefills=tuple(_stage(test.n_prompt, time) for test, time in samples if not test.n_gen),
        decodes=tuple(_stage(test.n_gen, time) for test, time in samples if not test.n_prompt),
        problems=() if samples else ("there are no samples",),
    )


def _parse_log(stdout: str, stderr: str) -> Run:
    log = stderr or stdout
    timings = [(bool(m[1]), _stage(int(m[3]), float(m[2]) / 1e3)) for m in _TIMING.finditer(log)]
    decodes = tuple(stage for is_prompt, stage in timings if not is_prompt)
    threads = re.search(r"n_threads = (\d{1,4})\b", log)
    load = re.search(r"load time = +(\d{1,12}\.\d+) ms", log)
    return Run(
        engine=NAME,
        threads=int(threads[1]) if threads else None,
        load_seconds=float(load[1]) / 1e3 if load else None,
        prefills=tuple(stage for is_prompt, stage in timings if is_prompt),
        decodes=decodes,
        text=stdout if stderr and stdout else None,
        problems=() if decodes else ("the log is cut off before its timings, or they are garbled",),
    )
