"""WebFetch and WebSearch. They download pages; the host has its digest model read them."""

import asyncio
from collections.abc import Sequence
from functools import partial
from urllib.parse import urlsplit

from minikit import prompts
from minikit.tools.call import Call, ToolError
from minikit.tools.schemas import NATURAL, NONEMPTY, STRINGS, agent_callback, parameters
from typedefs import Json

FETCH_SECONDS = 30
FETCH_CHARS = 100_000
SEARCH_SECONDS = 10
SEARCH_RESULTS = 8
SEARCH_PAGES = 3
SEARCH_PAGE_CHARS = 30_000

WEB_FETCH = parameters({"url": NONEMPTY, "prompt": NONEMPTY}, {"offset": NATURAL})
WEB_SEARCH = parameters(
    {"query": NONEMPTY}, {"allowed_domains": STRINGS, "blocked_domains": STRINGS}
)


async def web_fetch(call: Call, url: str, prompt: str, offset: int = 0) -> str:
    from minikit.tools import pages

    is_confined = call.workspace.boundary.is_enforced
    resolver = partial(pages.resolve_public, exempt=None) if is_confined else None
    try:
        page = await pages.fetch(call, url, FETCH_SECONDS, resolver)
    except pages.OtherHost as moved:
        return f"{url} redirects to another host. To follow it, call WebFetch with url {moved}"
    end = offset + FETCH_CHARS
    text = page.text[offset:end]
    if not text.strip():
        where = f" after offset {offset}" if offset else "; it may need JavaScript"
        raise ToolError(f"{page.url} has no text{where}.")
    source = f"Source: {page.url}"
    if end < len(page.text):
        source += f"\n[Read to character {end} of {len(page.text)}. Continue with offset={end}.]"
    if page.cut:
        source += f"\n[Only the first {pages.MAX_BYTES // 1_000_000} MB were downloaded.]"
    return _digests("WebFetch", url, [source, _digest(page.url, text, prompt)])


async def web_search(
    call: Call, query: str, allowed_domains: Sequence[str] = (), blocked_domains: Sequence[str] = ()
) -> str:
    sites = " OR ".join(f"site:{domain}" for domain in allowed_domains)
    endpoint = call.workspace.environ.get("MINI_AGENT_SEARCH_URL")
    found = await asyncio.to_thread(_search, f"{query} {sites}".strip(), endpoint)
    results = [
        result
        for result in found
        if result["href"].startswith(("http://", "https://"))
        and (not allowed_domains or _within(result["href"], allowed_domains))
        and not _within(result["href"], blocked_domains)
    ][:SEARCH_RESULTS]
    if not results:
        return "The search found nothing. Try other words."
    own_host = urlsplit(endpoint).hostname if endpoint else None
    reads = (_read(call, top["href"], query, own_host) for top in results[:SEARCH_PAGES])
    digests = await asyncio.gather(*reads)
    items: list[str | Json] = []
    for index, result in enumerate(results):
        items.append(f"Source: {result['href']}\n{result['title']}: {result['body'][:500]}")
        items += digests[index : index + 1]
    return _digests("WebSearch", query, items)


def _search(query: str, endpoint: str | None) -> list[Json]:
    from ddgs import DDGS
    from ddgs.engines.duckduckgo import Duckduckgo
    from ddgs.exceptions import DDGSException

    try:
        if not endpoint:
            return DDGS(timeout=SEARCH_SECONDS).text(query, max_results=2 * SEARCH_RESULTS)
        engine = Duckduckgo(timeout=SEARCH_SECONDS)
        engine.search_url = endpoint
        results = engine.search(query)
    except DDGSException as error:
        raise ToolError(f"The search failed: {error}") from error
    if results is None:
        raise ToolError("The search failed: the service answered with an error.")
    return [vars(result) for result in results]


def _within(url: str, domains: Sequence[str]) -> bool:
    host = f".{urlsplit(url).hostname}"
    return any(host.endswith(f".{domain.lower().lstrip('*.')}") for domain in domains)


async def _read(call: Call, url: str, query: str, own_host: str | None) -> str | Json:
    """The user approved the search and not this address, so it must be a public one."""
    from minikit.tools import pages

    resolver = partial(pages.resolve_public, exempt=own_host)
    try:
        page = await pages.fetch(call, url, SEARCH_SECONDS, resolver)
    except pages.OtherHost as moved:
        return f"[Not read: it redirects to {moved}]"
    except ToolError as error:
        return f"[Not read: {error}]"
    return _digest(page.url, page.text[:SEARCH_PAGE_CHARS], query)


def _digest(url: str, text: str, request: str) -> Json:
    message = prompts.prompt("agents/digest-request", url=url, page=text, request=request)
    return {
        "digest_description": url,
        "system_content": [prompts.prompt("agents/digest")],
        "user_content": [message],
    }


def _digests(tool: str, description: str, items: list[str | Json]) -> str:
    return agent_callback(
        tool, description, tools=[], system_content=[], user_content=items, digest_only=True
    )
