"""Seeded histories, each merged by the bridge and by real `git merge`. The two must agree.

    python dev/differential.py [--first N] [--seeds 500]

A seed makes a repository, a plan and some edits of the user's. Each edit is a shell script, which a worker runs on the
real DSH and which also makes a commit in a copy of the repository. It fails if a merge has other bytes or modes than
git's, goes through where git conflicts, or in more than 1 seed of 100 conflicts where git does not. Both sides use the
git on PATH. Linux only.
"""

import contextlib
import itertools
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from shlex import quote

from rig import Json, World, git, run_seeds, tree_of, write_files

FAULTS = {"differs": 0, "missed conflict": 0, "needless conflict": 0.01}
# git orders several merge bases by date, and with `merge=union` the order shows. So no two commits share a date.
DATES = map("{} +0000".format, itertools.count(int(time.time()) + 3600))
LINES = 14
TEXTS = ("src/a.txt", "src/b.txt", "src/util/c.txt", "docs/说明 d.txt", "e.txt", "NOTES", "deps.lock")
NEW_NAMES = ("new.txt", "other.txt", "新.txt")
NEW_FOLDERS = ("lib", "pkg", "manual")
ATTRIBUTES = "NOTES merge=union\n*.lock -merge\n"
# Each is what .gitattributes gains after the first commit, and core.autocrlf.
LINE_ENDING_RULES = (
    *[("", "false")] * 3,
    ("*.txt eol=crlf\n", "false"),
    ("* text=auto\n", "false"),
    ("", "true"),
    ("", "input"),
)
# Each task with its predecessors.
PLANS: tuple[dict[str, str], ...] = (
    {"a": ""},
    {"a": ""},
    {"a": "", "b": ""},
    {"a": "", "b": "a"},
    {"a": "", "b": "a", "c": "a"},
    {"a": "", "b": "", "c": "ab"},
    {"a": "", "b": "a", "c": "a", "d": "bc"},
    {"a": "", "b": "", "c": "ab", "d": "ab"},
)


class Editor:
    """Makes random edits in a working tree, and keeps them as a script that repeats them in another."""

    def __init__(self, rng: random.Random, folder: Path, author: str, original: Path) -> None:
        self.rng, self.folder, self.author, self.original = rng, folder, author, original
        self.script = ["set -e"]

    def edit(self, count: int) -> str:
        kinds = [self.change_line] * 5 + [self.rename] * 2 + [self.add] * 2
        kinds += [self.append, self.rename_folder, self.delete, self.change_mode, self.change_link, self.change_binary]
        kinds += [self.file_to_folder, self.folder_to_file, self.change_line_ends, self.revert_trial]
        for kind in self.rng.choices(kinds, k=count):
            with contextlib.suppress(IndexError):  # There is no path that this kind of edit could apply to.
                command = kind() + "; find . -type d -empty ! -path './.git/*' -delete"
                subprocess.run(["sh", "-ec", command], cwd=self.folder, check=True)
                self.script.append(command)
        return "\n".join(self.script)

    def files(self) -> list[str]:
        return sorted(path for path, (kind, _) in tree_of(self.folder).items() if kind != "link" and path[0] != ".")

    def text(self) -> str:
        return quote(self.rng.choice([path for path in self.files() if not path.endswith(".bin")]))

    def folders(self) -> list[str]:
        return sorted({str(parent) for path in self.files() for parent in Path(path).parents} - {"."})

    def unused(self, paths: list[str]) -> str:
        return quote(self.rng.choice([path for path in paths if not (self.folder / path).exists()]))

    def new_file(self) -> str:
        return self.unused([f"{folder}/{name}" for folder in (".", *self.folders()) for name in NEW_NAMES])

    def change_line(self) -> str:
        return f"sed -i '{self.rng.randint(1, LINES)}s/^/{self.author} /' {self.text()}"

    def append(self) -> str:
        return f"echo by {self.author} >> {self.text()}"

    def add(self) -> str:
        return f"seq -f '%g of {self.author} {self.rng.random()}' {LINES} > {self.new_file()}"

    def delete(self) -> str:
        return f"rm {quote(self.rng.choice(self.files()))}"

    def rename(self) -> str:
        return f"mv {quote(self.rng.choice(self.files()))} {self.new_file()}"

    def rename_folder(self) -> str:
        return f"mv {quote(self.rng.choice(self.folders()))} {self.unused(list(NEW_FOLDERS))}"

    def change_mode(self) -> str:
        return f"chmod +x {quote(self.rng.choice(self.files()))}"

    def change_link(self) -> str:
        return f"ln -sfn to-{self.author} {self.rng.choice(['link', 'link2'])}"

    def change_binary(self) -> str:
        return f"echo {self.author} >> {quote(self.rng.choice([path for path in self.files() if '.bin' in path]))}"

    def file_to_folder(self) -> str:
        path = self.text()
        return f"rm {path}; mkdir {path}; echo {self.author} > {path}/inner.txt"

    def folder_to_file(self) -> str:
        path = quote(self.rng.choice(self.folders()))
        return f"rm -r {path}; echo {self.author} > {path}"

    def change_line_ends(self) -> str:
        ending = self.rng.choice(["", "\\r"])
        return f"sed -i 's/\\r*$/{ending}/' {self.text()}"

    def revert_trial(self) -> str:
        first, now = tree_of(self.original), tree_of(self.folder)
        path = self.rng.choice([path for path in self.files() if first.get(path, now[path]) != now[path]])
        return f"cat {quote(str(self.original / path))} > {quote(path)}"


