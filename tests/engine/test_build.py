import json
import re
import shutil
from pathlib import Path

import pytest

from engine.support import json_of, needs_nvcc
from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.engine import toolkit
from gpuready.engine.build import CompileError, MissingTool, build, source_folder
from gpuready.engine.runner import Engine
from gpuready.engine.toolkit import NoToolkit, Toolkit, choose_toolkit
from gpuready.project import Project

STAND_IN = """\
all:
\tmkdir -p $(BUILD)/$(BACKEND)
\t$(CC) -Wall -Werror main.c -o $(BUILD)/$(BACKEND)/gpuready-engine
\ttouch $(BUILD)/$(BACKEND)/check-kernels
"""


@pytest.fixture
def sources(tmp_path):
    """Builds in an instant, for the tests of when a build happens."""
    (folder := tmp_path / "sources").mkdir()
    (folder / "Makefile").write_text(STAND_IN)
    (folder / "main.c").write_text("int main(void) { return 7; }")
    return folder


def test_it_builds_again_only_when_an_input_changes(tmp_path, sources, monkeypatch):
    def rebuilt(**options):
        return build(Project(tmp_path), sources=sources, **options).rebuilt

    assert (rebuilt(), rebuilt(), rebuilt(force=True)) == (True, False, True)
    (sources / "main.c").touch()
    assert not rebuilt()
    (sources / "main.c").write_text("int main(void) { return 8; }")
    assert rebuilt()
    path = build(Project(tmp_path), sources=sources).path
    assert process.run([path]).returncode == 8
    path.unlink()
    assert rebuilt()
    monkeypatch.setenv("CFLAGS", "-O0")
    assert rebuilt()
    assert sorted(file.name for file in sources.iterdir()) == ["Makefile", "main.c"]


def test_a_failed_build_shows_the_error_and_is_not_remembered(tmp_path, sources):
    build(Project(tmp_path), sources=sources)
    (sources / "main.c").write_text("int main(void) { int unused; }")
    for _ in range(2):
        with pytest.raises(CompileError, match=r"main\.c:1.*unused"):
            build(Project(tmp_path), sources=sources)


def test_a_compiler_that_nvcc_refuses_is_not_blamed_on_the_source(tmp_path, sources):
    (sources / "main.c").write_text("#error -- unsupported GNU version! gcc versions later than")
    with pytest.raises(CompileError) as caught:
        build(Project(tmp_path), sources=sources)
    assert "CXX=" in caught.value.fix


def test_a_forced_build_never_takes_the_program_from_another_process(tmp_path, sources):
    build(Project(tmp_path), sources=sources)
    (sources / "Makefile").write_text("all:\n\ttest -x ../out/cpu/gpuready-engine\n")
    assert build(Project(tmp_path), sources=sources, force=True).rebuilt


def test_a_build_removes_only_the_sources_that_it_copied(tmp_path, sources):
    (sources / "old.c").touch()
    path = build(Project(tmp_path), sources=sources).path
    copy = path.parents[2] / "sources"
    mine = [path.with_name("mine.o"), copy / "mine.c"]
    for file in mine:
        file.touch()
    (sources / "old.c").unlink()
    build(Project(tmp_path), sources=sources, force=True)
    assert [file.exists() for file in (*mine, copy / "old.c")] == [True, True, False]


def test_force_or_another_compiler_makes_objects_again(tmp_path, sources, monkeypatch):
    (sources / "device.cu").touch()
    made = "made: device.cu\n\techo >> made\n"
    (sources / "Makefile").write_text(STAND_IN.replace("all:", "all: made") + made)

    def times_made(**options):
        path = build(Project(tmp_path), "emulated", sources=sources, **options).path
        return len((path.parents[2] / "sources/made").read_text())

    assert times_made() == 1
    (sources / "main.c").write_text("int main(void) { return 8; }")
    assert (times_made(), times_made(force=True)) == (1, 2)
    monkeypatch.setenv("CXX", "g++ -w")
    assert times_made() == 3


