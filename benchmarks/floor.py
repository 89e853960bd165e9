"""The least that an agent on asyncio and httpx2 can do: it has no transcript or sandbox."""

import asyncio
import json
import os

import httpx2


async def next_call(client, messages):
    body = {"model": "claude-sonnet-5-5", "max_tokens": 100, "stream": True, "messages": messages}
    call, arguments = None, ""
    async with client.stream("POST", "/v1/messages", json=body) as response:
        async for event in httpx2.EventSource(response):
            data = json.loads(event.data)
            if data.get("content_block", {}).get("type") == "tool_use":
                call = data["content_block"]
            arguments += data.get("delta", {}).get("partial_json", "")
    return call and call | {"input": json.loads(arguments)}


async def main():
    messages = [{"role": "user", "content": "go"}]
    async with httpx2.AsyncClient(base_url=os.environ["MODEL_URL"], verify=False) as client:
        while call := await next_call(client, messages):
            words = ("bash", "-c", call["input"]["command"])
            process = await asyncio.create_subprocess_exec(*words, stdout=asyncio.subprocess.PIPE)
            output, _ = await process.communicate()
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": output.decode()}
            messages.append({"role": "assistant", "content": [call]})
            messages.append({"role": "user", "content": [result]})


asyncio.run(main())
