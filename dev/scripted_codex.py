"""Drive the real Codex with a scripted model, in a throwaway home and on loopback."""

import json
import re
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rig import Client, Json, find_peer, until

import dsh_mcp

CODEX = find_peer("codex", "CODEX_BIN")
# The model's name decides how Codex offers MCP tools: as plain functions, or inside JavaScript cells.
MODELS = {"direct": "scripted", "code": "gpt-6.1-sol"}
# One response of the model: its output items, or a function from the tool outputs so far to those items.
Step = list[Json] | Callable[[list[str]], list[Json]]


def say(text: str, phase: str = "final_answer") -> Json:
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "id": dsh_mcp.new_id("msg"), "phase": phase, "content": content}


def think(text: str) -> Json:
    return {"type": "reasoning", "id": dsh_mcp.new_id("rs"), "summary": [{"type": "summary_text", "text": text}]}


def function(name: str, arguments: Json) -> Json:
    text = json.dumps(arguments, default=str)
    return {"type": "function_call", "call_id": dsh_mcp.new_id("call"), "name": name, "arguments": text}


def call(tool: str, arguments: Json, mode: str = "direct") -> Json:
    if mode == "direct":
        return {**function(tool, arguments), "namespace": "mcp__dsh"}
    source = f"text((await tools.mcp__dsh__{tool}({json.dumps(arguments, default=str)})).content[0].text)"
    return {"type": "custom_tool_call", "call_id": dsh_mcp.new_id("call"), "name": "exec", "input": source}


def outputs(request: Json) -> list[str]:
    """The text of every tool output in one request to the model, oldest first."""
    found = [item["output"] for item in request["input"] if item.get("type", "").endswith("call_output")]
    return [each if isinstance(each, str) else "\n".join(part["text"] for part in each) for each in found]


def result_in(output: str) -> Json:
    """The bridge's JSON, after Codex's header."""
    return dict(json.loads(output[output.index("{") :]))


class Codex:
    """A Codex whose home is `.codex` in the given environment's home folder."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env, self.home = dict(env), Path(env["HOME"], ".codex")
        self.steps: list[Step] = []
        self.requests: list[Json] = []
        self.tokens_used = 110
        codex = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                events = codex.respond(json.loads(self.rfile.read(int(self.headers["content-length"]))))
                body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
                self.wfile.write(f"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n{body}".encode())

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()
        self.home.mkdir(exist_ok=True)
        (self.home / "config.toml").write_text(
            'model_provider = "scripted"\ncheck_for_update_on_startup = false\nanalytics.enabled = false\n'
            "features.plugins = false\n\n"
            '[model_providers.scripted]\nname = "scripted"\nwire_api = "responses"\n'
            f'base_url = "http://127.0.0.1:{self.server.server_port}/v1"\n'
        )

    def respond(self, request: Json) -> list[Json]:
        self.requests.append(request)
        seen = outputs(request)
        if cell := seen and re.match(r"Script running with cell ID (\S+)", seen[-1]):
            items = [function("wait", {"cell_id": cell[1]})]
        else:
            step = self.steps.pop(0) if self.steps else [say("Done.")]
            items = step(seen) if callable(step) else step
        response = {"id": dsh_mcp.new_id("resp")}
        usage = {"input_tokens": self.tokens_used - 10, "output_tokens": 10, "total_tokens": self.tokens_used}
        return [
            {"type": "response.created", "response": response},
            *({"type": "response.output_item.done", "item": item} for item in items),
            {"type": "response.completed", "response": {**response, "usage": usage}},
        ]

    def command(self, *arguments: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        options: Json = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8", "timeout": 300}
        return subprocess.run([str(CODEX), *arguments], cwd=cwd or self.home.parent, env=self.env, **options)

    def exec(self, cwd: Path, steps: Sequence[Step], *arguments: str, mode: str = "direct") -> list[str]:
        """Run one turn, and return the tool outputs that the model saw."""
        self.steps, self.requests = list(steps), []
        arguments = arguments or ("-s", "workspace-write", "Go.")
        done = self.command("exec", "--json", "--skip-git-repo-check", "-m", MODELS[mode], *arguments, cwd=cwd)
        assert done.returncode == 0, done.stdout + done.stderr
        self.thread = json.loads(done.stdout.splitlines()[0])["thread_id"]
        return outputs(self.requests[-1])

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()


class Session:
    """One interactive thread, which stays open between turns, under `codex app-server`."""

    def __init__(self, codex: Codex, cwd: Path) -> None:
        self.codex = codex
        self.client = Client([str(CODEX), "app-server"], codex.env, cwd)
        self.request("initialize", clientInfo={"name": "test", "version": "1"}, capabilities={"experimentalApi": True})
        self.client.write({"method": "initialized"})
        started = self.request("thread/start", cwd=str(cwd), model=MODELS["direct"], sandbox="workspace-write")
        self.thread = started["thread"]["id"]

    def request(self, method: str, **params: object) -> Json:
        return dict(self.client.request(method, **params)["result"])

    def turn(self, steps: Sequence[Step], words: str = "Go.") -> list[str]:
        """Run a turn, and return the tool outputs that the model saw."""
        self.codex.steps = list(steps)
        self.client.unasked.clear()
        started = self.request("turn/start", threadId=self.thread, input=[{"type": "text", "text": words}])
        self.last_turn = started["turn"]["id"]
        until(lambda: any(message.get("method") == "turn/completed" for message in self.client.unasked))
        return outputs(self.codex.requests[-1])

    def notices(self) -> list[str]:
        """What the model has been told in the user's name since then."""
        messages = [item for item in self.codex.requests[-1]["input"] if item.get("role") == "user"]
        texts = [message["content"][0]["text"] for message in messages]
        return texts[texts.index("Go.") + 1 :]

    def close(self) -> None:
        assert self.client.process.stdin
        self.client.process.stdin.close()
        self.client.reader.join(30)
        self.client.kill()
