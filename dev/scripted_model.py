"""The model that the tests, the crash run and the benchmark give to DSH: `check-mode`'s, with more to say."""

import collections
import json
import re
import time
from http.server import BaseHTTPRequestHandler
from typing import Any

import dsh_mcp
from dsh_mcp import Json, ModelReply


def openai_stream(model: str, reply: ModelReply, has_usage: bool) -> str:
    function = {"name": reply.tool, "arguments": reply.arguments}
    call = {"index": 0, "id": dsh_mcp.new_id("call"), "type": "function", "function": function}
    delta = {"role": "assistant", **({"tool_calls": [call]} if reply.tool else {"content": reply.text})}
    stop = {"tool_use": "tool_calls", "max_tokens": "length", "end_turn": "stop"}[reply.stop_reason]
    usage = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 40}}
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": stop}], "usage": usage if has_usage else None},
    ]
    events = [json.dumps({"id": "c", "model": model, **chunk}) for chunk in chunks]
    return "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))


class ScriptedModel(dsh_mcp.ScriptedModel):
    """It also speaks OpenAI's protocol, as custom providers do, and has these further directives:

    @reply TEXT       answer, and end the turn. \\n is a newline, and {TEXT*N} repeats TEXT
    @truncate TEXT    the same, as if out of output tokens
    @bash COMMAND     call the bash tool
    @sleep SECONDS    delay the next answer
    @fail STATUS [N [SECONDS]]
                      refuse it with this HTTP status, always or N times, and with that Retry-After
    @malform          drop the end of its tool call's arguments, once
    @unmetered        leave the usage out of its OpenAI stream
    @on MODEL @...    a directive that only this model sees

    `documents` has the JSON that it serves at other paths, such as a server's list of models.
    """

    answers = ("reply", "truncate", "write", "bash", "tool")
    delays = ("hold", "sleep", "fail", "cut", "malform", "unmetered")

    def __init__(self) -> None:
        self.failures = collections.Counter[str]()
        self.documents: dict[str, Json] = {}
        super().__init__()
        handler_class: Any = self.server.RequestHandlerClass
        handler_class.do_GET = lambda handler: self.serve_document(handler)

    def serve_document(self, handler: BaseHTTPRequestHandler) -> None:
        document = self.documents.get(handler.path.partition("?")[0])
        status = 404 if document is None else 200
        handler.wfile.write(f"HTTP/1.0 {status} -\r\n\r\n{json.dumps(document)}".encode())

    def next_step(self, body: Json) -> list[tuple[str, str]]:
        text = json.dumps(body)
        return super().next_step(json.loads(text.replace(f"@on {body['model']} @", "@")) if "@on " in text else body)

    def play(self, verb: str, rest: str) -> ModelReply:
        if verb == "sleep":
            time.sleep(float(rest))
        if verb == "bash":
            return dsh_mcp.tool_call("bash", description="scripted command", command=rest)
        if verb in ("reply", "truncate"):
            text = re.sub(r"\{(.+?)\*(\d+)\}", lambda match: match[1] * int(match[2]), rest).replace("\\n", "\n")
            return ModelReply(text, stop_reason="max_tokens" if verb == "truncate" else "end_turn")
        return super().play(verb, rest)

    def answer(self, path: str, body: Json) -> tuple[int, str, str]:
        if "messages" not in body:
            return 200, "application/json", json.dumps(self.documents.get(path))
        reply = ModelReply()
        directives = self.next_step(body)
        for verb, rest in directives:
            reply = self.play(verb, rest)
            if verb == "fail":
                self.failures[request := dsh_mcp.digest(body["messages"])] += 1
                status, *more = rest.split()
                if not more or self.failures[request] <= int(more[0]):
                    error = {"type": "scripted", "message": f"scripted failure {status}"}
                    headers = "".join(f"\r\nretry-after: {seconds}" for seconds in more[1:])
                    return int(status), "application/json" + headers, json.dumps({"error": error})
        if ("malform", "") in directives:
            self.failures[request := dsh_mcp.digest(body["messages"])] += 1
            reply = reply._replace(arguments=reply.arguments[:-4]) if self.failures[request] == 1 else reply
        if "/messages" in path:
            stream = dsh_mcp.anthropic_stream(body["model"], reply)
        else:
            stream = openai_stream(body["model"], reply, has_usage=("unmetered", "") not in directives)
        return 200, "text/event-stream", self.cut_once(body, stream)
