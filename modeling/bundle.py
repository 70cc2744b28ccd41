"""Turns each folder of the source into one published file, with only what a family imports.

This file is not published. There, `checkpoint/code.py` takes its place, and copies itself.
"""

import ast
import builtins
import posixpath
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from textwrap import indent
from typing import NamedTuple

from ..configuration.configuration_common import CheckedConfig
from ..configuration.version import __version__
from .checkpoint.code import sealed


class Part(NamedTuple):
    job: str
    disk: str = "no"
    native_code: str = "no"


# In reading order. A file imports only from those after it, but the kernels build on `ops`.
PARTS = {
    "model": Part("The architecture: one layer, and the model classes"),
    "moe": Part(
        "Routing, the experts, their loading rules, the multi-token head", "reads the checkpoint"
    ),
    "generation": Part("The decode loop behind `generate()`, and its drafters"),
    "hf": Part(
        "The transformers interface: batches, task heads, the loss, saving", "writes what you save"
    ),
    "checkpoint": Part(
        "Checks a checkpoint against its config",
        "reads the checkpoint, its own code and the memory limit",
    ),
    "layers": Part("Attention, RoPE, the MLP, norms, packed weights"),
    "engine": Part("Picks kernels or modules, checks the kernels, records decode steps"),
    "cache": Part("The KV cache, and which keys each token sees"),
    "ops": Part("Every op in plain torch; the FlashAttention calls"),
    "cpu": Part(
        "The ops as Numba kernels",
        "caches compiled kernels",
        "compiles kernels; calls torch's thread pool and libc",
    ),
    "cuda": Part("The ops as Triton kernels", "caches compiled kernels", "compiles kernels"),
    "private": Part(
        "The private names of torch and transformers that we use, and their checks",
        "asks transformers for files",
    ),
    "config": Part("Stock's config class, plus validation", "reads config.json"),
}
STAND_INS = {"modeling/bundle": "modeling/checkpoint/code"}
OPTIONAL_PACKAGES = ("llvmlite", "numba", "triton")
LINE_LENGTH = 100
HEADER = """\
# exaone-ernie {version}
# Copyright the exaone-ernie authors. SPDX-License-Identifier: Apache-2.0
# You may use this file only under the Apache License, Version 2.0, which provides it "as is",
# without warranties or conditions of any kind: https://www.apache.org/licenses/LICENSE-2.0
"""
Import = ast.Import | ast.ImportFrom


def file_name(part: str) -> str:
    return f"exaone_ernie_{part}.py"


def part_of(path: str) -> str:
    folder, name = posixpath.split(path)
    if folder == "modeling":
        return "model" if name.startswith("modeling_") else name
    return "config" if folder == "configuration" else posixpath.basename(folder)


def read_source(path: str) -> str:
    top, _, rest = path.partition("/")
    package = __name__.rsplit(".", 2)[0]
    return (files(f"{package}.{top}") / f"{rest}.py").read_text(encoding="utf-8")


class Module:
    """A source file. Its `path` is like "modeling/cache/store"."""

    def __init__(self, path: str) -> None:
        self.path, self.part = path, part_of(path)
        self.text = read_source(path)
        self.tree = ast.parse(self.text)
        self.imports = [node for node in self.tree.body if isinstance(node, Import)]
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, ast.ImportFrom))
        self.relative = {node: self._resolve(node) for node in nodes if node.level}

    def _resolve(self, node: ast.ImportFrom) -> str:
        assert node.module, f"{self.path}: import names, not modules"
        path = posixpath.normpath(
            posixpath.join(self.path, *[".."] * node.level, *node.module.split("."))
        )
        return STAND_INS.get(path, path)

    def origin(self, node: ast.ImportFrom) -> str:
        """The module to import from, once published."""
        if node not in self.relative:
            return node.module or ""
        return "." + file_name(part_of(self.relative[node])).removesuffix(".py")

    def bindings(self) -> Iterator[tuple[str, str]]:
        """Each global name, and what it stands for."""
        for node in self.tree.body:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    yield (alias.asname, alias.name) if alias.asname else (top, top)
            elif isinstance(node, ast.ImportFrom):
                source = self.relative.get(node, node.module)
                yield from (
                    (alias.asname or alias.name, f"{source}.{alias.name}") for alias in node.names
                )
            else:
                yield from ((name, f"{self.path}.{name}") for name in _defined(node))

    def body(self) -> str:
        """Its text without the docstring and the imports at the top."""
        lines = self.text.splitlines()
        for node in sorted(self.relative, key=lambda node: -node.lineno):
            if node not in self.imports:  # inside a function
                statement = (
                    f"from {self.origin(node)} import {', '.join(map(ast.unparse, node.names))}"
                )
                lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + statement]
        start = max(node.end_lineno or 0 for node in (self.tree.body[0], *self.imports))
        return "\n".join(lines[start:]).strip()


