"""Real projects with their real test commands, each judged by the bridge and by a plain shell. The two must agree.

    python dev/conformance.py [LAYOUT ...] [--arrangement "no overlay" ...] [--runs 3]

Each layout is fetched at a pinned version with the machine's own pip, npm, apt-get or micromamba, and kept under
~/.cache/dsh-mcp-conformance. It is set up in a throwaway home as its user would have it: committed, installed and warm.
A right change and a broken one are judged first by a shell in the user's folder. Then, in each arrangement, a scripted
worker makes each change and runs the check, and a task that completes is merged. These faults give exit code 1:

- In the view, the task's verdict is not the shell's. Elsewhere a verdict is provisional, and only the merge's counts.
- The broken change is merged, or its refusal leaves the user's files changed or their check failing.
- The right change is not merged, or it used a repair. Outside the view the home is read-only, so there a check that
  writes in it has to be refused with that cause.
- A discarded task leaves any file in the home folder changed, apart from the bridge's and DSH's own. Outside the view a
  check may run in the user's folder, so there it may write the project's ignored build output.

The times are medians for the right change in the view: the check in the user's warm shell, the same command as timed by
bash inside the bridge, and all that the check adds to a task. Every run makes a slightly different change, so that no
tool can answer from its cache. The target for the ratio is 1.2, and missing it is no fault.

It prints a Markdown table, and on stderr each fault and what a worker saw if it could not run the check. It needs
Debian 12, gcc, make, cmake, cargo, micromamba, Node.js 20.9 or later, and access to the registries.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from rig import Json, World, git

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsh-mcp-conformance"
ARRANGEMENTS = ("view", "worktree", "no overlay")
# The variables by which this user's tools reach their registries.
REGISTRY_VARIABLES = r"(?i)(pip|uv|npm_config|ssl)_.*|.*_proxy|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE"
NO_CALLS_HOME = {"NEXT_TELEMETRY_DISABLED": "1", "npm_config_update_notifier": "false", "GOTOOLCHAIN": "local"}
NOT_THE_USERS = (".dsh-mcp", ".dsh", ".cache/pkg")
DEPENDENCY_FOLDERS = {".venv", "node_modules"}
SERIALS = itertools.count(1)


# ---- Downloads: each is a script that fills an empty folder ----------------------------------------------------------


def sdist(name: str, version: str) -> str:
    download = f"{quote(sys.executable)} -m pip download --no-deps --no-binary {name} {name}=={version}"
    return f"{download}; tar xf *.tar.gz --strip-components=1 --no-same-owner; rm *.tar.gz"


def tarball(package: str, folder: str = "package") -> str:
    unpack = f"tar xf *.tgz --strip-components={folder.count('/') + 1} --no-same-owner {folder}"
    return f"npm pack {package}; {unpack}; rm *.tgz"


def debian_package(package: str, folder: str) -> str:
    return f"apt-get download {package}; dpkg-deb -x *.deb deb; cp -a deb/{folder}/. .; rm -r deb *.deb"


def debian_source(package: str) -> str:
    """Few machines list source archives, so apt gets a list and a state of its own, made from the machine's."""
    return f"""mkdir -p apt/lists/partial; cd apt
        apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' | sort -u > sources.list
        set -- -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- -o Dir::Cache="$PWD"
        set -- "$@" -o Dir::State::Lists="$PWD/lists"
        apt-get "$@" update; apt-get "$@" source --download-only {package}
        cd ..; tar xf apt/*.orig.tar.gz --strip-components=1 --no-same-owner; rm -r apt"""


def python_tool(name: str, version: str) -> str:
    install = f"{quote(sys.executable)} -m venv env; env/bin/pip install {name}=={version}"
    return f"{install}; mkdir bin; ln -s ../env/bin/{name} bin"


# ---- Layouts ---------------------------------------------------------------------------------------------------------


class Layout(NamedTuple):
    project: str
    sources: Mapping[str, str]  # Downloads, by their folder in the project.
    ignored: str  # Patterns to add to .gitignore.
    setup: str
    check: str
    file: str
    right: str  # A sed script for that file. SERIAL becomes a new number each time.
    broken: str
    tool: str = ""  # A download whose bin folder is on the user's PATH.
    venv: str = ""  # The environment that the user has activated, from their home.
    writes_in_home: bool = False  # Its check does, so only a view can run it.


