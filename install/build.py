"""The checkout is flat: `import param`. Installed, it is `from nanohybrid import param`.

This build step copies the code into the wheel and rewrites the imports of the project's modules.
"""

import re
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The directories that the wheel includes, besides the top-level modules.
PACKAGE_DIRECTORIES = (
    "analysis benchmarks data examples experiments extra_layers interop ops probes support sweeps training".split()
)
DOCSTRING = '"""Train hybrid Transformer-Mamba language models, and transfer hyperparameters across model sizes."""\n'


def qualify_imports(source: str, module_names: list[str]) -> str:
    """Rewrite the imports of `module_names` to import from the package `nanohybrid`."""
    names = "|".join(module_names)
    from_import = rf"(?m)^( *)from ({names})\b(?=[\w.]* import )"
    plain_import = rf"(?m)^( *)import ({names})(?=( as \w+)?( +#.*)?$)"
    source = re.sub(from_import, r"\1from nanohybrid.\2", source)
    source = re.sub(plain_import, r"\1from nanohybrid import \2", source)
    return re.sub(r"(?m)^sys\.path\.insert.*", "", source)  # only a checkout's examples need it


class PackageBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        root = Path(self.root)
        self.temporary_directory = tempfile.TemporaryDirectory()
        package_directory = Path(self.temporary_directory.name)
        (package_directory / "__main__.py").write_bytes((root / "install" / "__main__.py").read_bytes())

        if version == "editable":  # the package points to the checkout, which is on the path
            (package_directory / "__init__.py").write_text(f"{DOCSTRING}\n__path__.append({str(root)!a})\n")
            build_data["force_include_editable"] = {str(package_directory): "nanohybrid"}
            return

        (package_directory / "__init__.py").write_text(DOCSTRING)
        source_paths = [
            *root.glob("*.py"),
            *(path for directory in PACKAGE_DIRECTORIES for path in (root / directory).rglob("*")),
        ]
        module_names = [*(path.stem for path in root.glob("*.py")), *PACKAGE_DIRECTORIES]
        for path in source_paths:
            if path.suffix in (".py", ".toml"):
                destination = package_directory / path.relative_to(root)
                destination.parent.mkdir(parents=True, exist_ok=True)
                destination.write_text(
                    qualify_imports(path.read_text(encoding="utf-8"), module_names), encoding="utf-8"
                )
        build_data["force_include"] = {str(package_directory): "nanohybrid"}
