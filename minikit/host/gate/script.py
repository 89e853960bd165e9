"""Takes a shell command apart with bash's grammar, to see what it would run and write.

The parser and bash differ in corners, so only constructs known to mean the same in both count as
understood. Anything else makes the script `murky`.
"""

import os
import re
import shlex
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_LENGTH = 200_000
MAX_NESTING = 4
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
# Nodes that only arrange the commands in them.
STRUCTURE = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command"),
    *("redirected_statement", "if_statement", "elif_clause", "else_clause", "comment"),
    *("command_substitution", "process_substitution", "herestring_redirect", "command_name"),
    *("word", "number", "string", "string_content", "raw_string", "concatenation"),
    *("simple_expansion", "variable_name", "special_variable_name", "file_descriptor"),
    *("heredoc_start", "heredoc_body", "heredoc_content", "heredoc_end"),
}


@dataclass(frozen=True)
class Word:
    text: str  # without its quoting; as written, if it is not known
    known: bool = True  # false if it has a variable, a substitution or braces
    pattern: str | None = None  # if it is a glob


@dataclass(frozen=True)
class Command:
    assignments: tuple[str, ...]
    words: tuple[Word, ...]


@dataclass
class Script:
    source: str
    commands: list[Command] = field(default_factory=list)
    reads: list[Word] = field(default_factory=list)  # by redirection
    writes: list[Word] = field(default_factory=list)
    intricate: bool = False  # it has loops, functions or assignments, which no prefix rule covers
    murky: bool = False  # it may run commands that are not in `commands`


def parse(source: str, home: str) -> Script:
    script = Script(source)
    try:
        _Reader(script, home).read(source, MAX_NESTING)
    except RecursionError:
        script.murky = True
    if script.murky:
        script.commands += _rough_commands(source)
    return script


def _rough_commands(source: str) -> list[Command]:
    """A second reading, too eager on purpose, so that deny rules see what the parser missed."""
    pieces = re.split(r"[;&|()`{}\n]", re.sub(r"\\\n|[\\'\"]", "", source[:MAX_LENGTH]))
    return [Command((), tuple(map(Word, piece.split()))) for piece in pieces if piece.strip()]


