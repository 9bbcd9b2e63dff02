"""The report's page, its tables, and how values are shown in them."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

MISSING = "–"
HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width">'
)
STYLE = """
body {
  font: 15px/1.45 system-ui, sans-serif; color: #1c2430;
  margin: 2rem auto; max-width: 1100px; padding: 0 1rem
}
h1 { font-size: 1.5rem; margin-bottom: .3rem }
h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem }
h3 { font-size: .95rem; margin: 0 0 .3rem }
h1, p, dd { overflow-wrap: anywhere }
.verdict { font-size: 1.1rem; margin-top: 0 }
dl { display: flex; flex-wrap: wrap; gap: .5rem 2rem; margin: 0 }
dt { color: #5b6675; font-size: .85rem }
dd { margin: 0 }
.table { overflow-x: auto }
table { border-collapse: collapse; margin-bottom: .8rem }
td, th {
  padding: .3rem .8rem; text-align: right; vertical-align: top; border-bottom: 1px solid #e3e7ed
}
th { border-color: #b8c0cc }
td:first-child, th:first-child { text-align: left; padding-left: 0 }
.texts table { width: 100%; table-layout: fixed }
.texts :is(td, th) { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere }
.charts {
  display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr));
  gap: 1.2rem
}
svg { width: 100%; height: auto }
footer, summary { color: #5b6675; font-size: .85rem }
footer { margin-top: 1.5rem }
"""


def page(title: str, verdict: str, body: str, footer: str) -> str:
    """Return the whole page. `body` is HTML, and the other arguments are text."""
    return (
        f"{HEAD}<title>{escape(title)}</title><style>{STYLE}</style>"
        f"<h1>{escape(title)}</h1><p class=verdict>{escape(verdict)}</p>"
        f"{body}<footer>{escape(footer)}</footer></html>"
    )


def heading(text: str) -> str:
    """Return a section's heading, with its text escaped."""
    return f"<h2>{escape(text)}</h2>"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], css_class: str = "") -> str:
    """Return a table whose cells are text. The class "texts" is for long ones, which wrap."""
    lines = [_table_row("th", titles)]
    lines += [_table_row("td", row) for row in rows]
    return f'<div class="table {css_class}"><table>{"".join(lines)}</table></div>'


def show_figure(value: object) -> str:
    """Return a count with its thousands marked, another number to four places, or a dash."""
    if type(value) is int:
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4f}"
    return MISSING


def show_setting(value: object) -> str:
    """Return a recipe's value in short: a file is shown by its name alone."""
    if value is None:
        return MISSING
    if isinstance(value, str):
        is_path = value.startswith("/") and "\n" not in value
        return Path(value).name if is_path else value
    if isinstance(value, list):
        return ", ".join(map(show_setting, value))
    if isinstance(value, dict):
        entries = [
            f"{key}: {show_setting(item)}" for key, item in value.items() if item not in (None, {})
        ]
        return "{" + ", ".join(entries) + "}"
    return json.dumps(value, default=str)


def _table_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
