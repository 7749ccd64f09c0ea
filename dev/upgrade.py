"""Upgrade a store that the first release wrote, and check that all of it is there and that its work merges.

    python dev/upgrade.py           while that release's server, runner and DSH are still at work on it
    python dev/upgrade.py --save    instead kill them, and keep what they wrote as dev/store1.tar.xz, for the tests

The store has every status, unmerged and discarded work, a hand edit, an open conflict, tasks in mid-turn and in their
checks, and a merge that has replaced some of its files. The release comes from this repository's history. Linux only.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rig import DSH, PINNED_DSH, PROJECT, Client, Json, ToolError, World, git, tree_of, until, write_files

import dsh_mcp

RELEASE = "32a2613"
SAVED = PROJECT / "dev/store1.tar.xz"
ROOT = "{root}"  # Stands for the world's folder in what is saved.
PROJECTS = ("project", "half", "plain")
# The release's runner, which stops in the middle of a merge until the file ~/gate exists.
PAUSING_RUNNER = """
import itertools, os, sys, time
sys.path.insert(0, sys.argv[1])
import dsh_mcp
rename, count = os.rename, itertools.count(1)
def pausing(source, target):
    if ".dsh-mcp-m-" in f"{source}{target}" and next(count) == 4:
        print(flush=True)
        while not os.path.exists(os.path.expanduser("~/gate")):
            time.sleep(0.02)
    rename(source, target)
os.rename = pausing
dsh_mcp.main(["runner"])
"""


def shell(name: str, command: str, **fields: object) -> Json:
    return {"name": name, "prompt": f"@bash {command}\n@reply {name} 完成", **fields}


def write_ended_tasks(world: World, client: Client) -> list[Json]:
    project = world.folder / "project"
    repaired = "@bash echo 1 > merged\n@reply first\n@bash echo 2 > merged\n@reply second"
    tasks = client.delegate(project, {"name": "merged", "prompt": repaired, "checks": ["grep 2 merged"]}, merge="auto")
    tasks += client.delegate(
        project,
        shell("unmerged", "echo 1 > unmerged", allow=["unmerged"], checks=["test -f unmerged"]),
        shell("dependant", "cp unmerged dependant", after=["unmerged"]),
        shell("edited", "echo 1 > edited"),
        shell("discarded", "echo 1 > discarded"),
        shell("conflicting", "echo worker > shared"),
        shell("failed", "echo 1 > failed; echo > stray", allow=["failed"]),
        shell("mended", "echo 1 > half-mended", checks=["test -f mended"]),
        shell("timed_out", "echo 1 > timed_out; sleep 60", timeout_s=3),
        {"name": "error", "prompt": "@fail 401"},
        shell("skipped", "true", after=["error"]),
        repairs=0,
    )
    named = {task["name"]: task for task in tasks}
    Path(named["edited"]["worktree"], "by-hand").write_text("mine\n")
    client.merge(named["discarded"], discard=True)
    (project / "shared").write_text("user\n")
    client.merge(named["conflicting"])
    for name, prompt in (("mended", "@bash mv half-mended mended"), ("conflicting", "@reply left as it is")):
        tasks.append({**client.chat(prompt, session_id=named[name]["session_id"]), "name": f"{name} again"})
    tasks.append({**client.chat("@bash echo 1 > in-place", cwd=project), "name": "in place"})
    client.call("delegate_to_deepseek", task="@write a 1\n@reply 好", workspace=world.folder / "plain", taskId="job-1")
    tasks += client.delegate(project, {"name": "cancelled", "prompt": "@write cancelled 1\n@hold cancelled"}, wait_s=0)
    world.held("cancelled")
    client.call("dsh_cancel", task_ids=[tasks[-1]["task_id"]])
    tasks += client.delegate(project, {"name": "interrupted", "prompt": "@hold interrupted"}, wait_s=0)
    world.held("interrupted")
    world.kill(world.hosts())
    client.wait(tasks[-1])
    return tasks


def write_open_tasks(world: World, client: Client) -> list[Json]:
    question = '@tool ask_user_question {"questions": [{"id": "q", "question": "Which?"}]}'
    tasks = client.delegate(
        world.folder / "project",
        {"name": "running", "prompt": "@write running 1\n@hold running\n@reply went on"},
        {"name": "needs_input", "prompt": question},
        wait_s=0,
    )
    tasks += client.delegate(
        world.folder / "project",
        shell("checking", "echo 1 > checking", checks=["echo > litter; until test -e ~/gate; do sleep 0.0321; done"]),
        shell("queued", "cp checking queued", after=["checking"]),
        merge="auto",
        wait_s=0,
    )
    world.held("running")
    client.wait(tasks[1])
    until(lambda: world.processes("0.0321"))
    return tasks


def write_store(world: World) -> Json:
    """Have the first release do all this, and leave it at work. Return each task's id and what it showed, by name."""
    release = world.workspace(
        {name: git(PROJECT, "show", f"{RELEASE}:{name}") for name in ("dsh_mcp.py", "dsh_plugin.mjs")}
    )
    world.program = [*dsh_mcp.own_argv()[:-1], str(release / "dsh_mcp.py")]
    world.repository({"shared": "old\n"}).rename(world.folder / "project")
    world.repository(dict.fromkeys("abc", "old\n")).rename(world.folder / "half")
    world.workspace().rename(world.folder / "plain")
    client = world.client("--executor-tools")
    tasks = write_ended_tasks(world, client)
    tasks += client.delegate(world.folder / "half", shell("half merged", "echo new | tee a b c"))
    shown = {task["name"]: all_about(client, task["task_id"]) for task in tasks[:-1]}
    world.cli("stop")
    runner = subprocess.Popen([sys.executable, "-c", PAUSING_RUNNER, release], env=world.env, stdout=subprocess.PIPE)
    until(lambda: dsh_mcp.RunnerLink(world.config).address().get("pid") == runner.pid)
    client.begin("dsh_merge", task_ids=[tasks[-1]["task_id"]])
    assert runner.stdout and runner.stdout.readline()
    tasks += write_open_tasks(world, client)
    world.program = dsh_mcp.own_argv()
    return {"ids": {task["name"]: task["task_id"] for task in tasks}, "shown": shown}


