"""The wrapper's source code, which an export carries: modeling.py and everything that it imports.

transformers loads custom code from one flat directory, by relative imports. So ops/cpu/scan.py is
written as ops_cpu_scan.py, and `from ops.layout import pad` as `from .ops_layout import pad`.
"""

import ast
import os
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from interop import modeling
from support.formats import upgrade_settings
from support.identity import list_source_files

MAIN_MODULE = "modeling_nanohybrid"
AUTO_MAP = {
    "AutoConfig": f"{MAIN_MODULE}.NanohybridConfig",
    "AutoModelForCausalLM": f"{MAIN_MODULE}.NanohybridForCausalLM",
}
OPTIONAL_LIBRARIES = ("numba", "llvmlite", "triton")


def write_sources(directory: Path) -> None:
    paths = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
        for name, path in list_source_files().items()
    }
    sources: dict[str, str] = {}
    pending = {"interop.modeling"}
    while pending:
        module = pending.pop()
        sources[module], imported_modules = flatten_imports(module, paths)
        pending |= imported_modules - sources.keys()

    main_source = sources.pop("interop.modeling")
    main_source += "\n\nif False:  # transformers copies the files that are named in this form\n"
    for module, source in sorted(sources.items()):
        (directory / f"{flatten_name(module)}.py").write_text(source, encoding="utf-8")
        main_source += f"    from .{flatten_name(module)} import *\n"
    (directory / f"{MAIN_MODULE}.py").write_text(main_source, encoding="utf-8")


def flatten_name(module: str) -> str:
    return module.replace(".", "_")


def flatten_imports(module: str, paths: dict[str, Path]) -> tuple[str, set[str]]:
    """The module's source with relative imports of the modules in `paths`, and those that it imports."""
    source = paths[module].read_text(encoding="utf-8-sig")
    package = module if paths[module].name == "__init__.py" else module.rpartition(".")[0]
    lines = source.split("\n")
    imported_modules = set()
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(nodes, key=lambda node: -node.lineno):
        parent = ""
        if isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
        statements = []
        for alias in node.names:
            name = f"{parent}.{alias.name}".lstrip(".").removeprefix("nanohybrid.")
            owner = name.rpartition(".")[0] if parent else ""
            statement = f"from {parent} import {ast.unparse(alias)}" if parent else f"import {ast.unparse(alias)}"
            if name in paths:
                imported_modules.add(name)
                statements.append(f"from . import {flatten_name(name)} as {alias.asname or alias.name}")
            elif owner in paths:
                imported_modules.add(owner)
                statements.append(f"from .{flatten_name(owner)} import {ast.unparse(alias)}")
            elif name.partition(".")[0] in OPTIONAL_LIBRARIES:  # transformers requires any import outside a `try`
                statements += ["try:", f"    {statement}", "except ImportError:", "    raise"]
            else:
                statements.append(statement)
        if any(x.startswith(("from .", "try")) for x in statements):
            lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + x for x in statements]
    return "\n".join(lines), imported_modules


class NanohybridConfig(modeling.NanohybridConfig):
    """An export from before 0.5.0 has no source, and imports these two classes. Saving it adds one."""

    def __init__(self, settings: dict | None = None, **kwargs: Any):
        super().__init__(upgrade_settings(settings or {}), **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Disabled: `save_pretrained` would copy this file."""

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        self.auto_map = AUTO_MAP
        super().save_pretrained(save_directory, *args, **kwargs)
        write_sources(Path(save_directory))


class NanohybridForCausalLM(modeling.NanohybridForCausalLM):
    config: NanohybridConfig

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Disabled, as in NanohybridConfig."""
