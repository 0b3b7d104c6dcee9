"""Model folders that hold pickled weights, or only an adapter."""

import json
import pickle
import subprocess
import zipfile

import pytest

from gpuready.model.errors import Damaged
from gpuready.model.weights import read_weights

SAVE = """
import json, sys, torch
layer = torch.nn.Sequential(torch.nn.Linear(3, 50), torch.nn.BatchNorm1d(50)).bfloat16()
state = layer.state_dict() | {"tied": layer[0].weight, "view": torch.zeros(9, 9)[2:]}
torch.save(state, sys.argv[1] + "/zip.bin")
torch.save(state, sys.argv[1] + "/legacy.bin", _use_new_zipfile_serialization=False)
print(json.dumps({name: tensor.shape for name, tensor in state.items()}))
"""


@pytest.fixture
def check(gpuready, small_project):
    (small_project.model / "model.safetensors").unlink()
    flags = ["--quick", "--device", "cpu", "--only", "model.files", "--json"]
    return lambda: gpuready("preflight", *flags).check("model.files")


def test_both_of_torchs_formats_show_their_tensors_and_their_damage(tmp_path, torch_python):
    shapes = json.loads(subprocess.check_output([torch_python, "-c", SAVE, tmp_path]))
    for path in (tmp_path / "zip.bin", tmp_path / "legacy.bin"):
        weights = read_weights([path])
        assert {name: list(shape) for name, shape in weights.shapes.items()} == shapes
        assert (weights.dtype, weights.pickled) == ("BF16", True)
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(Damaged, match="cut short"):
            read_weights([path])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not a PyTorch checkpoint"),
        (b"", "cut short"),
    ],
)
def test_other_files_do_not_pass_for_pickled_weights(check, small_project, content, words):
    (small_project.model / "pytorch_model.bin").write_bytes(content)
    finding = check()
    assert (finding["code"], words in finding["detail"]) == ("model.damaged", True)


def test_a_missing_pickled_shard_is_named(check, small_project):
    small_project.edit("pytorch_model.bin.index.json", weight_map={"a": "pytorch_model-1.bin"})
    assert "pytorch_model-1.bin is missing" in check()["detail"]


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    with zipfile.ZipFile(tmp_path / "a.bin", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"a": Writes()}, protocol=2))
    assert read_weights([tmp_path / "a.bin"]).tensors == {}
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize("with_config", [True, False])
def test_an_adapter_folder_names_its_base(check, small_project, with_config):
    small_project.edit("adapter_config.json", base_model_name_or_path="a/base")
    if not with_config:
        (small_project.model / "config.json").unlink()
    finding = check()
    assert (finding["code"], "a/base" in finding["fix"]) == ("model.unavailable", True)