def all_about(client: Client, task_id: str) -> Json:
    """What `dsh_result` shows of a task, less its paths and what names the follow-up that stands for it."""
    result = client.call("dsh_result", task_id=task_id)
    texts = {f"{part} text": client.read_all({"task_id": task_id}, part) for part in ("diff", "checks")}
    kept = {name: value for name, value in result.items() if name not in ("cwd", "worktree", "superseded_by")}
    return {**kept, **texts, "has worktree": "worktree" in result}


# ---- Keeping it for the tests ----------------------------------------------------------------------------------------


def relocate(folder: Path, old: str, new: str, seconds: float) -> None:
    """Make a copy of a world's files fit another folder and another day."""

    def moved(body: str) -> str:
        record = json.loads(body.replace(old, new))
        for name in ("created", "started", "ended", "updated"):
            if isinstance(record.get(name), float):
                record[name] += seconds
        return json.dumps(record)

    state = folder / "home/.dsh-mcp/state"
    with contextlib.closing(sqlite3.connect(state / "store.sqlite", isolation_level=None)) as db:
        db.create_function("moved", 1, moved)
        for table in ("Chat", "Plan", "Task", "Merge"):
            db.execute(f"UPDATE {table} SET body = moved(body)")
        for table in ("Plan", "Merge"):
            db.execute(f"UPDATE {table} SET body = json_set(body, '$.env.PATH', '/usr/bin:/bin')")
        db.execute("UPDATE Task SET updated = updated + ?", [seconds])
        db.execute("UPDATE Text SET text = replace(text, ?, ?)", [old, new])
        db.execute("VACUUM")
    for name in PROJECTS[:2]:
        before, after = (state / "git" / dsh_mcp.digest(f"{root}/{name}")[:16] for root in (old, new))
        before.rename(after)
        for file in (*state.glob("git/*/config"), *folder.glob("home/.dsh-mcp/state-work/*/.git/objects/info/*")):
            file.write_text(file.read_text().replace(old, new).replace(before.name, after.name))


def save(world: World, manifest: Json) -> None:
    while pids := world.processes():
        world.kill(pids)
    copy = world.workspace({"manifest.json": json.dumps(manifest)})
    wanted = [*PROJECTS, *(f"home/.dsh-mcp/{name}" for name in ("state/git", "state/runs", "state-work"))]
    for name in wanted:
        shutil.copytree(world.folder / name, copy / name, ignore=shutil.ignore_patterns("*.sample", "logs"))
    for file in world.state.glob("store.sqlite*"):
        shutil.copy(file, copy / "home/.dsh-mcp/state")
    relocate(copy, str(world.folder), ROOT, -time.time())
    subprocess.run(["tar", "-cJf", SAVED, "--owner=0", "--group=0", "-C", copy, *os.listdir(copy)], check=True)


