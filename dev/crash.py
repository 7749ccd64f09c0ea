"""A seeded crash run: every kind of task, merge and undo on the real DSH while servers, the runner and DSH are killed.

    python dev/crash.py [--seed N] [--tasks 200] [--kills 50]

It fails if an acknowledged task is lost, a prompt runs twice, ended work runs later, a merge is partial, rejected or
losing work is merged, or a task, lock or process is left over. The seed fixes the work and the kills, though not
their exact timing. Linux only.
"""

import argparse
import collections
import contextlib
import json
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import Client, Json, ToolError, World, git, until

import dsh_mcp

SERVERS = 8
KINDS = ("chat", "plan", "auto", "loop")
LOOPS = ("review", "escalate", "race")
ROLES = {"weak": {"model": "qwen3.8-flash"}, "strong": {"model": "glm-5.3"}}
VICTIMS = ("server", "runner", "host", "runner+host", "server+runner", "server+runner+host", "runner", "runner")


class CrashRun:
    def __init__(self, world: World, seed: int) -> None:
        self.world, self.seed = world, seed
        self.repositories = [world.repository() for _ in range(3)]
        self.folders = [world.workspace() for _ in range(3)]
        self.clients = [self.connect(number) for number in range(SERVERS)]
        self.acknowledged: dict[str, tuple[str, Path]] = {}  # A task's id to its mark and its folder.
        self.first_ending: dict[str, tuple[str, int]] = {}  # And to its status and requests when first seen ended.
        self.merges: list[list[str]] = []
        self.loops: dict[str, tuple[str, Path, list[str]]] = {}  # By mark: its kind, its repository and its tasks.
        self.undos = 0
        self.kills: collections.Counter[str] = collections.Counter()
        self.finished = threading.Event()

    def connect(self, number: int) -> Client:
        client = self.world.client()
        client.meta["threadId"] = f"thread-{number}"
        return client

    def call(self, server: int, tool: str, resend: bool = True, **arguments: object) -> Json:
        """Call as a commander would: through a new server if this one dies, and again if DSH was away."""
        for _ in range(50):
            try:
                return dict(self.clients[server].call(tool, **arguments))
            except ConnectionError, ValueError:
                self.clients[server] = self.connect(server)
                if not resend:
                    return {}
            except ToolError as error:
                if not re.search("went away|did not start|not running", str(error)):
                    raise
        raise TimeoutError(f"{tool} was never answered")

    def prompt(self, mark: str, rng: random.Random) -> str:
        return f"<{mark}>\n@sleep {rng.random() / 2:.2f}\n@bash echo once >> {mark}.txt\n@reply {mark} done"

    def requests(self, mark: str, first_only: bool = False) -> int:
        """How many model requests played this task's script, or only its first step."""
        steps = [self.world.model.next_step(body) for _, body in list(self.world.model.requests)]
        return sum(f" {mark}.txt" in str(step) or (not first_only and f"'{mark} done" in str(step)) for step in steps)

    def wait(self, server: int, task_ids: list[str]) -> list[Json]:
        while True:
            tasks = self.call(server, "dsh_wait", task_ids=task_ids, wait_s=20)["tasks"]
            if not any(task["status"] in dsh_mcp.UNFINISHED or "waiting_for" in task for task in tasks):
                break
        tasks = [task for task in tasks if task["task_id"] in task_ids]
        for task in tasks:
            mark, _ = self.acknowledged[task["task_id"]]
            self.first_ending.setdefault(task["task_id"], (task["status"], self.requests(mark)))
        return list(tasks)

    def chat(self, server: int, marks: list[str], rng: random.Random) -> None:
        folder, task_ids = rng.choice(self.folders), []
        place: Json = {"cwd": folder}
        for mark in marks:
            # A chat's prompt has no identity, so one whose answer was lost is not sent again.
            if sent := self.call(server, "dsh_chat", resend=False, prompt=self.prompt(mark, rng), **place):
                self.acknowledged[sent["task_id"]] = mark, folder
                task_ids.append(sent["task_id"])
                place = {"session_id": sent["session_id"]}
        if task_ids:
            self.wait(server, task_ids)

    def plan(self, server: int, marks: list[str], rng: random.Random, merge: str) -> None:
        repository = rng.choice(self.repositories)
        tasks: list[Json] = [
            {"name": mark, "prompt": self.prompt(mark, rng), "checks": [f"sleep 0.2; test -f {mark}.txt"]}
            for mark in marks
        ]
        tasks[-1]["after"] = marks[:-1]
        sent = self.call(server, "dsh_delegate", workspace=repository, tasks=tasks, merge=merge, wait_s=0)["tasks"]
        self.acknowledged.update({task["task_id"]: (task["name"], repository) for task in sent})
        ended = self.wait(server, [task["task_id"] for task in sent])
        verified = [task["task_id"] for task in ended if task["status"] in dsh_mcp.SUCCEEDED]
        if verified and (merge == "manual" or len(verified) == len(ended)):
            self.merges.append(verified)
        if verified and merge == "manual":
            self.call(server, "dsh_merge", task_ids=verified)
            self.wait(server, verified)
            if rng.random() < 0.5:
                self.undo_and_merge_again(server, verified, repository)

    def loop(self, server: int, mark: str, rng: random.Random) -> None:
        """A task whose first attempt is wrong, so that only a review, an escalation or a race can get it merged."""
        kind, repository = rng.choice(LOOPS), rng.choice(self.repositories)
        wrong, right = (f"@bash echo {word} > {mark}.txt" for word in ("wrong", "once"))
        pause, end = f"@sleep {rng.random() / 2:.2f}", f"@reply {mark} done"
        if kind == "review":
            verdicts = [{"approve": False, "findings": [{"task": mark, "text": "No."}]}, {"approve": True}]
            script = "\n".join(f"{pause}\n@tool verdict {json.dumps(verdict)}" for verdict in verdicts)
            tasks: list[Json] = [
                {"name": mark, "prompt": "\n".join([wrong, "@reply not yet", pause, right, end])},
                {"review": True, "after": [mark], "prompt": script},
            ]
        else:
            lines = [pause, f"@on {ROLES['weak']['model']} {wrong}", f"@on {ROLES['strong']['model']} {right}", end]
            route: Json = {"race": list(ROLES)} if kind == "race" else {"role": "weak", "escalate": ["strong"]}
            tasks = [{"prompt": "\n".join(lines), "checks": [f"grep once {mark}.txt"], **route}]
        plan: Json = {"workspace": repository, "tasks": tasks, "merge": "auto", "repairs": 1, "wait_s": 0}
        task_ids = [task["task_id"] for task in self.call(server, "dsh_delegate", **plan)["tasks"]]
        self.acknowledged.update(dict.fromkeys(task_ids, (mark, repository)))
        self.loops[mark] = kind, repository, task_ids
        if all(task["status"] == "merged" for task in self.wait(server, task_ids)) and rng.random() < 0.5:
            self.undo_and_merge_again(server, task_ids, repository)

    def loop_faults(self, store: dsh_mcp.Store, mark: str) -> list[str]:
        kind, repository, task_ids = self.loops[mark]
        tasks, file = [store.get(dsh_mcp.Task, task_id) for task_id in task_ids], repository / f"{mark}.txt"
        family = [each.status for task in tasks for each in dsh_mcp.family_of(store, task)]
        steps = [str(self.world.model.next_step(body)) for _, body in list(self.world.model.requests)]
        merged = all(task.status == "merged" for task in tasks)
        causes = {
            "is not what the user's tree says": (file.read_text() if file.exists() else "") != "once\n" * merged,
            "was not merged, though nothing interrupted it": not merged and "interrupted" not in family,
            "ran twice": any(sum(f"{word} > {mark}.txt" in step for step in steps) > 1 for word in ("wrong", "once")),
            "ran after it was reported as ended": self.requests(mark) != self.first_ending[task_ids[0]][1],
        }
        return [f"the {kind} {mark} {cause}: {family}" for cause, holds in causes.items() if holds]

    def undo_and_merge_again(self, server: int, task_ids: list[str], repository: Path) -> None:
        files = [repository / f"{self.acknowledged[task_id][0]}.txt" for task_id in task_ids]
        while any(task["status"] == "merged" for task in self.wait(server, task_ids)):
            assert all(file.exists() for file in files), f"{task_ids} are merged, which the user's tree belies"
            self.call(server, "dsh_merge", resend=False, task_ids=task_ids, undo=True)
        assert not any(file.exists() for file in files), f"{task_ids} are undone, which the user's tree belies"
        self.undos += 1
        self.call(server, "dsh_merge", task_ids=task_ids)
        self.wait(server, task_ids)

    def command(self, server: int, count: int) -> None:
        rng, marks = random.Random(f"{self.seed}-{server}"), [f"s{server}n{number}" for number in range(count)]
        while marks:
            size, kind = rng.randint(1, 3), rng.choice(KINDS)
            batch, marks = marks[:size], marks[size:]
            if kind == "chat":
                self.chat(server, batch, rng)
            elif kind == "loop":
                for mark in batch:
                    self.loop(server, mark, rng)
            else:
                self.plan(server, batch, rng, "auto" if kind == "auto" else "manual")

    def kill(self, tasks: int, kills: int) -> None:
        """Kill in step with the work, so that every kill falls while there is some."""
        rng = random.Random(self.seed)
        while not self.finished.wait(rng.random() * 0.3):
            if self.kills.total() >= (kills + 1) * min(1, 1.25 * len(self.acknowledged) / tasks):
                continue
            victims = rng.choice(VICTIMS)
            pids = {
                "server": [rng.choice(self.clients).process.pid],
                "runner": self.world.runners(),
                "host": self.world.hosts(),
            }
            alive = self.world.processes()
            if all(set(pids[victim]).intersection(alive) for victim in victims.split("+")):
                self.world.kill([pid for victim in victims.split("+") for pid in pids[victim] if pid in alive])
                self.kills[victims] += 1

    def faults(self) -> list[str]:
        store, found = dsh_mcp.Store(self.world.state), []
        tasks = {task.id: task for task in store.every(dsh_mcp.Task)}
        found += [f"{task.id} is still {task.status}" for task in tasks.values() if task.open]
        may_fail = {task_id for *_, task_ids in self.loops.values() for task_id in task_ids}
        for failed in (task for task in tasks.values() if task.status in ("error", "failed")):
            if failed.status == "error" or may_fail.isdisjoint((failed.id, failed.parent)):
                found.append(f"{failed.id} ended in error: {failed.error}")
        found += [fault for mark in self.loops for fault in self.loop_faults(store, mark)]
        for task_id, (mark, folder) in self.acknowledged.items():
            if mark in self.loops:
                continue
            task, file = tasks.get(task_id), folder / f"{mark}.txt"
            status, requests = self.first_ending[task_id]
            if not task or task.status not in (status, "merged" if status == "completed" else status):
                found.append(f"{mark} was {status}, and is now {task.status if task else 'lost'}")
            elif self.requests(mark, first_only=True) > 1 or (file.exists() and file.read_text() not in ("once\n", "")):
                found.append(f"{mark} ran twice")
            elif self.requests(mark) != requests:
                found.append(f"{mark} ran after it was reported as {status}")
            elif task.status in dsh_mcp.SUCCEEDED and store.records_of(task_id).turn.reply != f"{mark} done":
                found.append(f"{mark} lost its reply")
            elif folder in self.repositories and file.exists() != (task.status == "merged"):
                found.append(f"{mark} is {task.status}, which its file in the user's tree belies")
        found += [f"{ids} were not merged" for ids in self.merges if any(tasks[id].status != "merged" for id in ids)]
        return found + self.leftovers(store)

    def leftovers(self, store: dsh_mcp.Store) -> list[str]:
        found = [f"{lock} is held" for lock in self.world.state.glob("*.lock") if not dsh_mcp.FileLock(lock).is_free()]
        found += [f"a process is left: {Path(f'/proc/{pid}/cmdline').read_bytes()!r}" for pid in self.world.processes()]
        for repository in self.repositories:
            found += [f"{path} is left" for path in (*repository.glob(".dsh-mcp-*"), *repository.rglob("*.lock"))]
            found += [f"{repository}'s index changed"] * bool(git(repository, "diff", "--cached", "--name-only"))
        return found + ["the store is damaged"] * (store.sql("PRAGMA integrity_check") != [("ok",)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("--seed", 1), ("--tasks", 200), ("--kills", 50)):
        parser.add_argument(name, type=int, default=default)
    options, started = parser.parse_args(), time.monotonic()
    world = World(maxConcurrency=4, idleExitMs=4000, roles=ROLES)
    with contextlib.closing(world), ThreadPoolExecutor(SERVERS + 1) as pool:
        run = CrashRun(world, options.seed)
        killer = pool.submit(run.kill, options.tasks, options.kills)
        try:
            list(pool.map(run.command, range(SERVERS), [-(-options.tasks // SERVERS)] * SERVERS))
        finally:
            run.finished.set()
        killer.result()
        until(lambda: '"running"' not in (text := world.cli("status", "--json").stdout) and '"queued"' not in text)
        for client in world.clients:
            client.kill()
        with contextlib.suppress(TimeoutError):
            until(lambda: not world.processes())
        faults = run.faults() + ["too few kills fell during the work"] * (run.kills.total() < options.kills)
        outcomes = collections.Counter(task.status for task in dsh_mcp.Store(world.state).every(dsh_mcp.Task))
        print(f"seed {options.seed}: {len(run.acknowledged)} tasks acknowledged in {time.monotonic() - started:.0f} s")
        print(f"{run.kills.total()} kills: {json.dumps(run.kills)}")
        print(f"outcomes: {json.dumps(outcomes)}, after {run.undos} undos")
        merged = (kind for mark, (kind, folder, _) in run.loops.items() if (folder / f"{mark}.txt").exists())
        print(f"of {len(run.loops)} loops, merged: {json.dumps(collections.Counter(merged))}")
        print("\n".join(faults) or "nothing lost, nothing ran twice, nothing left over")
        return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
