"""A throwaway installation of dsh-mcp on the real DSH, and a small MCP client.

The tests, the crash run and the benchmark share these. Only the model is scripted, and nothing leaves loopback.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PROJECT))

from scripted_model import ScriptedModel  # noqa: E402

import dsh_mcp  # noqa: E402

Json = dict[str, Any]
SCRIPT = PROJECT / "dsh_mcp.py"
PROVIDERS = {"glm": "glm-5.3", "qwen": "qwen3.8-flash", "kimi": "kimi-k3", "forbidden": "other-model"}
STATELESS = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


def find_peer(name: str, variable: str) -> str | None:
    """A real peer's program: named by a variable, beside this Python, or on PATH."""
    return os.environ.get(variable) or shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


DSH = find_peer("dsh", "DSH_BIN")
PINNED_DSH = find_peer("dsh", "PINNED_DSH_BIN")  # Earlier releases of the bridge run on no other.
# DSH's wheel cannot start its Landlock launcher, so it is given the one from DeepSeek's npm package.
LANDLOCK = next(PROJECT.glob("dev/node_modules/@deepseek-ai/node-addon-system-*/bin/landlock-run"), None)
LANDLOCK_PLUGIN = """
export const inject = ["sandbox"];
export const apply = (ctx, { landlockLauncher }) =>
  void Object.assign(ctx.sandbox.internals, { chain: ["landlock"], landlockLauncher });
"""
# As bubblewrap before 0.11.
NO_OVERLAY = 'case "$*" in *--overlay-src*) echo "bwrap: Unknown option" >&2; exit 1; esac; exec {bwrap} "$@"'
ARRANGEMENTS = ("view", "no overlay", "worktree", "landlock")


def until[Value](condition: Callable[[], Value], seconds: float = 60) -> Value:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {seconds} s")
        time.sleep(0.02)
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def new_folder(parent: Path, prefix: str) -> Path:
    dsh_mcp.make_private_folder(folder := parent / f"{prefix}{os.urandom(4).hex()}")
    return folder.resolve()


def scratch_folder() -> Path:
    """Outside the temporary folder, which DSH's sandbox treats specially."""
    return new_folder(Path("/var/tmp") if sys.platform == "linux" else Path.home(), "dsh-mcp-")


def cpu_ms(pids: Sequence[int]) -> int:
    """The CPU time that these processes have used."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return 10 * sum(int(each[11]) + int(each[12]) for each in fields)


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(folder: Path, *arguments: str, **more_env: str) -> str:
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_OPTIONAL_LOCKS": "0", **more_env}
    argv = ["git", *identity, "-c", "gc.auto=0", *arguments]
    return subprocess.run(argv, cwd=folder, env=env, check=True, capture_output=True, encoding="utf-8").stdout


def tree_of(folder: Path) -> dict[str, tuple[str, bytes]]:
    """Each file and link in a working tree, with its kind and content: all that git would record of it."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if name.split("/")[0] == ".git":
            continue
        if path.is_symlink():
            found[name] = "link", os.fsencode(os.readlink(path))
        elif path.is_file():
            found[name] = "program" if path.stat().st_mode & 0o100 else "file", path.read_bytes()
    return found


def run_seeds(description: str, count: int, play: Callable[[World, int], str], faults: Mapping[str, float]) -> int:
    """The `main` of a seeded run. `play` returns a verdict, and after a colon its details.

    `faults` gives the verdicts that are faults, each with the share of the seeds that may have it.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=count, help="how many")
    options = parser.parse_args()
    seeds, verdicts = range(options.first, options.first + options.seeds), collections.Counter[str]()
    with contextlib.closing(World(maxConcurrency=8)) as world, ThreadPoolExecutor(3) as pool:
        for seed, outcome in zip(seeds, pool.map(functools.partial(play, world), seeds), strict=True):
            verdict = outcome.partition(":")[0]
            verdicts[verdict] += 1
            world.model.requests.clear()
            if verdict in faults:
                print(f"seed {seed}: {outcome}", flush=True)
    print(f"{git(PROJECT, 'version').strip()}, seeds {seeds[0]} to {seeds[-1]}: {json.dumps(verdicts)}")
    return int(any(verdicts[fault] > share * len(seeds) for fault, share in faults.items()))


class ToolError(Exception):
    """A tool's result had `isError`."""


