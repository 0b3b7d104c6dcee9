"""A notebook's cells as Python, made by IPython's own transformer."""

from __future__ import annotations

import re
import warnings
from pathlib import Path

from gpuready.base import textfile
from gpuready.base.commands import short_path
from gpuready.base.errors import UserError

# Cell magics whose body is Python.
_WRAPPER = re.compile(r"\A(\s*)%%(time|timeit|capture|prun)\b.*")


def read_cells(path: Path) -> dict[str, str]:
    """By their names, such as `train.ipynb:cell 3`. Text cells count too."""
    import nbformat
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cells = nbformat.convert(nbformat.reader.reads(textfile.read_text(path)), 4).cells
        sources = {n: cell.source for n, cell in enumerate(cells, 1) if cell.cell_type == "code"}
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        detail = f"{short_path(path)} is not a notebook: {error!s:.120}"
        raise UserError(detail, "save it again from Jupyter or Colab") from None
    transformer, made = TransformerManager(), {}
    for number, lines in sources.items():
        source = _WRAPPER.sub(r"\1", "".join(lines))
        # IPython drops the empty lines at the top.
        above = source[: len(source) - len(source.lstrip())].count("\n")
        made[f"{path.name}:cell {number}"] = "\n" * above + transformer.transform_cell(source)
    return made
