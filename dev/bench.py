"""The benchmark: each figure beside its baseline from the same run, on the real DSH with the scripted model.

    .venv/test/bin/python dev/bench.py [--wide] [NAME ...]

`dev/test.py` makes that environment. The plain run measures the targets; `--wide` times every tool and command at
the usual size and at ten times that. NAME picks sections. Linux only.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import conformance
from rig import DSH, PROJECT, SCRIPT, Client, Json, World, cpu_ms, git, until, write_files

import dsh_mcp

Row = tuple[str, ...]
SLOW_TASK = "@sleep 1\n@write out.txt x\n@sleep 1\n@reply done"

# What a fresh checkout of each of these conformance projects needs before its check.
FRESH_BUILDS = {
    "go": "true",
    "rust": "true",
    "cmake": "cmake -B build",
    "pnpm": f"pnpm install --offline; ({conformance.LAYOUTS['pnpm'].setup.splitlines()[-1]})",
}


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def median(work: Callable[[], object], times: int = 15) -> float:
    return statistics.median(timed(work) for _ in range(times))


def memory(pids: Sequence[int], kind: str = "Pss") -> float:
    """MiB, summed."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            total += sum(map(int, re.findall(rf"(?m)^{kind}: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())))
    return total / 1024


def with_peak(world: World, work: Callable[[], object]) -> tuple[float, float]:
    """The time of some work, and the most memory that the world's processes held meanwhile."""
    done, samples = threading.Event(), [0.0]

    def sample() -> None:
        while not done.wait(0.25):
            samples.append(memory(world.processes()))

    sampler = dsh_mcp.in_background(sample)
    elapsed = timed(work)
    done.set()
    sampler.join()
    return elapsed, max(samples)


def compare(figure: str, ours: float, baseline: float, unit: str, against: str) -> Row:
    digits = 1 if min(ours, baseline) < 10 else 0
    ratio = f"{baseline / ours:.1f}x less" if baseline > 1.05 * ours else f"{ours / baseline:.2f}x"
    return figure, f"{ours:,.{digits}f} {unit}", f"{baseline:,.{digits}f} {unit}, {against}", ratio


def finish(client: Client, workspace: Path, tasks: Sequence[Json], **options: object) -> list[Json]:
    ended = client.delegate(workspace, *tasks, wait_s=3600, **options)
    assert {task["status"] for task in ended} <= {"completed", "merged"}, ended
    return ended


def headless(world: World, prompt: str) -> None:
    env, argv = {**world.env, "DSH_HOME": str(world.dsh_home)}, [str(DSH), "--profile", "headless", "--json", "-"]
    subprocess.run(argv, input=prompt.encode(), env=env, cwd=world.workspace(), capture_output=True, check=True)


def large_repository(world: World, files: int) -> Path:
    lines = "".join(f"value_{line} = {{0}} * {line}\n" for line in range(40))
    repository = world.repository({f"d{n // 100}/f{n}.py": lines.format(n) for n in range(files)})
    git(repository, "gc", "-q")
    return repository


# ---- The targets -----------------------------------------------------------------------------------------------------


def start_up(world: World) -> Iterator[Row]:
    def spawn(argv: Sequence[str]) -> tuple[float, float, int]:
        started, client = time.perf_counter(), Client(argv, world.env, world.folder, {})
        codex = {"name": "codex-mcp-client", "version": "1"}  # It is shown the longest list.
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": codex}
        client.request("initialize", **hello)
        listed = client.request("tools/list")["result"]
        elapsed = (time.perf_counter() - started) * 1000
        time.sleep(0.3)
        resident = memory([client.process.pid], "Rss")
        client.kill()
        return elapsed, resident, len(dsh_mcp.encode(listed))

    commands = {
        "as `setup` registers it": dsh_mcp.own_argv("serve"),
        "as `python dsh_mcp.py`": [sys.executable, str(SCRIPT), "serve"],
        "sdk": ["node", str(PROJECT / "dev/sdk_server.mjs")],
    }
    runs = {name: [spawn(argv) for _ in range(9)] for name, argv in commands.items()}
    medians = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in runs.items()}
    sdk = medians.pop("sdk")
    for column, (figure, unit) in enumerate([("Spawn to tools/list", "ms"), ("Idle server RSS", "MiB")]):
        for name, ours in medians.items():
            yield compare(f"{figure}, {name}", ours[column], sdk[column], unit, "TypeScript SDK")
    yield "tools/list", f"{ours[2]:,.0f} B", "", ""


