"""Bundles the front end into `explorer/static` with Deno, so that installing needs no Node.

Run this file to bundle again after changing `explorer/frontend`.
"""

import importlib.metadata
import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FRONTEND = Path(__file__).parent / "explorer" / "frontend"
STATIC = FRONTEND.parent / "static"
STYLES = ("page.css", "summary.css", "blocks.css", "graph.css", "notebook.css")


def bundle() -> None:
    STATIC.mkdir(exist_ok=True)
    # With the system's certificates too, Deno works behind the same proxies as pip.
    environment = {"DENO_TLS_CA_STORE": "system,mozilla", "DENO_NO_UPDATE_CHECK": "1", **os.environ}
    command = [_deno(), "bundle", "--quiet", "--minify", "--platform=browser"]
    for entry, kind in (("layout_worker", "iife"), ("main", "esm")):
        arguments = [f"--format={kind}", "--output", str(STATIC / f"{entry}.js"), f"{entry}.ts"]
        subprocess.run([*command, *arguments], cwd=FRONTEND, env=environment, check=True)
    styles = (FRONTEND / name for name in STYLES)
    (STATIC / "main.css").write_bytes(b"".join(path.read_bytes() for path in styles))
    (STATIC / "LICENSES.txt").write_text(_licences(), encoding="utf-8")


def _deno() -> str:
    """The package's own `find_deno_bin` does not look in pip's isolated build environment."""
    files = importlib.metadata.files("deno") or ()
    return str(next(file for file in files if file.name == "deno").locate())


def _licences() -> str:
    packages = FRONTEND / "node_modules" / ".deno"
    found = {
        path.relative_to(packages).parts[0].replace("+", "/"): path.read_text(encoding="utf-8")
        for pattern in ("*@*/node_modules/*/LICENSE*", "*@*/node_modules/@*/*/LICENSE*")
        for path in packages.glob(pattern)
        if not path.parent.is_symlink() and "@types" not in path.parts
    }
    return "\n\n".join(f"{name}\n\n{text.strip()}" for name, text in sorted(found.items())) + "\n"


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "wheel":
            bundle()


if __name__ == "__main__":
    bundle()
