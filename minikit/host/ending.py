"""Runs that only a tool may end: `--require-finish` and `--json-schema`."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from minikit.common.files import parse_json, read_text
from minikit.config.settings import Settings
from minikit.host.transcript.writer import Transcript
from minikit.mcp.functions import ToolsOnly
from minikit.prompts import prompt
from typedefs import Json, Outcome, SetupError, Tool, ToolResult, text_block

MAX_MISSES = 5
SUMMARY = {"type": "object", "properties": {"summary": {"type": "string"}}, "required": ["summary"]}


class Ending(ToolsOnly):
    """The server of StructuredOutput and Finish."""

    def __init__(self, settings: Settings) -> None:
        self.tool = "Finish" if settings.require_finish else None
        self.misses = 0  # in this run: answers in plain text, or that did not fit the schema
        self._settings = settings
        self._schema: Json = SUMMARY
        if settings.json_schema is not None:
            self.tool, self._schema = "StructuredOutput", _checked_schema(settings)
        # A tool's arguments are always an object, so any other value travels inside one.
        self._is_wrapped = self._schema.get("type") != "object"

    def checked(self, outcome: Outcome) -> Outcome:
        """Under a schema only a value that fits is an answer, whatever ended the run."""
        if self.tool != "StructuredOutput" or outcome.status != "done":
            return outcome
        with suppress(ValueError):
            if not self._faults(value := json.loads(outcome.text)):
                return replace(outcome, structured_output=value)
        text = f"The run ended with no answer for the schema: {outcome.text}"
        return Outcome("failed", text, reason="schema")

    def demand(self, transcript: Transcript) -> None:
        self.misses += 1
        transcript.add_note([text_block(prompt("loop/ending_required", tool=self.tool))])

    def given_up(self) -> Outcome | None:
        if self.misses < MAX_MISSES:
            return None
        if self.tool == "StructuredOutput":
            text = f"No answer fitted the JSON schema in {MAX_MISSES} tries."
            return Outcome("failed", text, reason="schema")
        if self._settings.max_turns is None:
            text = f"The model answered {MAX_MISSES} times and never called Finish."
            return Outcome("limit", text, reason="no_finish")
        return None

    async def list_tools(self) -> list[Tool]:
        if self.tool is None:
            return []
        schema = self._schema
        if self._is_wrapped:
            shared: Json = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
            schema |= shared
        return [Tool(self.tool, prompt(f"tools/{self.tool}"), schema, read_only=True)]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        value = arguments.get("value") if self._is_wrapped else arguments
        is_missing = self._is_wrapped and "value" not in arguments
        if faults := ["value is missing"] if is_missing else self._faults(value):
            self.misses += 1
            return ToolResult.error(prompt("loop/wrong_arguments", faults="; ".join(faults)))
        text = arguments["summary"] if name == "Finish" else json.dumps(value, ensure_ascii=False)
        return ToolResult([text_block(text)], ends_run=True)

    def _faults(self, value: Any) -> list[str]:
        from jsonschema.validators import validator_for
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        # With a registry of its own, the validator fetches no $ref from the network.
        validator = validator_for(self._schema)(self._schema, registry=Registry())
        try:
            return [f"{e.json_path}: {e.message[:300]}" for e in validator.iter_errors(value)][:10]
        except Unresolvable as error:
            return [f"the schema's own reference {error.ref} leads nowhere"]


def _checked_schema(settings: Settings) -> Json:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    given = settings.json_schema or ""
    is_file = os.path.isfile(settings.cwd / given)
    if not is_file and not given.startswith("{"):
        raise SetupError(f"--json-schema: there is no file {given[:80]}. Give a file, or the JSON.")
    schema = parse_json(read_text(settings.cwd / given) if is_file else given, "--json-schema")
    try:
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise SetupError(
            f"--json-schema is not valid at {error.json_path}: {error.message}."
        ) from None
    return schema