def trivial_task(world: World) -> Iterator[Row]:
    client, plugin = world.client(), dsh_mcp.Host(world.config)
    selection = client.call("dsh_chat")["selection"]

    def bare() -> None:
        name, cwd = dsh_mcp.new_id("codex-mcp"), str(world.config.default_cwd)
        limits = {
            "sandbox": dsh_mcp.Sandbox(Path(cwd), Path(cwd)).for_plugin(),
            "tools": [*dsh_mcp.CHAT_TOOLS, *dsh_mcp.WEB_TOOLS],
            "toolErrors": 0,
            "allow": ["", ""],
            "protect": [],
            "deadline": time.time() * 1000 + 60_000,
            "slowMs": 60_000,
            "budget": {"id": name, "tokens": 10**6, "spent": {}},
            "subjects": [],
        }
        chat = dsh_mcp.chat_for_plugin(dsh_mcp.Chat(name, "bare", cwd, selection, 0))
        plugin.start_run(name, chat, limits, "@reply ok")
        while (report := plugin.call("watch", id=name, version=10**9)) and not report["end"]:
            pass
        assert json.loads((world.state / "runs" / name).read_text())["messages"] == ["ok"]

    median(lambda: client.chat("@reply ok"), 20)
    pairs = [(timed(lambda: client.chat("@reply ok")), timed(bare)) for _ in range(40)]
    ours, floor = (statistics.median(column) for column in zip(*pairs, strict=True))
    baseline = median(lambda: headless(world, "@reply ok"), 5)
    yield compare("Trivial task, warm, submit to result", ours, baseline, "ms", "headless DSH")
    yield *compare("The same", ours, floor, "ms", "the bare plugin")[:3], f"{ours - floor:+.0f} ms"


def parallel(world: World) -> Iterator[Row]:
    headless(world, "@reply ok")
    with ThreadPoolExecutor(4) as pool:
        baseline = with_peak(world, lambda: list(pool.map(functools.partial(headless, world), [SLOW_TASK] * 16)))
    client = world.client()
    finish(client, world.repository(), [{"prompt": "@write a x"}])

    def run(concurrency: int) -> tuple[float, float]:
        world.configure(maxConcurrency=concurrency)
        repository = world.repository()
        return with_peak(world, lambda: finish(client, repository, [{"prompt": SLOW_TASK}] * 16))

    four, sixteen = run(4), sorted(run(16) for _ in range(3))
    figure = "16 tasks in worktrees, two 1 s replies each, 4 at a time"
    yield compare(figure, four[0] / 1000, baseline[0] / 1000, "s", "headless, 4 at a time")
    yield compare("The same, 16 at a time", sixteen[1][0] / 1000, 2, "s", "the model")
    peak = max(each[1] for each in sixteen)
    yield compare("Peak PSS of bridge and DSH, 16 at a time", peak, baseline[1], "MiB", "headless, 4 at a time")


def reading(world: World) -> Iterator[Row]:
    client, store = world.client(), dsh_mcp.Store(world.state)
    short = client.chat("@reply ok")
    long, steps = client.chat("@reply ok"), "\n".join(f'@tool glob {{"pattern": "*{n}"}}' for n in range(50))
    while sum(store.records_of(task.id).report.events for task in store.tasks_of(long["session_id"])) < 2400:
        client.chat(steps, session_id=long["session_id"])
    reads = (functools.partial(client.call, "dsh_result", session_id=chat["session_id"]) for chat in (long, short))
    yield compare(
        "Result read, chat of 2,400 events", median(next(reads), 200), median(next(reads), 200), "ms", "a short chat"
    )


def listing(world: World) -> Iterator[Row]:
    world.attach()
    world.start_web()
    client = world.client()
    for _ in range(3):
        finish(client, world.workspace(), [{"prompt": "@reply ok", "read_only": True}] * 100)
    world.kill_web()
    world.start_web()

    def read() -> None:
        count = 0
        while count < 100:
            count += len(client.call("dsh_chats", limit=100 - count, offset=count)["chats"])

    yield "List 100 of 300 chats, just after DSH restarts", f"{timed(read):,.0f} ms", "", ""