def test_a_missing_compiler_is_one_message(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(MissingTool, match="needs no-such-cc") as caught:
        build(Project(tmp_path))
    assert "build-essential" in caught.value.fix


def test_the_task_says_when_there_is_nothing_to_do(command, cpu):
    assert json_of(command, "build")["path"] == str(cpu.path)
    assert "Unchanged" in command("build").out
    assert "--backend cuda" in command("build", "--arch", "80").err


def test_nothing_is_built_beside_the_sources(cpu):
    assert not [file for file in source_folder().rglob("*") if file.suffix in (".o", ".d")]


CUDA_12 = Toolkit(Path("nvcc"), (12, 4), (50, 60, 70, 75, 80, 86, 89, 90))
CUDA_13 = Toolkit(Path("nvcc"), (13, 0), (75, 80, 86, 89, 90, 100, 120))


@pytest.mark.parametrize(
    ("found", "driver", "gpus", "objection"),
    [
        (CUDA_13, None, [], None),
        (CUDA_13, (13, 0), [(9, 0)], None),
        (CUDA_12, (12, 1), [(8, 6)], None),
        (CUDA_12, (13, 0), [(7, 0)], None),
        (CUDA_13, (12, 8), [(9, 0)], "do not start on this CUDA 12.8 driver"),
        (CUDA_13, (13, 0), [(9, 0), (7, 0)], "cannot target compute capability 7.0"),
        (CUDA_12, (12, 8), [(12, 0)], "cannot target compute capability 12.0"),
        (Toolkit(Path("nvcc"), (10, 2), ()), (12, 0), [], "needs 11.2"),
    ],
)
def test_which_toolkits_suit_a_machine(found, driver, gpus, objection):
    answer = found.objection(driver, gpus)
    assert answer is None if objection is None else objection in answer


def test_targets_are_each_gpus_own_or_else_its_familys():
    assert CUDA_13.targets([(12, 1), (8, 6), (8, 6)]) == (86, 120)


def test_a_jetsons_target_is_never_chosen_for_a_card():
    assert Toolkit(Path("nvcc"), (11, 5), (80, 86, 87)).targets([(8, 9)]) == (80,)
    assert Toolkit(Path("nvcc"), (12, 8), (100, 101, 120)).targets([(10, 3)]) == (100,)


@pytest.mark.parametrize(
    ("driver", "gpu", "conda", "words"),
    [
        ((13, 0), (9, 0), None, "cuda-toolkit[nvcc"),
        ((13, 0), (7, 0), None, "cuda-nvcc-12-4"),
        ((12, 2), (8, 9), "conda", "cuda-nvcc=12.4"),
        ((12, 8), (12, 0), None, "cuda-nvcc-12-8"),
        ((11, 8), (8, 0), "conda", "cuda-nvcc-11-8"),
    ],
)
def test_without_a_toolkit_the_remedy_suits_the_machine(
    tmp_path, monkeypatch, driver, gpu, conda, words
):
    monkeypatch.setattr(toolkit.shutil, "which", lambda name: name == conda)
    with pytest.raises(NoToolkit, match="no nvcc") as caught:
        choose_toolkit(Project(tmp_path), driver, [gpu])
    assert words in caught.value.fix


def test_an_unsuitable_nvcc_on_the_path_gives_way_to_one_that_suits(tmp_path, monkeypatch):
    for name, release in (("first", "13.0"), ("second", "12.4")):
        (nvcc := tmp_path / name / "bin/nvcc").parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'release {release}, compute_80'\n")
        nvcc.chmod(0o755)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "first/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "second"))
    assert choose_toolkit(Project(tmp_path), (12, 2), [(8, 6)]).version == (12, 4)

    monkeypatch.setenv("CUDACXX", "nvcc")
    with pytest.raises(NoToolkit, match=r"is CUDA 13\.0.*only CUDACXX=nvcc was tried"):
        choose_toolkit(Project(tmp_path), (12, 2), [(8, 6)])


def commands(folder, backend, **variables):
    """What make would run."""
    command = ["make", "-n", "-C", source_folder(), f"BUILD={folder}", f"BACKEND={backend}"]
    return process.run(command, env=variables).stdout.splitlines()


def test_flags_of_the_users_own_leave_the_optimiser_on(tmp_path):
    lines = commands(tmp_path, "emulated", CFLAGS="-pipe", CXXFLAGS="-pipe")
    assert {" -O2 " in line for line in lines if "-pipe" in line} == {True}


@pytest.mark.parametrize(("cxx", "words"), [(None, set()), ("ccache g++-9 -m64", {"g++-9"})])
def test_nvcc_gets_the_compiler_named_in_cxx(tmp_path, cxx, words):
    lines = [line for line in commands(tmp_path, "cuda", CXX=cxx) if line.startswith('"nvcc"')]
    assert [set(re.findall(r"-ccbin (\S+)", line)) for line in lines] == [words] * 3


@needs_nvcc
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="Clang is not installed")
def test_nvcc_builds_with_clang_as_its_host(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setenv("NVCC_FLAGS", "-allow-unsupported-compiler")
    assert b"clang version" in build(Project(tmp_path), "cuda").path.read_bytes()


@needs_nvcc
def test_the_cuda_build_links_and_exits_2_without_a_gpu(project, tiny, monkeypatch):
    built = build(project, "cuda")
    assert json.loads(process.run([built.path, "--version"]).stdout)["backends"] == ["cpu", "cuda"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = Engine(built.path, "cuda").run("teacher", tiny.gguf("f32"), [1])
    assert (result.finished.returncode, result.run.backend) == (2, None)
    with pytest.raises(UserError, match="CUDA found no usable GPU") as caught:
        result.checked()
    assert caught.value.exit_code == 2
    assert "preflight" in caught.value.fix


@needs_nvcc
def test_an_unknown_arch_lists_the_known(project):
    with pytest.raises(UserError, match="cannot target '7'") as caught:
        build(project, "cuda", arch=["7"])
    assert "80" in caught.value.fix


@needs_nvcc
@pytest.mark.slow
def test_it_compiles_for_every_gpu_that_nvcc_knows(tmp_path):
    built = build(Project(tmp_path), "cuda", arch=["all"])
    listed = process.run([shutil.which("nvcc"), "--list-gpu-arch"]).stdout.split()
    assert len(built.architectures) == len(listed) > 3
