"""What is shipped, and how it behaves without extras, in other processes and with shared caches."""

import multiprocessing
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Every step has reward `wage`, so the value is wage / (1 - 0.5).
SCRIPT = """
import multiprocessing, sys
from dataclasses import dataclass
import costtogo as ctg

@dataclass
class Round(ctg.Problem):
    wage: float = 1.0
    discount = 0.5
    start = 0

    def transitions(self, x):
        yield 0.5, (x + 1) % 5000, self.wage
        yield 0.5, (3 * x) % 5000, self.wage

def value(wage):
    return round(ctg.solve(ctg.build(Round(wage), compiled=True)).value(), 4)

if __name__ == "__main__":
    print(value(1))
    for method in sys.argv[1:]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply_async(value, [3]).get(120))
"""


def start_script(directory, cache, *arguments):
    if not (script := directory / "round.py").exists():
        script.write_text(SCRIPT)
    environment = os.environ | {"COSTTOGO_CACHE": str(cache)}
    command = [sys.executable, script, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_output_words(process):
    return process.communicate()[0].split()


@pytest.mark.slow
def test_processes_share_an_empty_cache_and_later_ones_compile_nothing(tmp_path):
    processes = [start_script(tmp_path, tmp_path / "cache") for _ in range(2)]
    assert [read_output_words(process) for process in processes] == [["2.0"], ["2.0"]]

    def list_entries():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.nbc")}

    entries = list_entries()
    # Importing loky adds start methods of its own.
    methods = [name for name in multiprocessing.get_all_start_methods() if "loky" not in name]
    words = read_output_words(start_script(tmp_path, tmp_path / "cache", *methods))
    assert words.count("6.0") == len(methods)
    assert entries and list_entries() == entries


def test_solves_when_the_cache_directory_cannot_be_created(tmp_path):
    assert read_output_words(start_script(tmp_path, tmp_path / "round.py" / "cache")) == ["2.0"]


@pytest.mark.parametrize(
    ("extra", "call"),
    [
        ("deep", "ctg.agents.DQN(ctg.make_env(shop))"),
        ("cluster", "ctg.sweep(shop, {'shelf': [2]}, scheduler=object())"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(extra, call):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['jax', 'optax', 'dask', 'distributed']));"
        f"import costtogo as ctg; shop = ctg.problems.Inventory(); {call}"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f'pip install "costtogo[{extra}]"' in result.stderr.splitlines()[-1]


def test_the_distributions_hold_the_project_and_no_more(tmp_path):
    pytest.importorskip("hatchling")
    command = [sys.executable, "-m", "hatchling", "build", "--directory", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        packaged_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {file.relative_to(ROOT / "src").as_posix() for file in ROOT.glob("src/**/*.py")}
    assert packaged_files == {*sources, "costtogo/py.typed"}
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        top_level_names = {name.split("/")[1] for name in sdist.getnames()}
    assert top_level_names == {
        *("src", "tests", "docs", "examples", "benchmarks", "zensical.toml", "pyproject.toml"),
        *("README.md", "CHANGELOG.md", "LICENSE", "PKG-INFO", ".gitignore"),
    }
