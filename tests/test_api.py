import inspect
import json
import subprocess
import sys
from functools import partial

import pytest

import gpuready as api
from gpuready.tasks import collection, torchrun

OWN_CHECK = """
import gpuready

@gpuready.check("team.rank", needs=["config.recipe"])
def rank(facts):
    if facts.recipe.lora.r > 8:
        return gpuready.failed("team.rank-too-high", "we serve rank 8", "set lora.r to 8")
    return gpuready.passed("fine")
"""


def test_two_lines_stop_a_training_script(machine, tmp_path):
    machine.gpus(libcuda=802)
    script = "import gpuready\ngpuready.preflight().exit_unless_ready()\nprint('training')"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, "driver.fabric" in done.stderr) == (2, "", True)


def test_a_check_can_be_passed_in(small_project):
    mine = api.check("my.own", needs=["data.files"])(
        lambda facts: api.warned("my.code", "hm", None)
    )
    report = api.preflight(device="cpu", only="my", checks=[mine])
    assert (report.ready, [finding.code for finding in report.checks]) == (True, ["my.code"])
    with pytest.raises(api.UserError):
        api.preflight(device="gpu")


@pytest.mark.parametrize("ids", [("my.own", "my.own"), ("data.rows",)])
def test_a_second_check_cannot_erase_the_first(small_project, ids):
    checks = [api.check(name)(lambda _: api.passed("")) for name in ids]
    with pytest.raises(api.UserError, match=f"two checks have the id {ids[0]}"):
        api.preflight(device="cpu", quick=True, checks=checks)


def test_a_check_can_be_named_in_the_recipe(gpuready, small_project):
    (small_project.root / "team_checks.py").write_text(OWN_CHECK)
    small_project.set(preflight={"checks": ["team_checks:rank"]})
    assert gpuready("preflight", "--only", "team", "--json").json["cause"] == "team.rank-too-high"
    assert gpuready("preflight", "--only", "team", "--ignore", "team.rank-too-high").code == 0
    small_project.set(preflight={"checks": ["team_checks:rnk"]})
    assert "cannot load the check" in gpuready("preflight").err


def test_every_flag_of_the_preflight_is_a_keyword(small_project):
    flags = {flag.attr_name or flag.name for flag in collection()["preflight"].get_arguments()}
    assert flags <= {*inspect.signature(api.preflight).parameters, *torchrun.HELP}
    judge = partial(api.preflight, only="config", for_gpu="2x T4", price=1, quick=True)
    assert json.loads(str(judge(json=True, junit="out.xml")))["plan"]["precision"] == "float16"
    assert "<testsuite" in (small_project.root / "out.xml").read_text()
    assert ["config.gpu" in str(judge(verbose=verbose)) for verbose in (True, False)] == [
        True,
        False,
    ]
    assert str(judge(markdown=True)).startswith("### ")
