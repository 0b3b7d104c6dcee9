"""What the CUDA back end asks of a device: counted on the emulator, and read from nvcc's code."""

import re
import shutil

import pytest

from engine.support import needs_nvcc
from gpuready.base import process
from gpuready.engine.build import source_folder
from gpuready.regression.fixtures import open_suite

TOKENS = 5


def decode(engine, fixture, **options):
    options["prompt_length"] = 3
    run = engine.run("replay", fixture.model, fixture.ids[: 3 + TOKENS], options).checked().run
    return run.decodes[0]


def test_a_dense_token_takes_ten_launches_a_layer_and_one_wait(project, emulated):
    dense = [fixture for fixture in open_suite(project) if not fixture.source.experts]
    assert len(dense) == 9
    for fixture in dense:
        for model in {fixture.model, fixture.source.gguf("q4_0")}:
            run = emulated.run("replay", model, fixture.ids[:TOKENS]).checked().run
            assert run.decodes[0].launches <= TOKENS * (10 * run.layers + 3), fixture.name
            assert run.decodes[0].synchronizations == TOKENS, fixture.name


def test_resident_experts_are_routed_without_the_host(project, cpu, emulated):
    for fixture in open_suite(project):
        if fixture.source.experts:
            resident = decode(emulated, fixture)
            streamed = decode(emulated, fixture, expert_slots=2)
            assert resident.synchronizations == TOKENS + 1  # the last reads the count of hits
            assert streamed.synchronizations > 2 * TOKENS
            assert resident.expert_hits == decode(cpu, fixture).expert_hits > 0


def test_a_layers_experts_share_their_launches(emulated, tiny):
    few, many = (emulated.run("teacher", tiny.gguf("q8_0"), range(n)).run.stage for n in (2, 30))
    assert (few.launches, few.expert_hits < many.expert_hits) == (many.launches, True)


def test_events_give_every_phase_its_time(emulated, tiny):
    options = {"prompt_length": 4, "expert_slots": 2}
    run = emulated.run("replay", tiny.gguf("q8_0"), range(12), options).checked().run
    for stage in (*run.prefills, *run.decodes):
        assert min(stage.profile.values()) > 0
        assert stage.seconds / 2 < sum(stage.profile.values()) <= stage.seconds * 1.001


@pytest.mark.slow
@needs_nvcc
@pytest.mark.parametrize("target", [80, 90])
def test_the_machine_code_has_wide_loads_and_no_spills(tmp_path, target):
    if not (disassembler := shutil.which("nvdisasm")):
        pytest.skip("nvdisasm is not on PATH; the nvidia-cuda-nvdisasm wheel has it")
    command = ["nvcc", "-std=c++17", "-O3", "-fmad=false", "-cubin", f"-arch=sm_{target}"]
    command += ["-Xptxas", "-v", source_folder() / "src/cuda/backend.cu", "-o", tmp_path / "code"]
    compiled = process.run(command)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", compiled.stderr)) == {"0"}
    kernels = process.run([disassembler, "-c", tmp_path / "code"]).stdout.split(".section\t.text.")
    for name in ("multiply_vector", "multiply_tiles"):
        (code,) = (kernel for kernel in kernels if name in kernel.partition("\n")[0])
        # With a step of each type's quad: 8 + 4 + 4 for floats, and 8 + 4 + 5 + 4 + 5 + 6.
        assert code.count("LDG.E.128.CONSTANT") >= 48
        assert not re.search(r"LDG?\.E\.[US](8|16)", code)
        assert "IDP.4A" in code
        assert "HADD2.F32" in code  # the hardware's conversion from half precision
