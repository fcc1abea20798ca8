import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import torchcorn

PACKAGE = Path(torchcorn.__file__).parent

# A folder imports only from the rows above it. docs/architecture.md gives each one's job.
ROWS = [
    ["errors", "atomic", "terminal", "spelling"],
    ["recipe", "records"],
    ["packing", "runs", "demo", "tf_files"],
    ["data", "kernels"],
    ["model"],
    ["exporting"],
    ["evaluation"],
    ["reporting"],
    ["training"],
    ["importing", "comparing"],
    ["cli"],
    ["__init__", "__main__"],
]
ROW_OF = {name: number for number, row in enumerate(ROWS) for name in row}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_folders_import_only_from_the_rows_above():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        home = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imported_modules(path):
            top, part = [*module.split("."), ""][:2]
            is_other_part = top == "torchcorn" and part not in (home, "__version__")
            if top in ("tools", "tests") or (is_other_part and ROW_OF.get(part, len(ROWS) - 3) >= ROW_OF[home]):
                upward.append(f"{path.relative_to(PACKAGE)} imports {module}")
    assert not upward


def test_each_name_means_one_thing():
    # The commands are named after what they run, and the peers may share nothing with the package.
    paths = [path for path in PACKAGE.rglob("[!_]*.py") if path.parent.name not in ("cli", "peers")]
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in paths)
    classes = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = Counter([*(path.name for path in paths), *(name for name in classes if not name.startswith("_"))])
    assert not [name for name, count in counts.items() if count > 1]


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "--help"], ["recipes"], ["recipes", "corn"], ["inspect", "train.tfrecords"]]
)
def test_quick_commands_import_nothing_heavy(golden, words):
    command = [sys.executable, "-X", "importtime", "-m", "torchcorn", *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=golden, check=True)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in modules and done.stdout
    assert not modules & {"torch", "torchvision", "numba", "matplotlib", "tensorflow"}


def test_every_public_name_loads_and_changes_no_global_state():
    program = """
import logging, os, signal, warnings, numpy, torch, PIL.Image
def state():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(), numpy.geterr(),
            logging.root.handlers[:], signal.getsignal(signal.SIGINT), PIL.Image.MAX_IMAGE_PIXELS, dict(os.environ))
before = state()
import torchcorn
assert all(callable(getattr(torchcorn, name)) for name in torchcorn.__all__ * 2)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
