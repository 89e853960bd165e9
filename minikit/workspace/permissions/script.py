"""Takes a shell command apart with bash's grammar, to see what it would run and write.

The parser and bash differ in corners, so only constructs known to mean the same in both count as
understood. Anything else makes the script `is_opaque`.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_LENGTH = 200_000
MAX_NESTING = 4
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
# These run the rest of their arguments as a command.
LAUNCHERS = {
    *("builtin", "busybox", "command", "doas", "env", "exec", "find", "flock", "ionice", "nice"),
    *("nohup", "setsid", "stdbuf", "sudo", "time", "timeout", "watch", "xargs", "coproc"),
}
MAX_LAUNCHED = 30
FILE_TEST = r"""\[ (?:! )?(-[defsx]) (["']?)([\w./-]+)\2 \]"""
PROGRAM_IN_VARIABLE = r'"?\$\{?\w+\}?/[\w./-]+"?'  # as in $VENV/bin/python
# These nodes only arrange the commands in them.
STRUCTURE = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command"),
    *("redirected_statement", "if_statement", "elif_clause", "else_clause", "comment"),
    *("command_substitution", "process_substitution", "herestring_redirect", "command_name"),
    *("word", "number", "string", "string_content", "raw_string", "concatenation"),
    *("simple_expansion", "variable_name", "special_variable_name", "file_descriptor"),
    *("heredoc_start", "heredoc_body", "heredoc_content", "heredoc_end"),
}
LISTS = ("program", "list", "pipeline", "redirected_statement")  # as the parser nests them
# After one of these, a later command needs the same shell.
CHANGES_SHELL = {
    *("cd", "pushd", "popd", "source", ".", "set", "shopt", "umask", "ulimit", "alias"),
    *("eval", "exec", "exit", "read", "trap"),
}


class Word(NamedTuple):
    text: str  # without its quoting; as written, if it is not known
    known: bool = True  # false if it has a variable, a substitution or braces
    pattern: str | None = None  # if it is a glob
    guesses: tuple[str, ...] = ()  # globs for all that an unknown word is likely to become

    @property
    def spelling(self) -> str:
        """Quotes stay where they make a difference."""
        is_plain = re.fullmatch(r"[^\s*?\[$`'\"]+", self.text)
        return self.text if is_plain or self.pattern or not self.known else shlex.quote(self.text)


class Command(NamedTuple):
    assignments: tuple[str, ...]
    words: tuple[Word, ...]

    @property
    def texts(self) -> list[str]:
        return [word.text for word in self.words]

    @property
    def spelling(self) -> str:
        """The text that rules match."""
        return " ".join([*self.assignments, " ".join(word.spelling for word in self.words)])

    def launched(self) -> list[tuple[Word, ...]]:
        """Itself, and if it is a launcher, each tail of it that might be the command launched."""
        words, texts = self.words, self.texts
        program = os.path.basename(texts[0]) if words else ""
        starts: Iterable[int] = range(1, len(words))
        if program == "find":
            starts = [at for at in starts if texts[at - 1].startswith(("-exec", "-ok"))]
        if program not in LAUNCHERS or texts[:2] in (["command", "-v"], ["command", "-V"]):
            starts = []
        return [words[at:] for at in islice((0, *starts), MAX_LAUNCHED) if words]


@dataclass(eq=False, repr=False)
class Script:
    source: str
    commands: list[Command] = field(default_factory=list)
    reads: list[Word] = field(default_factory=list)  # by redirection
    writes: list[Word] = field(default_factory=list)
    has_control_flow: bool = False  # loops, functions or assignments, which no prefix rule covers
    is_opaque: bool = False  # it may run commands that are not in `commands`


def parse(source: str, home: str) -> Script:
    script = Script(source)
    try:
        _Reader(script, home).read(source, MAX_NESTING)
    except RecursionError:
        script.is_opaque = True
    if script.is_opaque:
        script.commands += _rough_commands(source)
    return script


def _syntax_tree(source: str) -> tuple[bytes, "Node"]:
    """The text that was parsed, which means the same to bash, and its tree."""
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    # The parser would drop the dash of `git commit -F - <<EOF`.
    text = source.replace(" - <<", r" \- <<").encode(errors="replace")
    return text, Parser(Language(tree_sitter_bash.language())).parse(text).root_node


def _rough_commands(source: str) -> list[Command]:
    """A second reading, too eager on purpose, so that deny rules see what the parser missed."""
    pieces = re.split(r"[;&|()`{}\n]", re.sub(r"\\\n|[\\'\"]", "", source[:MAX_LENGTH]))
    return [Command((), tuple(map(Word, piece.split()))) for piece in pieces if piece.strip()]


class _Reader:
    def __init__(self, script: Script, home: str) -> None:
        self.script = script
        self.home = home
        self.source = b""  # of the script in hand, which may be an inner one

    def read(self, source: str, depth: int) -> None:
        if depth == 0 or len(source) > MAX_LENGTH:
            self.script.is_opaque = True
            return
        # Bash joins a word across a backslash-newline, and takes CR and the like as letters.
        odd = re.search(r"\S\\\n(\S|\n)|\n\\[^\n]|[\0-\x08\x0b-\x1f]", source)
        outer = self.source
        self.source, root = _syntax_tree(source)
        margins = self.source[: root.start_byte] + self.source[root.end_byte :]
        self.script.is_opaque |= root.has_error or bool(odd) or bool(margins.strip())
        self._visit(root, depth)
        self.source = outer

    def _skips_something(self, node: "Node") -> bool:
        """Whether the parser passed over anything but blanks, such as an escaped space."""
        if not node.children or node.type == "heredoc_body":
            return False
        edges = [at for child in node.children for at in child.byte_range]
        spans = pairwise([node.start_byte, *edges, node.end_byte])
        gaps = b"".join(self.source[start:end] for start, end in islice(spans, 0, None, 2))
        blanks = b" \t" if node.type in ("command", "file_redirect") else b" \t\n"
        return bool(gaps.replace(b"\\\n", b"").strip(blanks))

    def _visit(self, node: "Node", depth: int) -> None:
        script = self.script
        if node.type == "test_command" and (found := re.fullmatch(FILE_TEST, _text(node))):
            script.commands.append(Command((), (Word("test"), Word(found[1]), Word(found[3]))))
            return
        script.is_opaque |= self._skips_something(node)
        has_dollar = any(child.type == "$" for child in node.children)
        script.is_opaque |= has_dollar and node.type not in ("string", "simple_expansion")
        match node.type:
            case "comment":
                before = self.source[: node.start_byte][-2:]
                script.is_opaque |= not re.search(rb"(^|(?<!\\)\s)\Z", before)
            case "simple_expansion":
                script.is_opaque |= not re.fullmatch(r"\s?\$(\w+|[@*#?$!-])", _text(node))
            case "command":
                self._command(node, depth)
            case "file_redirect":
                self._redirect(node)
            case "heredoc_redirect":
                script.is_opaque |= _has_live_heredoc(node, self.source)
            case "command_substitution":  # nested backquotes are read differently by bash
                script.is_opaque |= _text(node).startswith("`") and "\\" in _text(node)
            case "word" | "string_content":
                script.is_opaque |= bool(re.search(r"`|\$[(\[]", re.sub(r"\\.", "", _text(node))))
            case "expansion":
                script.has_control_flow |= not re.fullmatch(r"\$\{\w+\}", _text(node))
                script.is_opaque |= bool(re.search(r"`|\$\(|@P|[<>]\(", _text(node)))
            case "variable_assignment":
                script.has_control_flow |= node.parent is None or node.parent.type != "command"
            case kind:
                script.has_control_flow |= kind not in STRUCTURE
        for child in node.named_children:
            self._visit(child, depth)

    def _command(self, node: "Node", depth: int) -> None:
        parts = [n for n in node.children if n.type not in ("file_redirect", "herestring_redirect")]
        self.script.is_opaque |= any(a.end_byte == b.start_byte for a, b in pairwise(parts))
        assignments = tuple(_text(n) for n in parts if n.type == "variable_assignment")
        words = tuple(self._word(n) for n in parts if n.type != "variable_assignment")
        command = Command(assignments, words)
        self.script.commands.append(command)
        self.script.is_opaque |= not words
        for at, tail in enumerate(command.launched()):
            is_data = at > 0 and re.match(r"-|\w+=", tail[0].text)
            is_program_known = tail[0].known or re.fullmatch(PROGRAM_IN_VARIABLE, tail[0].text)
            self.script.is_opaque |= not is_data and not is_program_known
            self.script.is_opaque |= at == 0 and tail[0].pattern is not None
            self._inner_script(tail, depth)

    def _inner_script(self, words: tuple[Word, ...], depth: int) -> None:
        """`sh -c` and `eval` run their arguments, and a shell with no script runs its stdin."""
        program, rest = os.path.basename(words[0].text), words[1:]
        texts = [word.text for word in rest]
        inner: tuple[Word, ...] = rest if program in ("eval", "trap") else ()
        if program in (*SHELLS, "source") or (words[0].text == "." and rest):
            operands = [
                word
                for before, word in zip(["", *texts], rest, strict=False)
                if not re.match("[-+]", word.text) and not re.fullmatch(r"[-+]\w*[oO]", before)
            ]
            if any(re.fullmatch(r"-\w*c\w*", text) for text in texts):
                inner = tuple(operands[:1])
            elif texts not in (["--version"], ["--help"]):
                reads_stdin = not operands or any(re.fullmatch(r"-\w*s\w*", t) for t in texts[:1])
                self.script.is_opaque |= reads_stdin or bool(re.match(r"<|/dev/", operands[0].text))
        if inner:
            self.script.is_opaque |= not all(word.known for word in inner)
            self.read(" ".join(word.text for word in inner), depth - 1)

    def _redirect(self, node: "Node") -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        targets = [self._word(child) for child in node.children_by_field_name("destination")]
        # Words after the first are the command's arguments, which the parser has misplaced.
        self.script.is_opaque |= len(targets) > (0 if operator.endswith("-") else 1)
        for target in targets[:1]:
            is_descriptor = operator in (">&", "<&") and re.fullmatch(r"\d+-?|-", target.text)
            if not is_descriptor and target.text not in ("/dev/null", "/dev/stdout", "/dev/stderr"):
                (self.script.reads if operator == "<" else self.script.writes).append(target)

    def _word(self, node: "Node") -> Word:
        source = _text(node)
        bare = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "_", source, flags=re.DOTALL)
        expanded = re.sub(r"\\.|'[^']*'", "", source) if '"' not in source else source
        self.script.is_opaque |= bool(re.search(r"\s", bare)) and not re.search(r"[$`(]", bare)
        if re.search(r"\$[^\s\"]|`", expanded) or re.search(r"[$(\[]|\{.*(,|\.\.)|[=:]~", bare):
            return self._unknown(source)
        try:
            [text] = shlex.split(source.replace("\\\n", "") if "'" not in source else source)
        except ValueError:
            return self._unknown(source)
        if bare.startswith("~"):
            if bare.partition("/")[0] != "~":
                return self._unknown(source)
            text = self.home + text[1:]
        if not re.search(r"[*?]", bare):
            return Word(text)
        # Quoted wildcards beside bare ones, and `.*`, which in an old bash matches `..`.
        is_mixed = len(re.findall(r"[*?]", bare)) != len(re.findall(r"[*?\[]", text))
        if is_mixed or re.search(r"(^|/)\.[*?]", text):
            return self._unknown(source)
        return Word(text, pattern=text)

    def _unknown(self, source: str) -> Word:
        import bracex

        text = re.sub(r"""['"]""", "", source)
        text = re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/|$)", lambda _: self.home, text)
        text = re.sub(r"^(\$PWD|\$\{PWD\}|\$\(pwd\))(?=/|$)", ".", text)
        try:
            guesses = () if re.search(r"[$`]|^~", text) else tuple(bracex.expand(text, limit=100))
        except bracex.ExpansionLimitException:
            guesses = ()
        return Word(source, known=False, guesses=guesses)


