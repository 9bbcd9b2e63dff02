"""The project's own rules. Each is first shown to catch a breach, and then held to the source."""

import ast
import graphlib
import re
import runpy
from collections import Counter
from functools import cache

import pytest
from support.jobs import ROOT

from safetune import UserError
from safetune.recipe.load import load_recipe

# Each may import only those after it.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "api",
    "verification",
    "jobs",
    "serving",
    "sizing",
    "rewards",
    "results",
    "checkpoint",
    "training",
    "export",
    "generation",
    "resolve",
    "proof",
    "objectives",
    "model",
    "modalities",
    "data",
    "memory",
    "zero",
    "cluster",
    "execution",
    "run",
    "disk",
    "recipe",
    "errors",
    "compat",
]
PACKAGE = ROOT / "safetune"
SOURCES = {
    str(path.relative_to(PACKAGE)): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))
}
PUBLIC_IN_NAMED_TUPLES = "_replace", "_asdict", "_fields"
LAUNCHER_VARIABLES = re.compile(
    r"\b(RANK|LOCAL_RANK|WORLD_SIZE|LOCAL_SIZE|LOCAL_WORLD_SIZE"
    r"|CROSS_RANK|CROSS_SIZE|MASTER_\w+|TORCHELASTIC_\w+|SLURM_\w+)\b"
)


@cache
def nodes_of(text):
    """Return every node of a file's syntax tree, at any depth."""
    return list(ast.walk(ast.parse(text)))


def imported_names(text):
    """Yield the full dotted name of everything that a file imports, wherever it does so."""
    for node in nodes_of(text):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(path, text):
    layer = path.partition("/")[0].removesuffix(".py")
    assert layer in LAYERS, f"{path} needs a place in LAYERS"
    for name in imported_names(text):
        package, _, inner_name = name.partition(".")
        imported_layer = inner_name.partition(".")[0]
        if imported_layer not in LAYERS:
            imported_layer = "__init__"
        is_relative = not package
        is_upward = package == "safetune" and LAYERS.index(imported_layer) < LAYERS.index(layer)
        if is_relative or is_upward:
            yield name


def mocks(path, text):
    for name in imported_names(text):
        if name == "unittest" or f"{name}.".startswith(("unittest.mock.", "mock.")):
            yield name


def conditions_in(node):
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        return [node.test]
    if isinstance(node, ast.BoolOp | ast.Compare):
        return [node]
    return getattr(node, "ifs", [])


def branches_on_images(path, text):
    # recipe/convert reads other tools' keys.
    if path.startswith(("modalities/", "data/image", "recipe/convert/")):
        return
    for node in nodes_of(text):
        for condition in map(ast.unparse, conditions_in(node)):
            if re.search(r"(?i)image|pixel|caption|(?<!re)(?<!super)vision", condition):
                yield condition


def launcher_variables(path, text):
    if path == "cluster/topology.py":
        return []
    return LAUNCHER_VARIABLES.findall(text)


def cuda(path, text):
    if path.startswith(("cluster/", "memory/", "compat/")):
        return []
    return [line for line in text.splitlines() if "cuda" in line.lower()]