def make_repository(world: World, rng: random.Random) -> Path:
    files: dict[str, str | bytes] = {".gitattributes": ATTRIBUTES, "src/logo.bin": b"\0" + rng.randbytes(300)}
    for path in TEXTS:
        ending = "\r\n" if rng.random() < 0.15 else "\n"
        files[path] = "".join(f"line {line} of {path}, {rng.random()}{ending}" for line in range(LINES))
    repository, (rules, autocrlf) = world.repository(files), rng.choice(LINE_ENDING_RULES)
    (repository / "link").symlink_to("e.txt")
    write_files(repository, {".gitattributes": rules + ATTRIBUTES})
    git(repository, "config", "core.autocrlf", autocrlf)
    if "eol" in rules:  # As git's manual says to do with a new rule. Without it, files would count as changed.
        git(repository, "add", "--renormalize", ".")
    commit(repository)
    if rng.random() < 0.5:
        check_out_again(repository)
    return repository


def commit(folder: Path) -> None:
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Edits", "--allow-empty", GIT_COMMITTER_DATE=next(DATES))


def check_out_again(folder: Path) -> None:
    """Give each file the line ends that a fresh clone would have."""
    for path in tree_of(folder):
        (folder / path).unlink()
    git(folder, "checkout", "-q", "HEAD", "--", ".")


def git_merges(folder: Path, branches: str) -> bool:
    try:
        for branch in branches:
            git(folder, "merge", "-q", "--no-edit", branch, GIT_COMMITTER_DATE=next(DATES))
    except subprocess.CalledProcessError as error:
        # A moved folder that meets a file can make git give up with "BUG", which is no merge either.
        assert "CONFLICT" in error.stdout or "BUG" in error.stderr, error.stdout + error.stderr
        return False
    return True


def make_branches(rng: random.Random, plan: dict[str, str], oracle: Path, original: Path) -> tuple[list[Json], bool]:
    """Give each task a branch. Return the tasks, up to one whose predecessors conflict, and whether none does."""
    tasks: list[Json] = []
    for name, after in plan.items():
        folder, script = oracle.with_name(name), oracle.with_name(f"{name}.sh")
        git(oracle, "worktree", "add", "-b", name, str(folder))
        tasks.append({"name": name, "after": list(after), "prompt": f"@bash sh {quote(str(script))}"})
        if not git_merges(folder, after):
            script.touch()
            return tasks, False
        script.write_text(Editor(rng, folder, name, original).edit(rng.randint(1, 2)))
        commit(folder)
    return tasks, True


def edit_as_user(rng: random.Random, repository: Path, oracle: Path, original: Path) -> None:
    script = Editor(rng, oracle, "user", original).edit(rng.randint(0, 3))
    subprocess.run(["sh", "-c", script], cwd=repository, check=True)
    commit(oracle)
    if rng.random() < 0.5:
        commit(repository)
        for folder in (repository, oracle) if rng.random() < 0.5 else ():
            check_out_again(folder)
    assert tree_of(repository) == tree_of(oracle)


def compare(clean: bool, tasks: list[Json], ours: object, wanted: object) -> str:
    conflicts = [task["conflicts"] for task in tasks if "conflicts" in task]
    if conflicts:
        return f"needless conflict: {conflicts}" if clean else "both conflict"
    if not clean:
        return f"missed conflict: {tasks}"
    return "same bytes" if ours == wanted else f"differs: {tasks}"


def play(world: World, seed: int) -> str:
    rng, client, scratch = random.Random(seed), world.client(), world.workspace()
    repository, plan = make_repository(world, rng), rng.choice(PLANS)
    oracle, original = (Path(shutil.copytree(repository, scratch / name, symlinks=True)) for name in ("git", "first"))
    specs, clean = make_branches(rng, plan, oracle, original)
    try:
        tasks = client.delegate(repository, *specs, wait_s=600)
        if not clean or any(task["status"] != "completed" for task in tasks):
            return compare(clean, tasks, "not completed", "completed")
        edit_as_user(rng, repository, oracle, original)
        before, last = tree_of(repository), "".join(name for name in plan if name not in "".join(plan.values()))
        clean = git_merges(oracle, last)
        tasks = client.merge(*(task for task in tasks if task["name"] in last))
    finally:
        client.kill()
    if any(task["status"] != "merged" for task in tasks) and tree_of(repository) != before:
        return f"differs: a merge that failed wrote files: {tasks}"
    return compare(clean, tasks, tree_of(repository), tree_of(oracle))


if __name__ == "__main__":
    sys.exit(run_seeds(__doc__, 500, play, FAULTS))
