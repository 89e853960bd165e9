"""Reads a transcript file: finds the current branch in its tree of lines, and mends what is torn.

The first pass keeps only a small index, and the second parses only the lines on the branch, so a
large file takes linear time and little memory.
"""

import codecs
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from minikit.host.transcript.messages import EXTRA_FIELD, blocks_in, is_well_formed
from typedefs import Json, SetupError, as_object

MAX_FILE_BYTES = 2 * 1024**3
MESSAGES = ("user", "assistant")
CHAINED = (*MESSAGES, "system", "attachment")


@dataclass(slots=True, eq=False)
class Node:
    offset: int
    number: int
    kind: str  # one of CHAINED, "boundary" for a compaction, or "other"
    parent: "Node | None" = None  # for a boundary, the line that it follows
    reply: "list[Node] | None" = None  # all the lines of its reply, shared between them
    answers: "tuple[list[Node], ...]" = ()  # for each of its calls, the lines that answer it


def parse_line(raw: bytes) -> Json | None:
    """The record on a line, or None if it is damaged."""
    text = raw.strip(b"\0 \t\r\n\x1a").removeprefix(codecs.BOM_UTF8).decode("utf-8", "replace")
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or not isinstance(line.get("type"), str):
        return None
    message = line.get("message")
    has_content = isinstance(message, dict) and "content" in message
    return line if has_content or line["type"] not in MESSAGES else None


@dataclass(frozen=True)
class Branch:
    file: BinaryIO
    offsets: Sequence[int]
    tip: str | None  # the uuid of the line that the next one follows
    session_id: str | None
    repairs: list[str]

    def lines(self) -> Iterator[Json]:
        return (_line_at(self.file, offset) for offset in self.offsets)


def current_branch(path: Path, file: BinaryIO, *, whole: bool = False) -> Branch:
    """The branch since its last compaction, or with `whole` from its beginning."""
    return _Index(path, file).branch(whole)


def branch_ending_at(tip: str, path: Path, file: BinaryIO) -> Branch:
    return _Index(path, file, tip).branch(whole=False)


