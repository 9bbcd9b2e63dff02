"""Reading files as people save them. The sample rows are model-written."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from safetune.data.readers import json_stream
from safetune.data.rows import MAX_ROW_CHARS, BadRow, field, filled_text
from safetune.data.schemas.labels import single_labels
from safetune.data.schemas.prompts import read_prompt
from safetune.data.schemas.schema import Schema
from safetune.data.sources import find_tables
from safetune.errors import UserError
from safetune.recipe.data import DataSection
from safetune.recipe.load import load_recipe
from safetune.recipe.versions import Rules

PAIRS = [("Code, please", "007"), ('Café "crème"', "NA"), ("Two\nlines", "1.50")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def table_text(pairs=PAIRS, header=("prompt", "completion"), delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.jsonl", content)
    return buffer.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def read(train, **options):
    data = DataSection.model_validate({"train": train, **options})
    return [
        (table, row)
        for table in find_tables(data.train, "data.train", data)
        for row in table.read()
    ]


def pairs(train, **options):
    found = []
    for table, row in read(train, **options):
        if row.problem:
            raise BadRow(f"line {row.number}: {row.problem}")
        prompt = read_prompt(row.values, table.layout.columns, options.get("prompt_template"))
        found.append(
            (
                prompt,
                filled_text(field(row.values, table.layout.columns["completion"]), "completion"),
            )
        )
    return found


SAME_ROWS = {
    "plain.csv": table_text(),
    "bom.csv": table_text().encode("utf-8-sig"),
    "utf16.csv": table_text(delimiter="\t").encode("utf-16"),
    "utf16-no-mark.csv": table_text().encode("utf-16-be"),
    "windows.csv": table_text().replace("\n", "\r\n"),
    "semicolons.CSV": "sep=;\n" + table_text(delimiter=";"),
    "title.csv": "Text,\nExported,today\n,\n" + table_text() + ",\n\n",
    "header.csv": table_text(header=(" Prompt ", "COMPLETION ", "")),
    "fenced.csv": f"```csv\n{table_text()}```\n",
    "joined.csv": table_text(PAIRS[:1]) + "\ufeff" + table_text(PAIRS[1:]),
    "plain.tsv": table_text(delimiter="\t"),
    "plain.jsonl": JSONL,
    "lines.json": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "array.jsonl": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "objects.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "a.csv.gz": gzip.compress(table_text().encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "unpacked.jsonl.gz": JSONL,
    "packed.jsonl": gzip.compress(JSONL.encode()),
    "a.jsonl.zip": zipped(JSONL),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_people_save_them(tmp_path, name):
    assert pairs(saved(tmp_path, name, SAME_ROWS[name])) == PAIRS


def test_columnar_files_folders_and_globs(tmp_path):
    table = pyarrow.Table.from_pylist(RECORDS)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for name, new in ("b.arrow", pyarrow.ipc.new_file), ("c.arrow", pyarrow.ipc.new_stream):
        with new(str(tmp_path / name), table.schema) as writer:
            writer.write_table(table)
    saved(tmp_path, "d.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes()))
    saved(tmp_path, "README.md", "Not data")
    saved(tmp_path, ".hidden.csv", "Not data")
    assert pairs(str(tmp_path)) == PAIRS * 4
    assert pairs(str(tmp_path / "*.arrow")) == PAIRS * 2


def test_data_sets_with_subsets_and_splits(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    whole = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=whole, other=whole.select([1])).save_to_disk(tmp_path / "saved")
    assert pairs(str(tmp_path / "saved")) == PAIRS
    assert pairs({"path": str(tmp_path / "saved"), "split": "other"}) == PAIRS[1:2]
    with pytest.raises(UserError, match="has the splits train, other"):
        find_tables(str(tmp_path / "saved"), "data.eval", DataSection(train="unused"))

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (repository := tmp_path / "repository").mkdir()
    whole.to_parquet(repository / "rows.parquet")
    card = {
        "configs": [
            {"config_name": "small", "data_files": [{"split": "train", "path": "rows.parquet"}]}
        ]
    }
    saved(repository, "README.md", f"---\n{json.dumps(card)}\n---\n")
    assert pairs({"path": str(repository), "subset": "small", "split": "train[:2]"}) == PAIRS[:2]


@pytest.mark.parametrize("context, answer", [("input", "output"), ("context", "response")])
def test_alpaca_and_dolly_need_no_mapping(tmp_path, context, answer):
    rows = [
        {"instruction": "Sum {x}", context: text, answer: "3", "text": "?"}
        for text in ("1 2", "", None)
    ]
    path = saved(tmp_path, "a.json", json.dumps(rows))
    assert pairs(path) == [("Sum {x}\n\n1 2", "3"), ("Sum {x}", "3"), ("Sum {x}", "3")]
    template = f"{{{{Q}}}} {{instruction}}|{{{context}}}"
    assert [prompt for prompt, _ in pairs(path, prompt_template=template)[:2]] == [
        "{Q} Sum {x}|1 2",
        "{Q} Sum {x}|",
    ]


def test_typed_tables_and_named_encodings(tmp_path):
    assert pairs(saved(tmp_path, "a.csv", 'prompt, completion\na, "b, c"\n')) == [("a", "b, c")]
    assert pairs(saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi" he said\tb\n')) == [
        ('"Hi" he said', "b")
    ]
    path = saved(tmp_path, "b.csv", "prompt,completion\nПривет,мир\n".encode("cp1251"))
    assert pairs({"path": path, "encoding": "cp1251"}) == [("Привет", "мир")]
    damaged = saved(
        tmp_path,
        "c.csv",
        ("prompt,completion\n" + "un café,du thé\n" * 20).encode() + b"a\xffb,c\n",
    )
    with pytest.raises(UserError, match="line 22: is not UTF-8"):
        pairs(damaged)
    with pytest.raises(BadRow, match="as UTF-8"):  # which data.bad_rows can skip
        pairs({"path": damaged, "encoding": "utf-8"})


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Győr", "cp1250"),
        ("Привет", "koi8-r"),
        ("Привет", "cp866"),
        ("こんにちは", "euc_jp"),
        ("naïve", "cp1252"),
    ],
)
def test_a_code_page_is_asked_for_and_never_guessed(tmp_path, text, encoding):
    # Among English rows, chardet takes one foreign word for Windows-1252, whatever it is in.
    rows = [("What is the capital of France?", "Paris is the capital")] * 15 + [("Say it", text)]
    path = saved(tmp_path, "a.csv", table_text(rows).encode(encoding))
    with pytest.raises(UserError, match=r"line 17: is not UTF-8.*encoding: "):
        pairs(path)
    assert pairs({"path": path, "encoding": encoding}) == rows
    recipe = saved(
        tmp_path,
        "a.yaml",
        f"model: {{path: a}}\ndata: {{train: b}}\nsamples: [{text}]\n".encode(encoding),
    )
    with pytest.raises(UserError, match="line 3: its encoding"):
        load_recipe(recipe)


def test_the_refusal_shows_the_text_in_the_likeliest_encoding(tmp_path):
    path = saved(
        tmp_path, "a.csv", table_text([("Какая столица у Франции?", "Это Париж")]).encode("koi8-r")
    )
    with pytest.raises(UserError, match=r"Какая столица.*encoding: koi8-r"):
        pairs(path)


@pytest.mark.parametrize(
    "broken",
    [
        '{"prompt": "cut',
        '{"prompt": "a",',
        '{"prompt": [',
        "words",
        '{"a": 1, "a": 2}',
        "{'prompt': 'a'}",
        "7",
    ],
)
def test_a_broken_json_line_is_one_bad_row_wherever_it_stands(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", 5)
    for place in range(len(RECORDS) + 1):
        lines = JSONL.splitlines()
        lines[place:place] = [broken, broken]
        rows = [row for _, row in read(saved(tmp_path, "a.jsonl", "\n".join(lines)))]
        assert [row.number for row in rows if row.problem] == [place + 1, place + 2]
        assert [row.values for row in rows if not row.problem] == RECORDS


def test_quotes_that_would_join_the_rows_of_a_tsv(tmp_path):
    path = saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"I am here\ta\nb\tc\n12"\td\ne\tf\n')
    with pytest.raises(UserError, match=r"lines 2 to 4.*quotes: false"):
        pairs(path)
    assert pairs({"path": path, "quotes": False}) == [
        ('"I am here', "a"),
        ("b", "c"),
        ('12"', "d"),
        ("e", "f"),
    ]
    assert len(pairs({"path": path, "quotes": True})) == 2


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbooks_cells_are_read_as_shown(tmp_path):
    values = [7, 1.5, 0.25, 0.1 + 0.2, True, datetime.datetime(2024, 2, 1), 1234.5, "007"]
    rows = [
        ["Our tickets"],
        [],
        [None, " Prompt", "COMPLETION"],
        *([None, "q", value] for value in values),
        [],
    ]
    book = workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Rows=rows)
    for number, shown in (4, "000"), (5, "0.00"), (6, "0%"), (10, "#,##0.00"):
        book["Rows"].cell(number, 3).number_format = shown
    book.save(path := str(tmp_path / "a.xlsx"))
    assert [text for _, text in pairs(path)] == [
        "007",
        "1.50",
        "25%",
        "0.3",
        "TRUE",
        "2024-02-01",
        "1,234.50",
        "007",
    ]
    [(table, row), *_] = read(path)
    assert row.number == 4 and "not Notes" in table.notes[0]


def test_a_workbooks_sheet_is_chosen_or_asked_for(tmp_path):
    header, path = ["prompt", "completion"], str(tmp_path / "a.xlsx")
    workbook(
        path,
        Old=[header, ["a", "b"]],
        New=[header, *PAIRS],
        Broken=[header, ["a", "#N/A"], ["a", "=1+1"]],
    )
    with pytest.raises(UserError, match="the sheets Old, New, Broken all have"):
        pairs(path)
    assert pairs({"path": path, "sheet": "new"}) == pairs({"path": path, "sheet": 2}) == PAIRS
    assert [row.values["completion"] for _, row in read({"path": path, "sheet": "Broken"})] == [
        None,
        "",
    ]
    with pytest.raises(UserError, match="Did you mean New"):
        pairs({"path": path, "sheet": "Nwe"})
    with pytest.raises(UserError, match="sheet has no meaning"):
        pairs({"path": saved(tmp_path, "a.csv", table_text()), "sheet": 1})


def test_a_folder_gives_its_workbooks_and_linked_folders_once(tmp_path):
    for name in "data", "elsewhere":
        (tmp_path / name).mkdir()
    workbook(tmp_path / "data/a.xlsx", Rows=[["prompt", "completion"], *PAIRS])
    saved(tmp_path, "elsewhere/b.csv", table_text())
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert pairs(str(tmp_path / "data")) == PAIRS * 2
    for name in "data/old.xls", "data/calc.ods":
        saved(tmp_path, name, "")
        with pytest.raises(UserError, match=f"{name} may hold rows"):
            pairs(str(tmp_path / "data"))


@pytest.mark.parametrize("indent", [None, 1])
def test_a_wrapper_may_be_larger_than_a_row(tmp_path, indent):
    records = [{"prompt": "a" * 2**20, "completion": str(number)} for number in range(33)]
    text = json.dumps(
        {"version": 12, "tags": ["x"], "data": records, "more": {"a": [1]}}, indent=indent
    )
    assert [answer for _, answer in pairs(saved(tmp_path, "a.json", text))] == list(
        map(str, range(33))
    )


@pytest.mark.parametrize(
    "unit, expected",
    [
        ("line", [(1, "a"), (2, "  b"), (4, "c")]),
        ("paragraph", [(1, "a\n  b"), (4, "c")]),
        ("file", [(1, "a\n  b\n\nc")]),
    ],
)
def test_plain_text(tmp_path, unit, expected):
    rows = read(saved(tmp_path, "a.txt", "a\r\n  b\r\n\r\nc \r\n"), text_rows=unit)
    assert [(row.number, row.values["text"]) for _, row in rows] == expected


FAULTS = [
    ("a.csv", "prompt,completion\na,b,c\n", "line 2: has 3 cells"),
    ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a quote opens"),
    ("a.csv", "prompt,prompt,completion\na,b,c\n", "two columns are named prompt"),
    ("a.csv", "question,answer\nWhat is it?,text\nAnd this?,more\n", "columns: question, answer"),
    ("a.csv", "image,text\na.png,b\n", "with or without the images"),
    ("a.csv", "prompt,completion\n", "has no rows"),
    ("a.jsonl", JSONL + '{"prompt": "a",}\n', "line 4: has a comma before"),
    ("a.jsonl", JSONL + '{"prompt": "a", "prompt": "b"}\n', "line 4: field prompt: is given twice"),
    ("a.jsonl", '{"prompt": "a", "completion": null}', "field completion: is missing or null"),
    ("a.jsonl", '{"prompt": "a", "completion": NaN}', "field completion: is missing or null"),
    ("a.jsonl", '{"prompt": "a", "completion": {"b": 1}}', "field completion: is a dict"),
    ("a.jsonl", '{"prompt": "\\ud800", "completion": "a"}', "field prompt: holds bytes"),
    ("a.jsonl", '{"a":' * 70 + "1" + "}" * 70, "line 1: nested over 64"),
    ("a.json", '{\n "prompt": "a",\n "completion": b\n}\n' + JSONL, "line 3: is not valid"),
    ("a.json", "[" * 100_000, "line 1: nested over 64"),
    ("a.json", json.dumps(RECORDS)[:-1], "no closing"),
    ("a.json", '[\n{"prompt": "a",\n"completion": b}]', "line 3: is not valid JSON"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot be read"),
    ("a.parquet", "prompt,completion", "not a whole Parquet"),
    ("a.xlsx", "", "not a whole workbook"),
    ("a.xls", "", "known format"),
]


@pytest.mark.parametrize("name, content, message", FAULTS, ids=[message for *_, message in FAULTS])
def test_faults_are_named(tmp_path, name, content, message):
    with pytest.raises((UserError, BadRow), match=message):
        pairs(saved(tmp_path, name, content))


@pytest.mark.parametrize("name, start", [("a.txt", ""), ("a.json", '[{"text": "')])
def test_huge_rows_are_refused(tmp_path, name, start):
    with pytest.raises(UserError, match="line 1: over 16,777,216 characters"):
        read(saved(tmp_path, name, start + "a" * (MAX_ROW_CHARS + 1)))


def test_misspelt_names_get_the_nearest(tmp_path):
    path = saved(tmp_path, "train.csv", "question,answer\na,b\n")
    with pytest.raises(UserError, match="Did you mean answer"):
        read(path, columns={"prompt": "question", "completion": "anser"})
    with pytest.raises(UserError, match=r"Did you mean train\.csv"):
        read(str(tmp_path / "trian.csv"))


@pytest.mark.parametrize("seed", range(30))
def test_what_the_standard_library_writes_is_read_back(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", 37)  # so that rows straddle the window
    generator = random.Random(seed)

    def text():
        return (
            "".join(generator.choices("ab ,;\t|\"'\n\\{}[]é漢😀\u2028", k=generator.randrange(12)))
            + "x"
        )

    expected = [(text(), text()) for _ in range(20)]
    records = [{"prompt": a, "completion": b, "seen": False} for a, b in expected]
    encoding = generator.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    files = {
        "a.csv": table_text(expected, delimiter=generator.choice(",;\t|")),
        "a.json": json.dumps(records, indent=generator.choice([None, 2]), ensure_ascii=seed % 2),
        "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
    }
    for name, content in files.items():
        content = content.replace("\n", generator.choice(["\n", "\r\n"]))
        quotes = (
            {"quotes": True} if name == "a.csv" else {}
        )  # cells with tabs and line ends could be rows
        assert (
            pairs({"path": saved(tmp_path, name, content.encode(encoding)), **quotes}) == expected
        )
    lines = [2 + sum(1 + (a + b).count("\n") for a, b in expected[:at]) for at in range(20)]
    assert [
        row.number for _, row in read({"path": str(tmp_path / "a.csv"), "quotes": True})
    ] == lines


def test_a_stored_run_reads_its_files_as_it_did(tmp_path):
    saved(tmp_path, "a.csv", table_text([("naïve", "yes")]).encode("cp1252"))
    saved(tmp_path, "b.csv", table_text([("Вопрос", "да")]).encode("cp1251"))
    saved(tmp_path, "c.xls", "")
    tables = find_tables(
        str(tmp_path), "data.train", DataSection(train="unused"), Schema(rules=Rules.VERSION_1)
    )
    assert [row.values["prompt"] for table in tables for row in table.read()] == ["naïve", "Вопрос"]


@pytest.mark.parametrize("stray", ["maybe.", "\uff4d\uff41\uff59\uff42\uff45"])
def test_a_label_that_is_typed_another_way_is_no_new_class(stray):
    assert single_labels(["maybe", stray, "etc."], [], "data.train") == ["maybe", "maybe", "etc."]
    assert single_labels(["maybe", stray], ["maybe", stray], "data.train") == ["maybe", stray]


@pytest.mark.parametrize(
    "content",
    [json.dumps(RECORDS), json.dumps({"data": RECORDS}, indent=1)],
    ids=["one line", "wrapped"],
)
def test_json_rows_without_lines_of_their_own_are_numbered_by_position(tmp_path, content):
    rows = read(saved(tmp_path, "a.json", content))
    assert [(table.unit, row.number) for table, row in rows] == [("row", 1), ("row", 2), ("row", 3)]


def test_no_two_rows_share_a_number_where_files_were_joined_without_a_line_break(tmp_path):
    rows = read(saved(tmp_path, "a.jsonl", (JSONL * 40).rstrip() + JSONL))
    assert [row.number for _, row in rows] == list(range(1, 124))


def test_a_wrapper_loses_no_part_of_a_prompt(tmp_path):
    wrapper = {"authors": [{"name": "a"}], "system": "Be brief.", "data": RECORDS}
    path = saved(tmp_path, "a.json", json.dumps(wrapper))
    with pytest.raises(UserError, match="field system: stands beside the list of rows"):
        pairs(path)
    assert pairs(path, ignore=["system"]) == PAIRS


def test_a_table_inside_a_cell_is_not_the_header(tmp_path):
    rows = [("a", "b"), ("Show a table", "Here:\n| id | text | label |\n| 1 | x | y |"), ("c", "d")]
    assert pairs(saved(tmp_path, "a.csv", table_text(rows))) == rows


def test_joined_exports_lose_and_swap_nothing(tmp_path):
    def joined(second_header, second_rows):
        return saved(tmp_path, "a.csv", table_text() + table_text(second_rows, second_header))

    assert pairs(joined(("Prompt", "Completion"), PAIRS)) == PAIRS * 2
    with pytest.raises(UserError, match="line 6: a second header has the columns in another order"):
        pairs(joined(("completion", "prompt"), [("answer", "question")]))
    with pytest.raises(BadRow, match="line 6: has 3 cells"):
        pairs(joined(("prompt", "completion", "id"), [("a", "b", 1)]))


def test_only_a_real_row_of_totals_is_left_out(tmp_path):
    header = ("prompt", "completion", "n")
    rows = [("a", "b", 1), ("c", "d", ""), ("e", "f", 2)]
    with_total = table_text([*rows, ("Total", "", 3)], header)
    assert len(pairs(saved(tmp_path, "a.csv", with_total))) == 3
    with_example = table_text([*rows, ("What does adding give?", "sum", 3)], header)
    assert len(pairs(saved(tmp_path, "a.csv", with_example))) == 4


def test_a_workbooks_numbers_are_rounded_and_padded_as_in_excel(tmp_path):
    cells = [(2.5, "0", "3"), (2.675, "0.00", "2.68"), (0.125, "0%", "13%"), (-7, "000", "-007")]
    rows = [["prompt", "completion"], *(["q", value] for value, _, _ in cells)]
    book = workbook(tmp_path / "a.xlsx", Rows=rows)
    for number, (_, number_format, _) in enumerate(cells, 2):
        book["Rows"].cell(number, 2).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert [text for _, text in pairs(str(tmp_path / "a.xlsx"))] == [text for *_, text in cells]


def test_a_call_in_parquet_does_not_gain_the_arguments_of_other_calls(tmp_path):
    def chat(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        question = {"role": "user", "content": "Go"}
        return {"messages": [question, {"role": "assistant", "tool_calls": [call]}]}

    chats = [chat({"city": "Oslo"}), chat({"days": 2})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    assert [row.values for _, row in read(str(tmp_path / "a.parquet"))] == chats


def test_a_merged_cell_belongs_to_every_row_that_it_spans(tmp_path):
    rows = [["prompt", "completion", "context"], ["a", "b", "Shared"], ["c", "d"], ["e", "f"]]
    book = workbook(tmp_path / "a.xlsx", Rows=rows)
    book["Rows"].merge_cells("C2:C3")
    book.save(tmp_path / "a.xlsx")
    prompts = [prompt for prompt, _ in pairs(str(tmp_path / "a.xlsx"))]
    assert prompts == ["a\n\nShared", "c\n\nShared", "e"]