class _Reader:
    def __init__(self, script: Script, home: str) -> None:
        self.script = script
        self.home = home

    def read(self, source: str, depth: int) -> None:
        import tree_sitter_bash
        from tree_sitter import Language, Parser

        # Bash joins a word across a backslash-newline, and takes CR and the like as letters.
        odd = re.search(r"\S\\\n\S|\n\\[^\n]|[\0-\x08\x0b-\x1f]", source)
        if depth == 0 or len(source) > MAX_LENGTH:
            self.script.murky = True
            return
        parser = Parser(Language(tree_sitter_bash.language()))
        root = parser.parse(source.encode(errors="replace")).root_node
        self.script.murky |= root.has_error or bool(odd)
        self._visit(root, depth)

    def _visit(self, node: "Node", depth: int) -> None:
        script = self.script
        match node.type:
            case "command":
                self._command(node, depth)
            case "file_redirect":
                self._redirect(node)
            case "heredoc_redirect":
                script.murky |= _has_live_heredoc(node)
            case "command_substitution":  # nested backquotes are read differently by bash
                script.murky |= _text(node).startswith("`") and "\\" in _text(node)
            case "word" | "string_content":
                script.murky |= bool(re.search(r"`|\$[(\[]", re.sub(r"\\.", "", _text(node))))
            case "expansion":
                script.intricate |= not re.fullmatch(r"\$\{\w+\}", _text(node))
                script.murky |= bool(re.search(r"`|\$\(|@P|[<>]\(", _text(node)))
            case "variable_assignment":
                script.intricate |= node.parent is None or node.parent.type != "command"
            case kind:
                script.intricate |= kind not in STRUCTURE
        for child in node.named_children:
            self._visit(child, depth)

    def _command(self, node: "Node", depth: int) -> None:
        parts = [n for n in node.children if n.type not in ("file_redirect", "herestring_redirect")]
        source = node.text or b""
        for left, right in pairwise(node.children):
            gap = source[left.end_byte - node.start_byte : right.start_byte - node.start_byte]
            is_plain_gap = re.fullmatch(rb"[ \t]+", gap.replace(b"\\\n", b""))
            self.script.murky |= not is_plain_gap and not right.type.endswith("_redirect")
        assignments = tuple(_text(n) for n in parts if n.type == "variable_assignment")
        words = tuple(self._word(n) for n in parts if n.type != "variable_assignment")
        self.script.commands.append(Command(assignments, words))
        self._inner_script(words, depth)

    def _inner_script(self, words: tuple[Word, ...], depth: int) -> None:
        """`sh -c` and `eval` run their arguments."""
        if not words or not words[0].known or words[0].pattern:
            self.script.murky = True
            return
        inner = words[1:] if words[0].text in ("eval", "trap") else ()
        for at, word in enumerate(words):
            if os.path.basename(word.text) in SHELLS and (at == 0 or words[at + 1 :]):
                rest = words[at + 1 :]
                flag = next(
                    (n for n, w in enumerate(rest) if re.fullmatch(r"-\w*c\w*", w.text)), None
                )
                if flag is not None:
                    inner = tuple(w for w in rest[flag:] if not w.text.startswith("-"))[:1]
                self.script.murky |= at == 0 and all(w.text.startswith("-") for w in rest)  # stdin
        if inner:
            self.script.murky |= not all(word.known for word in inner)
            self.read(" ".join(word.text for word in inner), depth - 1)

    def _redirect(self, node: "Node") -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        targets = [self._word(child) for child in node.children_by_field_name("destination")]
        # Words after the first are the command's arguments, which the parser has misplaced.
        self.script.murky |= len(targets) > (0 if operator.endswith("-") else 1)
        for target in targets[:1]:
            is_descriptor = operator in (">&", "<&") and re.fullmatch(r"\d+-?|-", target.text)
            if not is_descriptor and target.text not in ("/dev/null", "/dev/stdout", "/dev/stderr"):
                (self.script.reads if operator == "<" else self.script.writes).append(target)

    def _word(self, node: "Node") -> Word:
        source = _text(node)
        bare = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "_", source, flags=re.DOTALL)
        expanded = re.sub(r"\\.|'[^']*'", "", source) if '"' not in source else source
        self.script.murky |= bool(re.search(r"\s", bare)) and not re.search(r"[$`(]", bare)
        if re.search(r"\$[^\s\"]|`", expanded) or re.search(r"[$(\[]|\{.*(,|\.\.)|[=:]~", bare):
            return Word(source, known=False)
        try:
            [text] = shlex.split(source.replace("\\\n", "") if "'" not in source else source)
        except ValueError:
            return Word(source, known=False)
        if bare.startswith("~"):
            if bare.partition("/")[0] != "~":
                return Word(source, known=False)
            text = self.home + text[1:]
        if not re.search(r"[*?]", bare):
            return Word(text)
        # Quoted wildcards beside bare ones, and `.*`, which in an old bash matches `..`.
        is_mixed = len(re.findall(r"[*?]", bare)) != len(re.findall(r"[*?\[]", text))
        if is_mixed or re.search(r"(^|/)\.[*?]", text):
            return Word(source, known=False)
        return Word(text, pattern=text)


def _has_live_heredoc(node: "Node") -> bool:
    """Whether the parser may have missed something that bash would run in a here-document."""
    parts = {child.type: _text(child) for child in node.named_children}
    start, body = parts.get("heredoc_start", ""), parts.get("heredoc_body", "")
    delimiter = re.fullmatch(r"""(['"]?)(\w+)\1""", start)
    if not delimiter or node.children_by_field_name("argument"):
        return True
    ends = re.findall(rf"^\s*{delimiter[2]}.*", _text(node).partition("\n")[2], re.MULTILINE)
    return ends != [delimiter[2]] or (
        not delimiter[1] and bool(re.search(r"`|\$[({\[]|\\\n", body))
    )


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")