class Client:
    """Speaks MCP to one server process. Calls may overlap."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, meta: Json | None = None) -> None:
        self.process = subprocess.Popen(argv, env=env, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.meta = {**STATELESS, "threadId": dsh_mcp.new_id("thread")} if meta is None else meta
        self.ids, self.lock = itertools.count(), threading.Lock()
        self.pending: dict[int, Future[Json]] = {}
        self.unasked: list[Any] = []  # Notifications, requests, and replies that match no call.
        self.result_bytes: list[int] = []
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            if not line.endswith(b"\n"):
                break
            message = json.loads(line.decode())
            is_reply = isinstance(message, dict) and "method" not in message and message.get("id") in self.pending
            self.pending.pop(message["id"]).set_result(message) if is_reply else self.unasked.append(message)
        self.process.stdout.close()
        self.process.wait()
        with self.lock:
            for future in self.pending.values():
                future.set_exception(ConnectionError("the server has gone"))

    def write(self, message: object) -> None:
        assert self.process.stdin
        self.process.stdin.write(message if isinstance(message, bytes) else json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def send(self, method: str, **params: object) -> tuple[int, Future[Json]]:
        with self.lock:
            request_id, future = next(self.ids), Future[Json]()
            self.pending[request_id] = future
            self.write({"jsonrpc": "2.0", "id": request_id, "method": method, "params": {"_meta": self.meta, **params}})
        return request_id, future

    def request(self, method: str, **params: object) -> Json:
        return self.send(method, **params)[1].result(300)

    def begin(self, tool: str, /, **arguments: object) -> tuple[int, Future[Json]]:
        return self.send("tools/call", name=tool, arguments=json.loads(json.dumps(arguments, default=str)))

    def finish(self, future: Future[Json]) -> Any:
        result = future.result(600)["result"]
        (block,) = result["content"]
        self.result_bytes.append(len(block["text"].encode()))
        assert self.result_bytes[-1] < 12_000
        if result.get("isError"):
            raise ToolError(json.loads(block["text"])["error"])
        return json.loads(block["text"]) if block["text"].startswith("{") else block["text"]

    def call(self, tool: str, /, **arguments: object) -> Any:
        return self.finish(self.begin(tool, **arguments)[1])

    def wait(self, *tasks: Json, **arguments: object) -> list[Json]:
        return list(self.call("dsh_wait", task_ids=[task["task_id"] for task in tasks], **arguments)["tasks"])

    def chat(self, prompt: str, **arguments: object) -> Json:
        """Send a prompt and wait for its task."""
        return self.wait(self.call("dsh_chat", prompt=prompt, **arguments))[0]

    def delegate(self, workspace: Path, *tasks: Json, **arguments: object) -> list[Json]:
        return list(self.call("dsh_delegate", workspace=workspace, tasks=tasks, **arguments)["tasks"])

    def merge(self, *tasks: Json, **arguments: object) -> list[Json]:
        return list(self.call("dsh_merge", task_ids=[task["task_id"] for task in tasks], **arguments)["tasks"])

    def read_all(self, task: Json, part: str = "reply") -> str:
        pages, offset = [], 0
        while offset is not None:
            page = self.call("dsh_result", task_id=task["task_id"], part=part, offset=offset, max_chars=20_000)
            pages.append(page[part])
            offset = page.get("next_offset")
        return "".join(pages)

    def kill(self) -> None:
        self.process.kill()
        self.reader.join()
        with contextlib.suppress(OSError):
            assert self.process.stdin
            self.process.stdin.close()


def has_ended(pid: int) -> bool:
    """A killed process keeps its locks and ports until its last thread has gone."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except FileNotFoundError, ProcessLookupError:
        return True
    return b"State:\tZ" in status and b"Threads:\t1\n" in status


def windows_variables(home: Path) -> dict[str, str]:
    """What any program needs there."""
    names = r"PATHEXT|COMSPEC|WINDIR|SYSTEM(ROOT|DRIVE)|PROGRAM.*|TE?MP|USERNAME|WINE.*"
    folders = {"USERPROFILE": home, "APPDATA": home / "AppData/Roaming", "LOCALAPPDATA": home / "AppData/Local"}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    own = {name: str(folder) for name, folder in folders.items()}
    system = {name: value for name, value in os.environ.items() if re.fullmatch(names, name)}
    return {**system, **own, "CODEX_HOME": str(home / ".codex"), "POWERSHELL_TELEMETRY_OPTOUT": "1"}


