"""Rules about paths: braces in them, and thousands of them."""

import os
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wcmatch import glob

from harness import task
from minikit.tools.call import Hidden
from minikit.workspace.permissions.rules import Anchors, Rule
from minikit.workspace.sandbox.matches import Matcher
from scripted import Call, Say

pytestmark = pytest.mark.slow

BRACES = "Read(*.{pem,key})"


def read(name):
    return Call("Read", file_path=name)


def bash(command):
    return Call("Bash", command=command)


@pytest.fixture
def keys(cli):
    cli.git("init", "-q")
    for name in ("a.pem", "deep/b.key"):
        cli.write(name, "text SECRET")
    cli.write("c.txt", "text OPEN")


@pytest.mark.parametrize("source", ["file", "flag"])
def test_braces_hold_for_tools_and_commands(cli, sandbox, keys, source):
    flags = ["--disallowedTools", f"WebSearch,{BRACES},WebFetch"] * (source == "flag")
    cli.set_up(permissions={"deny": [BRACES] * (source == "file")})
    search = Call("Grep", pattern="text", output_mode="content")
    calls = [read("a.pem"), bash("cat deep/b.key"), search, bash("grep -r text .")]
    cli.model.script(Say(*calls), "ok")
    cli.run("-p", "go", *flags)
    assert [text.startswith("Denied") for text in cli.results] == [True, True, False, False]
    assert all("OPEN" in text and "SECRET" not in text for text in cli.results[2:])


@pytest.mark.parametrize("written", [f"Bash, {BRACES}", f"[Bash, {BRACES}]", f"\n  - {BRACES}"])
def test_braces_hold_in_an_agents_file(cli, keys, written):
    head = f"name: shy\ndescription: Shy.\ndisallowedTools: {written}"
    cli.write(".claude/agents/shy.md", f"---\n{head}\n---\nLook.")
    cli.model.script(task("look", "shy"), Say(read("deep/b.key"), read("c.txt")), "seen", "ok")
    cli.turn("go")
    denied, allowed = cli.model.requests[-2].results
    assert "SECRET" not in denied.text and "OPEN" in allowed.text


