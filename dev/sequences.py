"""Seeded sequences of delegating, following up, discarding, merging, undoing and recovering, among the user's own
edits and git moves. No edit may ever disappear.

    python dev/sequences.py [--first N] [--seeds 200]

Each edit leaves a mark of its own in the files. The model is no more than where each mark must be: a merge brings the
marks of the verified tasks and no others, an undo takes away just those, nothing else changes the user's files, and
`recover` has each task's mark at any time. At the end all verified work is merged, through any conflicts. Linux only.
"""

import contextlib
import os
import random
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from rig import Json, ToolError, World, git, run_seeds, tree_of

FAULTS = {"fault": 0.0}
STEPS = 18
SLOTS = 4
FILES: dict[str, str | bytes] = {
    "shared.txt": "".join(f"slot {slot}\n1\n2\n3\n" for slot in range(SLOTS)),
    "image.bin": b"\0\n",
}
# What a worker does first: keep both sides of each conflict.
KEEP_BOTH = (
    "for side in *.dsh-conflict; do "
    'if test -e "$side"; then cat "$side" >> "${side%.dsh-conflict}"; rm "$side"; fi; done; '
    "sed -i '/^[<=>]\\{7\\}/d' *.txt"
)


class Fault(Exception):
    """The bridge and the model disagree."""


@dataclass
class Chat:
    """The model of one worker's chat. Its lists hold marks."""

    last: Json = field(default_factory=dict)  # The newest task whose work is verified.
    session: str = ""
    after: Chat | None = None
    after_mark: str = ""  # Once that has landed, later work of the other chat needs a merge of its own.
    verified: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    newest: Json = field(default_factory=dict)  # The newest task that ran.

    def lineage(self) -> list[Chat]:
        """The chats whose work a merge of this one lands."""
        earlier = self.after.lineage() if self.after and self.after_mark in self.after.verified else []
        return [*earlier, self] if self.verified else []


@dataclass
class Landed:
    """The model of one merge."""

    task: Json
    chats: list[tuple[Chat, list[str], Json]]  # Each with its verified marks and its last task, as they were.
    marks: set[str]  # Those, and any of the user's that a worker kept in settling a conflict.


def marks_in(folder: Path) -> set[str]:
    return {mark.decode() for _, content in tree_of(folder).values() for mark in re.findall(rb"mark-\d+", content)}


