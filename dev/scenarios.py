"""Use dsh-mcp as a person would, on the machine at hand, and print a report to send back.

    python dev/scenarios.py [SCENARIO...]

It runs on Windows, macOS and Linux, with git and Node on PATH. It works in a throwaway folder in your home, with a
scripted model, and touches none of your settings. pip fetches DSH and setuptools. dev/wine.sh runs it under Wine.
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import scripted_codex
from rig import PROJECT, SCRIPT, Client, Json, World, free_port, git, until, write_files
from upgrade import RELEASE

import dsh_mcp
from dsh_mcp import PYTHON_COMMAND as PYTHON
from dsh_mcp import WINDOWS

OLD_PYTHON = os.environ.get("OLD_PYTHON")  # One that a project may use, and that is too old for dsh-mcp.
# DSH's own Windows sandbox cannot start under Wine, so there commands go through this, which confines nothing.
STAND_IN = "import subprocess,sys;sys.exit(subprocess.call(sys.argv[sys.argv.index('--')+1:]))"


class Skipped(Exception):
    """The machine lacks what a scenario needs."""


class Machine(World):
    """A user who has copied the two files into a folder, and has git's line ends as Git for Windows sets them."""

    def __init__(self, under_wine: bool) -> None:
        super().__init__(configured=False)
        self.under_wine, self.script = under_wine, self.folder / "工具 (a)" / SCRIPT.name
        write_files(self.script.parent, {file.name: file.read_bytes() for file in (SCRIPT, dsh_mcp.PLUGIN)})
        write_files(self.home, {".gitconfig": "[core]\nautocrlf = true\n"})
        self.program = [sys.executable, str(self.script)]
        self.env.update({name: value for name, value in os.environ.items() if name.startswith("PIP_")})
        self.use_sandbox(STAND_IN if under_wine else "")

    def use_sandbox(self, code: str) -> None:
        """Have DSH start commands through this Python code, or with none through its own sandbox."""
        patch = self.dsh_home / "cordis.patch.yml"
        rows = [row for row in json.loads(patch.read_bytes()) if row["id"] != "sandbox"]
        runner = {"runnerCommand": [sys.executable, "-I", "-S", "-c", code], "runnerFailureSignatures": ["stand-in:"]}
        patch.write_text(json.dumps([*rows, {"id": "sandbox", "config": runner}] if code else rows))

    def ok(self, *arguments: object, cwd: Path | None = None) -> str:
        done = self.cli(*arguments, cwd=cwd)
        assert not done.returncode, done.stdout + done.stderr
        return str(done.stdout)

    def run(self, *argv: str | Path, cwd: Path | None = None) -> str:
        done = dsh_mcp.run_process(list(map(str, argv)), self.env, cwd or self.folder)
        output = done.out.decode("utf-8", "replace") + done.err
        assert not done.code, output
        return output

    def in_terminal(self, line: str, cwd: Path) -> str:
        """Paste a line into the user's shell."""
        if not WINDOWS:
            return self.run("sh", "-c", line, cwd=cwd)
        newer = Path(os.environ["PROGRAMFILES"], "PowerShell/7/pwsh.exe")
        return self.run(newer if newer.exists() else "powershell", "-NoProfile", "-Command", line, cwd=cwd)

    def project(self, files: Mapping[str, str | bytes]) -> Path:
        folder = self.workspace(files)
        for command in ("init -q", "add -A", "commit -qm First"):
            git(folder, "-c", "core.autocrlf=true", *command.split())
        return folder

    @property
    def mcp(self) -> Client:
        return self.clients[0] if self.clients else self.client("--wait-s", "300")

    def delegate(self, folder: Path, *tasks: Json, **options: object) -> list[Json]:
        return self.mcp.delegate(folder, *tasks, **{"repairs": 0, **options})

    @property
    def dsh(self) -> str:
        return dsh_mcp.find_dsh(self.config)[0]


Scenario = Callable[[Machine], None]
SCENARIOS: dict[str, Scenario] = {}


