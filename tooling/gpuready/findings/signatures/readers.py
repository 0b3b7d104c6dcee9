"""Signatures whose meaning and remedy depend on the names in the message, and on who raised it."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from gpuready.findings.signatures.frames import PYTHON, Frame, last_own, raised_in
from gpuready.findings.signatures.renamed import IMPORTS, change_of
from gpuready.findings.signatures.signature import Signature

Frames = Sequence[Frame]

# What pip calls the modules that it does not call by their own name.
_DISTRIBUTIONS = {
    "PIL": "pillow", "absl": "absl-py", "attr": "attrs", "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless", "dateutil": "python-dateutil", "docx": "python-docx",
    "dotenv": "python-dotenv", "faiss": "faiss-cpu", "fitz": "pymupdf", "git": "gitpython",
    "fla": "flash-linear-attention", "flash_attn_2_cuda": "flash-attn", "google": "protobuf",
    "google.protobuf": "protobuf", "hydra": "hydra-core", "Levenshtein": "levenshtein",
    "open_clip": "open-clip-torch", "pkg_resources": "'setuptools<81'", "distutils": "setuptools",
    "pynvml": "nvidia-ml-py", "skimage": "scikit-image", "sklearn": "scikit-learn",
    "whisper": "openai-whisper", "yaml": "pyyaml", "llmtuner": "llamafactory",
}  # fmt: skip
_BUILT_AGAINST_TORCH = ("flash-attn", "mamba-ssm", "causal-conv1d")
# PyPI has packages of these names too, and they are never the ones that are meant.
_USUALLY_LOCAL = re.compile(
    r"src|lib|app|core|common|configs?|constants|data|dataset|data_?loaders?|models?|modules?|tools"
    r"|train\w*|scripts|helpers?|(?:\w+_)?utils?|my_\w+|eval|evaluation|metrics|prompts|apex"
)
_CLASS_OF_PACKAGE = (
    ("peft", r"Lora\w*Config|Peft\w+|\w*peft_(?:model|config)\w*|prepare_model_for_\w+"),
    ("bitsandbytes", r"bnb"),
    ("flash_attn", r"_?flash_\w+|index_first_axis|(?:un)?pad_input"),
    ("deepspeed", r"deepspeed|DeepSpeed\w+"),
    ("vllm", r"LLM|SamplingParams"),
    ("wandb", r"wandb"),
)
_NAMED_PACKAGE = re.compile(
    r"metadata was found for ([\w.-]+)|PackageNotFoundError: ([\w.-]+)$|requires the (\S+) library"
    r"|pip install (?:-U |--upgrade )?['\"`]?([A-Za-z][\w.-]*\w)|the package (\w+) seems"
    r"|\b([\w-]{1,40}): command not found|requires `?(accelerate|bitsandbytes)"
    r"|\b([\w-]{1,40}) to be installed"
    r"|(DeepSpeed) is not|have (sentencepiece) installed|'(hf_transfer)' package|(PEFT) backend"
    r"|\b([\w-]{1,40})`? (?:is not|must be) installed"
)
_REFUSED = re.compile(
    r"(?<![\w.<>])(?:([\w.<>]{1,99})\.)?\b(\w{1,99})\(\) got an unexpected keyword argument .(\w+)"
)
_MOST_NAMES = 4


def install(module: str) -> str:
    top = module.partition(".")[0]
    name = _DISTRIBUTIONS.get(module) or _DISTRIBUTIONS.get(top) or top.replace("_", "-")
    flag = " --no-build-isolation" * (name in _BUILT_AGAINST_TORCH)
    return f"run `python -m pip install {name}{flag}` with the Python that starts the run"


def missing_module(signature: Signature, text: str, frames: Frames) -> Signature | None:
    if not (found := re.search(r"No module named '?([\w.]*\w)", text)):
        return None
    module, importer = found[1], raised_in(frames)
    top = module.partition(".")[0]
    missing = signature._replace(meaning=f"the module {module} cannot be found")
    if module.startswith("google.colab"):
        return missing._replace(remedy="remove what uses google.colab, which only Colab has")
    if top.lstrip("_") in sys.stdlib_module_names and top != "distutils":
        return missing._replace(remedy=f"use a Python that has {module}, a part of Python itself")
    in_path = "start the run from the folder that holds it, or add that folder to PYTHONPATH"
    if _USUALLY_LOCAL.fullmatch(top) and not importer:
        return missing._replace(remedy=f"{top} looks like a module of your own: {in_path}")
    if top != module and top != "google":  # Python names the first part that it cannot find.
        return _absent(signature, top, module, frames)
    if top == "apex":
        return missing._replace(remedy="build apex from NVIDIA's repository: PyPI's is another")
    if any(f"/{top}/" in frame.path for frame in frames[-1:]):
        return missing._replace(
            remedy=f"{top}'s own file was started by a Python that lacks it: run `python -m pip"
            " install -e .` in its checkout, and use the launcher of that same environment"
        )
    is_surely_a_package = importer or top in _DISTRIBUTIONS or re.fullmatch(KNOWN_PACKAGES, top)
    own = "" if is_surely_a_package else f"if {top} is your own code, {in_path}; if not, "
    return missing._replace(remedy=own + install(module))


LIBRARIES = (
    "transformers|trl|peft|accelerate|datasets|huggingface_hub|tokenizers|torch|torchao|deepspeed"
    "|bitsandbytes|triton|safetensors|pyarrow|pydantic|unsloth|unsloth_zoo|vllm|liger_kernel|numpy"
    "|torchvision|torchaudio|diffusers|flash_attn|xformers|(?:pytorch_)?lightning|timm|ray|jax"
)
KNOWN_PACKAGES = (
    f"{LIBRARIES}|axolotl|llamafactory|torchtune|torchmetrics|mamba_ssm|causal_conv1d|kernels|mpi4py"
    "|optimum|wandb|tensorboardX?|mlflow|evaluate|sentencepiece|tiktoken|einops|scipy|pandas|tqdm"
    "|matplotlib|jinja2|rich|psutil|nltk|rouge_score|hf_transfer|omegaconf|fire|packaging|seaborn"
)


def missing_package(signature: Signature, text: str, _: Frames) -> Signature:
    if not (found := _NAMED_PACKAGE.search(text)):
        return signature
    name = found[found.lastindex or 0].lower().removesuffix("-cli")
    return signature._replace(meaning=f"{name} is not installed", remedy=install(name))


def undefined_in_library(signature: Signature, text: str, frames: Frames) -> Signature | None:
    """A library imports an optional package only if it is there, and then uses it all the same."""
    name = re.search(r"name '(\w+)' is not defined", text)
    if not (name and (library := raised_in(frames))):
        return None
    for package, names in _CLASS_OF_PACKAGE:
        if re.fullmatch(names, name[1]):
            meaning = f"{library} needs {package} for this, and could not import it"
            return signature._replace(meaning=meaning, remedy=install(package))
    return signature._replace(
        code="stack.incompatible",
        meaning=f"{library} uses `{name[1]}`, which it did not import with these versions",
        remedy=_match_versions(library, "the packages that it uses"),
    )


def built_for_another_torch(signature: Signature, text: str, _: Frames) -> Signature:
    if "flash_attn" not in text:
        return signature
    return signature._replace(
        meaning="flash-attn was built for another torch",
        remedy="install the flash-attn wheel that was built for this torch, or set {attention} to"
        " sdpa and run `python -m pip uninstall flash-attn`",
    )


def missing_name(signature: Signature, text: str, frames: Frames) -> Signature | None:
    if found := re.search(r"cannot import name '(\w+)' from '([\w.]+)'(?: \((.*?)\))?", text):
        name, module, file = found.groups("")
    elif found := re.search(r"module '?([\w.]+)'? has no attribute '?(\w+)", text):
        module, name, file = found[1], found[2], ""
    else:
        return None
    top = module.partition(".")[0]
    is_installed = re.fullmatch(KNOWN_PACKAGES, top) or Frame(file).package or raised_in(frames)
    return _absent(signature, top, name, frames) if is_installed else None


def _absent(signature: Signature, package: str, name: str, frames: Frames) -> Signature:
    user = raised_in(frames)
    change = change_of(name, package, IMPORTS)
    if user == package:
        remedy = f"reinstall {package}: its files may be of different releases"
    elif user:
        older = f"; {change.release} was the last release with it" if change else ""
        remedy = _match_versions(user, package) + older
    elif change:
        remedy = change.advice(name)
    else:
        remedy = (
            f"check the spelling of `{name}`, and install the {package} that the script was"
            " written for"
        )
    needed = f", which {user} needs" if user not in (None, package) else ""
    meaning = f"the installed {package} has no `{name}`{needed}"
    return signature._replace(code="stack.incompatible", meaning=meaning, remedy=remedy)


def missing_attribute(signature: Signature, text: str, frames: Frames) -> Signature | None:
    """One library expects of another's object what that release does not have."""
    found = re.search(r"'(\w+)' (?:object )?has no attribute '(\w+)'", text)
    if not (found and (library := raised_in(frames)) and re.fullmatch(LIBRARIES, library)):
        return None
    return signature._replace(
        meaning=f"{library} expects `{found[2]}` of {found[1]}, which this release of it lacks",
        remedy=_match_versions(library, "the packages that it works with"),
    )


