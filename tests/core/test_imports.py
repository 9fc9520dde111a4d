import ast
from graphlib import TopologicalSorter
from pathlib import Path

import logprobe as lp


def test_no_files_import_one_another_even_inside_a_function():
    root = Path(lp.__file__).parent
    paths = {".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")}
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imports[name] |= paths.keys() & {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
    assert "logprobe.scoring.driver" in imports["logprobe.api"]
    assert set(TopologicalSorter(imports).static_order()) == paths.keys()  # a cycle raises, and names its files
