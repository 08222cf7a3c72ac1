"""A model is a folder: no code outside `model/` names one. `make lint` checks the order of the imports."""

import ast
import re

from megalite.specs import built_in_specs
from tests.jobs import ROOT

RE_EXPORTS = r"data/\w+_dataset\.py|data/dataset_utils\.py|training/reports\.py|inference/__init__\.py"


def test_no_code_outside_the_models_names_one():
    specs = built_in_specs()
    names = {spec.kind for spec in specs} | {spec.stage.__name__ for spec in specs}
    names |= {group.__name__ for spec in specs for group in spec.settings if ".model." in group.__module__}
    found = []
    for path in sorted((ROOT / "megalite").rglob("*.py")):
        place = path.relative_to(ROOT / "megalite").as_posix()
        if re.match(rf"model/|specs\.py|{RE_EXPORTS}", place):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            is_kind = isinstance(node, ast.Constant) and node.value in names
            is_class = isinstance(node, ast.Name) and node.id in names and node.id[0].isupper()
            if is_kind or is_class or (isinstance(node, ast.ImportFrom) and node.module.startswith("megalite.model")):
                found.append(f"{place}:{node.lineno}")
    assert found == []