def _match_versions(library: str, others: str) -> str:
    return (
        f"upgrade {library} and {others} together, or install the tested set that"
        " `gpuready preflight` names"
    )


def refused_keyword(signature: Signature, text: str, frames: Frames) -> Signature | None:
    if not (found := _REFUSED.search(text)):
        return None
    owner, function, name = found.groups("")
    callee = owner if owner and function == "__init__" else f"{owner}.{function}".lstrip(".")
    refused = signature._replace(meaning=f"{callee} does not take `{name}`")
    if name == "num_items_in_batch":
        return refused._replace(remedy=f"add `num_items_in_batch=None` to your own {function}")
    change, caller = change_of(name, owner), raised_in(frames)
    # Wrappers and `from_pretrained` hand the script's own arguments on.
    handed_on = not caller or re.search("wrap|inner|from_pretrained|^new_init", frames[-1].function)
    if change and handed_on:
        return refused._replace(remedy=change.advice(name))
    if not handed_on and caller:
        return refused._replace(
            meaning=f"{caller} passes `{name}`, which {callee} does not take",
            remedy=_match_versions(caller, f"the package of {callee}"),
        )
    of_library = re.fullmatch(r"__init__|from_pretrained|load_\w+|\w+_download", function)
    if "<locals>" in owner or not (owner or of_library or caller):
        return None  # a function of the user's own
    meant = re.search(r"Did you mean '(\w+)'", text)
    change_it = f"write `{meant[1]}` for `{name}`" if meant else f"correct or remove `{name}`"
    return refused._replace(remedy=f"{change_it}, or install the release that it was written for")


