"""No module of kvlab imports itself through others, even inside a function or only for types."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kvlab"


def import_graph(package):
    """Returns the package's modules that each of its modules names in an import statement."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (x.name for x in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{x.name}" for x in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {name: paths.keys() & imported(path) for name, path in paths.items()}


def test_the_modules_have_no_circle_of_imports():
    graph = import_graph(PACKAGE)
    assert "kvlab.errors" in graph["kvlab.io.files"]
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError lists the modules


def test_a_hidden_circle_is_found(tmp_path):
    (package := tmp_path / "lab").mkdir()
    (package / "a.py").write_text("def f():\n    from lab import b\n")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    from lab.a import f\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()
