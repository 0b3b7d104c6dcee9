"""`export`: a merged model as safetensors, and as a GGUF file for our engine and llama.cpp."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuready.base.commands import short_path
from gpuready.base.console import say, size
from gpuready.base.errors import UserError
from gpuready.base.files import locked
from gpuready.engine.architectures import Architecture, Unsupported
from gpuready.engine.convert import convert
from gpuready.engine.llama_cpp import exact_context
from gpuready.findings.signatures import recognise
from gpuready.machine.host import read_host
from gpuready.machine.target import choose_target
from gpuready.model.files import ModelFiles
from gpuready.model.tokenizer import Tokenizer
from gpuready.model.weights import INDEX, read_json
from gpuready.plan.folder import RunFolder
from gpuready.plan.precision import overflows_fp16
from gpuready.project import Project
from gpuready.training import export_files
from gpuready.training.adapter import Adapter
from gpuready.training.export_folder import Destination
from gpuready.training.export_ollama import MODELFILE, modelfile
from gpuready.training.tuned import Tuned
from gpuready.workers import client
from gpuready.workers.messages.export import MERGE, Merged, MergeRequest

# The distance allowed between the logits, as a share of their length. bf16 keeps only eight bits.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 5e-2}
DTYPES = tuple(_TOLERANCES)
_STORED_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_PROBE = "def merge(base, adapter):\n    return base + adapter  # Is 1 + 1 still 2? It should be."
_PROBED_TOKENS = 64  # of those that training added
_NOTICEABLE_ROUNDING = 0.25  # as a share of what the adapter changes
_USABLE_MEMORY = 0.7  # the share that a model may take while it is merged


@dataclass(frozen=True)
class Exported:
    folder: Path
    gguf: Path | None
    error_share: float | None  # None when there was nothing to merge

    def describe(self) -> str:
        match = (
            ""
            if self.error_share is None
            else f"; its logits are within {self.error_share:.0e} of base plus adapter"
        )
        gguf = f"\nThe GGUF file is {short_path(self.gguf)}" if self.gguf else ""
        return f"Exported {short_path(self.folder)}{match}.{gguf}"

    def next_command(self, project: Project) -> str | None:
        if self.gguf is None:
            return None
        return project.command("generate", "--model", short_path(self.gguf), "--prompt", "Hello")

    def to_json(self) -> dict[str, Any]:
        return {"path": self.gguf or self.folder, **vars(self)}


def export(
    project: Project,
    tuned: Tuned,
    *,
    quant: str,
    out: Path | None,
    python: str | None,
    dtype: str | None = None,
) -> Exported:
    base, adapter = tuned.base, tuned.adapter
    if dtype and not adapter:
        raise UserError("--dtype is for merged weights", "add --adapter, or leave out --dtype")
    run = RunFolder(
        project.resolve(project.recipe.training.output_dir if project.recipe else "outputs")
    )
    destination = Destination.of(out or (run.export if adapter else run.path / "export-base"))
    if destination.folder.resolve() == base.folder.resolve():
        raise UserError(
            f"{short_path(destination.folder)} is the base model itself",
            "name another place with --out",
        )
    gguf = f"model-{quant}.gguf"
    with locked(project.state("locks") / "export", "exporting"), destination.staging() as staged:
        export_files.copy_files(base, staged)
        export_files.set_format(staged, tuned.form)
        destination.require_free(staged, [*base.weights.file_sizes, INDEX, gguf])
        _require_space(base, staged, dtype, quant, merging=bool(adapter))
        base.download()
        error = None
        if adapter:
            error = _merge(project, tuned, adapter, staged, python, dtype, quant)
        else:
            _copy_weights(base, staged)
        converted = _convert(destination, staged / gguf, quant)
        destination.publish(
            staged,
            base=base.name,
            adapter=adapter.folder if adapter else None,
            source=tuned.identity,
        )
    return Exported(destination.folder, destination.path_of(gguf) if converted else None, error)


def _write_modelfile(destination: Destination, file: Path) -> None:
    """People write and edit these, so theirs stays and stops no export."""
    staged = file.parent
    source = f"../{destination.gguf.name}" if destination.gguf else f"./{file.name}"
    if context := exact_context(Architecture(read_json(staged / "config.json"))):
        say(f"Note: llama.cpp ignores this model's sliding window, so start it with -c {context}.")
    if destination.is_taken(MODELFILE):
        say(f"Note: your own {MODELFILE} is kept. For this export it needs `FROM {source}`.")
    elif text := modelfile(source, Tokenizer(staged), context):
        (staged / MODELFILE).write_text(text, encoding="utf-8")
    else:
        say(f"No {MODELFILE} is written: Ollama cannot use this chat template. llama.cpp can.")


def _require_space(
    base: ModelFiles, folder: Path, dtype: str | None, quant: str, *, merging: bool
) -> None:
    parameters = base.weights.parameters
    weights = sum(base.weights.file_sizes.values())
    if dtype:
        weights = parameters * (4 if dtype == "float32" else 2)
    gguf = parameters * {"f32": 4, "f16": 2, "bf16": 2}.get(quant, 1)
    needed = weights + max(gguf, weights if merging else 0)  # a merge has two copies for a while
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"the export needs about {size(needed)}, and {size(free)} is free",
            "name a larger disk with --out",
        )


def _merge(
    project: Project,
    tuned: Tuned,
    adapter: Adapter,
    out: Path,
    python: str | None,
    dtype: str | None,
    quant: str,
) -> float:
    base, added = tuned.base, [token.id for token in tuned.form.tokens]
    method = (base.config.get("quantization_config") or {}).get("quant_method")
    if method not in (None, "mxfp4"):  # transformers unpacks gpt-oss's experts as it loads
        raise UserError(
            f"{base.name} is already quantized ({method}), so no adapter can be merged into it",
            "name the model that it was made from with --model",
        )
    declared = base.config.get("dtype") or base.config.get("torch_dtype")
    saved = dtype or _STORED_DTYPES.get(base.weights.dtype or "")
    saved = saved or (str(declared) if declared in DTYPES else "bfloat16")
    in_float32, memory = 4 * base.weights.parameters, read_host().memory or 0
    is_roomy = in_float32 < memory / 4
    say(f"Merging {short_path(adapter.folder)} into {base.name}...")
    request: MergeRequest = {
        "base": str(base.folder),
        "files": list(base.weights.file_sizes),
        "adapter": str(adapter.folder),
        "out": str(out),
        "compute_dtype": "float32" if is_roomy else saved,
        "dtype": saved,
        "cast": dtype is not None,
        "ids": [*Tokenizer(out).encode(_PROBE), *added[:_PROBED_TOKENS]],
        "pins_tokenizer": bool(adapter.record or adapter.section("model")),
        "token_ids": tuned.token_ids,
        "trust_remote_code": bool(project.recipe and project.recipe.model.trust_remote_code),
    }
    target = choose_target(project, python).python
    result = _call_merge(target, request, base.name)
    if not result["splits_alike"]:
        say("warning: AutoTokenizer splits text otherwise than training did; use tokenizer.json")
    if result["effect_share"] == 0:
        say("warning: this adapter does not change the model's logits")
    while loss := _rounding_loss(result, request["dtype"]):
        if dtype:
            say(f"warning: {loss}; --dtype float32 keeps all of it")
            break
        # float16 has three more bits than bfloat16, in a file of the same size.
        fits_float16 = request["dtype"] == "bfloat16" and not overflows_fp16(base.config)
        finer = "float16" if fits_float16 else "float32"
        if finer == "float32" and in_float32 > _USABLE_MEMORY * memory:
            raise UserError(
                f"{loss}; nothing was written",
                f"use the adapter unmerged, export where there is {size(2 * in_float32)} of RAM,"
                f" or accept that with --dtype {request['dtype']}",
            )
        say(f"Merging again in {finer}, since {loss}...")
        for weights in out.glob("*.safetensors"):
            weights.unlink()
        _require_space(base, out, finer, quant, merging=True)
        request |= {"compute_dtype": "float32" if is_roomy else finer, "dtype": finer, "cast": True}
        result = _call_merge(target, request, base.name)
    return result["error_share"]


def _rounding_loss(result: Merged, dtype: str) -> str | None:
    error, effect = result["error_share"], result["effect_share"]
    if dtype == "float32" or not 0 < _NOTICEABLE_ROUNDING * effect < error:
        return None
    return f"the adapter moves the logits by {effect:.0e}, and rounding to {dtype} by {error:.0e}"


def _call_merge(python: Path, request: MergeRequest, base: str) -> Merged:
    reply = client.call(python, MERGE, request, timeout=None, env=client.WITHOUT_GPU)
    if reply.problem:
        known = recognise(reply.problem)
        raise UserError(
            f"merging failed: {reply.problem:.400}",
            (known and known.fix()) or f"check that the adapter was trained on {base}",
        )
    result = reply.result()
    for error, kind in (
        (result["merge_error_share"], request["compute_dtype"]),
        (result["error_share"], request["dtype"]),
    ):
        if not error <= _TOLERANCES[kind]:
            raise UserError(
                f"the merged model's logits are {error:.1e} from base plus adapter, past the"
                f" limit of {_TOLERANCES[kind]:.0e} in {kind}; nothing was written",
                "use the adapter unmerged" if kind == "float32" else "add --dtype float32",
            )
    return result


def _copy_weights(base: ModelFiles, out: Path) -> None:
    files = list(base.weights.file_sizes)
    indexes = (INDEX, "pytorch_model.bin.index.json") if files != ["model.safetensors"] else ()
    for file in (*files, *(name for name in indexes if (base.folder / name).exists())):
        shutil.copyfile(base.folder / file, out / file)


def _convert(destination: Destination, file: Path, quant: str) -> bool:
    say(f"Converting to {quant}...")
    try:
        if not any(file.parent.glob("*.safetensors")):
            raise Unsupported("pickled weights", "save the model as safetensors")
        obstacle = convert(file.parent, file, quant)
    except Unsupported as error:
        if destination.gguf:
            raise
        say(f"No GGUF file is written: {error.message}")
        return False
    if obstacle:
        say(f"The GGUF file is for our engine only. llama.cpp will refuse it, since {obstacle}.")
    else:
        _write_modelfile(destination, file)
    return True