def _defined(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _defined(child)


def reachable(start: str) -> list[Module]:
    """Each module comes after those that it imports."""
    seen, ordered = set[str](), list[Module]()

    def visit(path: str) -> None:
        if path not in seen:
            seen.add(path)
            module = Module(path)
            for imported in module.relative.values():
                visit(imported)
            ordered.append(module)

    visit(start)
    return ordered


def check_names(modules: list[Module]) -> None:
    meanings = {name: f"the built-in {name}" for name in vars(builtins)}
    for module in modules:
        for name, meaning in module.bindings():
            if meanings.setdefault(name, meaning) != meaning:
                raise NameError(
                    f"{file_name(module.part)} would call both "
                    f"{meanings[name]} and {meaning} `{name}`"
                )


def merged_imports(modules: list[Module]) -> str:
    whole: set[str] = set()
    names: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        for node in module.imports:
            if isinstance(node, ast.Import):
                whole.update(map(ast.unparse, node.names))
            elif node not in module.relative or part_of(module.relative[node]) != module.part:
                names[module.origin(node)].update(map(ast.unparse, node.names))

    sections: dict[int, list[str]] = defaultdict(list)
    for name in sorted(whole):
        sections[_section(name)].append(f"import {name}")
    for origin, members in sorted(names.items()):
        line = f"from {origin} import {', '.join(sorted(members))}"
        if len(line) > LINE_LENGTH - 4:
            line = (
                f"from {origin} import (\n"
                + "".join(f"    {name},\n" for name in sorted(members))
                + ")"
            )
        sections[_section(origin)].append(line)
    blocks = {section: "\n".join(lines) for section, lines in sorted(sections.items())}
    if OPTIONAL in blocks:
        blocks[OPTIONAL] = (
            "try:  # so that transformers does not demand these of every user\n"
            f"{indent(blocks[OPTIONAL], '    ')}\nexcept ImportError:\n    raise"
        )
    return "\n\n".join(blocks.values())


STANDARD, REQUIRED, OURS, OPTIONAL = range(4)


def _section(module: str) -> int:
    package = module.partition(" ")[0].partition(".")[0]
    if not package:
        return OURS
    if package in sys.stdlib_module_names:
        return STANDARD
    return OPTIONAL if package in OPTIONAL_PACKAGES else REQUIRED


def bundled(part: str, modules: list[Module]) -> str:
    check_names(modules)
    if len(modules) == 1:
        docstring, bodies = ast.get_docstring(modules[0].tree, clean=False), [modules[0].body()]
    else:
        docstring, bodies = (
            f"{PARTS[part].job}.",
            [_banner(module) + module.body() for module in modules],
        )
    text = "\n\n\n".join([f'"""{docstring}"""\n\n{merged_imports(modules)}', *bodies]) + "\n"
    return sealed(HEADER.format(version=__version__), text)


def _banner(module: Module) -> str:
    title = f"# ==== {module.path}.py ".ljust(LINE_LENGTH, "=")
    lines = (ast.get_docstring(module.tree) or "").splitlines()
    return "\n".join([title, *(f"# {line}".rstrip() for line in lines)]) + "\n\n"


@cache
def _bundle(model_type: str) -> dict[str, str]:
    parts: dict[str, list[Module]] = {part: [] for part in PARTS}
    for module in reachable(f"modeling/modeling_{model_type}"):
        parts[module.part].append(module)
    return {file_name(part): bundled(part, modules) for part, modules in parts.items() if modules}


def code_files(config: CheckedConfig) -> dict[str, str]:
    """The text of every file that this family needs, by name, in reading order."""
    return dict(_bundle(config.model_type))