UV = python_tool("uv", "0.14.0")
PYTHON_OUTPUT = "__pycache__/ .pytest_cache/ *.egg-info/ .venv/ build/ *.so"
NPM_INSTALL = f"npm install --no-audit --no-fund --prefer-offline --cache {quote(f'{CACHE}/npm')}"
DOTENV = Layout(
    project="python-dotenv 1.1.1, whose Makefile reinstalls it",
    sources={".": sdist("python-dotenv", "1.1.1")},
    ignored=PYTHON_OUTPUT,
    # The two tests that are left out fail for root, who may write any file.
    setup="""sed -i '/^testpaths/a addopts = -k "not permission_error and not unauthorized_file"' setup.cfg
        python3 -m venv ~/venvs/x
        ~/venvs/x/bin/pip install -e . pytest==8.4.2 flake8==7.3.0 click==8.1.8 sh==2.2.2 ipython==8.37.0""",
    check="make test",
    file="src/dotenv/main.py",
    right=r"s/^logger = .*/&\nREVISION = SERIAL/",
    broken="s/^    return True, key_to_set/    return False, key_to_set/",
    venv="venvs/x",
)
LAYOUTS = {
    "uv": Layout(
        project="itsdangerous 2.2.0",
        sources={".": sdist("itsdangerous", "2.2.0")},
        ignored=PYTHON_OUTPUT,
        setup="uv add --dev pytest==8.1.1 freezegun==1.4.0",
        check="uv run pytest -q",
        file="src/itsdangerous/encoding.py",
        right='s/rstrip(b"=")/rstrip(b"=" * SERIAL)/',
        broken='s/rstrip(b"=")/rstrip(b"=")[1:]/',
        tool=UV,
    ),
    "poetry": Layout(
        project="tomlkit 0.13.2",
        sources={".": sdist("tomlkit", "0.13.2")},
        ignored=PYTHON_OUTPUT,
        setup="sed -i '/^\\(pre-commit\\|mypy\\|Sphinx\\|furo\\) = /d' pyproject.toml; poetry install",
        check="poetry run pytest -q",
        file="tomlkit/api.py",
        right="s/item(int(raw))/item(int(raw) + 0 * SERIAL)/",
        broken='s/item(raw == "true")/item(str(raw))/',
        tool=python_tool("poetry", "2.5.4"),
    ),
    # Without the reinstall, the venv goes on pointing at the user's own sources wherever the tests run.
    "editable": DOTENV._replace(
        project="python-dotenv 1.1.1, less its Makefile's `pip install`",
        setup=f"sed -i '/pip install -e/d' Makefile; {DOTENV.setup}",
    ),
    "reinstall": DOTENV._replace(writes_in_home=True),
    "c-extension": Layout(
        project="MarkupSafe 3.0.2",
        sources={".": sdist("markupsafe", "3.0.2")},
        ignored=PYTHON_OUTPUT,
        setup="uv add --dev pytest==8.3.3",
        check="uv run --reinstall-package markupsafe pytest -q",
        file="src/markupsafe/_speedups.c",
        right='s/METH_O, NULL/METH_O, "Revision SERIAL"/',
        broken="s/= 'm';/= 'M' ;/",
        tool=UV,
    ),
    "jest": Layout(
        project="jsx-ast-utils 3.3.3",
        sources={".": tarball("jsx-ast-utils@3.3.3")},
        ignored="node_modules/ coverage/ /lib/",
        # The tarball leaves out its jest settings.
        setup=f"""npm pkg set 'jest.testPathIgnorePatterns[]=helper.js'
            {NPM_INSTALL} --before 2022-09-01 --ignore-scripts; npm run build""",
        check="npm run tests-only",
        file="src/elementType.js",
        right="$ a export const revision = SERIAL;",
        broken="s/return node.name.name;/return node.name;/",
    ),
    "pnpm": Layout(
        project="assembled from fast-json-stringify 6.1.1 and ajv-formats 3.0.1",
        sources={
            "packages/stringify": tarball("fast-json-stringify@6.1.1"),
            "packages/formats": tarball("ajv-formats@3.0.1"),
        },
        ignored="node_modules/ dist/",
        setup="""echo '{"private": true}' > package.json; echo 'packages: [packages/*]' > pnpm-workspace.yaml
            (cd packages/stringify; npm pkg delete devDependencies; npm pkg set 'dependencies.ajv-formats=workspace:*')
            (cd packages/formats; rm -r dist; npm pkg delete devDependencies)
            pnpm --recursive add ajv@8.17.1; pnpm --filter ajv-formats add --save-dev typescript@5.9.3
            pnpm --filter fast-json-stringify add --save-dev is-my-json-valid@2.20.6
            cd packages/formats; pnpm exec tsc src/index.ts --outDir dist --target es2018 --module node16 --noCheck""",
        check="pnpm --filter fast-json-stringify exec node --test test/anyof.test.js test/date.test.js",
        file="packages/stringify/lib/validator.js",
        right="$ a module.exports.revision = SERIAL",
        broken="s/return this.ajv.validate/return !this.ajv.validate/",
        tool="npm install --global --prefix . pnpm@10.34.11",
    ),
    "next": Layout(
        project="create-next-app 16.0.10, template app-empty",
        sources={".": tarball("create-next-app@16.0.10", "package/dist/templates/app-empty/ts")},
        ignored="",
        setup=f"""mv gitignore .gitignore; echo '{{"scripts": {{"build": "next build"}}}}' > package.json
            {NPM_INSTALL} --before 2026-01-01 next@16.0.10 react@19.2.1 react-dom@19.2.1 typescript@5.9.3 \\
                @types/react@19.2.7 @types/node@20.19.25""",
        check="npm run build",
        file="app/page.tsx",
        right="s/Hello world!/Hello world SERIAL!/",
        broken="s/Hello world!/{greeting}/",
    ),
    "go": Layout(
        project="google/uuid 1.3.0",
        sources={".": debian_package("golang-github-google-uuid-dev=1.3.0-1", "usr/share/gocode/src/*/google/uuid")},
        ignored="*.test",
        setup="go build ./...",
        check="go test ./...",
        file="uuid.go",
        right="s/invalid urn prefix/invalid urn prefix (SERIAL)/",
        broken="s/return uuid, invalidLengthError{len(s)}/return uuid, nil/",
        tool='micromamba create --yes --prefix "$PWD/env" --channel conda-forge go-nocgo=1.26.3; ln -s env/bin bin',
    ),
    "rust": Layout(
        project="strsim 0.10.0",
        sources={".": debian_package("librust-strsim-dev=0.10.0-1", "usr/share/cargo/registry/strsim-0.10.0")},
        ignored="/target/",
        setup="cargo build",
        check="cargo test",
        file="src/lib.rs",
        right="$ a pub fn revision() -> u32 { SERIAL }",
        broken="s/if x != y { count += 1 }/if x != y { count += 10 }/",
    ),
    "cmake": Layout(
        project="cJSON 1.7.15",
        sources={".": debian_source("cjson=1.7.15-1+deb12u4")},
        ignored="/build/",
        setup="cmake -B build",
        check="cmake --build build && ctest --test-dir build",
        file="cJSON.c",
        right=r"s/static char version\[15\]/static char version[15 + SERIAL]/",
        broken='s/strcpy((char\\*)output, "null")/strcpy((char*)output, "nil")/',
    ),
}