def _has_live_heredoc(node: "Node", source: bytes) -> bool:
    """Whether the parser may have missed something that bash would run in a here-document."""
    parts = {child.type: child for child in node.named_children}
    start, end = parts.get("heredoc_start"), parts.get("heredoc_end")
    delimiter = start and re.fullmatch(r"""(['"]?)(\w+)\1""", _text(start), re.ASCII)
    if not start or not end or not delimiter or node.children_by_field_name("argument"):
        return True
    last_line = re.compile(rb"\n%s(\n|\Z)" % delimiter[2].encode()).search(source, start.end_byte)
    if not last_line or last_line.start() + 1 != end.start_byte:  # where bash ends it
        return True
    body = source[start.end_byte : end.start_byte].partition(b"\n")[2]
    return not delimiter[1] and bool(re.search(rb"`|\$[(\[]|\$\{(?!\w+\})|\\\n", body))


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


# --- Cutting a line into pieces, and respelling its words ---


def pieces_of(script: Script, home: str) -> list[tuple[str, str]]:
    """Each command of the line, after the operator that joins it on. Empty if they need one shell.

    A `cd` that begins the line is repeated before each.
    """
    if script.is_opaque or script.has_control_flow or re.search(r"\$\{?[?!_$]", script.source):
        return []
    source, root = _syntax_tree(script.source)
    pieces, operator, start = [], ";", 0
    for begin, end, following in [*_joints(root), (len(source), len(source), ";")]:
        piece = parse(source[start:begin].decode().strip(), home)
        if piece.commands:
            pieces.append((operator, piece))
        operator, start = following, end
        if piece.is_opaque or operator == "&":
            return []
    commands = [command for _, piece in pieces for command in piece.commands]
    names = [command.words[0].text for command in commands]
    before = ""
    if pieces[1:] and names[0] == "cd" and pieces[1][0] == "&&" and not pieces[0][1].commands[1:]:
        before, names = f"{pieces.pop(0)[1].source} && ", names[1:]
    if len(commands) != len(script.commands) or not CHANGES_SHELL.isdisjoint(names):
        return []
    return [(operator, before + piece.source) for operator, piece in pieces]


def _joints(node: "Node") -> Iterator[tuple[int, int, str]]:
    for child in node.children:
        if child.type in ("&&", "||", ";", "&"):
            yield child.start_byte, child.end_byte, child.type
        elif node.type == "program":
            yield child.start_byte, child.start_byte, ";"
        if child.type in LISTS:
            yield from _joints(child)


def respelled(line: str, respell: Callable[[str], str]) -> str:
    """Each program, argument and redirected file goes through `respell`, as it is written."""
    source, root = _syntax_tree(line)
    text = bytearray(source)
    for word in sorted(_words(root), key=lambda word: word.start_byte, reverse=True):
        span = slice(*word.byte_range)
        text[span] = respell(source[span].decode()).encode(errors="surrogateescape")
    return line if text == source else text.decode(errors="surrogateescape")


def _words(node: "Node") -> Iterator["Node"]:
    """Of words within words, as in a substitution, only the innermost."""
    for child in node.named_children:
        inner = list(_words(child))
        is_word = node.type in ("command", "file_redirect") and child.type != "file_descriptor"
        yield from inner or ([child] if is_word else [])
