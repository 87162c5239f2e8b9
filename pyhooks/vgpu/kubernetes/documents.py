"""Turn a YAML or JSON file into its documents, which are small enough to walk with no further care."""

from __future__ import annotations

import gc
import json
import re
from typing import Any

import yaml

from vgpu.errors import VgpuError

# These hold for the file, and again for what it becomes once its aliases and merge keys are written out.
LIMIT_BYTES = 4 << 20
LIMIT_VALUES = 200_000
LIMIT_DEPTH = 100

_LONGEST_NUMBER = 100


class ManifestError(VgpuError):
    """A manifest cannot be read."""


class _TooLargeError(Exception):
    """Says which limit was passed."""


def _check_size(values: int, depth: int = 0, characters: int = 0) -> None:
    if values > LIMIT_VALUES:
        raise _TooLargeError(f"holds more than {LIMIT_VALUES:,} values")
    if depth > LIMIT_DEPTH:
        raise _TooLargeError(f"is nested more than {LIMIT_DEPTH} deep")
    if characters > LIMIT_BYTES:
        raise _TooLargeError(f"is larger than {LIMIT_BYTES >> 20} MiB")


class _Loader(yaml.CSafeLoader):
    _pairs_handled = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuse a repeated key, as kubectl does: it usually means that `---` is missing."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r:.60} is given twice; is --- missing between two objects?"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        # Unlike an alias, a merge copies while the file loads. PyYAML calls this for each mapping it copies.
        self._pairs_handled += len(node.value) * max(1, len(node.value) - len(seen))
        _check_size(self._pairs_handled)
        super().flatten_mapping(node)
        # Merging repeats keys, and merges of merges would repeat them exponentially. The last one counts.
        unique = {
            key.value if isinstance(key, yaml.ScalarNode) else key: (key, value) for key, value in node.value
        }
        node.value = list(unique.values())

    def construct_number(self, node: yaml.ScalarNode) -> object:
        """An endless number stays text, since Python is slow to convert one and refuses to print it.

        So does a PCI address such as 0000:05:00.0, which PyYAML, unlike Kubernetes, reads in base 60.
        """
        is_text = len(node.value) > _LONGEST_NUMBER or ":" in node.value
        return (
            self.construct_scalar(node)
            if is_text
            else yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        )


# Kubernetes has only JSON's types: to it, a date or a lone "=" is text.
_CONSTRUCTORS: dict[str, Any] = {
    "int float": _Loader.construct_number,
    "timestamp value binary": _Loader.construct_yaml_str,
    "omap pairs": _Loader.construct_yaml_seq,
    "set": _Loader.construct_yaml_map,
}
for _tags, _construct in _CONSTRUCTORS.items():
    for _tag in _tags.split():
        _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _construct)


def read_documents(file: str) -> list[Any]:
    """The documents of a file, or of standard input for `-`."""
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
            data = stream.read(LIMIT_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"cannot read {file}: {error.strerror}", "name YAML or JSON files") from error
    if len(data) > LIMIT_BYTES:
        raise ManifestError(f"{file} is larger than {LIMIT_BYTES >> 20} MiB", "split it")
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        documents = _json_documents(text) or _yaml_documents(text)
        _check_expanded_size(documents)
    except _TooLargeError as error:
        problem = f"{file} {error}, with any aliases written out"
        raise ManifestError(problem, "split it, or repeat less with * and <<") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        raise ManifestError(f"{file}, line {line + 1}: {error.problem}", _yaml_fix(text, line)) from error
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # PyYAML lets Python's own errors out when a value does not suit its tag, as in `!!int ''`.
        raise ManifestError(f"{file} is neither YAML nor JSON: {str(error).splitlines()[0]:.200}") from error
    return documents


def _json_documents(text: str) -> list[Any]:
    """JSON comes first because YAML takes neither its tabs nor several values in a row."""
    decoder, start, end = json.JSONDecoder(), re.compile(r"\S"), 0
    documents: list[Any] = []
    while found := start.search(text, end):
        try:
            document, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError:
            return []
        documents.append(document)
        _check_size(len(documents))
    return documents


def _yaml_documents(text: str) -> list[Any]:
    # Loading takes much memory for each value, and C stack for each level. So count first, keeping nothing.
    values = depth = 0
    for event in yaml.parse(text, _Loader):
        values += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_size(values, depth)
    gc.disable()  # it would walk the growing tree again and again, which doubles the time
    try:
        return list(yaml.load_all(text, _Loader))
    finally:
        gc.enable()


def _check_expanded_size(documents: list[Any]) -> None:
    """An alias loads as a reference, which costs nothing until someone follows it."""
    level, values, depth, characters = documents, 0, 0, 0
    while level:
        below: list[Any] = []
        for value in level:
            if isinstance(value, (list, dict)):
                below += [*value, *value.values()] if isinstance(value, dict) else value
                _check_size(values + len(below), depth)
            elif isinstance(value, str):
                characters += len(value)
        level, values, depth = below, values + len(below), depth + 1
    _check_size(values, characters=characters)


def _yaml_fix(text: str, line: int) -> str:
    if any(re.match(" *\t", row) for row in text.splitlines()[line : line + 1]):
        return "indent with spaces, not tabs"
    if text.lstrip().startswith("```"):
        return "remove the lines of ``` around it"
    if "\xa0" in text:
        return "retype its no-break spaces"
    if text.lstrip().startswith(("{", "[", "//")) and "{{" not in text:
        return "JSON takes no comments, and needs a comma between values"
    return "render a template first, with helm template" if "{{" in text else "correct the YAML or JSON there"
