"""--model local: the offer, downloads, and the engine's process, with llama.cpp stood in for."""

import asyncio
import fcntl
import hashlib
import json
import sys
from contextlib import aclosing
from pathlib import Path

import pytest
from huggingface_hub.constants import DOWNLOAD_CHUNK_SIZE as CHUNK
from local_harness import (
    HELLO,
    READ,
    add_llama_server,
    emitted,
    engine_pid,
    go_keyless,
    interrupt_reply,
    on_disk,
    weights,
)

import adapter
from harness import ROOT, is_running, wait_until
from minikit.config.settings import load_settings
from minikit.host.model_choice import Models
from minikit.models.local.setup import CHECKPOINT_FILES
from minikit.models.local.weights import DEFAULT, FALLBACK
from scripted.hub import ScriptedHub
from typedefs import (
    Answer,
    Message,
    Notice,
    Progress,
    Replied,
    Request,
    SetupError,
    TextDelta,
    text_block,
)

pytestmark = pytest.mark.slow

EXTRA = ROOT / "tests/scripted/extra"
REPO, NAME = "someone/Tiny-GGUF", "local/someone/Tiny-GGUF"


@pytest.fixture(autouse=True)
def hub(cli, monkeypatch):
    monkeypatch.syspath_prepend(EXTRA)
    monkeypatch.setenv("PYTHONPATH", str(EXTRA))
    with ScriptedHub() as server:
        go_keyless(cli)
        cli.env |= {"HF_ENDPOINT": server.url, "PYTHONPATH": str(EXTRA)}
        server.repos[REPO] = {"tiny-Q4_K_M.gguf": weights(HELLO)}
        yield server


def stored(cli):
    files = (cli.home / ".cache").rglob("[!.]*")
    return sorted(path.name for path in files if path.is_file() and path.suffix != ".pid")


async def preparing(cli, model=None, ask=None):
    cli.events = []
    settings = load_settings(cli.project, cli.env, {"model": model})
    models = Models(settings, cli.events.append, ask)
    await models.prepare()
    return models.main


def prepared(cli, **flags):
    return asyncio.run(preparing(cli, **flags))


def test_the_command_downloads_the_default_and_prints_only_the_answer(cli, hub):
    hub.repos[DEFAULT.repo] = {DEFAULT.file: weights(READ, HELLO), "other-Q8_0.gguf": b"no"}
    cli.write("a.txt", "text")
    done = cli.run("--model", "local", "-p", "go", "--max-budget-usd", "1")
    assert done.stdout == "Hello.\n"
    assert f"Downloading {DEFAULT.repo} (0.0 MB)" in done.stderr and "nois" not in done.stderr
    assert stored(cli) == [DEFAULT.file]


def test_the_fallback_is_announced_and_the_default_is_not_tried_again(cli, hub):
    hub.repos[FALLBACK.repo] = {"smol.gguf": weights(HELLO)}
    assert prepared(cli, model="local").window == 8192
    assert f"did not give {DEFAULT.repo} (HTTP 401). Trying {FALLBACK.repo}" in cli.notices[0]
    hub.requests.clear()
    prepared(cli, model="local")
    assert hub.requests == [] and f"--model local/{DEFAULT.repo}" in cli.notices[0]

    hub.repos[DEFAULT.repo] = {DEFAULT.file: weights(window=262_144)}
    prepared(cli, model=f"local/{DEFAULT.repo}")
    assert prepared(cli, model="local").window == 16_384 and cli.notices == []


def test_with_no_key_it_is_offered_before_any_use_of_the_network(cli, hub):
    hub.repos[DEFAULT.repo] = {DEFAULT.file: weights()}
    with pytest.raises(SetupError, match="--model local needs no key"):
        prepared(cli)
    with pytest.raises(SetupError, match="Set ANTHROPIC_API_KEY"):
        prepared(cli, ask=cli.asking(Answer(False)))
    assert hub.requests == []
    assert prepared(cli, ask=cli.asking(Answer(True))).weights.name == DEFAULT.file
    assert [question.kind for question in cli.questions] == ["download"]
    assert prepared(cli, ask=cli.asking()).name == "local" and cli.questions == []