def scenario(function: Scenario) -> Scenario:
    return SCENARIOS.setdefault(function.__name__, function)


def need(present: object, what: str) -> None:
    if not present:
        raise Skipped(f"needs {what}")


def expect_status(tasks: list[Json], *statuses: str) -> None:
    assert [task["status"] for task in tasks] == list(statuses), tasks


def tool(name: str, **arguments: object) -> str:
    return f"@tool {name} {json.dumps(arguments)}\n"


def edit(path: str, old: str, new: str) -> str:
    return tool("read", file_path=path) + tool("edit", file_path=path, old_string=old, new_string=new)


def shell(command: str) -> str:
    return tool("pwsh" if WINDOWS else "bash", description="scripted", command=command)


def python(code: str) -> str:
    return f'{PYTHON} -c "{code}"'


@contextlib.contextmanager
def held_open(file: Path, sharing: int) -> Iterator[None]:
    """As a Windows program holds a file. `sharing` is 0 for none, and 3 for reading and writing."""
    need(WINDOWS, "Windows")
    winapi: Any = importlib.import_module("_winapi")
    handle = winapi.CreateFile(str(file), winapi.GENERIC_READ, sharing, 0, winapi.OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        winapi.CloseHandle(handle)


# ---- Setting up ------------------------------------------------------------------------------------------------------


@scenario
def setup(machine: Machine) -> None:
    assert "ok    file-editing task" in machine.ok("setup", "--install-dsh", "--provider", "glm")


@scenario
def doctor(machine: Machine) -> None:
    """Under Wine it has to see through the stand-in."""
    report = machine.cli("doctor").stdout
    assert re.findall(r"FAIL +(\w+)", report) == (["sandbox"] if machine.under_wine else []), report
    print(report)


@scenario
def dead_shell(machine: Machine) -> None:
    """Each sandboxed shell dies at its start, with 0xC0000142."""
    machine.use_sandbox("import os;os._exit(-1073741502)")
    try:
        report = machine.cli("doctor").stdout
    finally:
        machine.use_sandbox(STAND_IN if machine.under_wine else "")
        machine.cli("stop")
    assert re.search("FAIL +sandbox .*ends at once", report), report


@scenario
def old_python(machine: Machine) -> None:
    need(OLD_PYTHON, "a Python before 3.14, named by OLD_PYTHON")
    folder = machine.workspace()
    argv = [str(OLD_PYTHON), str(machine.script), "init-token", "--config", "config.json"]
    done = dsh_mcp.run_process(argv, machine.env, folder)
    assert done.code and "needs Python 3.14" in done.err and not os.listdir(folder), done


@scenario
def cmd_shim(machine: Machine) -> None:
    """DSH from npm is a .cmd file."""
    need(WINDOWS, "Windows")
    folder = machine.folder / "npm (x) & y"
    write_files(folder, {"dsh.cmd": f'@"%~dp0..\\{os.path.relpath(machine.dsh, machine.folder)}" %*\r\n'})
    machine.ok("check-mode", "--dsh", folder / "dsh.cmd")


@scenario
def attach(machine: Machine) -> None:
    machine.cli("stop")
    config = machine.workspace({"config.json": '{"stateDir": "state"}'}) / "config.json"
    options = "--config", config, "--name", "web"
    machine.ok("setup", "--attach", "web", "--port", free_port(), "--dsh", machine.dsh, *options)
    argv, log = [machine.dsh, "--profile", "web", "--no-open", "--port", "0"], machine.folder / "web.log"
    with log.open("wb") as output:
        env, streams = {**machine.env, "DSH_HOME": str(machine.dsh_home)}, {"stdout": output, "stderr": output}
        web = dsh_mcp.spawn(argv, env, machine.workspace(), stdin=subprocess.DEVNULL, **streams)
    try:
        until(lambda: not machine.cli("call", "dsh_info", *options[:2]).returncode, 200)
        folder = machine.project({"a.txt": "a"})
        assert machine.ok("run", "@write b.txt b", *options[:2], cwd=folder).startswith("merged")
        assert "Removed the plugin's row" in machine.ok("uninstall", *options)
    finally:
        dsh_mcp.kill_tree(web)


# ---- Tasks -----------------------------------------------------------------------------------------------------------


@scenario
def chat(machine: Machine) -> None:
    assert machine.mcp.chat("@reply 你好")["reply"] == "你好"


@scenario
def plan(machine: Machine) -> None:
    folder = machine.project({"calc.py": "def add(a, b):\r\n    return a + b\r\n", "说明.md": "一\r\n二\r\n"})
    check = python("import calc; assert calc.add(3, 2) == 1")
    tasks = machine.delegate(
        folder,
        {"name": "a", "prompt": edit("calc.py", "a + b", "a - b"), "allow": ["*.py"], "checks": [check]},
        {
            "name": "b",
            "prompt": edit("说明.md", "二", "二\n三") + "@write 文档/新.md 新",
            "allow": ["*.md", "文档\\**"],
        },
        {"name": "c", "prompt": shell("git log --format=%s"), "after": ["a", "b"], "read_only": True},
    )
    expect_status(machine.mcp.merge(*tasks), "merged", "merged", "merged")
    assert (folder / "说明.md").read_bytes() == "一\r\n二\r\n三\r\n".encode()
    assert machine.requests_with("The files at the start of this task"), "the worker's git did not answer"


@scenario
def review(machine: Machine) -> None:
    folder = machine.project({"a.txt": "a\r\n"})
    objection = tool("verdict", approve=False, findings=[{"task": "code", "text": "要大写"}])
    mend = shell(python("open('b.txt', 'w').write('B')"))
    tasks = machine.delegate(
        folder,
        {"name": "code", "prompt": f"@write b.txt b\n@reply written\n{mend}@reply mended"},
        {"prompt": objection + tool("verdict", approve=True), "review": True, "after": ["code"], "model": "glm-5.3"},
        merge="auto",
        repairs=1,
    )
    expect_status(tasks, "merged", "merged")
    assert (folder / "b.txt").read_bytes() == b"B"


@scenario
def cancel(machine: Machine) -> None:
    folder = machine.project({"a.txt": "a"})
    sleeper = python("import time; open('up', 'w'); time.sleep(200)")
    (task,) = machine.delegate(folder, {"prompt": "@write b.txt b", "checks": [sleeper]}, wait_s=0, in_place=True)
    until((folder / "up").exists, 120)
    machine.mcp.call("dsh_cancel", task_ids=[task["task_id"]])
    expect_status(machine.mcp.wait(task, wait_s=30), "cancelled")


@scenario
def killed_runner(machine: Machine) -> None:
    (task,) = machine.delegate(machine.project({"a": ""}), {"prompt": "@hold k\n@write b b"}, wait_s=0, merge="auto")
    until(lambda: "k" in machine.model.held, 120)
    os.kill(dsh_mcp.RunnerLink(machine.config).address()["pid"], 9)
    machine.release("k")
    expect_status(machine.mcp.wait(task), "merged")


# ---- Files -----------------------------------------------------------------------------------------------------------


@scenario
def crlf_rewrite(machine: Machine) -> None:
    """A worker rewrites a CRLF file whole, with LF as models do, while the user edits another line."""
    lines = [f"line {number}" for number in range(20)]
    file = machine.project({"a.txt": "".join(f"{line}\r\n" for line in lines)}) / "a.txt"
    prompt = tool("read", file_path="a.txt") + "@write a.txt " + "\\n".join([*lines[:-1], "worker", ""])
    (task,) = machine.delegate(file.parent, {"prompt": prompt})
    file.write_bytes(file.read_bytes().replace(b"line 0", b"user"))
    expect_status(machine.mcp.merge(task), "merged")
    assert task["changed"] == [{"path": "a.txt", "added": 1, "deleted": 1}], task
    assert file.read_bytes().split(b"\r\n") == [b"user", *map(str.encode, lines[1:-1]), b"worker", b""]


@scenario
def case_rename(machine: Machine) -> None:
    need(dsh_mcp.ignores_case(machine.folder), "a disk that ignores case")
    folder = machine.project({"readme.md": "a\r\n", "src/a.txt": "b\r\n", ".git/info/exclude": "*.log"})
    write_files(folder, {"src/mine.log": ""})
    rename = shell("mv readme.md x; mv x README.md; mv src x; mv x Src")  # Wine does nothing in one step.
    fails_at_home = python("import os; exit(os.path.exists('Src/mine.log') or os.path.exists('src/mine.log'))")
    (rejected,) = machine.delegate(folder, {"prompt": rename, "checks": [fails_at_home]}, merge="auto")
    assert "a check fails" in rejected["error"], rejected
    assert sorted(os.listdir(folder)) == [".git", "readme.md", "src"], os.listdir(folder)
    assert sorted(os.listdir(folder / "src")) == ["a.txt", "mine.log"]
    tasks = machine.delegate(folder, {"prompt": rename, "checks": [python("pass")]}, merge="auto")
    expect_status(tasks, "merged")
    assert sorted(os.listdir(folder)) == [".git", "README.md", "Src"], tasks
    expect_status(machine.delegate(folder, {"prompt": edit("Src/a.txt", "b", "B")}, merge="auto"), "merged")
    expect_status(machine.mcp.merge(*tasks, undo=True), "completed")
    assert sorted(os.listdir(folder)) == [".git", "readme.md", "src"], os.listdir(folder)
    assert (folder / "src/a.txt").read_bytes() == b"B\r\n"


@scenario
def scanner(machine: Machine) -> None:
    """Another program opens each new file for a moment, in the bridge's folders and the project."""
    folder, done = machine.project({"a.txt": "a\r\n"}), threading.Event()

    def scan() -> None:
        seen = set()
        while not done.wait(0.05):
            with contextlib.ExitStack() as held:
                for top in (machine.state, machine.config.worktrees(folder), folder):
                    for file in (Path(inner, name) for inner, _, names in os.walk(top) for name in names):
                        with contextlib.suppress(OSError):
                            if (stamp := (file, dsh_mcp.stamp_of(file))) not in seen:
                                seen.add(stamp)
                                held.enter_context(file.open("rb"))
                time.sleep(0.1)

    # DSH's edit tool gives up on an open file, and a scripted worker would not try again.
    work = {"prompt": shell(python("open('a.txt', 'r+b', 0).write(b'A')")), "checks": [python("pass")]}
    thread = dsh_mcp.in_background(scan)
    try:
        tasks = machine.delegate(folder, work, merge="auto")
    finally:
        done.set()
        thread.join()
    expect_status(tasks, "merged")
    assert (folder / "a.txt").read_bytes() == b"A\r\n", tasks


@scenario
def open_during_merge(machine: Machine) -> None:
    folder = machine.project({"a.txt": "a\r\n", "b.txt": "b\r\n"})
    with held_open(folder / "b.txt", 3):
        (task,) = machine.delegate(folder, {"prompt": edit("a.txt", "a", "A") + edit("b.txt", "b", "B")})
        (refused,) = machine.mcp.merge(task)
    assert re.search("b.txt is open in another program.*Close it", refused["error"]), refused
    assert sorted(os.listdir(folder)) == [".git", "a.txt", "b.txt"]
    assert (folder / "a.txt").read_bytes() == b"a\r\n"
    expect_status(machine.mcp.merge(task), "merged")


@scenario
def locked_bystander(machine: Machine) -> None:
    """A file that git does not ignore is open with no sharing, as Visual Studio's are."""
    folder = machine.project({"a.txt": "a\r\n"})
    write_files(folder, {".vs/index.vsidx": "x"})
    with held_open(folder / ".vs/index.vsidx", 0):
        expect_status(machine.delegate(folder, {"prompt": edit("a.txt", "a", "A")}, merge="auto"), "merged")
    assert (folder / ".vs/index.vsidx").read_bytes() == b"x"


@scenario
def locked_during_undo(machine: Machine) -> None:
    folder = machine.project({"a.txt": "a\r\n", "b.txt": "b\r\n"})
    tasks = machine.delegate(folder, {"prompt": edit("a.txt", "a", "A") + edit("b.txt", "b", "B")}, merge="auto")
    with held_open(folder / "b.txt", 0):
        (refused,) = machine.mcp.merge(*tasks, undo=True)
    assert "b.txt is open in another program" in refused["error"], refused
    assert (folder / "a.txt").read_bytes() == b"A\r\n"
    expect_status(machine.mcp.merge(*tasks, undo=True), "completed")
    assert (folder / "b.txt").read_bytes() == b"b\r\n"


@scenario
def move_to_ignored(machine: Machine) -> None:
    """On Windows git notes no inodes by which to follow a file, and a build's copy keeps its time as a move does."""
    folder = machine.project({"util.py": "def f():\r\n    return 1\r\n", ".gitignore": "lib/\n"})
    prompt = shell("mkdir lib; mv util.py lib/helpers.py; echo 'import os' > lib/__init__.py")
    expect_status(machine.delegate(folder, {"prompt": prompt}, merge="auto"), "merged")
    assert (folder / "lib/helpers.py").read_bytes() == b"def f():\r\n    return 1\r\n"
    folder = machine.project({"assets/a.json": "[1, 2]", "assets/b.json": "{}", ".gitignore": "dist/\n"})
    tasks = machine.delegate(folder, {"prompt": shell("mkdir dist; cp assets/*.json dist; rm assets/a.json")})
    assert [change["path"] for change in tasks[0]["changed"]] == ["assets/a.json"], tasks


@scenario
def other_encodings(machine: Machine) -> None:
    """Sources and settings in the code page, and in the UTF-16 that PowerShell 5.1 writes."""
    folder = machine.project({"a.c": "// 注释\r\n".encode("gbk"), ".gitignore": ".env*\n"})
    write_files(folder, {".env": "# 数据库\r\nA=1\r\n".encode("gbk"), ".env.local": "B=2\r\n".encode("utf-16")})
    write_files(machine.home, {".npmrc": "; 镜像\r\n".encode("gbk")})
    with (folder / ".git/config").open("ab") as config:
        config.write("[user]\nname = 测试\n".encode("gbk"))
    (task,) = machine.delegate(folder, {"prompt": shell("mv a.c b.c; echo x >> b.c"), "checks": [python("pass")]})
    expect_status([task], "completed")
    patch = dsh_mcp.run_process([*machine.program, "diff", task["task_id"]], machine.env, folder)
    assert "// 注释".encode("gbk") in patch.out, patch
    expect_status(machine.mcp.merge(task), "merged")


@scenario
def device_name(machine: Machine) -> None:
    """Windows keeps names such as aux for devices, and git there refuses them."""
    folder = machine.project({"pkg/a.py": ""})
    (task,) = machine.delegate(folder, {"prompt": "@write pkg/aux.py x\n@write pkg/b.py x"}, merge="auto")
    expect_status([task], "merged")
    assert task.get("ignored") == (["pkg/aux.py"] if WINDOWS else None), task


@scenario
def other_drive(machine: Machine) -> None:
    need(WINDOWS, "Windows")
    task = checked(machine, {"a": ""}, "Y:/tools/none.exe test")
    assert "cannot start" in task["error"], task


@scenario
def undo(machine: Machine) -> None:
    folder = machine.project({"a.txt": "1\r\n2\r\n3\r\n4\r\n5\r\n"})
    tasks = machine.delegate(folder, {"prompt": edit("a.txt", "1", "one") + "@write 新/b.txt b"}, merge="auto")
    (folder / "a.txt").write_bytes((folder / "a.txt").read_bytes().replace(b"5", b"mine"))
    expect_status(machine.mcp.merge(*tasks, undo=True), "completed")
    assert (folder / "a.txt").read_bytes() == b"1\r\n2\r\n3\r\n4\r\nmine\r\n"
    assert not (folder / "新").exists()


# ---- Checks ----------------------------------------------------------------------------------------------------------


def checked(machine: Machine, files: Mapping[str, str | bytes], *checks: str) -> Json:
    return machine.delegate(machine.project(files), {"prompt": "@write b.txt b", "checks": checks})[0]


@scenario
def chinese_output(machine: Machine) -> None:
    """Python writes in the code page and Node in UTF-8, both in one check."""
    need(dsh_mcp.code_page() in ("", "gbk"), "a code page with Chinese")
    files = {"t.py": "raise SystemExit('断言失败')", "t.js": "console.log('开始测试')"}
    (result,) = checked(machine, files, f"node t.js && {PYTHON} t.py")["checks"]
    assert result["output"].split() == ["开始测试", "断言失败"], result


@scenario
def exit_codes(machine: Machine) -> None:
    codes = {
        python("exit(3)"): 3,
        f"{python('exit(4)')} && {python('exit(5)')}": 4,
        f"{python('pass')} && {python('exit(5)')}": 5,
        python("exit(len('&&'))"): 2,
        "no-such-program": 127,
        python("pass"): 0,
        python("import sys; print(1, file=sys.stderr)") + " 2>&1": 0,
        "./t.ps1" if WINDOWS else "sh t.ps1": 6,
        "cd no-such-folder": 1,
        "if (git grep NONE) { exit 1 }" if WINDOWS else "! git grep NONE": 0,
        "Set-StrictMode -Version Latest; Get-Item t.ps1" if WINDOWS else "set -u; ls t.ps1": 0,
    }
    task = checked(machine, {"t.ps1": python("exit(6)")}, *codes)
    assert {result["command"]: result["exit_code"] for result in task["checks"]} == codes, task


@scenario
def npm_script(machine: Machine) -> None:
    """In PowerShell npm is a script, which Windows's default policy forbids."""
    expect_status([checked(machine, {"a": ""}, "npm --version")], "completed")


@scenario
def node_modules(machine: Machine) -> None:
    """Wine has no junctions, like exFAT or a share."""
    folder = machine.project({"t.js": "require('pkg')", ".gitignore": "node_modules\n"})
    write_files(folder, {"node_modules/pkg/index.js": "module.exports = 1"})
    expect_status(machine.delegate(folder, {"prompt": "@write b b", "checks": ["node t.js"]}, merge="auto"), "merged")
    assert (folder / "node_modules/pkg/index.js").exists()


@scenario
def checks_in_users_folder(machine: Machine) -> None:
    """The check needs an ignored file. Broken work is never left in the folder, and right work is merged."""
    check = "import a; assert open('build/limit').read() == a.LIMIT, 'wrong limit'"
    folder = machine.project({"a.py": "LIMIT = '1'  # old\r\n", "t.py": check, ".gitignore": "build\n"})
    write_files(folder, {"build/limit": "1"})
    (folder / "a.py").chmod(0o444 if WINDOWS else 0o644)  # As some version control systems leave a file.
    for old, new, merged in (("'1'", "'22'", False), ("old", "newer", True)):
        (task,) = machine.delegate(
            folder, {"prompt": edit("a.py", old, new), "checks": [f"{PYTHON} t.py"]}, merge="auto"
        )
        assert (task["status"] == "merged") == merged == (new in (folder / "a.py").read_text()), task
        assert merged or "wrong limit" in task["checks"][0]["output"], task


def editable_install(machine: Machine, inside: bool) -> None:
    """Before Python 3.12.4, setuptools writes the project's Chinese path into a .pth file in the code page."""
    files = {"pyproject.toml": '[project]\nname = "demo"\nversion = "1"\n', "src/demo/__init__.py": "X = 1\r\n"}
    folder = machine.project({**files, ".gitignore": ".venv\n*.egg-info\n"})
    venv = folder / ".venv" if inside else machine.workspace()
    machine.run(OLD_PYTHON or sys.executable, "-m", "venv", "--without-pip", venv)
    pip = next(Path(os.__file__).parent.glob("ensurepip/_bundled/pip-*.whl")) / "pip"
    machine.run(venv / dsh_mcp.PYTHON_IN_VENV, pip, "install", "-q", "--no-compile", "-e", ".", cwd=folder)
    client = machine.client("--wait-s", "300", PATH=f"{venv / dsh_mcp.SCRIPTS_FOLDER}{os.pathsep}{machine.env['PATH']}")
    check = f'{"./.venv/" + dsh_mcp.PYTHON_IN_VENV if inside else "python"} -c "import demo; assert demo.X == 1"'
    for value, merged in (("22", False), ("2 - 1", True)):
        work = {"prompt": edit("src/demo/__init__.py", "1", value), "checks": [check]}
        (task,) = client.delegate(folder, work, merge="auto", repairs=0)
        assert (task["status"] == "merged") == merged == (value in (folder / "src/demo/__init__.py").read_text()), task
        assert merged or "AssertionError" in task["checks"][0]["output"], task


@scenario
def editable_venv(machine: Machine) -> None:
    editable_install(machine, inside=True)


@scenario
def editable_outside(machine: Machine) -> None:
    editable_install(machine, inside=False)


# ---- The terminal, Codex and upgrades --------------------------------------------------------------------------------


@scenario
def terminal(machine: Machine) -> None:
    """Each printed hint works when it is pasted, and so does each command on a task."""
    folder = machine.project({"a.txt": "a\r\n"})
    printed = machine.ok("run", "@write b.txt 好\\n", "--check", python("open('b.txt')"), "--no-merge", cwd=folder)
    read, merge = re.findall(r"(?:Read|Merge) it: +(.*)", printed)
    program, task_id = merge.strip().split(" merge ")

    def typed(arguments: str) -> str:
        return machine.in_terminal(f"{program} {arguments}", folder)

    assert "+好" in machine.in_terminal(read, folder)
    assert "write b.txt" in typed(f"log {task_id}")
    assert re.search(f"{task_id} .* completed", typed("status"))
    assert "merged" in machine.in_terminal(merge, folder)
    assert (folder / "b.txt").read_bytes() == "好\r\n".encode()
    assert "undone" in typed(f"undo {task_id}")
    assert "discarded" in typed(f"discard {task_id}")
    assert not (folder / "b.txt").exists()
    assert "merged" in typed("run '@write 中文.txt x' --allow '*.txt'")
    assert (folder / "中文.txt").exists()


@contextlib.contextmanager
def registered_codex(machine: Machine) -> Iterator[scripted_codex.Codex]:
    need(scripted_codex.CODEX, "Codex")
    with contextlib.closing(scripted_codex.Codex(machine.env)) as codex:
        machine.ok("setup", "--unattended")
        machine.cli("stop")
        yield codex


@scenario
def codex(machine: Machine) -> None:
    folder = machine.project({"a.txt": "a"})
    work = {"tasks": [{"prompt": "@write b.txt 好", "checks": [python("pass")]}], "merge": "auto"}
    steps, options = [[scripted_codex.call("dsh_delegate", work)]], ["-s", "workspace-write"]
    with registered_codex(machine) as peer:
        if WINDOWS:  # Codex cannot write until its sandbox is turned on, and the refusal says how.
            assert "unelevated" in peer.exec(folder, steps, *options, "Go.")[0]
            options += ["-c", 'windows.sandbox="unelevated"']
        (seen,) = peer.exec(folder, steps, *options, "Go.")
    assert (folder / "b.txt").exists(), seen


@scenario
def other_codex_exits(machine: Machine) -> None:
    """The Codex that happened to start the shared DSH exits while another client's task is running."""
    others: list[Json] = []

    def meanwhile(outputs: list[str]) -> list[Json]:
        others.extend(machine.delegate(machine.project({"a": ""}), {"prompt": "@hold o\n@write b.txt b"}, wait_s=0))
        until(lambda: "o" in machine.model.held, 120)
        return [scripted_codex.say("Done.")]

    first = scripted_codex.call("dsh_delegate", {"tasks": [{"prompt": "@reply hi", "read_only": True}]})
    with registered_codex(machine) as peer:
        peer.exec(machine.project({"a": ""}), [[first], meanwhile], "-s", "danger-full-access", "Go.")
    machine.release("o")
    (task,) = machine.mcp.wait(*others)
    assert (task["status"], task["changed"][0]["path"]) == ("completed", "b.txt"), task


@scenario
def format_1_upgrade(machine: Machine) -> None:
    """The first release leaves merged and unmerged work, and its runner and DSH are still there."""
    need((PROJECT / ".git").exists(), "a clone of the repository, for the first release")
    names = SCRIPT.name, dsh_mcp.PLUGIN.name
    old = machine.workspace(
        {name: git(PROJECT, "-c", "safe.directory=*", "show", f"{RELEASE}:{name}") for name in names}
    )
    settings = {**dsh_mcp.read_settings(machine.config_path), "stateDir": "state"}
    options = "--config", machine.workspace({"config.json": json.dumps(settings)}) / "config.json"
    folder = machine.project({"a.txt": "a\r\n"})
    machine.run(sys.executable, old / SCRIPT.name, "init-token", *options)

    def old_task(*arguments: str) -> str:
        """On Windows that release fails at random, on files that are open for a moment."""
        for _ in range(8):
            with contextlib.suppress(AssertionError):
                printed = machine.run(sys.executable, old / SCRIPT.name, "run", *arguments, *options, cwd=folder)
                return str(re.findall(r"\bt-\w{10}", printed)[0])
        raise AssertionError("the first release completed no task")

    try:
        merged, unmerged = old_task("@write merged.txt 一"), old_task("@write unmerged.txt 二", "--no-merge")
        machine.ok("merge", unmerged, *options)
        machine.ok("undo", merged, *options)
        machine.ok("run", "@write new.txt 三", *options, cwd=folder)
    finally:
        machine.cli("stop", *options)
    assert sorted(os.listdir(folder)) == [".git", "a.txt", "new.txt", "unmerged.txt"], os.listdir(folder)


@scenario
def stop_and_uninstall(machine: Machine) -> None:
    machine.mcp.chat("@reply up")
    assert "Stopped" in machine.ok("stop")
    assert "Nothing" in machine.ok("stop")
    assert "Removed Codex's server entry" in machine.ok("uninstall")
    assert "dsh_mcp" not in (machine.home / ".codex/config.toml").read_text("utf-8")


# ---- Running them ----------------------------------------------------------------------------------------------------


def play(name: str, machine: Machine) -> str:
    started, verdict, cause = time.monotonic(), "ok", ""
    try:
        SCENARIOS[name](machine)
    except Skipped as lack:
        verdict, cause = "FAIL" if machine.under_wine else "skip", str(lack)
    except Exception:
        verdict, cause = "FAIL", f"\n{traceback.format_exc()[-4000:]}"
    print(f"{verdict:<5} {name} ({time.monotonic() - started:.0f} s) {cause}".rstrip())
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"only these, of: {', '.join(SCENARIOS)}")
    parser.add_argument("--wine", action="store_true", help="stand in for DSH's sandbox, and skip nothing")
    options = parser.parse_args()
    if unknown := set(options.names).difference(SCENARIOS):
        parser.error(f"there is no scenario {', '.join(unknown)}")
    if not (shutil.which("git") and shutil.which("node")):
        parser.error("git and node must be on PATH")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    versions = f"Python {platform.python_version()}, {git(PROJECT, 'version').strip()}"
    print(f"dsh-mcp {dsh_mcp.__version__} on {sys.platform}, {versions}, code page {dsh_mcp.code_page() or 'UTF-8'}")
    with contextlib.closing(Machine(options.wine)) as machine:
        verdicts = [play("setup", machine)]
        if verdicts == ["ok"]:
            verdicts += [play(name, machine) for name in options.names or SCENARIOS if name != "setup"]
    print(", ".join(f"{verdicts.count(each)} {each}" for each in ("ok", "FAIL", "skip")))
    return int("FAIL" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
