"""What the engine's benchmarks share: llama.cpp's programs, and files that it quantized itself.

LLAMA_BIN is a folder with llama-bench, llama-perplexity and llama-quantize.
"""

import argparse
from pathlib import Path

from gpuready.base import process
from gpuready.base.files import replacing
from gpuready.engine.build import build
from gpuready.engine.models import open_source
from gpuready.engine.runner import Engine
from gpuready.project import Project

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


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
    source = open_source(project, name)
    path = project.state("benchmarks") / f"{source.identity}-{quant}.gguf"
    if not path.exists():
        with replacing(path) as partial:
            run(llama_bin / "llama-quantize", source.gguf("f16"), partial, quant)
    return path