def restore(world: World) -> Json:
    """Give a world the saved store and repositories. Return their manifest."""
    subprocess.run(["tar", "-xf", SAVED, "-C", world.folder], check=True)
    relocate(world.folder, ROOT, str(world.folder), time.time())
    write_files(world.home, {"gate": ""})
    return dict(json.loads((world.folder / "manifest.json").read_text()))


# ---- What must hold afterwards ---------------------------------------------------------------------------------------


def expect(found: object, wanted: object) -> None:
    assert found == wanted, f"{found!r} is not {wanted!r}"


def check_results(world: World, manifest: Json) -> None:
    client = world.client("--executor-tools")
    for name, shown in manifest["shown"].items():
        expect(all_about(client, manifest["ids"][name]), shown)
    expect(client.call("get_bridge_task_status", taskId="job-1")["reply"], "好")


def check_work(world: World, manifest: Json, survived: bool) -> None:
    """Take each kind of work to its end. `survived` says that DSH still has the turns that were under way."""
    client, project = world.client(), world.folder / "project"
    task = {name: {"task_id": task_id} for name, task_id in manifest["ids"].items()}

    def statuses(action: Callable[..., list[Json]], *names: str, **options: object) -> set[str]:
        return {entry["status"] for entry in action(*(task[name] for name in names), **options)}

    expect(statuses(client.wait, "running"), {"completed" if survived else "interrupted"})
    # A wait on a task that needs input returns at once, perhaps before the runner has looked for its turn.
    until(lambda: statuses(client.wait, "needs_input") == {"needs_input" if survived else "interrupted"})
    if survived:  # The release's DSH cannot confine workers, so new work waits until that has no turn left.
        until(lambda: "outdated plugin" in client.wait(task["checking"], wait_s=0)[0].get("retrying", ""))
        client.call("dsh_cancel", task_ids=[manifest["ids"]["needs_input"]])
    expect(statuses(client.wait, "half merged", "checking", "queued"), {"merged"})
    expect(client.wait(task["checking"])[0].get("repairs"), None)
    expect(tree_of(world.folder / "half"), dict.fromkeys("abc", ("file", b"new\n")))
    expect(statuses(client.merge, "dependant", "mended", "edited"), {"merged"})
    expect(client.chat("@reply no change", session_id=task["conflicting"]["task_id"])["status"], "failed")
    for name, command in (("conflicting", "sed -i '/^[<=>]/d' shared"), ("edited", "true"), ("running", "true")):
        task[name] = client.chat(f"@bash {command}", session_id=task[name]["task_id"])
        expect(statuses(client.merge, name), {"merged"})
    expect((project / "shared").read_text(), "user\nworker\n")
    landed = {"shared", "checking", "queued", "unmerged", "dependant", "mended", "edited", "by-hand", "running"}
    expect(set(tree_of(project)), landed | {"merged", "in-place"})
    expect(statuses(client.merge, "merged", "in place", undo=True), {"completed"})
    expect(set(tree_of(project)), landed)
    for name in ("discarded", "failed", "timed_out", "cancelled"):
        expect(world.cli("recover", task[name]["task_id"], world.folder / name).returncode, 0)
        expect((world.folder / name / name).read_text().strip(), "1")


def store_format(world: World) -> int:
    with contextlib.closing(sqlite3.connect(world.state / "store.sqlite")) as db:
        return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade_under_way(world: World, manifest: Json) -> None:
    old_server, old_runner = world.clients[0], dsh_mcp.RunnerLink(world.config).address()["pid"]
    world.configure(dsh=[DSH])
    world.client().begin("dsh_wait", wait_s=0)
    until(lambda: store_format(world) == dsh_mcp.STORE_VERSION)
    write_files(world.home, {"gate": ""})
    world.release("running")
    try:
        old_server.call("dsh_chat", prompt="@reply never")
    except ToolError as error:
        print(f"The release's server now says: {error}")
    else:
        raise AssertionError("the release's server still takes tasks")
    check_results(world, manifest)
    check_work(world, manifest, survived=True)
    assert old_runner not in world.processes()
    print("The store opened whole, the turns under way went on, and all the work merged.")


def main() -> None:
    if sys.argv[1:] not in ([], ["--save"]):
        sys.exit(__doc__)
    with contextlib.closing(World(dsh=[PINNED_DSH])) as world:
        (save if sys.argv[1:] else upgrade_under_way)(world, write_store(world))


if __name__ == "__main__":
    main()
