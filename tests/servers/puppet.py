"""A stdio server, without the SDK so that it starts at once, that does what a JSON file says.

{"tools": {NAME: {"reply": text or a whole result, ...more of the tool's definition}},
 "resources": {URI or template: [contents] or "fail" or "hang"},
 "later": {more tools, which the reply "grow" adds and "shrink" takes away},
 "announces": whether it declares listChanged, and so need not notify,
 "blobs": the encoding in which resources are sent as blobs,
 "fails": [methods], "dies_on": [methods], "silent" or "stubborn" or "chatty": true}
Every request is logged to the file's name plus ".log".
"""

import json
import os
import signal
import subprocess
import sys
import time
from base64 import b64encode
from pathlib import Path

path = Path(sys.argv[1])
plan = json.loads(path.read_text())
tools, resources = plan.get("tools", {}), plan.get("resources", {})


def change_tools(grow):
    global tools
    tools = (plan["later"] if grow else {}) | plan["tools"]
    if not plan.get("announces"):
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))


def fail(params):
    raise LookupError("it broke")


def call(params):
    reply = tools[params["name"]]["reply"]
    if reply == "die":
        sys.exit("the puppet's strings were cut")
    if reply == "hang":
        return None
    if reply == "noise":
        print("noise " * 200_000, file=sys.stderr)
    if reply in ("grow", "shrink"):
        change_tools(reply == "grow")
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
    if plan.get("blobs"):
        blobs = [b64encode(text.encode(plan["blobs"])).decode() for text in texts]
        return {"contents": [{"uri": "x://", "blob": blob} for blob in blobs]}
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
        "capabilities": {"tools": {"listChanged": plan.get("announces", False)}},
        "serverInfo": {"name": "puppet", "version": "1"},
    }


handlers = {"initialize": initialize, "tools/list": list_tools, "tools/call": call}
if resources:
    fixed = [{"name": "r", "uri": uri} for uri in resources if "{" not in uri]
    templates = [{"name": "t", "uriTemplate": uri} for uri in resources if "{" in uri]
    handlers["resources/list"] = lambda params: {"resources": fixed}
    handlers["resources/templates/list"] = lambda params: {"resourceTemplates": templates}
    handlers["resources/read"] = read
handlers |= dict.fromkeys(plan.get("fails", []), fail)

if plan.get("stubborn"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if plan.get("silent") or plan.get("stubborn"):
    Path(f"{path}.pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}")
if plan.get("silent"):
    time.sleep(60)
for line in sys.stdin:
    request = json.loads(line)
    with open(f"{path}.log", "a") as log:
        print(json.dumps(request | {"pid": os.getpid()}), file=log)
    if request["method"] in plan.get("dies_on", []):
        sys.exit("the puppet's strings were cut")
    if plan.get("chatty"):
        print('Listening...\n{"level": "info"}\n{not json')
    if "id" not in request:
        continue
    try:
        answer = {"result": handlers[request["method"]](request.get("params") or {})}
    except LookupError as error:
        code = -32603 if request["method"] in handlers else -32601
        answer = {"error": {"code": code, "message": str(error)}}
    if answer != {"result": None}:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
if plan.get("stubborn"):
    time.sleep(60)
