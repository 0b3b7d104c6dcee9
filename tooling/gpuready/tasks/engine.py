"""Tasks for the native engine and its regressions."""

from __future__ import annotations

import string
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from gpuready.base import console
from gpuready.base.errors import UserError
from gpuready.base.system import LINUX
from gpuready.project import Project
from gpuready.report.output import print_json, show_report, show_result
from gpuready.tasks.common import OVERRIDES, choice, comma_list, task, whole_number
from gpuready.tasks.tuning import CHAT_TEMPLATE_HELP

if TYPE_CHECKING:
    from gpuready.engine.runner import Engine, Option

_BACKEND = "The default is cpu. emulated runs the CUDA source on the CPU, for tests."
_RUNNING = {
    "model": "A Hub name, a folder or a .gguf file (default: the recipe's engine.model).",
    "quant": "f32, f16, bf16, q8_0 or q4_0 (default: the recipe's engine.quant).",
    "backend": _BACKEND,
    "threads": "How many threads (default: one a core, 8 at most).",
    "expert_mb": "Megabytes for cached experts; the rest stream from disk (default: 3/4 of free).",
}


@task(
    needs=LINUX,
    backend=_BACKEND,
    arch="CUDA targets, such as 80,90 or all (default: this machine's GPUs).",
    force="Build even if nothing has changed.",
)
def build(
    project: Project,
    backend: str = "cpu",
    arch: str | None = None,
    force: bool = False,
    json: bool = False,
) -> None:
    """Compile gpuready's inference engine."""
    from gpuready.engine import build as builder

    if arch and backend != "cuda":
        raise UserError("--arch is only for the CUDA back end", "add --backend cuda")
    choice("backend", backend, builder.BACKENDS)
    built = builder.build(project, backend, force=force, arch=comma_list(arch))
    fields = {"path": built.path, "rebuilt": built.rebuilt, "architectures": built.architectures}
    show_result(built.describe(), fields, json=json)


@task(
    takes=OVERRIDES,
    needs=LINUX,
    prompt="What to say to the model.",
    raw="Continue the prompt as it is, without the chat template.",
    tokens="The most tokens to generate (default: 128).",
    temperature="0 (the default) always takes the likeliest token.",
    top_p="Sample among the likeliest tokens that hold this share (default: 1).",
    system="A system message, to come before the prompt.",
    adapter="Answer with this adapter, merged into its base model once and then cached.",
    seed="The same seed gives the same text (default: 0).",
    chat_template=CHAT_TEMPLATE_HELP,
    **_RUNNING,
)
def generate(
    project: Project,
    prompt: str = "",
    model: str | None = None,
    raw: bool = False,
    tokens: str = "128",
    temperature: str = "0",
    top_p: str = "1",
    seed: str = "0",
    quant: str | None = None,
    backend: str = "cpu",
    threads: str | None = None,
    expert_mb: str | None = None,
    json: bool = False,
    system: str | None = None,
    adapter: str | None = None,
    chat_template: str | None = None,
    python: str | None = None,
) -> None:
    """Try a prompt on a model, an adapter or a GGUF file."""
    from gpuready.engine import generate as generator
    from gpuready.engine.models import default_model, find_tokenizer

    if not prompt:
        raise UserError("the prompt is empty", "give some text with --prompt")
    if raw and system is not None:
        raise UserError("--raw has no place for a system message", "leave out --raw or --system")
    if chat_template and not adapter:
        raise UserError("--chat-template is for an adapter", "add --adapter, or leave it out")
    options: dict[str, Option] = {
        "tokens": whole_number("tokens", tokens),
        "seed": whole_number("seed", seed, minimum=0),
        "temperature": temperature,
        "top_p": top_p,
        **_resources(threads, expert_mb),
    }
    if adapter:
        model, quant = _merged(project, Path(adapter), model, quant, python, chat_template), None
    model = model or default_model(project)
    engine, file = _prepare(project, model, quant, backend)
    tokenizer = find_tokenizer(project, model)
    ids = generator.encode_prompt(tokenizer, prompt, raw=raw, system=system)
    show = _redacting_printer(sys.stderr if json else sys.stdout)
    text, run = generator.generate(engine, file, tokenizer, ids, options, show)
    show("\n")
    speed = run.decodes[0].tok_s if run.decodes else None
    pace = f" at {speed:,.0f} tok/s" if speed else ""
    ending = {"length": "; --tokens allows more", "context": "; the model's context is full"}
    console.say(
        f"[{console.plural(len(run.tokens), 'token')}{pace} on {run.backend}"
        f"{ending.get(run.stop_reason or '', '')}]"
    )
    if json:
        fields = {"text": text, "prompt_ids": ids, "ids": run.tokens, "stop": run.stop_reason}
        print_json({**fields, "backend": run.backend, "decode_tok_s": speed})


