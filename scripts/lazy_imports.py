"""Python 3.15's `lazy import`, for the older Python in the rigs of `emulate.py`.

Removing the keyword would close import circles, and load much that a command never uses. So each such
statement becomes a call of `declare`, and its names are imported when Python fails to find them as globals.
"""

import ast
import builtins
import symtable
from typing import Any


def without_the_keyword(source: str) -> str:
    """Rewrite a module. Its lines keep their numbers, so tracebacks still point into the checkout."""
    lines = source.split("\n")
    module_scope = symtable.symtable(source, "<module>", "exec")
    for node in ast.walk(ast.parse(source)):
        if not getattr(node, "is_lazy", False):
            continue
        node.is_lazy = False
        statement = ast.unparse(node)
        names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        # The module's own code has its built-ins already, and would import such a name at once anyway.
        if not any(module_scope.lookup(name).is_referenced() for name in names):
            statement = f"__import__('lazy_imports').declare(globals(), {names!r}, {statement!r})"
        blank_lines = [""] * (node.end_lineno - node.lineno)
        lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + statement, *blank_lines]
    return "\n".join(lines)


class _Builtins(dict[str, Any]):
    """The built-in names of one module, and behind them its lazy imports."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(vars(builtins))
        self._namespace = namespace
        self.statements: dict[str, str] = {}  # by the names that they bind

    def __missing__(self, name: str) -> Any:
        exec(self.statements[name], self._namespace)
        return self._namespace[name]

    def attribute(self, name: str) -> Any:
        if name not in self.statements:
            raise AttributeError(f"module {self._namespace['__name__']!r} has no attribute {name!r}")
        return self[name]


def declare(namespace: dict[str, Any], names: list[str], statement: str) -> None:
    if not isinstance(namespace["__builtins__"], _Builtins):
        namespace["__builtins__"] = _Builtins(namespace)
        namespace["__getattr__"] = namespace["__builtins__"].attribute
    namespace["__builtins__"].statements |= dict.fromkeys(names, statement)
