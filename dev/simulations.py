"""Windows's differences, for the tests on Linux. `World.simulate` runs these inside each process of the product.

Each turns on the product's switch for one difference, and makes Python's own calls behave as they would there.
"""

import errno
import os
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_PATH = 260
PREFIX = "/proc/self/root"  # Like \\?\, it leads to the same file by a longer name.


def before(names: str, check: Callable[[str, str], None]) -> None:
    """Have these functions of `os` first pass their name and path to `check`."""

    def wrap(name: str, original: Callable[..., object]) -> Callable[..., object]:
        def wrapped(path: Any = ".", *arguments: Any, **options: Any) -> object:
            if isinstance(path, (str, Path)):
                check(name, str(path))
            return original(path, *arguments, **options)

        return wrapped

    for name in names.split():
        setattr(os, name, wrap(name, getattr(os, name)))


def locked_files(product: Any) -> None:
    """A scanner holds each file at the first try to move or delete it. Those that ~/locked lists are held for good."""
    product.OPEN_FILES_ARE_LOCKED, product.LOCKED_FILE_WAIT_S = True, 0.3
    refused: dict[str, float] = {}
    listing = Path.home() / "locked"

    def check(name: str, path: str) -> None:
        is_new = name != "open" and os.path.isfile(path) and refused.get(path, 0) < time.monotonic() - 0.2
        if is_new or (listing.exists() and path in listing.read_text().splitlines()):
            refused[path] = time.monotonic()
            raise PermissionError(errno.EACCES, "it is being used by another process", path)

    before("open rename replace unlink", check)


def short_paths(product: Any) -> None:
    """A long path is not found, unless it has the prefix."""
    product.LONG_PATH_PREFIX = PREFIX
    realpath = os.path.realpath

    def check(name: str, path: str) -> None:
        if len(path) >= MAX_PATH and not path.startswith(PREFIX):
            raise FileNotFoundError(errno.ENOENT, "The system cannot find the path specified", path)

    before("stat lstat open listdir scandir mkdir rmdir rename replace unlink utime chmod", check)
    vars(os.path)["realpath"] = lambda path, **options: realpath(str(path).removeprefix(PREFIX), **options)


def junctions(product: Any) -> None:
    """A link needs a folder that exists, by its absolute path."""

    def create(target: str, link: str) -> None:
        if not (os.path.isabs(target) and os.path.isdir(target)):
            raise FileNotFoundError(errno.ENOENT, "no such folder", target)
        os.symlink(target, link)

    product.LINKS_ARE_JUNCTIONS = True
    sys.modules["_winapi"] = types.ModuleType("_winapi")
    vars(sys.modules["_winapi"])["CreateJunction"] = create


def no_junctions(product: Any) -> None:
    """As on exFAT or a share."""

    def refuse(target: str, link: str) -> None:
        os.mkdir(link)
        raise OSError(errno.EINVAL, "Incorrect function", link)

    junctions(product)
    vars(sys.modules["_winapi"])["CreateJunction"] = refuse


def case_is_ignored(product: Any) -> None:
    """Hard links that differ only in case stand for one file, which is listed by the name with most capitals."""
    listdir = os.listdir
    product.NAMES_IGNORE_CASE, product.ignores_case = True, lambda folder: True
    vars(os)["listdir"] = lambda path=".": list({name.lower(): name for name in sorted(listdir(path))[::-1]}.values())


def code_page_936(product: Any) -> None:
    product.code_page = lambda: "gbk"


def sandbox_changes_permissions(product: Any) -> None:
    """A command that may write leaves its mark in the folder, as the real one does in the folder's permissions."""
    run_confined = product.run_confined

    def marking(host: object, command: str, box: Any, *more: object) -> object:
        if not box.read_only:
            (Path.home() / "granted").write_text(str(box.root))
        return run_confined(host, command, box, *more)

    product.SANDBOX_CHANGES_PERMISSIONS, product.run_confined = True, marking


def children_die_with_codex(product: Any) -> None:
    product.CHILDREN_DIE_WITH_CODEX = True
