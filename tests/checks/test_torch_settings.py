"""Variables that torch refuses, Triton's compiler, and an NCCL that is known to crash."""

import shlex

import pytest

from gpuready.machine import allocator
from standins.wheels import TURING_TO_BLACKWELL, torch_wheels, wheel

OLD, NEW = (2, 4), (2, 14)
# What torch 2.4.1 and 2.14.1 themselves accepted, and what we offer where they did not.
SETTINGS = [
    ("", (OLD, NEW), None),
    (" expandable_segments : True , max_split_size_mb:128,", (OLD, NEW), None),
    ("max_split_size_mb:128MB", (OLD, NEW), None),
    ("max_split_size_mb:-1", (OLD, NEW), None),
    ("roundup_power2_divisions:[32:256,64:128,256:64,>:32]", (OLD, NEW), None),
    ("garbage_collection_threshold:0.8,backend:native", (OLD, NEW), None),
    ("max_split_size_mb:20", (NEW,), ""),
    ("large_segment_size_mb:12,max_split_size_mb:16", (NEW,), ""),
    ("pinned_use_background_threads:True", (NEW,), ""),
    ("expandable_segments:true", (), "expandable_segments:True"),
    ("expandable_segments:1", (), "expandable_segments:True"),
    ("expandable_segments=True", (), "expandable_segments:True"),
    ("expandable_segment:True", (), "expandable_segments:True"),
    ("'expandable_segments:True'", (), "expandable_segments:True"),
    (",expandable_segments:True", (), "expandable_segments:True"),
    ("backend:native;max_split_size_mb:128", (), "backend:native,max_split_size_mb:128"),
    ("backend:native max_split_size_mb:128", (), "backend:native,max_split_size_mb:128"),
    ("garbage_collection_threshold:80,max_split_size_mb:21", (), "max_split_size_mb:21"),
    ("expandable_segments", (), ""),
    ("max_split_size_mb:abc", (), ""),
    ("pinned_num_register_threads:3", (), ""),
    ("backend:foo", (), ""),
]


@pytest.mark.parametrize(("settings", "accepted_by", "better"), SETTINGS)
def test_allocator_settings_are_judged_as_torch_judges_them(settings, accepted_by, better):
    for torch in (OLD, NEW):
        assert (allocator.problem(settings, torch) is None) == (torch in accepted_by)
        assert torch in accepted_by or allocator.corrected(settings, torch) == better


def test_a_torch_newer_than_the_table_may_have_new_options():
    assert allocator.problem("some_future_option:7", (2, 20)) is None
    assert allocator.problem("expandable_segment:True", (2, 20))


@pytest.fixture
def preflight(gpuready, machine, environment):
    flags = ("--json", "--python", environment.python, "--only")
    return lambda only, *more: gpuready("preflight", *flags, only, *more)


@pytest.mark.parametrize(
    ("build", "name", "refused"),
    [("2.5.1", "PYTORCH_CUDA_ALLOC_CONF", True), ("2.5.1", "PYTORCH_ALLOC_CONF", False),
     ("2.14.1", "PYTORCH_ALLOC_CONF", True)],
)  # fmt: skip
def test_the_remedy_for_a_bad_setting_works(
    preflight, environment, monkeypatch, build, name, refused
):
    environment.install(*torch_wheels(f"{build}+cu126"))
    monkeypatch.setenv(name, "expandable_segments:true")
    result = preflight("torch", "--quick")
    assert result.raised == ({"torch.bad-variable": "fail"} if refused else {})
    if refused:
        assert result.code == 2
        monkeypatch.setenv(*shlex.split(result.json["next"])[1].split("=", 1))
        assert preflight("torch", "--quick").raised == {}


def test_any_variable_that_stops_the_import_is_found(preflight, environment, monkeypatch):
    refusal = "if 'TORCH_LOGS' in os.environ: raise ValueError('Invalid log settings')"
    environment.install(*torch_wheels("2.5.1+cu121", extra=refusal))
    for name in ("PYTORCH_VERSION", "TORCH_LOGS", "TORCH_HOME"):
        monkeypatch.setenv(name, "x")
    result = preflight("torch.import")
    assert (result.json["cause"], result.json["next"]) == ("torch.bad-variable", "unset TORCH_LOGS")


def test_no_compiler_is_fatal_where_torch_itself_uses_triton(preflight, environment, monkeypatch):
    override = wheel("x", "1", {"torch/_native/ops/bmm_outer_product/triton_impl.py": ""})
    environment.install(*torch_wheels("2.14.1+cu126"), wheel("triton", "3.8.0"), override)
    monkeypatch.setenv("CC", "no-such-compiler")
    finding = preflight("stack.compiler", "--quick").check("stack.no-compiler")
    assert (finding["status"], finding["fix"].startswith("unset CC")) == ("fail", True)
    monkeypatch.setenv("TORCH_DISABLE_NATIVE_JIT", "1")
    assert preflight("stack.compiler", "--quick").raised == {"stack.no-compiler": "warn"}


@pytest.mark.parametrize(
    ("gpus", "nccl", "raised"),
    [(2, "2.26.2", {"torch.nccl": "warn"}), (1, "2.26.2", {}), (2, "2.26.2.post1", {})],
)
def test_the_nccl_that_crashes_on_several_5090s(
    preflight, machine, environment, gpus, nccl, raised
):
    machine.gpus(*[{"sm": 120}] * gpus, cuda="12.8")
    torch = torch_wheels("2.7.1+cu128", TURING_TO_BLACKWELL)[0]
    environment.install(torch, wheel("nvidia-nccl-cu12", nccl))
    assert preflight("torch.nccl", "--quick").raised == raised
