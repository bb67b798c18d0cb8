"""The direction of imports between the package's folders."""

import ast

from support import ROOT

import distgpt

# Each may import only from those before it.
ORDER = [
    "errors", "system", "options", "model", "settings", "optim", "data", "engine", "runs", "export",
    "inference", "report", "cluster", "training", "startup", "api", "cli",
]  # fmt: skip


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "distgpt" and len(name) > 1)


def test_imports_go_one_way():
    package, seen = ROOT / "distgpt", set()
    for path in package.rglob("*.py"):
        part = path.relative_to(package).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            seen.add(part)
            assert set(imported_parts(path)) <= set(ORDER[: ORDER.index(part) + 1]), path
    assert seen == set(ORDER)


def test_report_is_the_function_also_after_its_folder_is_imported():
    __import__("distgpt.report.writing")
    assert distgpt.report is distgpt.api.report
