"""A program written against release 452f4fb keeps working."""

import pytest

import gpuready as package
from gpuready import telemetry
from release import interface
from standins.wheels import stack_wheels, torch_wheels


def test_every_command_keeps_its_flags(released):
    now = interface.describe_flags()
    for command, flags in released["flags"].items():
        assert flags.items() <= now[command].items(), command
        assert "positional" not in [now[command][flag] for flag in now[command].keys() - flags]


def test_every_code_is_still_explained(released, gpuready):
    families = {code.partition(".")[0] for code in released["codes"]}
    answers = (gpuready("explain", family, "--json").json for family in families)
    explained = {entry["code"] for answer in answers for entry in answer["codes"]}
    assert set(released["codes"]) - explained == set()


def test_every_exported_name_takes_the_same_calls(released):
    assert set(released["names"]) - set(interface.exported_names()) == set()
    for name, then in released["names"].items():
        now = interface.describe_name(name)
        assert now.get("type") == then.get("type"), name
        assert set(then.get("members", ())) <= set(now.get("members", ())), name
        old, new = then.get("parameters", []), now.get("parameters", [])
        by_position = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
        assert new[: len(by_position)] == by_position, name
        assert [parameter for parameter in old if parameter not in new] == [], name
        added = (parameter for parameter in new if parameter not in old)
        assert all(default or kind.startswith("VAR_") for _, kind, default in added), name


@pytest.mark.parametrize("name", interface.COMMANDS)
def test_a_command_keeps_its_exit_code_fields_and_check_ids(
    name, stored, gpuready, machine, environment, as_released
):
    machine.no_gpu()
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    command = interface.arguments(interface.COMMANDS[name], STANDIN=environment.python)
    as_released(name, gpuready(*command))


@pytest.mark.slow
def test_so_do_the_commands_that_need_torch_or_the_engine(
    stored, gpuready, machine, torch_python, as_released
):
    machine.no_gpu()
    for name, command in interface.SLOW_COMMANDS.items():
        as_released(name, gpuready(*interface.arguments(command, TORCH=torch_python)))


def test_a_check_of_ones_own_sees_the_same_facts(stored, machine, environment):
    environment.install(*torch_wheels("2.5.1+cu121"))
    seen = []

    @package.check("team.rank", needs=["config.recipe"])
    def rank(facts):
        seen.extend([facts.project.root, facts.recipe.lora.r, facts.recipe.model.base_model])
        seen.extend([facts.on_gpu, [gpu.capability for gpu in facts.gpus]])
        seen.append(facts.interpreter.executable)
        return package.failed("team.rank-too-low", "low", "raise it", [package.Place("a.yaml", 3)])

    report = package.preflight(python=environment.python, quick=True, only="team", checks=[rank])
    assert seen == [stored, 2, "model", True, [(8, 0)], environment.python]
    assert (report.ready, report.exit_code, report.cause) == (False, 1, "team.rank-too-low")
    assert "a.yaml:3" in str(report)
    with pytest.raises(SystemExit, match="1"):
        report.exit_unless_ready()


def test_telemetry_is_parsed_to_the_same_values(stored, released):
    parsed = telemetry.parse_run((stored / "engine.log").read_text(encoding="utf-8"))
    expected = dict(released["parse_run"])
    assert set(expected.pop("parsed")) <= parsed["parsed"]
    for key, value in expected.items():
        kept = {name: parsed[key][name] for name in value} if type(value) is dict else parsed[key]
        assert kept == pytest.approx(value), key