def _own_depth(frames: Frames) -> int:
    return max((depth for depth, f in enumerate(frames, 1) if f.package is None), default=0)


def refused_flags(signature: Signature, text: str, _: Frames) -> Signature:
    listed = re.split("HfArgumentParser: |unrecognized arguments: ", text)[-1]
    listed = listed.partition("]")[0] if listed.startswith("[") else listed
    flags = re.findall(r"(?<![\w-])--([A-Za-z][\w-]*)", listed) or re.findall(r"'(\w+)'", listed)
    names = list(dict.fromkeys(flags))[:_MOST_NAMES]
    if not names:
        return signature
    changes = {name: change_of(name.replace("-", "_"), "") for name in names}
    advice = [change.advice(name) for name, change in changes.items() if change]
    code = "stack.renamed-argument" if advice else signature.code
    if launchers := {"local-rank", "local_rank"} & {*names}:
        code = "stack.renamed-argument"
        advice.append("accept both `--local-rank` and `--local_rank`, or start with torchrun")
    if others := [f"`{n}`" for n, change in changes.items() if not change and n not in launchers]:
        advice.append(f"correct or remove {', '.join(others)}")
    meaning = f"the program does not take {', '.join(f'`{name}`' for name in names)}"
    return signature._replace(code=code, meaning=meaning, remedy="; ".join(advice))


def missing_file(signature: Signature, text: str, _: Frames) -> Signature:
    pattern = (
        r"open file '([^']+)'|directory: b?['\"]+([^'\"]+)"
        r"|(?<!\S)(\S+): No such file|Directory (\S+)"
    )
    if not (found := re.search(pattern, text)):
        return signature
    path = found[found.lastindex or 0]
    is_absolute = re.match(r"[/~]|[A-Za-z]:", path)
    where = "copy it to this machine" if is_absolute else "start the run in the folder that has it"
    return signature._replace(
        meaning=f"{path:.200} does not exist", remedy=f"correct that path, or {where}"
    )


def unwritable(signature: Signature, text: str, _: Frames) -> Signature:
    if not (found := re.search(r"denied:? '([^']+)'|PermissionError at (\S+)", text)):
        return signature
    path = found[found.lastindex or 0]
    is_cache = re.search("huggingface|models--|datasets--|hf_", path)
    move = "set HF_HOME to a folder of your own" if is_cache else "use a folder of your own"
    return signature._replace(
        meaning=f"this user may not use {path:.200}", remedy=f"{move}, or change its permissions"
    )


def tracker(signature: Signature, text: str, frames: Frames) -> Signature:
    if "wandb" not in f"{text} {raised_in(frames)}".lower():
        return signature
    return signature._replace(
        meaning="wandb could not log in or reach its server",
        remedy="run `wandb login` or set WANDB_API_KEY; to train without the server, set"
        " WANDB_MODE=offline",
    )


# These do what they are told, so what they refuse is the caller's mistake.
_PLAIN = (PYTHON, "torch", "numpy", "pandas", "sklearn", "scipy", "matplotlib", "PIL", "tqdm")
_MOST_BELOW = 3  # frames of a library that merely refuses what it was given


def by_frames(text: str, frames: Frames) -> Signature | None:
    """For an exception that no signature knows: whether the fault is in the user's own code."""
    if not (own := last_own(frames)):
        return None
    name = text.partition(":")[0].split()[0].rpartition(".")[2]
    below = [frame for frame in frames[_own_depth(frames) :] if frame.package not in _PLAIN]
    looks_up = name == "KeyError" and {frame.package for frame in below} == {"datasets"}
    if len(below) > _MOST_BELOW and not looks_up:
        return None
    library = raised_in(frames)
    raised = f"{library} raised {name} on the call" if library else f"the script raised {name}"
    return Signature(
        "run.script-error",
        f"{raised} at {own}",
        (),
        f"correct the code at {own}, as the error says",
    )