def big_merge(world: World) -> Iterator[Row]:
    client, repository = world.client(), large_repository(world, 20_000)
    client.chat("@bash true")

    def plain() -> None:
        git(repository, "worktree", "add", "-q", "--detach", str(world.folder / "plain"))
        git(repository, "worktree", "remove", str(world.folder / "plain"))

    def ours() -> list[Json]:
        task = {"prompt": "@bash echo '# edit' >> d0/f0.py", "allow": ["d0"], "checks": ["grep -q edit d0/f0.py"]}
        return finish(client, repository, [task], merge="auto")

    def undo_under_an_edit() -> float:
        tasks = ours()
        emptied()
        write_files(repository, {"d0/f0.py": "# mine\n" + (repository / "d0/f0.py").read_text()})
        elapsed = timed(lambda: client.merge(*tasks, undo=True))
        assert client.wait(*tasks)[0]["undone"]
        return elapsed

    def emptied() -> None:
        until(lambda: not any(world.state.glob("git/*/index-spare-????????")))
        until(lambda: not any(world.config.worktrees(repository).glob(".trash*")))

    rounds = [(timed(ours), timed(emptied), timed(plain)) for _ in range(6)]
    answer, deletion, baseline = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    against = "`git worktree add` and `remove`"
    yield compare("Worktree, verify and merge of one edit in 20,000 files", answer, baseline, "ms", against)
    yield compare("The same, until nothing is left to do in the background", answer + deletion, baseline, "ms", against)
    yield compare("The same, the first time in that repository", rounds[0][0], baseline, "ms", against)
    undo = statistics.median(undo_under_an_edit() for _ in range(3))
    yield compare("Undo of that merge, after an edit of the same file", undo, baseline, "ms", against)


def real_project(name: str, world: World) -> Iterator[Row]:
    """Each round makes a new edit, so that no tool can answer from its cache."""
    user = conformance.User(world, layout := conformance.LAYOUTS[name])
    user.set_up()
    client, fresh = world.client(meta=None, **user.env), world.folder / "fresh"

    def ours() -> None:
        finish(
            client,
            user.folder,
            [{"prompt": f"@bash {user.edit(layout.right)}", "checks": [layout.check]}],
            merge="auto",
        )

    def in_fresh_worktree() -> None:
        git(user.folder, "worktree", "add", "-q", "--detach", str(fresh))
        conformance.shell("; ".join([FRESH_BUILDS[name], user.edit(layout.right), layout.check]), fresh, user.env)

    def one_round() -> tuple[float, float, float]:
        elapsed = timed(ours)
        user.restore()
        cold = timed(in_fresh_worktree)
        git(user.folder, "worktree", "remove", "--force", str(fresh))
        return elapsed, 1000 * user.judge(layout.right, should_pass=True), cold

    elapsed, warm, cold = map(statistics.median, zip(*[one_round() for _ in range(4)][1:], strict=True))
    yield compare(f"One edit, its check and the merge: {name}", elapsed, warm, "ms", "the check in a warm shell")
    if name != "go":
        yield compare("The same", elapsed, cold, "ms", "a fresh worktree, its build and the check")


def real_projects(_: World) -> Iterator[Row]:
    for name in FRESH_BUILDS:
        with contextlib.closing(World()) as world:
            yield from real_project(name, world)


def megabytes(*folders: Path) -> float:
    sizes = subprocess.run(["du", "-skc", *folders], capture_output=True, text=True).stdout
    return int(sizes.split()[-2]) / 1024


def disk(world: World) -> Iterator[Row]:
    repository = world.repository({f"d{n // 20}/f{n}": os.urandom(25_000).hex() for n in range(400)})
    client, folders = world.client(), (world.state, world.config.worktrees(repository))
    for count in (100, 200):
        finish(client, repository, [{"prompt": f"@write new{count + n} x"} for n in range(100)])
        until(lambda: not any(folders[1].glob(".trash*")))
        files = megabytes(repository) - megabytes(repository / ".git")
        yield compare(f"Disk for {count} finished, unmerged tasks", megabytes(*folders), files, "MiB", "a checkout")


