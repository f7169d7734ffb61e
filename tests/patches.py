"""Patches for a process that a test starts. A patch whose target is gone is an error."""

import ast
import sys
from types import ModuleType


def patch(owner, name, value):
    """Replace an attribute that exists, also in the modules that have imported it by name."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    if isinstance(owner, ModuleType):
        for module_name, module in list(sys.modules.items()):
            is_ours = module_name.partition(".")[0] in ("pipeline", "cli")
            if is_ours and module and name in vars(module) and vars(module)[name] is old:
                setattr(module, name, value)


def run_setup(source):
    """Run Python in which each `owner.name = value` outside a function or class is a `patch`."""
    tree = ast.fix_missing_locations(_AssignmentsToPatches().visit(ast.parse(source)))
    exec(compile(tree, "<setup>", "exec"), {"__name__": "__main__", "_patch": patch})


class _AssignmentsToPatches(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Assign(self, node):
        match node.targets:
            case [ast.Attribute(value=owner, attr=name)]:
                arguments = [owner, ast.Constant(name), node.value]
                return ast.Expr(ast.Call(ast.Name("_patch", ast.Load()), arguments, []))
        return node
