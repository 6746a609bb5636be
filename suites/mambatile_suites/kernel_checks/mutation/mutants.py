"""The small changes that can be made to a function's source.

Numbers, operators and conditional expressions are mutmut's. It has nothing for a tile kernel's usual slips, so those
are added here. Its mutations to None are left out: they crash at once, and would only flatter the score.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import libcst as cst
from libcst import matchers as m
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

FROM_MUTMUT = ("number", "operator", "operator.unary", "keyword", "if_expression")
HINTS = ("latency", "allow_tma", "flush_to_zero")  # keywords that bear on speed, and that the interpreter ignores


class Mutant(NamedTuple):
    module: str
    function: str
    line: int  # of its statement
    kind: str
    change: str  # "old -> new", and which of several such
    source: str  # of the whole function

    @property
    def name(self) -> str:
        """Stays the same while other code changes."""
        return f"{self.module.removeprefix('mambatile.')}.{self.function}: {self.change}"


def _dropped_term(node: cst.BinaryOperation) -> Iterator[cst.CSTNode]:
    yield node.left
    if m.matches(node.operator, m.Add() | m.Multiply() | m.BitAnd() | m.BitOr()):
        yield node.right


def _lost_cast(node: cst.Call) -> Iterator[cst.CSTNode]:
    if isinstance(node.func, cst.Attribute) and node.func.attr.value == "astype":
        yield node.func.value


def _lost_mask(node: cst.Call) -> Iterator[cst.CSTNode]:
    if m.matches(node.func, m.Attribute(attr=m.Name("where"))):
        yield from (argument.value for argument in node.args[1:])
    padded = [argument for argument in node.args if not m.matches(argument.keyword or node, m.Name("padding_mode"))]
    if len(padded) < len(node.args):
        yield node.with_changes(args=padded)


def _wrong_index(node: cst.Tuple) -> Iterator[cst.CSTNode]:
    """Each variable of an index in turn is 0. Constants, which are in capitals, make shapes."""
    for element in node.elements:
        if isinstance(element.value, cst.Name) and element.value.value.islower() and node.lpar:
            yield node.with_deep_changes(element, value=cst.Integer("0"))


OPERATORS: list[tuple[type, str, Callable[[Any], Iterable[cst.CSTNode]]]] = [
    *(each for each in mutation_operators if each[1] in FROM_MUTMUT),
    (cst.BinaryOperation, "dropped term", _dropped_term),
    (cst.Call, "lost cast", _lost_cast),
    (cst.Call, "lost mask", _lost_mask),
    (cst.Tuple, "wrong index", _wrong_index),
]


def mutants_of(module: str, source: str, functions: set[str]) -> Iterator[Mutant]:
    wrapper = MetadataWrapper(cst.parse_module(source))
    tree, positions = wrapper.module, wrapper.resolve(PositionProvider)

    def text(node: cst.CSTNode) -> str:
        return " ".join(tree.code_for_node(node).split())

    for function in tree.body:
        if isinstance(function, cst.FunctionDef) and function.name.value in functions:
            repeats = Counter[str]()
            for node, context, statement in _nodes(function.body, function.body, function.body):
                for kind, mutated in (
                    (kind, new) for type_, kind, of in OPERATORS if isinstance(node, type_) for new in of(node)
                ):
                    # A number alone would say too little.
                    shown = context if isinstance(node, cst.BaseNumber) else node
                    change = f"{text(shown)} -> {text(_replaced(shown, node, mutated))}"
                    repeats[change] += 1
                    change += f" #{repeats[change]}" * (repeats[change] > 1)
                    whole = tree.code_for_node(_replaced(function, node, _bound(mutated)).with_changes(decorators=()))
                    yield Mutant(module, function.name.value, positions[statement].start.line, kind, change, whole)


def _nodes(
    node: cst.CSTNode, context: cst.CSTNode, statement: cst.CSTNode
) -> Iterator[tuple[cst.CSTNode, cst.CSTNode, cst.CSTNode]]:
    """Each node, the nearest expression around it, and its statement."""
    if isinstance(node, cst.Annotation | cst.AssignTarget) or m.matches(
        node, m.Arg(keyword=m.OneOf(*map(m.Name, HINTS)))
    ):
        return
    statement = node if isinstance(node, cst.BaseStatement) else statement
    yield node, context, statement
    around = node if isinstance(node, cst.BaseExpression | cst.BaseSmallStatement) else context
    for child in node.children:
        yield from _nodes(child, around, statement)


def _bound(node: cst.CSTNode) -> cst.CSTNode:
    """An argument that takes its call's place must not bind with what stands around that."""
    if isinstance(node, cst.BaseExpression) and not node.lpar:
        return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return node


def _replaced(root: cst.CSTNode, old: cst.CSTNode, new: cst.CSTNode) -> cst.CSTNode:
    if isinstance(old, cst.BaseExpression) and old.lpar and isinstance(new, cst.BaseExpression) and not new.lpar:
        new = new.with_changes(lpar=old.lpar, rpar=old.rpar)
    replaced = new if root is old else root.deep_replace(old, new)
    assert isinstance(replaced, cst.CSTNode)
    return replaced