def layers(world: World) -> Iterator[Row]:
    client = world.client()
    finish(client, world.repository(), [{"prompt": "@write a x"}])
    for count in (40, 160):
        flat: list[Json] = [{"name": f"t{n}", "prompt": f"@write f{n} x"} for n in range(count)]
        layered = [{**task, "after": [f"t{m}" for m in range(n - n % 2)[-2:]]} for n, task in enumerate(flat)]
        times = (
            timed(functools.partial(finish, client, world.repository(), plan, merge="auto")) for plan in (layered, flat)
        )
        yield compare(f"{count} tasks in layers of two, merged", next(times), next(times), "ms", "a flat plan")


def shared_start(world: World) -> Iterator[Row]:
    rules = "".join(f"- Rule {n}: keep module {n} free of imports from the layers above it.\n" for n in range(120))
    repository = world.repository({"AGENTS.md": rules[:8000]})
    tasks = [{"prompt": f"Add {name}() to {name}.py.", "allow": [f"{name}.py"]} for name in "ab"]
    world.client().delegate(repository, *tasks)
    # A provider reads a request in this order.
    texts = [json.dumps([body["tools"], body["system"], body["messages"]]) for _, body in world.model.requests]
    shared, whole = next(n for n, (one, other) in enumerate(zip(*texts, strict=False)) if one != other), len(texts[0])
    figure = "Start of a request shared with its siblings', with an 8 kB AGENTS.md"
    yield figure, f"{shared:,} B", f"{whole:,} B, the whole request", f"{shared / whole:.1%}"


def first_request(world: World) -> Iterator[Row]:
    def get_request_size(body: Json) -> int:
        """Without the session log and plugin list that DSH uploads to DeepSeek, which no model reads."""
        return len(dsh_mcp.encode({key: value for key, value in body.items() if not key.startswith("dsh_")}))

    task = {"prompt": "Add div() to calc.py.", "allow": ["calc.py"], "checks": ["python3 -m doctest calc.py"]}
    headless(world, "@reply ok")
    baseline = max(get_request_size(body) for _, body in world.model.requests)
    models = {"default": {"contextWindow": 128_000}, "compact": {"contextWindow": 32_768}}
    world.configure(providers={"local": {"baseUrl": world.model.url, "models": models}}, allowedProviders=["local"])
    for form in models:
        world.client().delegate(world.repository(), {**task, "model": f"local/{form}"})
        size = get_request_size(world.model.requests[-1][1])
        yield compare(f"A task's first request, {form} form", size, baseline, "B", "headless DSH")


# ---- Ten times the usual size ----------------------------------------------------------------------------------------
# Each of these takes a scale of 1 or 10, and yields the name and value of what it measures.

Measure = Iterator[tuple[str, str]]


def ms(work: Callable[[], object], times: int = 1) -> str:
    return f"{median(work, times):,.1f} ms"


def stored_tasks(world: World, scale: int) -> Measure:
    client, store = world.client("--executor-tools"), dsh_mcp.Store(world.state)
    records = store.records_of(client.chat("@reply ok")["task_id"])
    task = records.task
    with store.transaction():
        for number in range(1000 * scale):
            chat = records.chat._replace(id=f"codex-mcp-{number}")
            draft = dsh_mcp.Draft(chat, task._replace(id=f"t-{number}", chat=chat.id), "x" * 1000)
            copy = store.add_task(draft, f"p-{number}")
            store.put(records.turn._replace(task=copy.id))
    for name, value in (*every_tool(world, client, task), *every_command(world, client)):
        yield f"1,000 / 10,000 stored tasks: {name}", value


