import pytest

from gpuready import sessions
from gpuready.base.errors import UserError


def test_words_after_a_second_separator_are_refused():
    with pytest.raises(UserError, match="--require-gpu"):
        sessions._parse("regress", ["--json", "--", "--require-gpu"])