class Sequence:
    def __init__(self, world: World, seed: int) -> None:
        self.world, self.rng, self.client = world, random.Random(seed), world.client()
        self.repository = world.repository(FILES)
        git(self.repository, "checkout", "-qb", "feature")
        (self.repository / "feature.txt").write_text("only on this branch\n")
        self.commit()
        self.chats: list[Chat] = []
        self.tasks: dict[str, str] = {}  # The id of each task that ran, and its mark.
        self.merges: list[Landed] = []
        self.new_files: dict[str, str] = {}  # By mark, for the edits that are a new file.
        self.by_hand: set[str] = set()  # The marks made in worktrees between tasks.
        self.marks = 0
        self.story: list[str] = []

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise Fault(f"{otherwise}, after: {' | '.join(self.story)}")

    def new_edit(self) -> tuple[str, str]:
        """A fresh mark, and a shell command that leaves it."""
        self.marks += 1
        mark, slot = f"mark-{self.marks}", self.rng.randrange(SLOTS)
        commands = (
            f"echo {mark} > new{self.marks}.txt",
            f"sed -i '0,/^slot {slot}/s//& {mark}/' shared.txt",
            f"echo {mark} >> image.bin",
            f"echo {mark} >> feature.txt",
        )
        command = self.rng.choices(commands, [3, 4, 1, 2])[0]
        self.story[-1] += f" ({command})"
        if command == commands[0]:
            self.new_files[mark] = command.split()[-1]
        return mark, command

    # ---- The commander's moves ---------------------------------------------------------------------------------------

    def delegate(self) -> None:
        after = self.rng.choice([None, None, *(chat for chat in self.chats if chat.verified)])
        mark, command = self.new_edit()
        spec = {
            "prompt": f"@bash {command}",
            "checks": ["! test -e broken"],
            "after": after and [after.last["task_id"]],
        }
        (task,) = self.client.delegate(self.repository, spec, repairs=0, wait_s=600)
        if "conflicts" not in task:  # Otherwise its predecessor no longer fits the user's files, and it never ran.
            self.chats.append(
                Chat(session=task["session_id"], after=after, after_mark=after.verified[-1] if after else "")
            )
            self.note(self.chats[-1], task, mark)

    def follow_up(self, chat: Chat | None = None) -> None:
        passing = bool(chat) or self.rng.random() < 0.7
        chat = chat or self.rng.choice(self.chats)
        mark, command = self.new_edit()
        ending = "rm -f broken" if passing else "touch broken"
        task = self.client.chat(f"@bash {KEEP_BOTH}; {command}; {ending}", session_id=chat.session)
        if task["status"] == "error" and chat.after:
            self.require(task.get("conflicts"), f"a follow-up broke: {task}")
        else:
            self.require(task["status"] == ("completed" if passing else "failed"), f"a follow-up went wrong: {task}")
            self.note(chat, task, mark)

    def note(self, chat: Chat, task: Json, mark: str) -> None:
        self.story[-1] += f" in chat {self.chats.index(chat)}: {task['status']}"
        self.tasks[task["task_id"]] = mark
        chat.unverified.append(mark)
        chat.newest = task
        if task["status"] == "completed":
            chat.last, chat.verified, chat.unverified = task, chat.verified + chat.unverified, []

    def merge(self, chat: Chat | None = None) -> None:
        chat = chat or self.rng.choice([chat for chat in self.chats if chat.verified])
        before, files, landing = marks_in(self.repository), tree_of(self.repository), chat.lineage()
        tasks = self.client.merge(chat.last)
        self.story[-1] += f" of chat {self.chats.index(chat)}: {tasks[0]['status']}"
        if tasks[0]["status"] != "merged":
            self.require(any("conflicts" in task for task in tasks), f"a merge failed with no conflict: {tasks}")
            self.require(tree_of(self.repository) == files, "a merge that failed wrote files")
            return
        wanted, now = before.union(*(each.verified for each in landing)), marks_in(self.repository)
        self.require(wanted <= now, f"a merge lost {sorted(wanted - now)}")
        unverified = {mark for each in self.chats for mark in each.unverified}
        self.require(not now & unverified, f"a merge landed the unverified {sorted(now & unverified)}")
        chats = [(each, each.verified, each.last) for each in landing]
        self.merges.append(Landed(chat.last, chats, (now - before).union(*(each.verified for each in landing))))
        for each in landing:
            each.verified = []

    def merge_again(self) -> None:
        merge, before = self.rng.choice(self.merges), marks_in(self.repository)
        self.client.merge(merge.task)
        now, own = marks_in(self.repository), merge.marks
        self.require(before <= now, f"merging again lost {sorted(before - now)}")
        self.require(now - before <= own, f"merging again brought {sorted(now - before - own)}")

    def undo(self) -> None:
        merge = self.rng.choice(self.merges)
        before, files = marks_in(self.repository), tree_of(self.repository)
        tasks = self.client.merge(merge.task, undo=True)
        self.story[-1] += f" of {self.tasks[merge.task['task_id']]}: {tasks[0]['status']}"
        if tasks[0]["status"] != "completed":
            has_cause = any("conflicts" in task or "hold nothing" in task.get("error", "") for task in tasks)
            self.require(has_cause, f"an undo failed for no good cause: {tasks}")
            self.require(tree_of(self.repository) == files, "an undo that failed wrote files")
            return
        kept, now = before - merge.marks, marks_in(self.repository)
        self.require(kept <= now, f"an undo lost {sorted(kept - now)}")
        self.require(now <= before, f"an undo brought {sorted(now - before)}")
        self.merges.remove(merge)
        for chat, marks, last in merge.chats:
            chat.verified, chat.last = marks + chat.verified, chat.last if chat.verified else last

    def discard(self) -> None:
        needed = [chat.after for chat in self.chats]
        chat = self.rng.choice([chat for chat in self.chats if chat.verified and all(chat is not x for x in needed)])
        self.story[-1] += f" of chat {self.chats.index(chat)}"
        (task,) = self.client.merge(chat.last, discard=True)
        self.require(task["status"] == "discarded", f"a discard failed: {task}")
        chat.verified, chat.unverified = [], []

    def recover(self, task_id: str = "") -> None:
        task_id, folder = task_id or self.rng.choice(list(self.tasks)), self.world.workspace() / "recovered"
        done = self.world.cli("recover", task_id, folder)
        self.require(done.returncode == 0, f"recover failed: {done.stderr}")
        mark, found = self.tasks[task_id], marks_in(folder)
        self.require(mark in found, f"recover lost {mark}")
        self.require(
            all(int(each[5:]) <= int(mark[5:]) for each in found - self.by_hand),
            f"recover of {mark} gave a later task's files",
        )

    # ---- The user's moves --------------------------------------------------------------------------------------------

    def edit(self) -> None:
        subprocess.run(["sh", "-c", self.new_edit()[1]], cwd=self.repository, check=True)

    def edit_a_worktree(self) -> None:
        chat = self.rng.choice([chat for chat in self.chats if os.path.isdir(chat.newest.get("worktree", ""))])
        self.marks += 1
        Path(chat.newest["worktree"], f"hand{self.marks}.txt").write_text(f"mark-{self.marks}")
        chat.unverified.append(f"mark-{self.marks}")
        self.by_hand.add(f"mark-{self.marks}")

    def try_out(self) -> None:
        """Copy a new file of some unmerged work into the repository, to see it run."""
        marks = [mark for chat in self.chats for mark in chat.verified if mark in self.new_files]
        mark = self.rng.choice(marks)
        (self.repository / self.new_files[mark]).write_text(f"{mark}\n")

    def clean(self) -> None:
        git(self.repository, "clean", "-fq")

    def commit(self) -> None:
        git(self.repository, "add", "-A")
        git(self.repository, "commit", "-qm", "Work", "--allow-empty")

    def switch_branch(self) -> None:
        self.commit()
        git(self.repository, "checkout", "-q", "-")

    def stash(self) -> None:
        git(self.repository, "stash", "-q", "-u")

    def reset(self) -> None:
        git(self.repository, "reset", "-q", "--hard")

    def collect_garbage(self) -> None:
        git(self.repository, "gc", "-q", "--prune=now")

    # ---- The run -----------------------------------------------------------------------------------------------------

    def play(self) -> None:
        writing = [self.merge] * 3 + [self.undo] * 2 + [self.edit] * 2 + [self.switch_branch] * 2
        writing += [self.commit, self.stash, self.reset, self.clean, self.try_out, self.merge_again]
        others = [self.delegate] * 3 + [self.follow_up] * 4 + [self.discard, self.recover, self.collect_garbage]
        others.append(self.edit_a_worktree)
        for move in (self.delegate, *self.rng.choices([*writing, *others], k=STEPS)):
            files = tree_of(self.repository)
            self.story.append(move.__name__)
            with contextlib.suppress(IndexError):  # There is nothing that this move could apply to.
                move()
            self.require(move in writing or tree_of(self.repository) == files, "the user's files were changed")
        for chat in self.chats:
            self.finish(chat)
        for task_id in self.tasks:
            self.recover(task_id)

    def finish(self, chat: Chat) -> None:
        """Merge a chat's verified work. One follow-up must be enough to settle any conflict."""
        for move in (self.merge, self.follow_up, self.merge):
            if chat.verified:
                self.story.append(f"last {move.__name__}")
                move(chat)
        self.require(not chat.verified, "a conflict could not be settled")


def play(world: World, seed: int) -> str:
    sequence = Sequence(world, seed)
    try:
        sequence.play()
    except Fault as fault:
        return f"fault: {fault}"
    except ToolError as error:
        return f"fault: {error}, after: {' | '.join(sequence.story)}"
    finally:
        sequence.client.kill()
    return "nothing lost"


if __name__ == "__main__":
    sys.exit(run_seeds(__doc__, 200, play, FAULTS))
