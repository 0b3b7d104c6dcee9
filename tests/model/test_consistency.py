import pytest

from gpuready.model.consistency import require_whole
from gpuready.model.errors import Damaged

CONFIG = {"model_type": "any", "num_hidden_layers": 4}


def layers(*parts_of_each):
    return {
        f"model.layers.{number}.{part}.weight": (8, 8)
        for number, parts in enumerate(parts_of_each)
        for part in parts.split()
    }


def test_a_tensor_that_one_layer_lacks_is_named():
    with pytest.raises(Damaged, match=r"no model\.layers\.2\.k\.weight"):
        require_whole(CONFIG, layers("q k", "q k", "q", "q k"))


@pytest.mark.parametrize(
    "shapes",
    [
        layers("q mlp", "q router e0", "q router e0", "q router e0"),
        layers("q k", "q k", "q", "q"),
        layers("q norm", "q", "q", "q"),
        layers("q k", "q k", "q k", "q k", "q"),
    ],
    ids=["a dense first layer", "shared keys", "an extra first norm", "a spare last layer"],
)
def test_layers_may_differ_by_design(shapes):
    assert require_whole(CONFIG, shapes) is None