def every_tool(world: World, client: Client, task: dsh_mcp.Task) -> Measure:
    folder, ids = world.workspace(), {"task_ids": [task.id]}
    calls: dict[str, Json] = {"dsh_info": {}, "dsh_wait": {}, "dsh_result": {"task_id": task.id}, "dsh_cancel": ids}
    calls |= {"dsh_tasks": {"workspace": task.writes_in}}
    calls |= {"dsh_merge": ids, "dsh_chats": {}, "dsh_chat_archive": {"session_id": task.chat}, "dsh_projects": {}}
    client.call("delegate_to_deepseek", task="@reply ok", workspace=folder, taskId="one")
    calls |= {"get_bridge_task_status": {"taskId": "one"}, "cancel_deepseek_task": {"taskId": "one"}}
    calls |= {
        "delegate_to_deepseek": {"task": "@reply ok", "workspace": folder},
        "dsh_project_create": {"path": folder},
    }
    for name, arguments in calls.items():
        yield f"`{name}`", ms(functools.partial(client.call, name, **arguments), 9)
    project = client.call("dsh_project_create", path=folder)["project_id"]
    yield "`dsh_project_delete`", ms(lambda: client.call("dsh_project_delete", project_id=project))
    yield "`dsh_chat` and `dsh_wait`", ms(lambda: client.chat("@write a x", cwd=world.workspace(), allow=["a"]), 9)
    asking = client.chat('@tool ask_user_question {"questions": [{"id": "q", "question": "Which?"}]}')
    answer = {"task_id": asking["task_id"], "request_id": asking["request"]["id"], "text": "This."}
    yield "`dsh_answer`", ms(lambda: client.call("dsh_answer", **answer))


