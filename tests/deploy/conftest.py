import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A git repository of its own with what the package is made of, so that a build leaves nothing in this one."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "lakeflow_cdc", folder / "lakeflow_cdc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, checkout], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Makes an environment outside the checkout, and gives its `bin`. Spark may be another than the pinned one."""
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("py4j")]

    def install(*requirements):
        folder = tmp_path_factory.mktemp("environment")
        replaced = tuple(requirement.partition("==")[0] + "==" for requirement in requirements if "==" in requirement)
        (folder / "pins").write_text("\n".join(pin for pin in pins if not pin.startswith(replaced)))
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin" / "pip", "install", "--quiet", "--no-compile", "--constraint", folder / "pins"]
        # With the checkout on its path, pip would take the package for installed.
        subprocess.run([*pip, *requirements], check=True, cwd=folder, env=os.environ | {"PYTHONPATH": ""})
        return folder / "bin"

    return install


@pytest.fixture(scope="session")
def without_spark(installed, wheel):
    """What a cluster's machines need beside their own Spark."""
    return installed(str(wheel), "pandas")


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """Keeps the checkout out of the reach of the commands that a test starts."""
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "PYSPARK_PYTHON", "SPARK_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path.parent / "compiled"))
