"""Rewrites a tool's JSON Schema into the part of the language that a provider accepts.

The result may allow more than the original. The tool's server still checks what it is given.
"""

import json
from collections.abc import Iterable
from itertools import count
from typing import Any
from urllib.parse import unquote

from minikit.models.model import Model
from typedefs import Json, as_object

UNIONS = ("anyOf", "oneOf", "allOf")
JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
MAX_DEPTH = 12
MAX_INLINED = 200  # references; without a limit, a few shared ones can multiply into millions
GEMINI_KEYWORDS = (
    *("type", "description", "nullable", "pattern", "default"),
    *("minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength"),
)


def normalise(schema: Json, model: Model) -> Json:
    top = _as_object(schema, schema, depth=0)
    return _simplified(top, schema) if "gemini" in model.name.lower() else _with_items(top, 0)


def for_grammar(schema: Json) -> Json:
    """Keeps only shapes, since a server that makes a grammar of it fails on much of the rest."""
    simple = _simplified(_as_object(schema, schema, depth=0), schema)
    return _shape({"properties": {}, "required": [], **simple})


def accepted_types(schema: Json, parameter: str) -> set[str]:
    """The JSON types that one of a tool's parameters takes. In doubt, it takes a string."""
    node = _simplified(_as_object(schema, schema, depth=0)["properties"].get(parameter), schema)
    return {str(branch.get("type", "string")) for branch in node.get("anyOf", [node])}


def _shape(node: Json) -> Json:
    if node.get("anyOf"):
        return {"anyOf": [_shape(branch) for branch in node["anyOf"]]}
    shape: Json = {"type": node["type"] if node.get("type") in JSON_TYPES else "string"}
    if "enum" in node and _are_plain(node["enum"]):
        shape["enum"] = node["enum"]
    if "items" in node:
        shape["items"] = _shape(node["items"])
    if "properties" in node and _are_plain(node["properties"]):
        shape["properties"] = {name: _shape(part) for name, part in node["properties"].items()}
        shape.update(required=node["required"], additionalProperties=False)
    return shape


def _are_plain(words: Iterable[str]) -> bool:
    """Whether JSON spells them without escapes, which break llama-cpp-python's grammars."""
    return all(json.dumps(word) == f'"{word}"' for word in words)


def _as_object(node: Any, root: Json, depth: int) -> Json:
    """One object with the properties of every branch: no provider takes a union at the top."""
    node = _dereferenced(node, root) if depth < MAX_DEPTH // 2 else {}
    properties = dict(as_object(node.get("properties")))
    required = _listing(node.get("required"))
    for union in UNIONS:
        branches = [_as_object(branch, root, depth + 1) for branch in _listing(node.get(union))]
        for branch in branches:
            for name, part in branch["properties"].items():
                known = properties.get(name, part)
                properties[name] = part if known == part else {"anyOf": [known, part]}
        needs = [branch.get("required", []) for branch in branches]
        always = any if union == "allOf" else all
        named = [name for names in needs for name in names]
        required = required + [name for name in named if always(name in n for n in needs)]
    dropped = (*UNIONS, "enum", "const", "not", "required", "$schema")
    flat = {key: value for key, value in node.items() if key not in dropped}
    flat.update(type="object", properties=properties)
    if required:
        flat["required"] = list(dict.fromkeys(map(str, required)))
    return flat


def _with_items(node: Any, depth: int) -> Any:
    """OpenAI rejects an array that does not say what it holds."""
    if not isinstance(node, dict) or depth > MAX_DEPTH:
        return node
    node = dict(node)
    if "array" in _types(node):
        node["items"] = _with_items(_item_schema(node), depth + 1)
    for key, value in node.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            node[key] = {name: _with_items(part, depth + 1) for name, part in value.items()}
        elif key in UNIONS:
            node[key] = [_with_items(part, depth + 1) for part in _listing(value)]
        elif key == "additionalProperties":
            node[key] = _with_items(value, depth + 1)
    return node


def _simplified(top: Any, root: Json) -> Json:
    """Gemini takes a subset of OpenAPI: no references, one type a value, enums of strings only."""
    inlined = count(1)

    def simplify(node: Any, within: tuple[str, ...], depth: int) -> Json:
        node = as_object(node)
        if reference := node.get("$ref"):
            if next(inlined) > MAX_INLINED or within.count(reference) > 1:
                return {"type": "object"}
            within, node = (*within, reference), _dereferenced(node, root)
        if depth > MAX_DEPTH:
            return {"type": "object"}

        def inner(part: Any) -> Json:
            return simplify(part, within, depth + 1)

        simple = {key: node[key] for key in GEMINI_KEYWORDS if key in node}
        if parts := _listing(node.get("allOf")):
            merged = inner(parts[0] if len(parts) == 1 else _as_object(node, root, 0))
            return {**merged, **simple}
        types = _types(node)
        branches = _listing(node.get("anyOf") or node.get("oneOf"))
        if len(types) > 1 and not branches:
            branches = [{**node, "type": kind} for kind in types]
        if branches and "properties" not in node:
            real = [inner(branch) for branch in branches if _types(as_object(branch)) != ["null"]]
            simple.pop("type", None)
            if len(real) < len(branches):
                simple["nullable"] = True
            return {**(real[0] if len(real) == 1 else {"anyOf": real}), **simple}

        simple["type"] = types[0] if types else "object" if "properties" in node else "string"
        choices = [node["const"]] if "const" in node else _listing(node.get("enum"))
        if choices and all(isinstance(choice, str) and choice for choice in choices):
            simple["enum"] = choices
        if simple["type"] == "array":
            simple["items"] = inner(_item_schema(node))
        if properties := as_object(node.get("properties")):
            simple["properties"] = {name: inner(part) for name, part in properties.items()}
            simple["required"] = [n for n in _listing(node.get("required")) if str(n) in properties]
        return simple

    return simplify(top, (), 0)


def _dereferenced(node: Any, root: Json) -> Json:
    """The node with the target of its `$ref` merged in. A target not in this schema is empty."""
    merged = dict(as_object(node))
    for _ in range(MAX_DEPTH):
        if "$ref" not in merged:
            break
        document, _, pointer = str(merged.pop("$ref")).partition("#")
        target: Any = {} if document else root
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = as_object(target).get(step.replace("~1", "/").replace("~0", "~"))
        merged = {**as_object(target), **merged}
    merged.pop("$ref", None)
    return merged


def _item_schema(node: Json) -> Json:
    items = node.get("items", node.get("prefixItems"))
    return {"anyOf": items} if isinstance(items, list) and items else as_object(items)


def _types(node: Json) -> list[str]:
    kind = node.get("type")
    return [kind] if isinstance(kind, str) else list(map(str, _listing(kind)))


def _listing(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
