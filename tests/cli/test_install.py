"""orcast works when installed away from its checkout."""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest

from tests.cli.documentation import CHECKOUT, find_code_blocks, find_commands, read_readme_section
from tests.streams.harness import SETTINGS


def run_process(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(directory):
    run_process(sys.executable, "-m", "build", "--wheel", "--outdir", directory, CHECKOUT, cwd=directory)
    [wheel] = directory.glob("*.whl")
    files = [path for path in (CHECKOUT / "orcast").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.relative_to(CHECKOUT).as_posix() for path in files} <= set(zipfile.ZipFile(wheel).namelist())
    return wheel


def install_package(source, directory):
    """Install `source` in a new environment, and return its `orcast` command."""
    run_process(sys.executable, "-m", "venv", "--without-pip", "env", cwd=directory)
    python = directory / "env/bin/python"
    run_process(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source, cwd=directory)
    # The dependencies are shared, because they are gigabytes. A later test checks that they are declared.
    [packages] = directory.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run_process(python, "-c", "import orcast; print(orcast.__file__)", cwd=directory)
    return directory / "env/bin/orcast"


@pytest.mark.downloads
def test_wheel_install_runs_readme_commands(tmp_path):
    orcast = install_package(build_wheel(tmp_path), tmp_path)
    section = read_readme_section("From records to a report")
    (tmp_path / "sites.toml").write_text(find_code_blocks(section, "toml")[0])
    for arguments in find_commands(section):
        run_process(orcast, *arguments, cwd=tmp_path)

    report = json.loads((tmp_path / "report/report.json").read_text())
    assert {report["verdict"][part]["grade"] for part in ("cases", "rooms")} <= {"good", "fair"}
    assert report["warnings"] == []
    for page in ("report/report.html", "review/review.html", "plan/plan.html"):
        assert "<svg" in (tmp_path / page).read_text()
    assert json.loads((tmp_path / "alerts.jsonl").read_text().splitlines()[0])["state"] == "raised"


@pytest.mark.downloads
def test_git_install_includes_data_files(tmp_path):
    orcast = install_package(f"git+{CHECKOUT.as_uri()}", tmp_path)
    (tmp_path / "sites.toml").write_text(SETTINGS)
    run_process(orcast, "simulate", "--cases", 40, "--out", "records.jsonl", cwd=tmp_path)
    run_process(orcast, "review", "records.jsonl", "--config", "sites.toml", "--out", "review", cwd=tmp_path)
    assert "How the rooms ran" in (tmp_path / "review/review.html").read_text()


def test_every_imported_package_is_declared():
    def normalize_name(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = [
        requirement
        for extra, requirements in project["optional-dependencies"].items()
        if extra != "dev"
        for requirement in requirements
    ]
    declared = {normalize_name(requirement) for requirement in project["dependencies"] + extras}
    declared |= {"pydantic-core", "starlette", "mode-streaming"}  # inseparable from pydantic, FastAPI and Faust
    nodes = [node for path in (CHECKOUT / "orcast").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    third_party_modules = {module.split(".")[0] for module in modules} - sys.stdlib_module_names - {"orcast"}
    distributions = packages_distributions()
    assert {
        name for name in third_party_modules if not declared & set(map(normalize_name, distributions.get(name, [name])))
    } == set()


def test_help_imports_no_slow_library():
    code = "import sys; from orcast.cli.main import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded_modules = set(run_process(sys.executable, "-c", code, cwd=CHECKOUT).split())
    assert "replay" in loaded_modules
    assert not loaded_modules & {"torch", "numpy", "scipy", "sklearn", "faust", "kafka", "fastapi", "pyarrow"}