def test_a_named_model_is_asked_about_when_somebody_is_there(cli, hub):
    with pytest.raises(SetupError, match="Nothing was downloaded"):
        prepared(cli, model=NAME, ask=cli.asking(Answer(False)))
    assert f"{REPO} (0.0 MB)" in cli.questions[0].text and hub.starts == []


def test_a_repository_gives_its_four_bit_file_and_the_token_stays_with_the_hub(cli, hub):
    others = ("a-Q8_0.gguf", "mmproj-Q4_K_M.gguf", "big-Q4_K_M-00001-of-00002.gguf")
    hub.repos[REPO].update(dict.fromkeys(others, b"no"))
    cli.env["HF_TOKEN"] = "hf_dummy"
    prepared(cli, model=NAME)
    assert stored(cli) == ["tiny-Q4_K_M.gguf"]
    assert hub.tokens == {"listing": "Bearer hf_dummy", "content": None}
    assert emitted(cli, Progress)[-1].done == len(weights(HELLO))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_broken_download_carries_on_at_the_next_start(cli, hub, honours_ranges):
    hub.breaks_at = CHUNK + 3000
    content = hub.repos[REPO]["tiny-Q4_K_M.gguf"] = weights(HELLO) + b" " * CHUNK

    async def interrupt():
        opening = asyncio.create_task(preparing(cli, NAME))
        while len(hub.starts) < 2 and not opening.done():
            await asyncio.sleep(0.005)
        opening.cancel()
        await asyncio.wait([opening])

    asyncio.run(interrupt())
    assert [Path(name).suffix for name in stored(cli)] == [".part"]
    hub.breaks_at, hub.honours_ranges = None, honours_ranges
    assert prepared(cli, model=NAME).weights.read_bytes() == content
    assert hub.starts[-1] >= CHUNK and stored(cli) == ["tiny-Q4_K_M.gguf"]


def test_a_busy_hub_is_waited_for(cli, hub):
    hub.refusals = {"api": [429], "content": [408, 429, 503]}
    assert prepared(cli, model=NAME).weights.read_bytes() == weights(HELLO)


def test_a_download_that_has_begun_is_not_given_up_for_the_weak_model(cli, hub):
    content = weights(HELLO)
    hub.repos[DEFAULT.repo] = {DEFAULT.file: content}
    hub.repos[FALLBACK.repo] = {"smol.gguf": content}
    part = f"{DEFAULT.file}.{hashlib.sha256(content).hexdigest()[:12]}.part"
    cli.write(f"~/.cache/mini-agent/models/{DEFAULT.repo}/{part}", "GGUF")
    hub.refusals = {"content": [503] * 6}
    with pytest.raises(SetupError, match=r"HTTP 503\). Run again to carry on"):
        prepared(cli, model="local")
    assert prepared(cli, model="local").weights.name == DEFAULT.file and hub.starts == [4]


def test_a_damaged_download_is_not_kept(cli, hub):
    hub.damages = True
    with pytest.raises(SetupError, match="arrived damaged"):
        prepared(cli, model=NAME)
    assert stored(cli) == []


def test_a_second_run_waits_for_the_first_and_downloads_nothing(cli, hub):
    folder = cli.write(f"~/.cache/mini-agent/models/{REPO}/.lock", "").parent

    async def run():
        cli.events = []
        with (folder / ".lock").open() as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            opening = asyncio.create_task(preparing(cli, NAME))
            while not (emitted(cli, Notice) or opening.done()):
                await asyncio.sleep(0.005)
            (folder / "tiny-Q4_K_M.gguf").write_bytes(weights())
        await opening

    asyncio.run(run())
    assert cli.notices[0].startswith("Waiting for another run") and hub.starts == []