class _Index:
    def __init__(self, path: Path, file: BinaryIO, tip: str | None = None) -> None:
        self.path = path
        self.repairs: list[str] = []
        self.session_id: str | None = None
        self._file = file
        self._nodes: list[Node] = []
        self._by_uuid: dict[str, Node] = {}
        self._sidechain: set[Node] = set()
        self._orphans: list[tuple[int, str]] = []  # a node's position, and the parent that it names
        self._roots: list[int] = []  # the positions of the nodes whose parent is null
        self._last_undo = 0  # the number of the latest line that /undo wrote
        self._open_replies: dict[str, list[Node]] = {}
        self._answers: dict[str, list[Node]] = {}  # for the latest call with each id
        self._leaf: str | None = None
        self._index()
        if self._is_unchained():
            self._orphans += [(position, "") for position in self._roots]
        self._adopt_orphans()
        self._tip = self._find_tip() if tip is None else self._by_uuid.get(tip)

    def branch(self, whole: bool) -> Branch:
        chain = self._chain(whole)
        if chain and chain[0].kind == "boundary" and not whole:
            chain = self._with_kept_messages(chain)
        kept = [node for node in self._with_siblings(chain) if node.kind != "other"]
        self._report_left_out(kept)
        offsets = array("q", (node.offset for node in kept))
        tip = self._load(self._tip).get("uuid") if self._tip else None
        for node in self._nodes:  # without their cycles, they are freed before the lines are loaded
            node.parent, node.reply, node.answers = None, None, ()
        return Branch(self._file, offsets, tip, self.session_id, self.repairs)

    def _load(self, node: Node) -> Json:
        return _line_at(self._file, node.offset)

    def _index(self) -> None:
        self._check_form()
        offset, damaged = 0, []
        foreign = 0  # the first line that no agent would have written
        for number, raw in enumerate(self._file, 1):
            line = parse_line(raw)
            if line:
                self._add(line, offset, number)
                if not self._nodes and not line.keys() & {"sessionId", "leafUuid", "messageId"}:
                    foreign = foreign or number
                if not raw.isascii() and not _is_utf8(raw):
                    self.repairs.append(f"{self.path}:{number}: replaced bytes that are not UTF-8")
            elif raw.strip():
                damaged.append(number)
                foreign = foreign or (0 if _is_torn_record(raw) else number)
            offset += len(raw)
        if foreign and not self._nodes:
            raise SetupError(
                f"{self.path}:{foreign}: this is not a transcript. Name a file that has "
                "one of Claude Code's records on each line, with LF or CRLF line endings."
            )
        self.repairs += [f"{self.path}:{number}: skipped a damaged line" for number in damaged]

    def _check_form(self) -> None:
        if self._file.seek(0, 2) > MAX_FILE_BYTES:
            raise SetupError(f"{self.path} is over 2 GB. Start a new conversation.")
        self._file.seek(0)
        start = self._file.read(4)
        self._file.seek(0)
        if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{"):
            raise SetupError(f"{self.path}:1: the file is saved as UTF-16. Save it as UTF-8.")

    def _add(self, line: Json, offset: int, number: int) -> None:
        if line["type"] == "last-prompt":
            self._leaf = _string(line.get("leafUuid")) or self._leaf
        uuid = _string(line.get("uuid"))
        if uuid is None and line["type"] not in MESSAGES:
            return
        self.session_id = _string(line.get("sessionId")) or self.session_id
        node = Node(offset, number, _kind(line))
        self._link(node, line)
        if node.kind in MESSAGES:
            self._note_message(node, line["message"])
        if line.get("isSidechain"):
            self._sidechain.add(node)
        self._nodes.append(node)
        if uuid is not None:
            self._by_uuid[uuid] = node

    def _link(self, node: Node, line: Json) -> None:
        parent = line.get("logicalParentUuid" if node.kind == "boundary" else "parentUuid", "")
        is_undo = "rewound" in as_object(line.get(EXTRA_FIELD))
        if is_undo:
            self._last_undo = node.number
        if parent is not None:
            node.parent = self._by_uuid.get(str(parent))
            if node.parent is None:
                self._orphans.append((len(self._nodes), str(parent)))
        elif not is_undo:
            self._roots.append(len(self._nodes))

    def _note_message(self, node: Node, message: Json) -> None:
        if not is_well_formed(message["content"]):
            self.repairs.append(f"{self.path}:{node.number}: left out malformed content")
        blocks = blocks_in(message["content"])
        calls: dict[str, list[Node]] = {b["id"]: [] for b in blocks if b["type"] == "tool_use"}
        node.answers = tuple(calls.values())
        self._answers |= calls
        answered = [b["tool_use_id"] for b in blocks if b["type"] == "tool_result"]
        for call_id in answered:
            self._answers.get(call_id, []).append(node)
        if node.kind == "user" and not answered:
            self._open_replies.clear()  # an id that comes again after a prompt is another reply
        if node.kind == "assistant":
            reply_id = _string(message.get("id"))
            node.reply = self._open_replies.setdefault(reply_id, []) if reply_id else []
            node.reply.append(node)

    def _main_nodes(self) -> list[Node]:
        """Those of the main agent, or all in a sub-agent's own file."""
        return [node for node in self._nodes if node not in self._sidechain] or self._nodes

    def _is_unchained(self) -> bool:
        """Whether the file's writer names no parents, so that a null starts no new branch.

        The first two messages decide, so the answer holds once chained lines have been added.
        """
        messages = (node for node in self._main_nodes() if node.kind in MESSAGES)
        unresolved = {self._nodes[position] for position, parent in self._orphans if parent}
        return not any(node.parent or node in unresolved for node in islice(messages, 2))

    def _adopt_orphans(self) -> None:
        """A line whose parent is nowhere in the file follows the line before it."""
        for position, parent in self._orphans:
            node = self._nodes[position]
            node.parent = self._by_uuid.get(parent)
            if node.parent or node.kind == "other":
                continue
            earlier = (self._nodes[at] for at in range(position - 1, -1, -1))
            kin = (n for n in earlier if (n in self._sidechain) == (node in self._sidechain))
            node.parent = next((n for n in kin if n.kind != "other"), None)
            if node.parent and parent and node.kind != "boundary":
                self.repairs.append(
                    f"{self.path}:{node.number}: its parent is missing; "
                    f"joined it to line {node.parent.number}"
                )

    def _find_tip(self) -> Node | None:
        """The last line written, among the descendants of the leaf if one is named."""
        nodes = self._main_nodes()
        if leaf := self._by_uuid.get(self._leaf or ""):
            family = {leaf, *(leaf.reply or ())}
            for node in nodes:
                if node.parent in family:
                    family.add(node)
            nodes = [node for node in nodes if node in family] or nodes
        # A boundary with nothing after it lost its summary in a crash, and so does not count.
        tip = next((node for node in reversed(nodes) if node.kind in CHAINED), None)
        return tip or leaf

    def _chain(self, whole: bool) -> list[Node]:
        chain: dict[Node, None] = {}
        node = self._tip
        while node and node not in chain:
            chain[node] = None
            if node.kind == "boundary" and not whole:
                break
            node = node.parent
        return list(reversed(chain))

    def _report_left_out(self, kept: list[Node]) -> None:
        """Name the messages on other branches, unless a summary or an /undo accounts for them."""
        start = max([self._last_undo, *(node.number for node in kept if node.kind == "boundary")])
        others = set(self._by_uuid.values())  # a line that is repeated counts once
        others.difference_update(kept)
        numbers = [
            node.number
            for node in self._main_nodes()
            if node in others and node.kind in MESSAGES and node.number > start
        ]
        if numbers:
            count = (
                "1 message that is" if len(numbers) == 1 else f"{len(numbers)} messages that are"
            )
            notice = f"{self.path}:{numbers[0]}: left out {count} not on the current branch"
            self.repairs.insert(0, notice)  # only the first few are shown

    def _with_kept_messages(self, chain: list[Node]) -> list[Node]:
        """Claude Code names lines from before a compaction that belong after its summary."""
        metadata = as_object(self._load(chain[0]).get("compactMetadata"))
        named = as_object(metadata.get("preservedMessages"))
        segment = as_object(metadata.get("preservedSegment"))
        uuids = named.get("uuids")
        if isinstance(uuids, list):
            kept = [self._by_uuid[uuid] for uuid in map(str, uuids) if uuid in self._by_uuid]
        else:
            kept = self._segment(str(segment.get("headUuid")), str(segment.get("tailUuid")))
        anchor = self._by_uuid.get(str((named or segment).get("anchorUuid")))
        at = chain.index(anchor) + 1 if anchor and anchor in chain else 2
        return list(dict.fromkeys(chain[:at] + kept + chain[at:]))

    def _segment(self, head: str, tail: str) -> list[Node]:
        segment: dict[Node, None] = {}
        node = self._by_uuid.get(tail)
        while node and node not in segment:
            segment[node] = None
            if node is self._by_uuid.get(head):
                return list(reversed(segment))
            node = node.parent
        return []

    def _with_siblings(self, chain: list[Node]) -> Iterator[Node]:
        """The chain, and the parallel calls and results that hang beside it."""
        on_chain = set(chain)
        done: set[Node] = set()
        for node in chain:
            if node in done:
                continue
            reply = node.reply or [node]
            done.update(reply)
            yield from reply
            for results in (results for line in reply for results in line.answers):
                if results and on_chain.isdisjoint(results):
                    on_chain.add(results[0])
                    yield results[0]


def _line_at(file: BinaryIO, offset: int) -> Json:
    file.seek(offset)
    return parse_line(file.readline()) or {"type": "damaged"}


def _kind(line: Json) -> str:
    if line.get("subtype") == "compact_boundary":
        return "boundary"
    return next((kind for kind in CHAINED if kind == line["type"]), "other")


def _is_torn_record(raw: bytes) -> bool:
    start = raw.strip(b"\0\r\n")
    openings = (b'{"parentUuid"', b'{"type"')
    is_start = any(start.startswith(text) or text.startswith(start) for text in openings)
    return is_start and b"}\r{" not in start  # not many records, with CR alone between them


def _is_utf8(raw: bytes) -> bool:
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) else None