def test_braces_hold_in_the_sandboxs_settings(cli, sandbox, keys, tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
    lists = {
        "allowRead": ["~/{notes,plans}"],
        "denyRead": ["{a.pem,deep/*.key}"],
        "denyWrite": ["{c,d}.txt"],
        "allowWrite": [f"{tmp_path}/{{one,two}}"],
    }
    cli.set_up(sandbox={"filesystem": lists})
    cli.write("~/plans", "text SHOWN")
    cli.write("job.sh", "grep -r text . ~/plans; echo changed > c.txt; touch ../two/made")
    cli.model.script(bash("sh job.sh"), "ok")
    cli.turn("go", trust=True)
    assert "OPEN" in cli.results[0] and "SECRET" not in cli.results[0]
    assert "SHOWN" in cli.results[0]
    assert (cli.project / "c.txt").read_text() == "text OPEN"
    assert (tmp_path / "two/made").exists()


@pytest.mark.parametrize(
    ("pattern", "matched", "passed"),
    [
        (".env{,.local}", [".env", "a/.env.local"], [".env.example"]),
        ("{src,lib/{a,b}}/**", ["src/x", "lib/b/x"], ["lib/c/x"]),
        ("{~/notes,./plans}", ["../home/notes/a", "plans"], ["notes", "a/plans"]),
        ("*.{pem, key}", ["a.pem", "a.key"], ["a.txt"]),
        ("log{1..3}", ["log2"], ["log4"]),
        ("{,a}", ["a"], ["b"]),
        ("{{name}}/x", ["{{name}}/x"], ["name/x"]),
        ("{a,b}", ["{a,b}", "a"], ["c"]),
        (r"\{a,b\}", ["{a,b}"], ["a"]),
    ],
)
def test_kinds_of_braces(project, pattern, matched, passed):
    anchors = Anchors(project, project.with_name("home"), project)
    rule = Rule(f"Read({pattern})", anchors, restricts=True)
    assert [name for name in matched + passed if rule.matches_path(project / name)] == matched


def test_braces_hold_in_an_allow_rule_and_in_a_hosts_name(cli):
    cli.model.script(
        Say(*(Call("Write", file_path=name, content="") for name in ("a.md", "a.py"))),
        Call("WebFetch", url="http://localhost:1/", prompt="Read it."),
        "ok",
    )
    rules = {"allow": ["Edit(*.{md,rst})"], "deny": ["WebFetch(domain:{local,other}host)"]}
    cli.set_up("~/.claude/settings.json", permissions=rules)
    cli.turn("go", permission_mode="manual")
    assert [path.name for path in cli.project.iterdir()] == ["a.md"]
    assert cli.results[-1].startswith("Denied by")


def test_braces_with_too_many_alternatives_are_refused(cli):
    cli.set_up(permissions={"deny": ["Read(a{1..99999999})"]})
    assert "settings.json" in (line := cli.fails("-p", "go")) and "Use *" in line


NAMES = st.sampled_from(["a", "b", "ab", ".a", "a.b", "a b", "é", "a\nb", "*"])
GLOBS = st.sampled_from(["a", "b", "**", "*", "a*", "*.b", "?", "[!a]", "[ab]b", r"\*", "*a*"])


@given(st.lists(GLOBS, min_size=1, max_size=4), st.lists(NAMES, min_size=1, max_size=4))
def test_every_matcher_reads_a_glob_as_wcmatch_does(project, globs, names):
    pattern, path = "/".join(globs), project.joinpath(*names)
    anchors = Anchors(project, project, project)
    rule = Rule(f"Read(./{pattern})", anchors, restricts=False)
    flags = glob.GLOBSTAR | glob.DOTGLOB
    expected = glob.globmatch("/".join(names), [pattern, f"{pattern}/**"], flags=flags)
    assert rule.matches_path(path) == expected
    assert any(re.fullmatch(each, str(path)) for each in rule.path_regexes) == expected
    assert Hidden(rule.path_regexes).covers_file(str(path)) or not expected


EXPRESSIONS = [r"/x/\x61b", r"/x/\141b", "(?i)/X/AB", "(?x) /x/ a b", "/y|/x/ab", "/x/abc?"]
EXPRESSIONS += ["/x/(?>cd)?ab", "/x/(?>cd|ab)", "(?s:/y)|(?s:/x/ab)$"]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_server_takes_any_regular_expression(expression):
    assert Hidden([expression]).covers_file("/x/ab")


@pytest.mark.parametrize("pattern", ["~/a/b/token", "~/**/token", "~/*/b/*ok*", "~/{a,c}/b/t*"])
def test_the_sandbox_finds_what_is_denied_outside_the_project(cli, project, home, pattern):
    token = cli.write("~/a/b/token", "")
    rule = Rule(f"Read({pattern})", Anchors(project, home, project), restricts=True)
    assert Matcher(rule.path_regexes).find([str(project)]) == {str(token)}


SHAPES = ["./secrets/{}.txt", "*.kind{}", "**/name{}/**", "part{}/*.js", "~/.tool{}/*", "*key{}x*"]
MANY = [f"Read({SHAPES[number % len(SHAPES)].format(number)})" for number in range(2000)]


@pytest.fixture
def work(monkeypatch):
    """Counts what took the time when every rule did it."""
    counts = Counter()

    def count(module, name):
        function = getattr(module, name)

        def counted(*arguments, **options):
            counts[name] += 1
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, counted)

    count(re._compiler, "compile")
    count(os.path, "realpath")
    count(os, "scandir")
    return counts


def test_searches_compile_only_the_rules_that_could_match(project, home, work):
    for name in ("part3/a.js", "part4/a.js", "a.kind1", "a.kind2", "my-key5x.txt"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    rules = [Rule(text, Anchors(project, home, project), restricts=True) for text in MANY]
    expressions = [each for rule in rules for each in rule.path_regexes]
    denied = {f"{project}/{name}" for name in ("part3/a.js", "a.kind1", "my-key5x.txt")}
    assert Matcher(expressions).find([str(project)]) == denied
    assert set(filter(Hidden(expressions).covers, map(str, project.rglob("*")))) == denied
    assert work["compile"] < 100


def test_the_gate_looks_at_the_disk_once_for_all_rules(cli, work):
    cli.set_up(permissions={"deny": MANY})
    for name in ["a.kind1999", *(f"src/{number}.js" for number in range(20))]:
        cli.write(name, "text")
    calls = [read("a.kind1999"), bash("cat src/*"), bash("grep -r text src")]
    cli.model.script("ready", Say(*calls), "ok")
    cli.turn("start", permission_mode="bypassPermissions")
    work.clear()
    cli.turn("go", permission_mode="bypassPermissions")
    assert [text.startswith("Denied") for text in cli.results] == [True, False, False]
    assert work["scandir"] < 100 and work["compile"] < 1000 and work["realpath"] < 3 * len(MANY)