def test_a_failed_conversion_leaves_no_model_and_keeps_the_download(cli, hub):
    files = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    hub.repos[FALLBACK.repo] = dict.fromkeys(files, b"{}")
    for _ in range(2):
        with pytest.raises(SetupError, match=r"Could not convert.*this gguf cannot convert"):
            prepared(cli, model="local")
    assert stored(cli) == list(files) and len(hub.starts) == 4


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("local/", "neither a file that exists nor a repository"),
        ("local/models/absent.gguf", "neither a file that exists nor a repository"),
        ("local/a/../../b.gguf", "neither a file that exists nor a repository"),
        ("local/~/empty.gguf", "not a language model in GGUF format"),
        ("local/no/such", r"HTTP 401\). Check the name"),
        ("local/no/gguf", "no model in a single GGUF file"),
        (f"{NAME}/absent.gguf", "has no file absent.gguf"),
    ],
)
def test_a_wrong_name_is_explained(cli, hub, name, complaint):
    hub.repos["no/gguf"] = {"model.safetensors": b"x"}
    cli.write("~/empty.gguf", "")
    with pytest.raises(SetupError, match=complaint):
        prepared(cli, model=name)


def test_without_the_extra_it_says_how_to_get_it(cli, hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)  # how Python marks a module as absent
    for flags in ({"model": "local"}, {"ask": cli.asking()}):
        with pytest.raises(SetupError, match=r"llama-server.*pip install '\.\[local\]'"):
            prepared(cli, **flags)
    assert hub.requests == []


def test_with_llama_server_no_extra_is_needed_except_to_convert(cli, hub, monkeypatch):
    for module in ("llama_cpp", "gguf"):
        monkeypatch.setitem(sys.modules, module, None)
    add_llama_server(cli)
    hub.repos[FALLBACK.repo] = dict.fromkeys(CHECKPOINT_FILES, b"{}")
    with pytest.raises(SetupError, match=r"pip install '\.\[convert\]'"):
        prepared(cli, model="local")
    assert hub.starts == []

    hub.repos[DEFAULT.repo] = {DEFAULT.file: weights()}
    assert prepared(cli, ask=cli.asking(Answer(True))).weights.name == DEFAULT.file
    assert "compile" not in str(cli.questions)


def test_the_engine_streams_keeps_its_cache_costs_nothing_and_ends_with_the_agent(cli):
    cli.write("a.txt", "text")
    outcome = cli.turn("go", model=on_disk(cli, READ, HELLO))
    assert (outcome.text, outcome.cost_usd) == ("Hello.", 0)
    assert [event.text for event in emitted(cli, TextDelta)] == list("Hello.")
    first, second = (event.message.usage for event in emitted(cli, Replied))
    assert second.cache_read_input_tokens == first.total_input + len(json.dumps(READ))
    assert not is_running(engine_pid(cli))


def test_an_interrupted_reply_does_not_leak_into_the_next(cli):
    async def run():
        async with cli.agent(model=on_disk(cli, "endless", HELLO)) as agent:
            await interrupt_reply(cli, agent)
            return await agent.run("again")

    assert asyncio.run(run()).text == "Hello."


def test_sub_agents_take_turns_at_one_engine(cli):
    name = on_disk(cli, "one", "two", "three")

    async def run():
        async with aclosing(adapter.Connections()) as connections:
            request = Request("", [Message("user", [text_block("go")])])
            parts = (await preparing(cli, name), request, cli.events.append, connections)
            return await asyncio.gather(*(adapter.acompletion(*parts) for _ in range(3)))

    assert [reply.text for reply in asyncio.run(run())] == ["one", "two", "three"]


def test_a_prompt_that_does_not_fit_is_an_overflow(cli):
    outcome = cli.turn("word " * 2000, model=on_disk(cli, HELLO, window=2048))
    assert "in a window of 2048" in outcome.text and "fill the window alone" in outcome.text


def test_a_crash_is_reported_and_is_not_taken_for_an_overflow(cli):
    outcome = cli.turn("go", model=on_disk(cli, "crash"))
    assert outcome.status == "failed" and "fill the window" not in outcome.text
    assert "out of memory for this context size; exit code 9" in outcome.text


def test_the_engine_does_not_outlive_an_agent_that_is_killed(cli):
    with cli.start("--model", on_disk(cli, "endless"), "-p", "go") as agent:
        pid_file = cli.home / "model.gguf.pid"
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        agent.kill()
    wait_until(lambda: not is_running(engine_pid(cli)))
