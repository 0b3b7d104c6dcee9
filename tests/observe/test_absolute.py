import pytest

from gpuready.observe.absolute import AbsolutePaths
from gpuready.observe.notebook import read_cells
from standins.scripts import ScriptProject


@pytest.mark.parametrize(
    "text",
    ['open("@/data/rows.json")', "f'@/outputs/{name}'", "cp -r a @/workspace/b", "--out=@/mnt/a/b",
     "output_dir: @/workspace/out", 'Path("@/content") / "a"', "cd @/workspace\n", "@/data/a.json",
     'url = "https://a.org/b/c"', 'base + "/data/rows.json"', 'f"{base}/data/a"', '"$A"/data/a',
     "a /b", "#!/usr/bin/env bash", "2>/dev/null", 'said == "/quit"', "x = a/b/c",
     '"</data>"', "~/data/a", "./data/a", "${A}/data/a"],
)  # fmt: skip
def test_only_absolute_paths_are_redirected(tmp_path, text):
    paths = AbsolutePaths(tmp_path, tmp_path / "project", tmp_path / "venv")
    assert paths.redirect(text.replace("@", "")) == text.replace("@", str(tmp_path))


def test_a_cells_lines_keep_their_numbers(small_project):
    ScriptProject(small_project, None, None).write_notebook("%%time\n\n!ls\nx = 1")
    ((name, source),) = read_cells(small_project.root / "train.ipynb").items()
    assert (name, source.splitlines()[3]) == ("train.ipynb:cell 2", "x = 1")
