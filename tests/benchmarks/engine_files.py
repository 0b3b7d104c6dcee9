"""What the engine's benchmarks share: llama.cpp's programs, and files that it quantized itself.

LLAMA_BIN is a folder with llama-bench, llama-perplexity and llama-quantize.
"""

import argparse
import contextlib
import math
from pathlib import Path

import gguf
import numpy as np

from gpuready.base import process
from gpuready.base.files import fingerprint, replacing
from gpuready.engine.architectures import Architecture
from gpuready.engine.build import build
from gpuready.engine.models import open_source
from gpuready.engine.runner import Engine
from gpuready.engine.tiny import DENSE
from gpuready.engine.tiny_shapes import tensor_shapes
from gpuready.project import Project

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANDOM_3B = "random/Llama-3B"
# The shape of Llama 3.2 3B.
_3B = DENSE | {
    "vocab_size": 128_256, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28,
    "num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("llama_bin", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=2)
    return parser


def run(*command, cwd=None):
    finished = process.run(list(map(str, command)), cwd=cwd)
    if not finished.ok:
        raise SystemExit(f"{command[0]} {finished.ending}:\n{finished.tail(5)}")
    return finished


def our_engine():
    return Engine(build(Project.find()).path)


def quantized_by_llama(llama_bin, name, quant):
    project = Project.find()
    source = None if name == RANDOM_3B else open_source(project, name)
    identity = source.identity if source else fingerprint(_3B)
    path = project.state("benchmarks") / f"{identity}-{quant}.gguf"
    if path.exists():
        return path
    with replacing(path) as partial:
        if not source and quant == "Q8_0":
            _write_random_q8(partial, _3B)
        else:
            larger = source.gguf("f16") if source else quantized_by_llama(llama_bin, name, "Q8_0")
            run(llama_bin / "llama-quantize", "--allow-requantize", larger, partial, quant)
    return path


def _write_random_q8(path, config):
    """Straight from random bytes, since the same model as floats would take 13 GB."""
    architecture, shapes = Architecture(config), tensor_shapes(config)
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_tokenizer_model("none")
    for key, value in architecture.settings.items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{architecture.name}.{key}", value)
    random, q8 = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    length, size = gguf.GGML_QUANT_SIZES[q8]
    for part in architecture.parts(shapes):
        shape = shapes[part.sources[0]]
        if len(shape) == 1:
            writer.add_tensor(part.name, np.ones(shape, np.float32))
            continue
        blocks = random.integers(-127, 128, (math.prod(shape) // length, size), np.int8)
        blocks[:, :2] = np.array([1 / 73 / shape[1] ** 0.5], "<f2").view(np.int8)
        writer.add_tensor(part.name, blocks.view(np.uint8).reshape(shape[0], -1), raw_dtype=q8)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
