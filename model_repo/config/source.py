"""A `config.pbtxt`: its message, and the line that each of its fields stands on."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.ipc.link import Config
from tercet.model_repo.ipc.problems import FieldPath, LoadError, Problem

UNREADABLE = "\N{REPLACEMENT CHARACTER}"
NOT_UTF8 = "this line is not UTF-8, so some of its characters are replaced"
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|[][{}<>]""")


@dataclass(frozen=True, slots=True)
class ConfigSource:
    path: Path
    text: str | None  # It is None if there is no such file.

    @classmethod
    def read(cls, folder: Path, name: str = "") -> "ConfigSource":
        """Read `configs/NAME.pbtxt` if the folder has that file, or else `config.pbtxt`."""
        path = folder / "configs" / f"{name}.pbtxt"
        if not (name and path.is_file()):
            path = folder / "config.pbtxt"
        try:
            return cls(path, path.read_text("utf-8-sig", errors="replace"))
        except FileNotFoundError:
            return cls(path, None)

    def parse(self, notes: list[Problem] | None = None) -> Any:
        """Parse the text, and add to `notes` each flaw that Triton tolerates."""
        text, notes = self.text or "", [] if notes is None else notes
        if line := next((line for token, line in _tokens(text) if UNREADABLE in token), None):
            notes.append(Problem(NOT_UTF8, "save it as UTF-8", str(self.path), line))
        try:
            try:
                return text_format.Parse(text, ModelConfig())
            except text_format.ParseError as error:
                if not (found := re.search('should not have multiple "(.+?)"', str(error))):
                    raise
                message = f"'{found[1]}' is given twice, and the last one counts"
                notes.append(Problem(message, "remove one", str(self.path), error.GetLine()))
                return text_format.Merge(text, ModelConfig())
        except text_format.ParseError as error:
            message, line = re.sub(r"^\d+:\d+ : ", "", str(error)), error.GetLine()
            hint = _syntax_hint(message)
            if UNREADABLE in text.split("\n")[(line or 1) - 1].partition("#")[0]:
                message, hint = "the file is not UTF-8 text", "save it as UTF-8"
            raise LoadError(Problem(message, hint, str(self.path), line)) from None

    def lines(self) -> dict[FieldPath, int]:
        """Return the line of each field that the file sets."""
        lines: dict[FieldPath, int] = {}
        _index(_tokens(self.text or ""), ModelConfig.DESCRIPTOR, (), lines)
        return lines

    def locate(self, problem: Problem) -> Problem:
        """Give a problem that names only a field the file and line of that field."""
        if problem.file:
            return problem
        if self.text is None:
            return msgspec.structs.replace(problem, file=str(self.path.parent))
        lines, path = self.lines(), problem.field
        while path and path not in lines:
            path = path[:-1]
        return msgspec.structs.replace(problem, file=str(self.path), line=lines.get(path))

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Locate the problem of a `LoadError` that leaves the block."""
        try:
            yield
        except LoadError as error:
            raise LoadError(self.locate(error.problem)) from None


def to_json(message: Any) -> Config:
    """Convert a message to Triton's JSON, which has defaults, and 64-bit integers as numbers."""
    result: Config = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if is_map(field):
            values = field.message_type.fields_by_name["value"]
            result[field.name] = {
                str(key): _json_value(values, value[key]) for key in sorted(value)
            }
        elif field.is_repeated:
            result[field.name] = [_json_value(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            result[field.name] = _json_value(field, value)
    return result


def _json_value(field: Any, value: Any) -> Any:
    if field.message_type is not None:
        return to_json(value)
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value


def is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    for number, line in enumerate(text.split("\n"), 1):
        yield from ((token, number) for token in _TOKEN.findall(line) if token[0] != "#")


def _index(
    tokens: Iterator[tuple[str, int]],
    kind: Descriptor,
    path: FieldPath,
    lines: dict[FieldPath, int],
) -> str:
    """Note where the fields of one message stand, in text that parses. Return its `key`, if any.

    Protobuf's parser keeps no positions.
    """
    counts: Counter[str] = Counter()
    field: Any = None
    key = ""
    for token, line in tokens:
        if token in ("}", ">"):
            break
        if token in ("{", "<"):
            inner = (*path, field.name)
            if field.is_repeated:
                inner += (counts[field.name],)
                counts[field.name] += 1
                lines[inner] = line
            if entry := _index(tokens, field.message_type, inner, lines):
                lines[(*path, field.name, entry)] = line
        elif token in kind.fields_by_name:
            field = kind.fields_by_name[token]
            lines.setdefault((*path, token), line)
        elif field.name == "key":
            key = token.strip("\"'")
    return key


def _syntax_hint(message: str) -> str:
    pool = ModelConfig.DESCRIPTOR.file.pool
    if found := re.search(r'Message type "(.+?)" has no field named "(.+?)"', message):
        known = list(pool.FindMessageTypeByName(found[1]).fields_by_name)
    elif found := re.search(r'Enum type "(.+?)" has no value named (\w+)', message):
        known = list(pool.FindEnumTypeByName(found[1]).values_by_name)
    else:
        return "the file is in protobuf's text format: check this line's value, quotes and brackets"
    spellings = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(found[2].lower(), spellings, 1):
        return f"did you mean {spellings[close[0]]}?"
    return f"expected one of {', '.join(known)}"