@task(
    needs=LINUX,
    kernels="avx512, avx2 or portable (default: the best that this CPU runs).",
    **_RUNNING,
)
def bench(
    project: Project,
    model: str | None = None,
    quant: str | None = None,
    backend: str = "cpu",
    threads: str | None = None,
    kernels: str | None = None,
    expert_mb: str | None = None,
    json: bool = False,
) -> None:
    """Time the engine: a prefill of 128 tokens and a decode of 64."""
    import msgspec

    from gpuready.engine.bench import bench as measure
    from gpuready.engine.models import default_model
    from gpuready.telemetry.summary import describe

    options = {"kernels": kernels, **_resources(threads, expert_mb)}
    run = measure(*_prepare(project, model or default_model(project), quant, backend), options)
    fields = {"prefill_tok_s": run.prefills[0].tok_s, "decode_tok_s": run.decodes[0].tok_s}
    show_result("\n".join(describe(run)), {**fields, "run": msgspec.to_builtins(run)}, json=json)


@task(
    takes=OVERRIDES,
    needs=LINUX,
    backend="What to test (default: cpu).",
    model="Judge on this too: a Hub name or a folder (default: engine.model), or tiny for none.",
    engine="Judge another engine: the path of colibri, llama-bench or llama-completion.",
    require_gpu="Fail, rather than skip, where the GPU cannot be tested.",
    save_baseline="Keep this build, if it is sound, for later runs to be timed against.",
    against="Build the engine of this git revision, and time against that.",
    html="Write the page here (default: .gpuready/regression/BACKEND.html).",
)
def regress(
    project: Project,
    backend: str = "cpu",
    model: str | None = None,
    engine: str | None = None,
    require_gpu: bool = False,
    save_baseline: bool = False,
    against: str | None = None,
    python: str | None = None,
    html: str | None = None,
    junit: str | None = None,
    json: bool = False,
) -> int:
    """Does inference match PyTorch here, and is it still fast?

    It builds gpuready's engine and tests it. `nox -s cuda_regression` and
    `nox -s cpu_regression` do the same.
    """
    from gpuready.regression import session

    report = session.regress(
        project,
        backend=choice("backend", backend, ("cpu", "cuda")),
        python=python,
        model=model,
        require_gpu=require_gpu,
        engine=engine,
        save_baseline=save_baseline,
        against=against,
        page=Path(html) if html else None,
    )
    return show_report(report, json=json, junit=junit)


@task(positional=["file"], file="A saved log of our engine, colibri or llama.cpp.")
def telemetry(file: str, config: str | None = None, json: bool = False) -> int:
    """Summarise an engine's saved output."""
    from gpuready.telemetry.summary import summarise

    return show_report(summarise(Path(file)), json=json)


def _redacting_printer(stream: TextIO) -> Callable[[str], None]:
    """A key comes in several pieces, so an ASCII word is held back until it has ended."""
    text, shown = "", 0

    def show(piece: str) -> None:
        nonlocal text, shown
        text += piece
        whole_words = text.rstrip(string.ascii_letters + string.digits + string.punctuation)
        clean = console.printable(whole_words)  # from the start, which may name the key
        print(clean[shown:], end="", file=stream, flush=True)
        shown = len(clean)

    return show


def _resources(threads: str | None, expert_mb: str | None) -> dict[str, Option]:
    return {
        "threads": whole_number("threads", threads) if threads else None,
        "expert_mb": whole_number("expert-mb", expert_mb) if expert_mb else None,
    }


def _merged(
    project: Project,
    adapter: Path,
    model: str | None,
    quant: str | None,
    python: str | None,
    chat_template: str | None,
) -> str:
    from gpuready.engine.convert import QUANTS
    from gpuready.engine.models import default_quant
    from gpuready.training.export_cache import merged_gguf
    from gpuready.training.tuned import open_tuned

    if model and model.endswith(".gguf"):
        raise UserError("no adapter can be merged into a GGUF file", "leave out --model")
    quant = choice("quant", quant or default_quant(project), QUANTS)
    folder = adapter.expanduser().absolute()
    tuned = open_tuned(project, folder, model=model, chat_template=chat_template, python=python)
    return str(merged_gguf(project, tuned, quant=quant, python=python))


def _prepare(project: Project, model: str, quant: str | None, backend: str) -> tuple[Engine, Path]:
    from gpuready.engine import build as builder
    from gpuready.engine.convert import QUANTS
    from gpuready.engine.models import default_quant, find_gguf
    from gpuready.engine.runner import Engine

    if quant and model.endswith(".gguf"):
        raise UserError("a GGUF file is run as it is", "leave out --quant")
    quant = choice("quant", quant or default_quant(project), QUANTS)
    built = builder.build(project, choice("backend", backend, builder.BACKENDS))
    return Engine(built.path, backend), find_gguf(project, model, quant)


TASKS = (build, generate, bench, regress, telemetry)
