"""The package as it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT


@pytest.mark.network
@pytest.mark.slow
def test_a_wheel_built_from_git_without_node_runs_the_demo(tmp_path):
    def run(*command, **settings):
        done = subprocess.run(
            command, capture_output=True, text=True, **{"cwd": tmp_path, **settings}
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).exists():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    git = ("git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Snapshot")):
        run(*git, *step)
    (tmp_path / "bin").mkdir()
    for tool in ("git", "uname", "ldconfig"):
        if found := shutil.which(tool):
            (tmp_path / "bin" / tool).symlink_to(found)
    no_node = os.environ | {"PATH": str(tmp_path / "bin")}

    pip = (sys.executable, "-m", "pip")
    # A bare environment builds it, so that nothing is borrowed from this one.
    run(sys.executable, "-m", "venv", "bare")
    run(
        tmp_path / "bare/bin/pip",
        "wheel",
        "--no-deps",
        f"git+{(tmp_path / 'source').as_uri()}",
        env=no_node,
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names, licences = archive.namelist(), archive.read("explorer/static/LICENSES.txt").decode()
    assert {"explorer/py.typed", "explorer/devices/standalone/runner.cpp"} <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert all(
        library in licences for library in ("preact", "dagre", "prismjs", "diff", "virtual-core")
    )
    assert not any("node_modules" in name for name in names)

    run(*pip, "install", "--no-deps", "--target", "site", wheel)
    installed = no_node | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(
        sys.executable, "-c", "import explorer; print(explorer.__file__)", env=installed
    )
    assert "fold_constants" in run(
        tmp_path / "site/bin/et-explorer", "demo", "--no-open", env=installed
    )
    assert (tmp_path / "demo.html").stat().st_size > 1_000_000
