#!/usr/bin/env python3
"""Checks that imports run one way: between crates, between the layers of the node, and inside every crate.

Two modules may not import each other, directly or through others, unless one contains the other. An import of a name
that a parent passes on counts as an import of the module that defines it. Tests are not checked.
"""

import graphlib
import itertools
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# A crate may depend only on crates in earlier rows.
CRATE_LAYERS = [
    {"ids", "tasks", "deadline", "features"},
    {"api", "record", "manifest", "freshness"},
    {"log", "peers", "wording", "client", "formats"},
    {
        "log-embedded",
        "log-kafka",
        "log-conformance",
        "journal",
        "table",
        "input",
        "registry",
    },
    {"dispatch", "sql", "replica", "pool"},
    {"node"},
    {"weirgate"},
    {"bench", "campaign", "fuzz"},
]
# Only these modules of the node may name a library for HTTP or gRPC.
MAY_KNOW_TRANSPORTS = {"node", "grpc", "http", "peer_client"}
TRANSPORT_LIBRARY = re.compile(r"\b(?:tonic\w*|axum|tower|hyper)::")

# This is a path from the root of a crate, such as ("shard", "owner").
ItemPath = tuple[str, ...]


@dataclass
class Module:
    """This is one file of a crate, without its comments, its strings and its tests."""

    file: Path
    code: str
    # Each name that a `use` binds, with the path as it is written.
    bindings: dict[str, ItemPath] = field(default_factory=dict)
    globs: list[ItemPath] = field(default_factory=list)


Crate = dict[ItemPath, Module]


def expand_use(tree: str) -> Iterator[tuple[str, ItemPath]]:
    """Gives each name that the text of one `use` binds, with its path. A glob has the name `*`."""
    prefixes: list[ItemPath] = [()]
    path: ItemPath = ()
    name = ""
    tokens = iter(re.findall(r"[\w*]+|[{},]", tree + ","))
    for token in tokens:
        if token == "as":
            name = next(tokens)
        elif token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                whole = prefixes[-1] + (() if path == ("self",) else path)
                yield name or whole[-1], whole
            path, name = (), ""
            if token == "}":
                prefixes.pop()
        else:
            path += (token,)


def read_module(file: Path) -> Module:
    code = re.split(
        r"(?m)^#\[(?:cfg\(test\)\]\nmod \w+ \{|(?:tokio::)?test\])", file.read_text()
    )[0]
    code = re.sub(
        r'''(?s)//[^\n]*|r(#+)".*?"\1|'(?:\\.|[^\\'])'|"(?:\\.|[^"\\])*"''', "", code
    )
    use = re.compile(r"\buse ([^;<]+);")
    module = Module(file, code)
    for tree in use.findall(code):
        for name, path in expand_use(tree):
            if name == "*":
                module.globs.append(path[:-1])
            else:
                module.bindings[name] = path
    return module


def read_crate(source: Path) -> Crate:
    crate = {}
    for file in sorted(source.rglob("*.rs")):
        path = file.relative_to(source).with_suffix("").parts
        if "tests" not in path:
            crate[
                path[:-1]
                if path[-1] == "mod" or path in [("lib",), ("main",)]
                else path
            ] = read_module(file)
    return crate


def resolve(crate: Crate, user: ItemPath, path: ItemPath) -> ItemPath | None:
    """Gives the module that defines what `path` names in the module `user`, or None if it is in another crate."""
    if path[0] not in ("crate", "self", "super") and (*user, path[0]) not in crate:
        return None
    module = user
    for index, part in enumerate(path):
        if part == "crate":
            module = ()
        elif part == "super":
            module = module[:-1]
        elif (*module, part) in crate:
            module += (part,)
        elif part != "self":
            bound = crate[module].bindings.get(part)
            return (
                resolve(crate, module, bound + path[index + 1 :]) if bound else module
            )
    return module


def imports_of(crate: Crate, user: ItemPath) -> set[ItemPath]:
    module = crate[user]
    paths = [*module.bindings.values(), *module.globs]
    paths += [
        tuple(text.split("::"))
        for text in re.findall(r"\b(?:crate|super)(?:::\w+)+", module.code)
    ]
    # A glob also brings in whatever its module has imported.
    for glob in module.globs:
        source = resolve(crate, user, glob)
        if source is not None:
            paths += [
                (*glob, name)
                for name in crate[source].bindings
                if re.search(rf"\b{name}\b", module.code)
            ]
    return {
        found for path in paths if (found := resolve(crate, user, path)) is not None
    }


def sibling_imports(crate: Crate) -> Iterator[tuple[ItemPath, ItemPath, Path]]:
    """Gives each import as one between two modules with the same parent, with the file that has it."""
    for user, module in crate.items():
        for used in sorted(imports_of(crate, user)):
            for depth, (one, other) in enumerate(zip(user, used, strict=False)):
                if one != other:
                    yield user[: depth + 1], used[: depth + 1], module.file
                    break


def check_cycles(crate: Crate) -> Iterator[str]:
    graph: dict[ItemPath, dict[ItemPath, Path]] = defaultdict(dict)
    for user, used, file in sibling_imports(crate):
        graph[user].setdefault(used, file)
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            steps = itertools.pairwise(cycle)
            yield "a circle: " + ", and ".join(
                f"{graph[user][used]} imports {'::'.join(used)}" for user, used in steps
            )
            del graph[cycle[0]][cycle[1]]


def check_node(crate: Crate) -> Iterator[str]:
    """The layers are the headings in the node's lib.rs, from the top down."""
    layers = crate[()].file.read_text().split("// Layer: ")[1:]
    layer_of = {
        name: depth
        for depth, text in enumerate(layers)
        for name in re.findall(r"\bmod (\w+);", text)
    }
    for path, module in crate.items():
        if path and path[0] not in layer_of:
            yield f"{module.file} is in no layer of {crate[()].file}"
        if (
            path
            and path[0] not in MAY_KNOW_TRANSPORTS
            and TRANSPORT_LIBRARY.search(module.code)
        ):
            yield f"{module.file} names a library for HTTP or gRPC, and is no transport"
    for user, used, file in sibling_imports(crate):
        if len(user) == 1 and layer_of.get(used[0], 0) < layer_of.get(user[0], 0):
            yield f"{file} imports {used[0]}, which is in a higher layer"


def check_dependencies(folder: Path) -> Iterator[str]:
    layer_of = {
        name: depth for depth, names in enumerate(CRATE_LAYERS) for name in names
    }
    if folder.name not in layer_of:
        yield f"{folder} is not among the layers in {Path(__file__).name}"
        return
    for dependency in tomllib.loads((folder / "Cargo.toml").read_text()).get(
        "dependencies", {}
    ):
        name = dependency.removeprefix("weirgate-")
        if (
            name != dependency
            and name != "features"
            and layer_of.get(name, 0) >= layer_of[folder.name]
        ):
            yield f"{folder} depends on {dependency}, which is not in a lower layer"


def main() -> int:
    """Run it from the root of the project."""
    faults: list[str] = []
    for folder in [
        *sorted(Path("crates").iterdir()),
        Path("bench"),
        Path("campaign"),
        Path("fuzz"),
    ]:
        crate = read_crate(folder / "src")
        faults += check_dependencies(folder)
        faults += check_cycles(crate)
        if folder.name == "node":
            faults += check_node(crate)
    for fault in dict.fromkeys(faults):
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
