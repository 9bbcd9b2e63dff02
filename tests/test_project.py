"""The project's own rules."""

import ast
import re
import runpy
from collections import Counter

import pytest
from support.jobs import ROOT

from safetune import UserError
from safetune.recipe.load import load_recipe

# Each may import only those after it.
LAYERS = [
    "__main__",
    "cli",
    "doctor",
    "tables",
    "__init__",
    "api",
    "consent",
    "sweeps",
    "verification",
    "jobs",
    "sizing",
]
LAYERS += [
    "results",
    "training",
    "objectives",
    "model",
    "modalities",
    "data",
    "memory",
    "zero",
    "cluster",
    "run",
]
LAYERS += ["disk", "recipe", "errors", "compat"]
PACKAGE = ROOT / "safetune"
SOURCES = {
    str(path.relative_to(PACKAGE)): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))
}


def upward_imports(path, text):
    own = LAYERS.index(path.partition("/")[0].removesuffix(".py"))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.level:
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                layer = rest[0] if rest and rest[0] in LAYERS else "__init__"
                if package == "safetune" and LAYERS.index(layer) < own:
                    yield ast.unparse(node)


def branches_on_images(path, text):
    if path.startswith(
        ("modalities/", "data/image", "recipe/convert/")
    ):  # the last reads other tools' keys
        return
    for node in ast.walk(ast.parse(text)):
        conditions = (
            [node] if isinstance(node, ast.BoolOp | ast.Compare) else getattr(node, "ifs", [])
        )
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            conditions = [node.test]
        for condition in map(ast.unparse, conditions):
            if re.search(r"(?i)image|pixel|caption|(?<!re)vision", condition):
                yield condition


def launcher_variables(path, text):
    names = r"RANK|LOCAL_RANK|WORLD_SIZE|LOCAL_SIZE|LOCAL_WORLD_SIZE|CROSS_\w+|MASTER_\w+|TORCHELASTIC_\w+|SLURM_\w+"
    return [] if path == "cluster/topology.py" else re.findall(rf"\b({names})\b", text)


def cuda(path, text):
    return (
        []
        if path.startswith(("cluster/", "memory/", "compat/"))
        else re.findall(r"(?i).*cuda.*", text)
    )


def private_parts_of_libraries(path, text):
    for node in () if path.startswith("compat/") else ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "os"):
            yield from re.findall(r"^(?:_[a-z]|ds_)\w*", node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from re.findall(r"[ .]_[a-zA-Z]\w*", ast.unparse(node))


BREACHES = {
    upward_imports: [
        "from safetune import api",
        "import safetune.training.loop",
        "from safetune import train",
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
    assert all(list(rule("model/new.py", text)) for text in BREACHES[rule])
    assert [(path, found) for path, text in SOURCES.items() for found in rule(path, text)] == []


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
    """test_parity.py trains each method on ZeRO-3 and on 4 bits, and test_results.py merges them."""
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