# ---- The user --------------------------------------------------------------------------------------------------------


def shell(script: str, folder: Path, env: Mapping[str, str], must_pass: bool = True) -> tuple[bool, str]:
    """Whether a script passed, and its output."""
    streams: Json = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, errors="replace", timeout=1800, **streams)
    if must_pass and done.returncode:
        raise RuntimeError(f"{script}\nfailed in {folder}:\n{done.stdout[-3000:]}")
    return not done.returncode, done.stdout


def download(script: str) -> Path:
    folder = CACHE / hashlib.sha256(script.encode()).hexdigest()[:12]
    if not folder.with_suffix(".done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        shell(script, folder, os.environ)
        folder.with_suffix(".done").touch()
    return folder


def timed(check: str) -> str:
    return f"TIMEFORMAT='took %R s'; time {{ {check}; }}"


def time_in(output: str) -> float:
    return float(re.findall(r"took ([\d.]+) s", output)[-1])


def differences(before: Mapping[Path, object], after: Mapping[Path, object]) -> set[Path]:
    return {path for path in {*before, *after} if before.get(path) != after.get(path)}


class User:
    """Someone who has one layout checked out in their home, and a shell."""

    def __init__(self, world: World, layout: Layout) -> None:
        self.layout, self.home, self.folder = layout, world.home, world.home / "project"
        bins = [Path(sys.base_prefix), *([download(layout.tool)] if layout.tool else [])]
        self.env = {name: value for name, value in os.environ.items() if re.fullmatch(REGISTRY_VARIABLES, name)}
        self.env |= {**world.env, **NO_CALLS_HOME}
        self.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")
        if layout.venv:
            bins.append(self.home / layout.venv)
            self.env["VIRTUAL_ENV"] = str(bins[-1])
        for folder in bins:
            self.env["PATH"] = f"{folder / 'bin'}:{self.env['PATH']}"

    def set_up(self) -> None:
        for settings in (".npmrc", ".config/pip/pip.conf", ".config/uv/uv.toml"):
            if (Path.home() / settings).is_file():
                (self.home / settings).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path.home() / settings, self.home / settings)
        for name, script in self.layout.sources.items():
            shutil.copytree(download(script), self.folder / name, symlinks=True)
        self.run(self.layout.setup)
        with (self.folder / ".gitignore").open("a") as file:
            print("", *self.layout.ignored.split(), sep="\n", file=file)
        self.run(self.layout.check)
        for command in ("init -q", "add -A", "commit -qm First"):
            git(self.folder, *command.split())

    def run(self, script: str, must_pass: bool = True) -> tuple[bool, str]:
        return shell(script, self.folder, self.env, must_pass)

    def edit(self, script: str) -> str:
        return f"sed -i {quote(script.replace('SERIAL', str(next(SERIALS))))} {self.layout.file}"

    def changed(self) -> str:
        return git(self.folder, "status", "--porcelain")

    def restore(self) -> None:
        """Put the files back, which gives them new times, and warm the build again."""
        git(self.folder, "reset", "--hard")
        git(self.folder, "clean", "-fd")
        self.run(self.layout.check)

    def judge(self, script: str, should_pass: bool) -> float:
        """See that the shell gives a change the verdict it was written for. Returns the check's time."""
        self.run(self.edit(script))
        is_edited = self.layout.file in self.changed()
        passed, output = self.run(f"set +e; {timed(self.layout.check)}", must_pass=False)
        if passed != should_pass or not is_edited:
            raise RuntimeError(f"the change {script} does not do what it should in a plain shell:\n{output[-3000:]}")
        self.restore()
        return time_in(output)

    def files(self) -> dict[Path, object]:
        """The mode and content of all that is theirs in their home."""
        found, pending = dict[Path, object](), [self.home]
        skipped = {self.home / name for name in NOT_THE_USERS}
        while pending:
            path = pending.pop()
            if path.is_symlink():
                found[path] = os.readlink(path)
            elif path.is_file():
                found[path] = path.stat().st_mode, hashlib.sha1(path.read_bytes()).digest()
            elif path.is_dir() and path not in skipped:
                pending += path.iterdir()
        return found

    def build_output(self, paths: set[Path], written_by_check: set[Path]) -> set[Path]:
        """Those that the project ignores. Among the dependencies, only what the user's own check writes counts."""
        listed = git(self.folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        ignored = {self.folder / name for name in listed.split("\0") if name}
        paths = {path for path in paths if not ignored.isdisjoint((path, *path.parents))}
        return {path for path in paths if path in written_by_check or DEPENDENCY_FOLDERS.isdisjoint(path.parts)}


# ---- The bridge ------------------------------------------------------------------------------------------------------


class Trial:
    """One user's changes, sent through the bridge in one arrangement."""

    def __init__(self, world: World, user: User, written_by_check: set[Path]) -> None:
        self.world, self.user, self.layout, self.written_by_check = world, user, user.layout, written_by_check
        self.client, self.is_view = world.client("--wait-s", "550", meta=None, **user.env), world.arrangement == "view"
        self.faults: list[str] = []

    def task(self, command: str, *checks: str) -> Json:
        self.world.model.requests.clear()
        tasks = self.client.delegate(self.user.folder, {"prompt": f"@bash {command}", "checks": checks})
        return self.client.wait(*tasks)[0]

    def change(self, script: str) -> Json:
        """A task whose worker makes a change and tries the check, as a real one would."""
        check = self.layout.check
        return self.task(f"{self.user.edit(script)}; ({check}) 2>&1 | tail -30; echo own run: $PIPESTATUS", check)

    def fault(self, what: str, task: Json) -> None:
        if self.layout.writes_in_home and not self.is_view and "sandbox stopped a check" in task.get("error", ""):
            return
        log = self.client.read_all(task, "checks")[-2000:]
        summary = {name: task[name] for name in ("status", "repairs", "error") if name in task}
        self.faults.append(f"{self.world.arrangement}: {what}: {json.dumps(summary)}\n{log}")

    def right(self) -> tuple[str, str]:
        """What became of the right change, and of its worker's own run of the check."""
        task = self.change(self.layout.right)
        own_run = "passes" if self.world.requests_with("own run: 0") else "fails"
        if own_run == "fails":
            said = json.dumps(self.world.requests_with("own run")[-1][1]["messages"][-1])[-900:]
            print(f"Note on {self.layout.project}, {self.world.arrangement}: its worker saw {said}", file=sys.stderr)
        verdict = verdict_of(task)
        if task.get("repairs"):
            self.fault("the right change used a repair", task)
        if task["status"] == "completed":
            (task,) = self.client.merge(task)
            verdict += ", merged" if task["status"] == "merged" else ", refused"
        if task["status"] != "merged" or self.layout.file not in self.user.changed():
            self.fault("the right change was not merged", task)
        elif self.is_view and "left" in verdict:
            self.fault("the view left its verdict to the merge", task)
        self.user.restore()
        return verdict, own_run

    def broken(self) -> str:
        """What became of the broken change. It is discarded, and if it had completed it is sent again and merged."""
        before = self.user.files()
        task = self.change(self.layout.broken)
        self.client.merge(task, discard=True)
        touched = differences(before, self.user.files())
        if not self.is_view:
            touched -= self.user.build_output(touched, self.written_by_check)
        if touched:
            names = sorted(str(path.relative_to(self.user.home)) for path in touched)
            self.fault(f"a discarded task changed {len(names)} of the user's files, such as {names[:8]}", task)
        if task["status"] != "completed":
            if task["status"] != "failed" or not any(check["exit_code"] for check in task.get("checks", ())):
                self.fault("the broken change was stopped, but not by its check", task)
            return verdict_of(task)
        if self.is_view:
            self.fault("the broken change completed", task)
        verdict = verdict_of(task)
        (task,) = self.client.merge(self.change(self.layout.broken))
        if task["status"] == "merged" or self.user.changed():
            self.fault("the broken change reached the user's files", task)
        elif not self.user.run(self.layout.check, must_pass=False)[0]:
            self.fault("the user's own check fails after the refusal", task)
        self.user.restore()
        return verdict + (", merged" if task["status"] == "merged" else ", refused")

    def times(self) -> tuple[float, float, float]:
        """The right change's check in the shell and in the bridge, and the time that it adds to a task."""
        in_shell, ends = self.user.judge(self.layout.right, should_pass=True), []
        for checks in ((), (f"bash -c {quote(timed(self.layout.check))}",)):
            start = time.monotonic()
            task = self.task(self.user.edit(self.layout.right), *checks)
            ends.append(time.monotonic() - start)
            log = self.client.read_all(task, "checks")
            self.client.merge(task, discard=True)
        return in_shell, time_in(log), ends[1] - ends[0]


def verdict_of(task: Json) -> str:
    is_left = task["status"] == "completed" and any(check.get("left_to_merge") for check in task.get("checks", ()))
    return "left to the merge" if is_left else str(task["status"])


def conform(layout: Layout, arrangements: Sequence[str], runs: int) -> tuple[Json, list[str]]:
    """One layout's cells in the table, and its faults."""
    row, faults = {"Project": layout.project, "Check": f"`{layout.check}`"}, []
    with contextlib.closing(World()) as world:
        user, settings = User(world, layout), world.settings
        user.set_up()
        before = user.files()
        user.judge(layout.right, should_pass=True)
        user.judge(layout.broken, should_pass=False)
        written_by_check = differences(before, user.files())
        for arrangement in arrangements:
            world.settings = dict(settings)
            world.arrange(arrangement)
            world.configure()
            trial = Trial(world, user, written_by_check)
            row[f"{arrangement}: right"], row[f"{arrangement}: worker's run"] = trial.right()
            row[f"{arrangement}: broken"] = trial.broken()
            if trial.is_view and runs:
                samples = [trial.times() for _ in range(runs)]
                in_shell, in_view, added = map(statistics.median, zip(*samples, strict=True))
                row["Shell"] = f"{in_shell:.2f} s"
                row["In the view"] = f"{in_view:.2f} s ({in_view / in_shell:.2f}x)"
                row["Added to a task"] = f"{added:.2f} s ({added / in_shell:.2f}x)"
            faults += trial.faults
            trial.client.kill()
            world.kill(world.processes())
    return row, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=f"{', '.join(LAYOUTS)}; by default all")
    parser.add_argument("--arrangement", action="append", choices=ARRANGEMENTS, help="by default view and worktree")
    parser.add_argument("--runs", type=int, default=3, help="how often to time each check; 0 for no times")
    options = parser.parse_args()
    if unknown := [name for name in options.layouts if name not in LAYOUTS]:
        parser.error(f"no such layout: {', '.join(unknown)}")
    count = 0
    for index, name in enumerate(options.layouts or LAYOUTS):
        row, faults = conform(LAYOUTS[name], options.arrangement or ARRANGEMENTS[:2], options.runs)
        if not index:
            print(f"| Layout | {' | '.join(row)} | Faults |\n{'|---' * (len(row) + 2)}|")
        print(f"| {name} | {' | '.join(row.values())} | {len(faults)} |", flush=True)
        for fault in faults:
            print(f"FAULT in {name}, {fault}", file=sys.stderr, flush=True)
        count += len(faults)
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
