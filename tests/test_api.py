import subprocess
import sys

import pytest

import gpuready as api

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
