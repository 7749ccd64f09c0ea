"""Set up everything that the tests need, and run them.

    python dev/test.py [pytest's arguments]
    python dev/test.py --lint

It makes its own environments in .venv, and installs pytest, the real DSH, the real Codex and the official MCP clients.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
VENV = PROJECT / ".venv"
sys.path.insert(0, str(PROJECT))

from dsh_mcp import DSH_WHEEL  # noqa: E402

TESTING = [DSH_WHEEL, "mcp==2.4.1", "pytest>=9.2", "pytest-xdist>=3.9", "jsonschema>=4.26", "PyYAML>=6.0.5"]
OTHER_GITS = {"OLD_GIT": "2.17.1", "NEW_GIT": "2.56.0"}


def run(*argv: str | Path) -> None:
    print("+", *argv, flush=True)
    if code := subprocess.run(argv, cwd=PROJECT).returncode:
        sys.exit(code)


def environment(folder: Path, *packages: str) -> Path:
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        run(sys.executable, "-m", "venv", folder)
    run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *packages)
    return python


def install_from_debian(**programs: str) -> None:
    """Install the packages of the programs that are missing, where that needs no password."""
    missing = [package for program, package in programs.items() if not shutil.which(program)]
    if missing and shutil.which("apt-get"):
        sudo = ["sudo", "-n"] if os.getuid() else []
        script = 'apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"'
        if not shutil.which([*sudo, "sh"][0]) or subprocess.run([*sudo, "sh", "-c", script, "sh", *missing]).returncode:
            print(f"Could not install {', '.join(missing)}; some tests will be skipped or fail.")


def install_other_gits() -> None:
    """The oldest git that the bridge supports and a new one, from conda-forge, where micromamba is installed."""
    for variable, version in OTHER_GITS.items():
        folder = VENV / f"git-{version}"
        if not (folder / "bin/git").exists() and (micromamba := shutil.which("micromamba")):
            subprocess.run([micromamba, "create", "-qy", "-p", folder, "-c", "conda-forge", f"git={version}"])
        if (folder / "bin/git").exists():
            os.environ.setdefault(variable, str(folder / "bin/git"))


def lint(python: Path) -> None:
    run(python, "-m", "ruff", "check")
    run(python, "-m", "ruff", "format", "--check")
    run(python, "-m", "mypy", "--strict")
    for platform in ("win32", "darwin"):
        run(python, "-m", "mypy", "--strict", "--platform", platform, "dsh_mcp.py")
    tools = PROJECT / "dev/node_modules/.bin"
    run(tools / "eslint", "--config", "dev/eslint.config.mjs", "--max-warnings", "0", "dsh_plugin.mjs")
    run(tools / "tsc", "--project", "dev/tsconfig.json", "--checkJs")


def main() -> None:
    arguments = sys.argv[1:]
    install_from_debian(bwrap="bubblewrap", git="git", npm="npm")
    if npm := shutil.which("npm"):
        run(npm, "install", "--prefix", "dev", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error")
        os.environ.setdefault("CODEX_BIN", str(PROJECT / "dev/node_modules/.bin/codex"))
    if arguments == ["--lint"]:
        return lint(environment(VENV / "lint", "ruff==0.17.8", "mypy==2.5.0"))
    install_other_gits()
    python = environment(VENV / "test", *TESTING)
    os.environ["MCP1_PYTHON"] = str(environment(VENV / "mcp1", "mcp==1.30.0"))
    run(python, "-m", "pytest", "-q", "-ra", "-n", "3", *arguments)


if __name__ == "__main__":
    main()
