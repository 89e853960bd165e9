"""Cuts a command line into pieces that can run apart, and respells the paths in one."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from minikit.workspace.permissions.script import Script, parse, syntax_tree

if TYPE_CHECKING:
    from tree_sitter import Node

LISTS = ("program", "list", "pipeline", "redirected_statement")  # as the parser nests them
# After one of these, a later command needs the same shell.
CHANGES_SHELL = {
    *("cd", "pushd", "popd", "source", ".", "set", "shopt", "umask", "ulimit", "alias"),
    *("eval", "exec", "exit", "read", "trap"),
}


def pieces_of(script: Script, home: str) -> list[tuple[str, str]]:
    """Each command of the line, after the operator that joins it on. Empty if they need one shell.

    A `cd` that begins the line is repeated before each.
    """
    if script.is_opaque or script.has_control_flow or re.search(r"\$\{?[?!_$]", script.source):
        return []
    source, root = syntax_tree(script.source)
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
    source, root = syntax_tree(line)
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
