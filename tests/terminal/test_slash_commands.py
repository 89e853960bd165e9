"""Commands, attachments and !commands, entered through a pipe."""

import re

from PIL import Image

from harness import ROOT, Puppet
from scripted import Call, Say


def enter(cli, *lines, flags=()):
    return cli.run("--interactive", *flags, stdin="".join(f"{line}\n" for line in lines)).stdout


def test_commands_call_no_model_and_paths_are_prompts(cli, model):
    model.fallback = lambda seen: "Noted."
    prompts = ["/tmp is full, why?", "/no/such/file is gone", "ask @alice"]
    out = enter(cli, "", " /help", "/hepl", "/diff it", "/compact", "!", *prompts, "/exit", "more")
    assert cli.last.words == prompts and len(model.requests) == 3
    assert "Did you mean /help?" in out and "/diff takes no argument" in out
    listed = set(re.findall(r"(?m)^  (/\w+)", out))
    manual = (ROOT / "docs/terminal.md").read_text()
    assert listed == set(re.findall(r"(?m)^\| `(/\w+)", manual)) and "/undo" in listed
    assert "\x1b" not in out


def test_attachments_and_own_commands_reach_the_model(cli, model):
    cli.write("a.txt", "old words")
    cli.write("secret.txt", "hush")
    Image.new("RGB", (4, 4)).save(cli.project / "dot.png")
    model.script(Call("Edit", file_path="a.txt", old_string="old", new_string="new"), "Done.")
    flags = ["--disallowedTools", "Bash,Read(secret.txt)"]
    out = enter(cli, "!echo out-$((1+1))", "mend @a.txt, by @dot.png @secret.txt", flags=flags)
    sent = str(model.requests[0].body)
    assert "out-2" in out and "out-2" in sent and "old words" in sent and "hush" not in sent
    assert cli.last.images == 1
    assert (cli.project / "a.txt").read_text() == "new words"  # attached counts as read


def test_diff_undo_clear_and_resume(cli, model):
    write = Call("Write", file_path="made", content="fresh\n")
    model.script("About cats.", write, "Made.", "About dogs.", "Cats again.")
    lines = ["cats", "make it", "/diff", "/undo", "/diff", "/clear", "dogs", "/resume", "9", "1"]
    out = enter(cli, *lines, "more")
    expected = [r"\+fresh", "Took back: make it", "removed +made", "changed no files"]
    expected += [r"1\. just now +cats", "from 1 to 1", "You last asked: cats", "< About cats"]
    assert re.search("(?s)" + ".*".join(expected), out), out
    assert not (cli.project / "made").exists()
    assert model.requests[-2].words == ["dogs"] and cli.last.words == ["cats", "more"]


def test_overviews_and_switches(cli, model):
    puppet = Puppet(cli, tools={"wave": {"reply": "hello " * 3000}})
    cli.write("AGENTS.md", "Be brief.")
    model.script(Call("wave"), Say("Waved.", usage={"output_tokens": 1234}), "Planned.", "Drafted.")
    lines = ["/context", "wave", "/context", "/mcp", "/permissions manual"]
    lines += ["/model claude-opus-5-5", "/plan tidy up", "/plan", "/init in French", "/cost"]
    out = enter(cli, *lines, flags=[*puppet.flags, "--allowedTools", "Bash(ls *)"])
    expected = ["System prompt", "Tools of puppet", r"Results of wave +6,\d\d\d"]
    expected += ["Instructions from AGENTS.md", r"puppet +connected, 1 tool: wave", "Mode +manual"]
    expected += [r"Allow +Bash\(ls \*\)", "Plan mode is on", r"plan mode\]", "Plan mode is off"]
    expected += [r"claude-sonnet-5-5 +\$0\.\d+: .* 1,2\d\d out", r"claude-opus-5-5 +\$"]
    assert re.search("(?s)" + ".*".join(expected), out), out
    assert cli.last.model == "claude-opus-5-5" and "tidy up" in cli.last.texts
    assert re.match(r"(?s)Write an AGENTS.md.*in French$", cli.last.texts[-2])
