"""An evaluation as one page, with no scripts and nothing to fetch."""

from gpuready.base.commands import short_path
from gpuready.report.evaluation import HEADERS, LEGEND, TITLES, Evaluation
from gpuready.report.html import page


def render(result: Evaluation) -> str:
    return page(
        "evaluation", result=result, headers=HEADERS, legend=LEGEND, titles=TITLES, path=short_path
    )
