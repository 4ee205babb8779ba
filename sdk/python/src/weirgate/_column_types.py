"""Parses the types that the server gives for columns."""

import re
from dataclasses import dataclass, field

_TOKEN = re.compile(r""""(?:[^"]|"")*"|'(?:[^']|'')*'|\[\]|[(),]|[^\s(),\[]+""")


@dataclass
class ColumnType:
    name: str
    # A decimal's digits and scale, or a time's or a timestamp's digits of a second.
    numbers: list[int] = field(default_factory=list)
    fields: dict[str, "ColumnType"] = field(default_factory=dict)
    # Set for a list.
    item: "ColumnType | None" = None
    # This is set for a map whose type says what its values are, as `MAP(TEXT, DOUBLE)` does and `MAP` does not.
    value: "ColumnType | None" = None


def parse_type(text: str) -> ColumnType:
    return _parse(["", *reversed(_TOKEN.findall(text))])


def _parse(tokens: list[str]) -> ColumnType:
    """Takes one type from the end of `tokens`, which are in reverse."""
    kind = ColumnType(tokens.pop())
    if tokens[-1] == "(":
        tokens.pop()
        while (token := tokens.pop()) != ")":
            if token == ",":
                continue
            if kind.name == "STRUCT":
                kind.fields[token[1:-1].replace('""', '"') if token.startswith('"') else token] = _parse(tokens)
            elif kind.name == "MAP":
                # The token begins the type of the keys, which are always text in an answer. A comma follows that type.
                tokens.append(token)
                _parse(tokens)
                tokens.pop()
                kind.value = _parse(tokens)
            else:
                kind.numbers.append(int(token))
    while tokens[-1] == "[]":
        tokens.pop()
        kind = ColumnType("LIST", item=kind)
    # A format says how records spell a date or a timestamp. An answer always has ISO 8601.
    if tokens[-1] == "FORMAT":
        del tokens[-2:]
    return kind
