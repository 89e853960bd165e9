"""A stdio server, without the SDK so that it starts at once, that does what a JSON file says.

{"tools": {NAME: {"reply": text or a whole result, ...more of the tool's definition}},
 "resources": {URI or template: [contents] or "fail" or "hang"}}
Every request is logged to the file's name plus ".log".
"""

import json
import os
import sys
import time
from pathlib import Path

path = Path(sys.argv[1])
plan = json.loads(path.read_text())
tools, resources = plan.get("tools", {}), plan.get("resources", {})


def call(params):
    reply = tools[params["name"]]["reply"]
    if reply == "die":
        sys.exit("the puppet's strings were cut")
    if reply == "hang":
        return None
    if reply == "noise":
        print("noise " * 200_000, file=sys.stderr)
    if reply == "environment":
        reply = json.dumps(dict(os.environ))
    return reply if isinstance(reply, dict) else {"content": [{"type": "text", "text": reply}]}


def read(params):
    uri = params["uri"]
    contents = next(v for key, v in resources.items() if uri.startswith(key.partition("{")[0]))
    if contents == "hang":
        return None
    if contents == "fail":
        raise LookupError("it broke")
    texts = [item if isinstance(item, str) else json.dumps(item) for item in contents]
    return {"contents": [{"uri": "x://", "text": text} for text in texts]}


def list_tools(params):
    """One tool a page."""
    at = int(params.get("cursor") or 0)
    page = [
        {"name": name, "inputSchema": {"type": "object"}} | tools[name]
        for name in list(tools)[at : at + 1]
    ]
    return {"tools": page} | ({"nextCursor": str(at + 1)} if at + 1 < len(tools) else {})


def initialize(params):
    return {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}, "resources": {}},
        "serverInfo": {"name": "puppet", "version": "1"},
    }


handlers = {"initialize": initialize, "tools/list": list_tools, "tools/call": call}
if resources:
    fixed = [{"name": "r", "uri": uri} for uri in resources if "{" not in uri]
    templates = [{"name": "t", "uriTemplate": uri} for uri in resources if "{" in uri]
    handlers["resources/list"] = lambda params: {"resources": fixed}
    handlers["resources/templates/list"] = lambda params: {"resourceTemplates": templates}
    handlers["resources/read"] = read

if plan.get("silent"):
    time.sleep(60)
for line in sys.stdin:
    request = json.loads(line)
    with open(f"{path}.log", "a") as log:
        print(json.dumps(request | {"pid": os.getpid()}), file=log)
    if "id" not in request:
        continue
    try:
        answer = {"result": handlers[request["method"]](request.get("params") or {})}
    except LookupError as error:
        code = -32603 if request["method"] in handlers else -32601
        answer = {"error": {"code": code, "message": str(error)}}
    if answer != {"result": None}:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
