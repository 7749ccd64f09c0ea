"""Run the bridge against a real llama.cpp and a real Ollama, each with a real small model.

    python dev/local_servers.py [llama.cpp] [ollama]

llama.cpp serves SmolLM2-135M on one slot. That model calls no tool, so it shows the protocol: token counts against the
server's own, cache reuse, overflow and queueing. Ollama serves SmolLM2-1.7B, which has to fix a one-line bug after one
`setup` and one `run` from an empty home.

The first run downloads both servers with micromamba, both models and DSH's wheel into ~/.cache/dsh-mcp-local-servers
(about 7 GB). Everything after that runs in a network namespace that has only loopback. It needs Linux and bubblewrap.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

from rig import DSH, SCRIPT, Json, World, free_port, until

import dsh_mcp

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsh-mcp-local-servers"
MODEL_FILES = Path(__file__).with_name("local_model")
OFFLINE_FLAG = "--inside-namespace"
LLAMA_CONTEXT_WINDOW = 1536
BUG = "def add(a, b):\n    return a - b\n"
FIX_PROMPT = """\
Call the read tool with file_path "calc.py". \
Then call the edit tool with file_path "calc.py", old_string "a - b" and new_string "a + b"."""
FIX_CHECK = "python3 -c 'import calc; assert calc.add(2, 3) == 5'"


def run(*argv: str | Path) -> None:
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)


def download_model(size: str) -> None:
    """Leave SmolLM2 of this size in CACHE, quantized to 4 bits."""
    quantized = CACHE / f"{size}.gguf"
    if quantized.exists():
        return
    python = CACHE / "venv/bin/python"
    run(sys.executable, "-m", "venv", CACHE / "venv")
    run(python, "-m", "pip", "install", "--quiet", "huggingface_hub<2", "numpy", "gguf")
    original = CACHE / "original.gguf"
    partial = CACHE / "partial.gguf"
    run(python, MODEL_FILES / "to_gguf.py", f"HuggingFaceTB/SmolLM2-{size}-Instruct", original)
    run(CACHE / "llama.cpp/bin/llama-quantize", original, partial, "Q4_0")
    partial.rename(quantized)
    original.unlink()


def download_everything() -> None:
    for package in ("llama.cpp", "ollama"):
        if not (CACHE / package).exists():
            run("micromamba", "create", "-qy", "-p", CACHE / package, "-c", "conda-forge", f"{package}=*=cpu*")
    download_model("135M")
    download_model("1.7B")
    if not any(CACHE.glob(dsh_mcp.DSH_WHEEL_FILES)):
        run(sys.executable, "-m", "pip", "download", "--quiet", "-d", CACHE, dsh_mcp.DSH_WHEEL)


def fetch_text(url: str) -> str:
    """The body at `url`, or nothing while its server is starting."""
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return str(response.read().decode())
    except OSError:
        return ""


@contextlib.contextmanager
def start_server(argv: Sequence[str | Path], env: dict[str, str], ready_url: str) -> Iterator[None]:
    with (CACHE / "server.log").open("wb") as log:
        server = dsh_mcp.spawn(list(map(str, argv)), env, CACHE, stdout=log, stderr=log)
    try:
        until(lambda: fetch_text(ready_url))
        yield
    finally:
        dsh_mcp.kill_tree(server)


@contextlib.contextmanager
def start_llama_cpp(*options: str) -> Iterator[str]:
    """Yield the server's address."""
    port = str(free_port())
    argv = [f"{CACHE}/llama.cpp/bin/llama-server", "--model", f"{CACHE}/135M.gguf", "--alias", "smol", "--port", port]
    argv += ["--ctx-size", str(LLAMA_CONTEXT_WINDOW), "--parallel", "1", "--metrics", "--temp", "0", *options]
    argv += ["--flash-attn", "off"]  # Twice as fast in conda-forge's CPU build.
    with start_server(argv, {"HOME": str(CACHE)}, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def create_empty_world() -> Iterator[World]:
    with contextlib.closing(World(configured=False)) as world:
        shutil.rmtree(world.dsh_home)
        yield world


def expect(condition: object, description: str) -> None:
    print("ok  " if condition else "FAIL", description, flush=True)
    if not condition:
        sys.exit(1)


def read_token_counters(url: str) -> tuple[int, int]:
    """How many prompt tokens llama.cpp has processed, without cached ones, and how many it has generated."""
    metrics = dict(re.findall(r"(?m)^llamacpp:(\w+) (\S+)", fetch_text(f"{url}/metrics")))
    return int(float(metrics["prompt_tokens_total"])), int(float(metrics["tokens_predicted_total"]))


def configure_model(world: World, **model_settings: int) -> None:
    settings = dsh_mcp.read_settings(world.config_path)
    settings["providers"]["local"]["models"]["smol"].update(model_settings)
    world.config_path.write_text(json.dumps(settings))


def check_refusals(world: World) -> None:
    with start_llama_cpp() as url:
        setup = ["setup", "--dsh", DSH, "--provider", "local", "--base-url", url, "--model"]
        error = world.cli(*setup, "smol").stderr.strip()
        expect("no tool support" in error, error)
        error = world.cli(*setup, "smoll").stderr.strip()
        expect("unknown model" in error, error)
    error = world.cli(*setup, "smol").stderr.strip()
    expect("cannot reach" in error, error)
    expect(not world.config_path.parent.exists(), "those wrote nothing")


def check_counts_and_queueing(world: World, url: str) -> None:
    configure_model(world, maxOutputTokens=32)
    input_before, output_before = read_token_counters(url)
    specs = [{"prompt": f"Describe the number {number}."} for number in range(4)]
    tasks = world.client().delegate(world.repository(), *specs, wait_s=600)
    input_after, output_after = read_token_counters(url)
    counted = (input_after - input_before, output_after - output_before)
    reported = tuple(sum(task["tokens"].get(kind, 0) for task in tasks) for kind in ("input", "output"))
    expect(
        reported == counted, f"four tasks report {reported} input and output tokens, and the server counts {counted}"
    )
    logs = "".join(world.client().read_all(task, "log") for task in tasks)
    expect(logs.count("says: ") == 4 and "retry" not in logs, "all four queued on one slot, and none was retried")
    tokens = [task["tokens"] for task in tasks]
    shares = sorted(each.get("cached", 0) / (each.get("cached", 0) + each["input"]) for each in tokens)
    expect(shares[1] >= 0.95, f"at least {shares[1]:.0%} of each later sibling's request came from the cache")


def check_overflow(world: World, context_window: int) -> None:
    """Send follow-ups until a request with the whole history would exceed the server's context."""
    reply_tokens = 250
    configure_model(world, contextWindow=context_window, maxOutputTokens=reply_tokens)
    client = world.client()

    def run_chat(prompt: str, **arguments: object) -> Json:
        return client.wait(client.call("dsh_chat", prompt=prompt, **arguments), wait_s=600)[0]

    tasks = [run_chat("Tell a story.")]
    while dsh_mcp.count_tokens(tasks[0]["tokens"]) + (len(tasks) - 2) * reply_tokens < LLAMA_CONTEXT_WINDOW:
        tasks.append(run_chat("Go on.", session_id=tasks[0]["session_id"]))
    output_counts = [task["tokens"].get("output", 0) for task in tasks]
    largest = max(dsh_mcp.count_tokens(task["tokens"]) for task in tasks)
    expect(
        min(output_counts) > reply_tokens / 4 and largest <= LLAMA_CONTEXT_WINDOW,
        f"with contextWindow {context_window} on a server with {LLAMA_CONTEXT_WINDOW}, replies had {output_counts} "
        f"tokens, and the largest exchange {largest}",
    )


def check_llama_cpp() -> None:
    with create_empty_world() as world:
        check_refusals(world)
        # With --ignore-eos each reply is as long as its limit.
        options = ["--chat-template-file", str(MODEL_FILES / "tools.jinja"), "--ignore-eos"]
        with start_llama_cpp(*options) as url:
            result = world.cli("setup", "--dsh", DSH, "--provider", "local", "--base-url", url, "--model", "smol")
            expect("1,536 tokens of context, 1 slot" in result.stdout, f"setup reads the limits {result.stderr}")
            check_counts_and_queueing(world, url)
            check_overflow(world, LLAMA_CONTEXT_WINDOW)
            check_overflow(world, 2 * LLAMA_CONTEXT_WINDOW)
            expect(re.search("FAIL +model", world.cli("doctor").stdout), "doctor fails on that overstated window")
            configure_model(world, contextWindow=LLAMA_CONTEXT_WINDOW)
            (task,) = world.client().delegate(world.repository(), {"prompt": "Do this. " * 1000})
            expect("too small" in task["error"], task["error"])


def fix_bug(world: World, url: str) -> None:
    """As on an air-gapped machine, to which the user has copied the two files and DSH's wheel."""
    directory = world.workspace({path.name: path.read_bytes() for path in (SCRIPT, dsh_mcp.PLUGIN)})
    for wheel in CACHE.glob(dsh_mcp.DSH_WHEEL_FILES):
        (directory / wheel.name).symlink_to(wheel)
    python = dsh_mcp.lasting_argv()[0]  # Not this environment's, beside which a DSH would be found.
    world.program = [python, str(directory / SCRIPT.name)]
    world.env = {"HOME": str(world.home), "PATH": os.defpath, "LANG": "C.UTF-8", "DSH_TELEMETRY_DISABLED": "1"}
    result = world.cli("setup", "--install-dsh", "--provider", "local", "--base-url", url, "--model", "smol")
    expect(not result.returncode, f"setup\n{result.stdout}{result.stderr}")
    repository = world.repository({"calc.py": BUG})
    started = time.monotonic()
    result = world.cli("run", FIX_PROMPT, "--allow", "calc.py", "--check", FIX_CHECK, "--json", cwd=repository)
    task: Json = json.loads(result.stdout)["tasks"][0]
    log = world.cli("log", task["task_id"]).stdout
    expect(task["status"] == "merged", f"run: {task['status']} in {time.monotonic() - started:.0f} s\n{log}")
    expect((repository / "calc.py").read_text() == BUG.replace("-", "+"), "the fix is in the project")


def check_ollama() -> None:
    with create_empty_world() as world:
        address = f"127.0.0.1:{free_port()}"
        ollama = CACHE / "ollama/bin/ollama"
        env = {"HOME": str(CACHE), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        template = (MODEL_FILES / "tools.gotmpl").read_text()
        modelfile = f'FROM {CACHE}/1.7B.gguf\nTEMPLATE """{template}"""\nPARAMETER temperature 0\n'
        (CACHE / "Modelfile").write_text(modelfile)
        with start_server([ollama, "serve"], env, f"http://{address}"):
            subprocess.run([ollama, "create", "smol"], env=env, cwd=CACHE, check=True, capture_output=True)
            fix_bug(world, f"http://{address}")


def main() -> None:
    checks = {"llama.cpp": check_llama_cpp, "ollama": check_ollama}
    names = [name for name in sys.argv[1:] if name != OFFLINE_FLAG]
    if not set(names) <= set(checks):
        sys.exit(__doc__)
    if OFFLINE_FLAG not in sys.argv:
        download_everything()
        os.execvp("bwrap", ["bwrap", "--dev-bind", "/", "/", "--unshare-net", sys.executable, *sys.argv, OFFLINE_FLAG])
    for name in names or checks:
        checks[name]()


if __name__ == "__main__":
    main()
