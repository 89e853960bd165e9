"""Answers from documents, with checked citations. Usage: ask_documents.py FOLDER QUESTION"""

import asyncio
import os
import sys
from contextlib import aclosing
from pathlib import Path

from mini_agent import Agent
from minikit.servers.search import make_server

MAX_REWRITES = 2
NOT_ENOUGH = "The evidence is not enough to answer that."
TASK = """Question: {question}

A search for "{query}" gave:

{found}

Answer from the passages alone, and cite the heading (path:first-last) of each that you use.
If they do not settle it, leave the answer empty. Either way, give a better query to try next."""
REPLY = {
    "type": "object",
    "properties": {
        "answer": {"type": "string"},
        "citations": {"type": "array", "items": {"type": "string"}},
        "next_query": {"type": "string"},
    },
    "required": ["answer", "citations", "next_query"],
}


async def ask(folder: Path, question: str) -> str:
    query, objection = question, ""
    retrieved: set[str] = set()
    async with (
        aclosing(make_server(folder, os.environ, confined=False)) as search,
        Agent("reader", mcp=[], json_schema=REPLY) as agent,
    ):
        for _ in range(1 + MAX_REWRITES):
            found = await search.call_tool("Search", {"query": query}, {})
            if found.is_error:
                return found.text
            # A passage is a block with its heading on the first line. "Nothing" is a single line.
            blocks = (block["text"].partition("\n") for block in found.content)
            retrieved |= {heading for heading, _, text in blocks if text}

            task = TASK.format(question=question, query=query, found=found.text)
            outcome = await agent.run(objection + task)
            if outcome.status != "done":
                return outcome.text
            reply = outcome.structured_output
            invented = set(reply["citations"]) - retrieved
            if reply["answer"] and reply["citations"] and not invented:
                return f"{reply['answer']}\nSources: {', '.join(reply['citations'])}"
            objection = f"Never retrieved: {', '.join(sorted(invented))}\n\n" if invented else ""
            query = reply["next_query"] or question
    return NOT_ENOUGH


print(asyncio.run(ask(Path(sys.argv[1]), sys.argv[2])))