def succeed(world: World, arguments: Sequence[object]) -> None:
    done = world.cli(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr


def every_command(world: World, client: Client) -> Measure:
    (task,) = finish(client, world.repository(), [{"prompt": "@write a x"}])
    commands: list[list[object]] = [
        ["status"],
        ["call", "dsh_info"],
        ["run", "@reply ok", "--workspace", world.workspace()],
    ]
    commands += [["recover", task["task_id"], world.folder / "recovered"], ["init-token"], ["check-mode"], ["setup"]]
    commands += [["doctor"], ["stop"], ["uninstall"]]
    for arguments in commands:
        yield f"command `{arguments[0]}`", ms(functools.partial(succeed, world, arguments))


def long_plans(world: World, scale: int) -> Measure:
    client, count = world.client(), 10 * scale
    client.chat("@bash true")
    for shape in ("parallel", "chained"):
        tasks: list[Json] = [
            {"name": f"t{n}", "prompt": f"@write f{n} x", "checks": [f"test -f f{n}"]} for n in range(count)
        ]
        for number in range(1, count if shape == "chained" else 0):
            tasks[number]["after"] = [f"t{number - 1}"]
        work = functools.partial(finish, client, world.repository(), tasks, merge="auto")
        yield f"Plan of 10 / 100 {shape} tasks, checked and merged", ms(work)
    yield (
        "Undo of the chained plan",
        ms(functools.partial(client.merge, client.call("dsh_wait")["tasks"][0], undo=True)),
    )


def open_work(world: World, scale: int) -> Measure:
    world.configure(roles={"a": {}, "b": {"model": "glm-5.3"}})
    client, repository, about = world.client(), world.repository(), "10 / 100 unmerged tasks"
    tasks: list[Json] = [
        {"name": f"t{n}", "prompt": f"@write f{n} x\n@reply ok\n@write f{n} y"} for n in range(10 * scale)
    ]
    ids = [task["task_id"] for task in finish(client, repository, tasks)]
    yield f"{about}: `dsh_tasks`", ms(lambda: client.call("dsh_tasks", workspace=repository), 5)
    for part in ("diff", "log"):
        read = functools.partial(client.call, "dsh_result", task_ids=ids, part=part)
        yield f"{about}: one {part} of them all", ms(read, 5)
    for name in ("log", "diff", "merge", "undo", "discard"):
        yield f"{about}: command `{name}`", ms(functools.partial(succeed, world, [name, *ids]))
    verdicts = [{"approve": False, "findings": [{"task": "t0", "text": "No."}]}, {"approve": True}]
    review = {"review": True, "prompt": "\n".join(f"@tool verdict {json.dumps(verdict)}" for verdict in verdicts)}
    plans = {
        "with a review that has one mended": [*tasks, {**review, "after": [task["name"] for task in tasks]}],
        "each a race of two": [{**task, "race": ["a", "b"]} for task in tasks],
    }
    for shape, plan in plans.items():
        work = functools.partial(finish, client, world.repository(), plan, merge="auto")
        yield f"Plan of 10 / 100 tasks, {shape}, merged", ms(work)


def long_reply(world: World, scale: int) -> Measure:
    client, about = world.client(), "Reply of 1 / 10 MB"
    client.chat("@reply ok")
    started = time.perf_counter()
    task = client.chat(f"@reply {{0123456789*{100_000 * scale}}}")
    yield f"{about}: submit to result", f"{(time.perf_counter() - started) * 1000:,.1f} ms"
    yield f"{about}: one page", ms(lambda: client.call("dsh_result", task_id=task["task_id"], offset=900_000), 20)


def long_rollout(world: World, scale: int) -> Measure:
    item = {"type": "AgentMessage", "content": [{"type": "Text", "text": "said " * 100}]}
    records = [
        {"type": "event_msg", "payload": {"type": "item_completed", "item": item}},
        {"payload": {"output": "x" * 9300}},
    ]
    (source := world.folder / "rollout.jsonl").write_text(
        "".join(json.dumps(record) + "\n" for record in records) * 2000 * scale
    )
    output = world.folder / "context.json"
    yield (
        "Rollout of 20 / 200 MB: `export-context`",
        ms(lambda: world.cli("export-context", "--source", source, "--output", output)),
    )
    assert output.exists()


def large_folders(world: World, scale: int) -> Measure:
    client, files = world.client(), {f"build/{n // 100}/{n}": "x" for n in range(10_000 * scale)}
    repository, plain = world.repository({".gitignore": "build/\n"}), world.workspace(files)
    write_files(repository, files)
    client.chat("@bash true")
    task = {"prompt": "@bash echo >> a", "checks": ["true"]}
    yield (
        "10,000 / 100,000 ignored files: a merged task",
        ms(lambda: finish(client, repository, [task], merge="auto"), 3),
    )
    yield (
        "10,000 / 100,000 files outside git: a task in place",
        ms(lambda: client.chat("@bash echo >> a", cwd=plain), 3),
    )


def many_tasks(world: World, scale: int) -> Measure:
    client, about = world.client(), "50 / 500 tasks through one host"
    tasks, folder = [{"prompt": "@reply ok", "read_only": True}] * 50, world.workspace()
    yield f"{about}: time", ms(lambda: [finish(client, folder, tasks) for _ in range(scale)])
    time.sleep(40)  # Node gives memory back to the system once it has been idle for a while.
    yield f"{about}: DSH's RSS 40 s later", f"{memory(world.hosts(), 'Rss'):,.0f} MiB"
    yield f"{about}: the runner's RSS", f"{memory(world.runners(), 'Rss'):,.0f} MiB"
    groups = {"server and runner": [client.process.pid, *world.runners()], "DSH": world.hosts()}
    before = {name: cpu_ms(pids) for name, pids in groups.items()}
    time.sleep(10)
    for name, pids in groups.items():
        yield f"{about}: CPU of {name} in 10 idle s", f"{cpu_ms(pids) - before[name]} ms"


def at_both_scales(measure: Callable[[World, int], Measure]) -> Iterator[Row]:
    results = []
    for scale in (1, 10):
        with contextlib.closing(World()) as world:
            results.append(dict(measure(world, scale)))
    return ((name, value, results[1][name]) for name, value in results[0].items())


def show(rows: Iterator[Row] | Sequence[Row]) -> None:
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wide", action="store_true")
    parser.add_argument("names", nargs="*", metavar="NAME")
    options = parser.parse_args()
    if options.wide:
        show([("Work", "Usual", "Ten times"), ("---",) * 3])
        for measure in (stored_tasks, long_plans, open_work, long_reply, long_rollout, large_folders, many_tasks):
            if measure.__name__ in (options.names or [measure.__name__]):
                show(at_both_scales(measure))
        return
    show([("Figure", "dsh-mcp", "Baseline", "Ratio"), ("---",) * 4])
    for section in (
        start_up,
        trivial_task,
        parallel,
        reading,
        listing,
        big_merge,
        real_projects,
        disk,
        layers,
        shared_start,
        first_request,
    ):
        if section.__name__ in (options.names or [section.__name__]):
            with contextlib.closing(World()) as world:
                show(section(world))


if __name__ == "__main__":
    main()
