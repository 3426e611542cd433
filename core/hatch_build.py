"""Gives hpcdl-core the files of hpcdl: from the folder above in a clone, from here in an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ("hpcdl", "hydra_plugins")
BUNDLED = ("templates", "models", "labs", "hostfiles", "docs")


class SharedFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        here = Path(self.root)
        top = here if (here / "PKG-INFO").exists() else here.parent
        inside = "hpcdl/_bundled/" if self.target_name == "wheel" else ""
        build_data["force_include"] |= {str(top / name): name for name in PACKAGES}
        build_data["force_include"] |= {str(top / name): inside + name for name in BUNDLED}