def private_parts_of_libraries(path, text):
    if path.startswith("compat/"):
        return
    for node in nodes_of(text):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "os"):
            if node.attr not in PUBLIC_IN_NAMED_TUPLES:
                yield from re.findall(r"^(?:_[a-z]|ds_)\w*", node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from re.findall(r"[ .]_[a-zA-Z]\w*", ast.unparse(node))


BREACHES = {
    upward_imports: [
        "from safetune import api",
        "import safetune.training.loop",
        "from safetune import train",
        "from . import build",
    ],
    mocks: [
        "from unittest.mock import patch",
        "from unittest import mock",
        "import unittest.mock",
        "def plan():\n    import unittest",
    ],
    branches_on_images: [
        "x = 1 if row.image else 2",
        "kind == 'image'",
        "[x for x in y if has_images]",
    ],
    launcher_variables: ["os.environ['LOCAL_RANK']"],
    cuda: ["torch.cuda.synchronize()"],
    private_parts_of_libraries: [
        "weight.ds_tensor",
        "model._init_weights",
        "from torch._C import Graph",
    ],
}


@pytest.mark.parametrize("rule", BREACHES)
def test_the_source_has_no(rule):
    for text in BREACHES[rule]:
        assert list(rule("model/new.py", text)), text
    assert [(path, breach) for path, text in SOURCES.items() for breach in rule(path, text)] == []


def file_that_defines(name, sources):
    """Return the innermost file of the package that a dotted name leads to, or None."""
    package, *parts = name.split(".")
    if package != "safetune":
        return None
    while parts:
        stem = "/".join(parts)
        for path in f"{stem}.py", f"{stem}/__init__.py":
            if path in sources:
                return path
        parts.pop()
    return "__init__.py"


def import_graph(sources):
    """Map each file to the other files that it imports."""
    graph = {}
    for path, text in sources.items():
        imported = {file_that_defines(name, sources) for name in imported_names(text)}
        graph[path] = sorted(imported - {None, path})
    return graph


def import_circle(sources):
    """Return the files along one circle of imports, or [] if there is none."""
    try:
        graphlib.TopologicalSorter(import_graph(sources)).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.mark.parametrize(
    "way_back",
    [
        "import safetune.model.first",
        "from safetune.model import first",
        "def later():\n    from safetune.model.first import build",
        "if TYPE_CHECKING:\n    from safetune.model.first import Base",
    ],
)
def test_an_import_circle_is_caught(way_back):
    sources = {
        "model/first.py": "from safetune.model.second import load",
        "model/second/__init__.py": "from safetune.model.third import load",
        "model/third.py": "",
    }
    assert import_circle(sources) == []
    assert set(import_circle(sources | {"model/third.py": way_back})) == set(sources)


def test_no_files_import_each_other_in_a_circle():
    assert import_circle(SOURCES) == []


def is_the_word_forward(node):
    return isinstance(node, ast.Constant) and node.value == "forward"


def assigns_forward(node):
    """Whether this node sets an attribute called `forward`, directly or through its name."""
    if isinstance(node, ast.Attribute):
        return node.attr == "forward" and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        is_namespace = re.search(r"^vars\(|__dict__$", ast.unparse(node.value))
        return is_the_word_forward(node.slice) and bool(is_namespace)
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func)
        if re.search(r"setattr(__)?$", function):
            return any(map(is_the_word_forward, node.args))
        if re.search(r"(^vars\(.*\)|__dict__)\.(update|setdefault)$", function):
            return bool(re.search(r"'forward'|\bforward=", ast.unparse(node)))
    return False


def files_that_assign_forward(sources):
    """Return those for adapters, and those for everything else."""
    paths = [path for path, text in sources.items() if any(map(assigns_forward, nodes_of(text)))]
    for_adapters = [path for path in paths if path.startswith("model/adapters/")]
    for_blocks = [path for path in paths if path not in for_adapters]
    return for_adapters, for_blocks


@pytest.mark.parametrize(
    "breach",
    [
        "block.forward = tiled",
        "block.forward, size = tiled, 2",
        "setattr(block, 'forward', tiled)",
        "object.__setattr__(block, 'forward', tiled)",
        "vars(block)['forward'] = tiled",
        "block.__dict__['forward'] = tiled",
        "vars(block).update(forward=tiled)",
        "block.__dict__.update({'forward': tiled})",
    ],
)
def test_an_assignment_to_forward_is_caught(breach):
    sources = {
        "model/adapters/new.py": breach,
        "model/new.py": breach,
        "model/reader.py": "inner = block.forward\npeaks['forward'] = vars(block)['forward']",
    }
    assert files_that_assign_forward(sources) == (["model/adapters/new.py"], ["model/new.py"])


def test_forward_is_assigned_in_one_module_for_blocks_and_in_one_for_adapters():
    for_adapters, for_blocks = files_that_assign_forward(SOURCES)
    assert len(for_adapters) <= 1, for_adapters
    assert len(for_blocks) <= 1, for_blocks


def test_no_two_classes_have_one_name():
    names = Counter(
        name for text in SOURCES.values() for name in re.findall(r"(?m)^class (\w+)", text)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_page_of_keys_is_current():
    assert (
        runpy.run_path(str(ROOT / "docs/keys.py"))["page"]() == (ROOT / "docs/keys.md").read_text()
    )


def test_links_in_the_docs_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 10 and [link for link in links if not link.exists()] == []


def test_the_table_of_adapters_says_what_is_refused():
    """test_parity.py trains each method on ZeRO-3 and on 4 bits. test_results.py merges them."""
    options = [
        "zero.stage=3",
        "model.quantize=nf4",
        "memory.checkpointing=true",
        "data.packing=true",
        "model.new_tokens=[x]",
    ]
    rows = re.findall(
        r"(?m)^\| `(\w+)`[^|]*\|((?: (?:yes|no) \|){6})$", (ROOT / "docs/recipes.md").read_text()
    )
    assert len(rows) == 8
    for method, cells in rows:
        for option, cell in zip(options, cells.split("|"), strict=False):
            overrides = [f"adapter.method={method}", "memory.checkpointing=false", option]
            if cell.strip() == "yes":
                assert load_recipe("quickstart", overrides).adapter.method == method
            else:
                with pytest.raises(UserError):
                    load_recipe("quickstart", overrides)