@functools.cache
def get_self_test_record() -> bytes:
    """Run the self-test once for this process, and return the file in which the bridge records that DSH passed."""
    with contextlib.closing(World(self_tested=False)) as world:
        result = world.cli("call", "dsh_info")
        assert not result.returncode, result.stdout + result.stderr
        return (world.state / "host/trusted.json").read_bytes()


class World:
    """A home folder, a DSH home, a config and a scripted model. Closing it ends every process that it started."""

    def __init__(
        self, configured: bool = True, arrangement: str = "view", self_tested: bool = True, **settings: object
    ) -> None:
        self.folder, self.model = scratch_folder(), ScriptedModel()
        self.home, self.dsh_home = self.folder / "home", self.folder / "home/.dsh"
        self.config_path, self.state = self.home / ".dsh-mcp/config.json", self.home / ".dsh-mcp/state"
        self.model.write_dsh_home(self.dsh_home, PROVIDERS)
        self.env = {
            **(windows_variables(self.home) if dsh_mcp.WINDOWS else {}),
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "DSH_TELEMETRY_DISABLED": "1",
            "DEEPSEEK_BASE_URL": self.model.url,
            "DEEPSEEK_SEARCH_BASE_URL": f"{self.model.url}/search",
            "DSH_MCP_CONFIG": str(self.config_path),
        }
        self.program = dsh_mcp.own_argv()
        self.clients: list[Client] = []
        self.web: subprocess.Popen[Any] | None = None
        self.settings: Json = {"allowedProviders": ["deepseek-official", "glm", "qwen", "kimi"], "dsh": [DSH]}
        self.arrange(arrangement)
        if configured:
            self.configure(**settings)
            self.cli("init-token")
        if configured and self_tested and DSH:
            write_files(self.state, {"host/trusted.json": get_self_test_record()})

    def arrange(self, arrangement: str) -> None:
        """Have it work as on a machine with a lesser sandbox. "worktree" is bubblewrap used as macOS's would be."""
        self.arrangement = arrangement
        if arrangement == "worktree":
            self.settings["privateView"] = False
        if arrangement == "landlock":
            write_files(self.folder, {"landlock.mjs": LANDLOCK_PLUGIN})
            row = {"id": "provider-of-landlock", "name": str(self.folder / "landlock.mjs")}
            rows = [{"insert": [{**row, "config": {"landlockLauncher": str(LANDLOCK)}}]}]
            write_files(self.dsh_home, {"profiles/web/cordis.patch.yml": json.dumps(rows)})
        if arrangement == "no overlay":
            write_files(self.folder, {"bin/bwrap": "#!/bin/sh\n" + NO_OVERLAY.format(bwrap=shutil.which("bwrap"))})
            (self.folder / "bin/bwrap").chmod(0o755)
            self.settings["dsh"] = [shutil.which("env"), f"PATH={self.folder / 'bin'}:{os.defpath}", DSH]

    def simulate(self, *differences: str) -> None:
        """Have its processes run a copy of the product with these of dev/simulations.py turned on."""
        marker = '\nif __name__ == "__main__":\n'
        code = f"\nsys.path.append({str(PROJECT / 'dev')!r})\nimport simulations\n"
        code += "".join(f"simulations.{name}(sys.modules[__name__])\n" for name in differences)
        copies = {SCRIPT.name: SCRIPT.read_text().replace(marker, code + marker)}
        folder = self.workspace({**copies, dsh_mcp.PLUGIN.name: dsh_mcp.PLUGIN.read_bytes()})
        self.program = [*dsh_mcp.own_argv()[:-1], str(folder / SCRIPT.name)]

    def become_ordinary_user(self, first: str = "true") -> None:
        """Have its processes run with no privilege, after a shell command that may mount things for them alone."""
        as_user = f'{first} && exec unshare --map-user=1000 --map-group=1000 "$@"'
        self.program = ["unshare", "--map-root-user", "--mount", "sh", "-c", as_user, "sh", *self.program]

    def configure(self, **settings: object) -> None:
        self.settings = {name: value for name, value in {**self.settings, **settings}.items() if value is not None}
        self.config_path.parent.mkdir(exist_ok=True)
        dsh_mcp.write_atomically(
            self.config_path, json.dumps({"dshHome": str(self.dsh_home), **self.settings}).encode()
        )

    @property
    def config(self) -> dsh_mcp.Config:
        defaults = {"stateDir": str(self.state), "defaultCwd": str(self.state.with_name("workspace"))}
        settings = {**defaults, **dsh_mcp.read_settings(self.config_path)}
        return dsh_mcp.make_config(self.config_path, settings)

    def cli(self, *arguments: object, cwd: Path | None = None, stdin: str = "", **env: str) -> Any:
        argv = [*self.program, *map(str, arguments)]
        options: Json = {"input": stdin, "capture_output": True, "encoding": "utf-8", "timeout": 600}
        return subprocess.run(argv, env={**self.env, **env}, cwd=cwd or self.folder, **options)

    def client(self, *options: str, meta: Json | None = None, **env: str) -> Client:
        self.clients.append(Client([*self.program, "serve", *options], {**self.env, **env}, self.folder, meta))
        return self.clients[-1]

    def workspace(self, files: Mapping[str, str | bytes] | None = None) -> Path:
        folder = new_folder(self.folder, "项目 ")
        write_files(folder, files or {})
        return folder

    def repository(self, files: Mapping[str, str | bytes] | None = None) -> Path:
        folder = self.workspace(files or {"README": "hello\n"})
        git(folder, "init", "-q")
        git(folder, "symbolic-ref", "HEAD", "refs/heads/main")
        git(folder, "add", "-A")
        git(folder, "commit", "-qm", "First")
        return folder

    def attach(self, **row: object) -> None:
        """Give the web profile the plugin's row, and point the config at it."""
        self.configure(port=self.settings.get("port") or free_port())
        config = {"port": self.settings["port"], "stateDir": str(self.state), **row}
        rows = [{"insert": [{"id": "dsh-mcp", "name": str(dsh_mcp.PLUGIN), "config": config}]}]
        write_files(self.dsh_home, {"profiles/web/cordis.patch.yml": json.dumps(rows)})

    def start_web(self, *patches: Path, plugin: bool = True) -> None:
        """Start the user's own DSH, and wait for its UI and the plugin."""
        extra = [word for patch in patches for word in ("--patch", str(patch))]
        argv = [str(DSH), "--profile", "web", *extra, "--no-open", "--port", "0"]
        log, env = self.folder / "web.log", {**self.env, "DSH_HOME": str(self.dsh_home)}
        with log.open("wb") as output:
            streams: Json = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.web = subprocess.Popen(argv, env=env, cwd=self.workspace(), start_new_session=True, **streams)
        until(lambda: b"http://127.0.0.1" in log.read_bytes())
        if plugin:
            until(self.plugin_listens)

    def plugin_listens(self) -> bool:
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.settings["port"]))

    def kill_web(self) -> None:
        if self.web:
            self.web.kill()
            self.web.wait()

    def processes(self, word: str = "") -> list[int]:
        """The live processes that this world started, known by its home folder, with `word` in their arguments."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                ours = f"HOME={self.home}\0".encode() in (entry / "environ").read_bytes()
                if ours and word.encode() in (entry / "cmdline").read_bytes():
                    found.append(int(entry.name))
        return found

    def runners(self) -> list[int]:
        return self.processes("\0runner\0")

    def hosts(self) -> list[int]:
        return self.processes("host/patch.json")

    def kill(self, pids: Sequence[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        until(lambda: all(map(has_ended, pids)))

    def held(self, *gates: str) -> None:
        until(lambda: self.model.held.issuperset(gates))

    def release(self, *gates: str) -> None:
        for gate in gates:
            self.model.gate(gate).set()

    def requests_with(self, text: str) -> list[tuple[str, Json]]:
        return [each for each in list(self.model.requests) if text in json.dumps(each[1], ensure_ascii=False)]

    def close(self) -> None:
        for client in self.clients:
            client.kill()
        self.kill_web()
        while pids := self.processes():
            self.kill(pids)
        if sys.platform != "linux":
            self.cli("stop")
        self.model.close()
        until(self.is_removed)  # On Windows, DSH holds its files until it has quite ended.

    def is_removed(self) -> bool:
        dsh_mcp.remove_quietly(self.folder)
        return not self.folder.exists()
