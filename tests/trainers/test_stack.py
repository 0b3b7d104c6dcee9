"""The packages and versions that another trainer's config needs."""

import subprocess

import pytest

from standins.wheels import stack_wheels, torch_wheels, wheel

CHECK = 'def check_dependencies():\n    """Doc."""\n    check_version("peft>=0.18.0,<=0.22.0")'


@pytest.fixture
def installed(config, environment, machine):
    def install(trainer, *wheels, requires=(), files=None, **changes):
        own = wheel(trainer, "9.0", files, requires)
        stack = [item for item in stack_wheels() if item.name != trainer]
        environment.install(*torch_wheels("2.5.1+cu121"), *stack, own, *wheels)
        return config(trainer, **changes).preflight("stack", device="cuda")

    return install


def test_a_missing_trainer_fails_here_but_not_for_a_card_elsewhere(config, environment):
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    project = config("axolotl", plugins=["axolotl.integrations.liger.LigerPlugin"])
    assert "setup --config" in project.preflight("stack").check("stack.missing")["fix"]
    elsewhere = project.preflight("stack", "--for-gpu", "A100").check("stack.installed")
    assert elsewhere["detail"] == "that machine will need axolotl, liger-kernel"


def test_a_package_that_only_the_trace_lacks_is_no_fault_of_the_run(config, environment):
    environment.install(*torch_wheels("2.5.1+cu121"))
    result = config("trl").preflight("stack.installed,run.memory", "--for-gpu", "A100")
    assert result.raised == {}
    assert result.check("stack.installed")["status"] == "skip"
    assert "peft" in result.check("stack.installed")["fix"]


@pytest.mark.parametrize(
    ("trainer", "changes", "package", "status"),
    [
        (
            "axolotl",
            {"plugins": ["axolotl.integrations.cut_cross_entropy.P"]},
            "ml-cross-entropy",
            "fail",
        ),
        ("axolotl", {"optimizer": "adamw_torch_8bit"}, "torchao", "fail"),
        ("llamafactory", {"plot_loss": True}, "matplotlib", "fail"),
        ("trl", {"accelerate_config": "zero3", "num_processes": 1}, "deepspeed", "fail"),
        ("trl", {"report_to": ["wandb"]}, "wandb", "fail"),
    ],
)
def test_what_a_setting_needs(installed, trainer, changes, package, status):
    result = installed(trainer, requires=['flash-attn==2.8.3; extra == "flash"'], **changes)
    fix = result.check("stack.missing")["fix"]
    assert result.raised == {"stack.missing": status}
    assert (package in fix, "torch==2.5.1+cu121" in fix) == (True, True)


@pytest.mark.parametrize(
    ("trainer", "changes", "status"),
    [
        ("axolotl", {"flash_attention": True}, "fail"),
        ("llamafactory", {"flash_attn": "fa2"}, "warn"),
    ],
)
def test_flash_attn_comes_from_setup_which_never_compiles_it(installed, trainer, changes, status):
    result = installed(trainer, **changes)
    assert result.raised == {"stack.missing": status}
    assert " setup --python " in result.check("stack.missing")["fix"]


def test_a_package_that_pythonpath_would_replace_is_not_passed(installed, tmp_path, monkeypatch):
    (tmp_path / "src/my_plugin").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    assert installed("axolotl").check("stack.installed")["status"] == "pass"
    (tmp_path / "src/transformers").mkdir()
    (tmp_path / "src/transformers/__init__.py").touch()
    finding = installed("axolotl").check("stack.installed")
    assert finding["status"] == "skip"
    assert "unset PYTHONPATH" in finding["fix"]


def test_a_kernel_from_the_hub_stands_in_for_flash_attn(installed):
    assert installed("axolotl", wheel("kernels", "0.16"), flash_attention=True).raised == {}


@pytest.mark.parametrize(
    ("demand", "fix"),
    [
        ("transformers==5.16.1", "install transformers==5.16.1"),
        ("torch>=2.11", "fix-torch --torch"),
    ],
)
def test_the_trainers_own_ranges(installed, demand, fix):
    assert fix in installed("axolotl", requires=[demand]).check("stack.incompatible")["fix"]


@pytest.mark.parametrize(
    ("newest", "raised"), [("0.22.0", {}), ("0.20.0", {"stack.incompatible": "fail"})]
)
def test_the_range_that_llamafactory_enforces_decides(installed, newest, raised):
    files = {"llamafactory/extras/misc.py": CHECK.replace("0.22.0", newest)}
    assert installed("llamafactory", requires=["peft<=0.18.1"], files=files).raised == raised


def test_a_model_newer_than_transformers(installed, config, environment):
    installed("trl")
    mappings = environment.site / "transformers/models/auto/auto_mappings.py"
    mappings.parent.mkdir(parents=True)
    for known, raised in (("mistral", {"model.too-new": "fail"}), ("llama", {})):
        mappings.write_text(f'NAMES = [("{known}", "Config")]')
        assert config("trl").preflight("stack.model").raised == raised


@pytest.mark.parametrize(
    ("defined", "raised"), [("old", {}), ("new", {"stack.incompatible": "fail"})]
)
def test_flash_attn_built_for_another_torch(installed, environment, tmp_path, defined, raised):
    def library(source):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "a.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return (tmp_path / "a.so").read_bytes()

    extension = library("void _ZN3c103oldEv(void); void use(void) { _ZN3c103oldEv(); }")
    (environment.site / "torch/lib").mkdir(parents=True)
    (environment.site / "torch/lib/libc10.so").write_bytes(
        library(f"void _ZN3c103{defined}Ev(void) {{}}")
    )
    flash = wheel("flash-attn", "2.8.3", {"flash_attn_2_cuda.so": extension})
    assert installed("trl", flash, attn_implementation="flash_attention_2").raised == raised


@pytest.mark.parametrize(
    ("torch", "in_4_bits", "needed"),
    [("2.7.1", False, ">=2.8"), ("2.8.0", False, None), ("2.11.0", True, ">=2.12.1")],
)
def test_the_torch_that_our_sharding_needs(
    gpuready, small_project, environment, torch, in_4_bits, needed
):
    environment.install(*torch_wheels(f"{torch}+cu128"), *stack_wheels())
    small_project.set(training={"sharding": "fsdp"}, quantization={"load_in_4bit": in_4_bits})
    flags = ("--python", environment.python, "--only", "stack.versions")
    finding = gpuready("preflight", "--json", "--quick", "--device", "cpu", *flags).check(
        "stack.versions"
    )
    assert finding["status"] == ("fail" if needed else "pass")
    assert needed is None or needed in finding["fix"]
