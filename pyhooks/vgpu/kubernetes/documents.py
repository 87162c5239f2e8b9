"""Turn a YAML or JSON file into its documents."""

from __future__ import annotations

import json
import sys
from typing import Any

import yaml

from vgpu.errors import VgpuError

LIMIT_BYTES = 4 << 20


class ManifestError(VgpuError):
    """A manifest cannot be read."""


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuse a repeated key, as kubectl does: it usually means that `---` is missing."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r:.60} is given twice; is --- missing between two objects?"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        super().flatten_mapping(node)
        # Merging repeats keys, and merges of merges would repeat them exponentially. The last one counts.
        unique = {
            key.value if isinstance(key, yaml.ScalarNode) else key: (key, value) for key, value in node.value
        }
        node.value = list(unique.values())


# Kubernetes has no such types: to it, a date or a lone "=" is text.
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def read_documents(file: str) -> list[Any]:
    """The documents of a file, or of standard input for `-`."""
    try:
        with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as stream:
            data = stream.read(LIMIT_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"cannot read {file}: {error.strerror}", "name YAML or JSON files") from error
    if len(data) > LIMIT_BYTES:
        raise ManifestError(f"{file} is larger than {LIMIT_BYTES >> 20} MiB", "split it")
    try:
        text = data.decode(json.detect_encoding(data), "replace")
        return _json_documents(text) or list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ManifestError(f"{file}{line}: {error.problem}", _yaml_fix(text, str(error.problem))) from error
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        raise ManifestError(f"{file} is neither YAML nor JSON: {str(error).splitlines()[0]:.200}") from error


def _json_documents(text: str) -> list[Any]:
    """JSON comes first because YAML takes neither its tabs nor several values in a row."""
    decoder, documents, position = json.JSONDecoder(), [], 0
    text = text.strip()
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError:
            return []
        documents.append(document)
    return documents


def _yaml_fix(text: str, problem: str) -> str:
    if "\\t" in problem:
        return "indent with spaces, not tabs"
    if "\xa0" in text:
        return "retype its no-break spaces"
    if text.lstrip().startswith(("{", "[", "//")) and "{{" not in text:
        return "JSON takes no comments, and needs a comma between values"
    return "render a template first, with helm template" if "{{" in text else "correct the YAML or JSON there"
