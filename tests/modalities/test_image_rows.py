"""From rows with images, or with a source, to ids, labels and pixels.

The rows are model-written.
"""

import base64
import http.server
import io
import json
import random
import threading
from functools import partial
from pathlib import Path

import datasets
import families
import numpy as np
import pandas
import pytest
import transformers as hf
from models import write_rows
from PIL import Image
from support import jobs, seeing

import safetune
from safetune.cluster.gpus import cpu_ranks
from safetune.data.images import pixels as images
from safetune.data.images.media import StoredMedia, pack_media, unpack_media
from safetune.data.images.references import BYTES
from safetune.recipe.load import load_recipe
from safetune.resolve.inputs import read_data
from safetune.resolve.job import resolve

A, B = seeing.picture(0), seeing.picture(1)


def png(image, **options):
    image.save(file := io.BytesIO(), **{"format": "PNG"} | options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def said(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [
        dict(zip(keys, (roles[at % 2], content), strict=True))
        for at, content in enumerate(contents)
    ]


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for family in "qwen2_5_vl", "gemma3", "t5":
        assert not families.write_family(
            family,
            folder / family / "base",
            depth=2,
            reads="prompts" if family == "t5" else "images",
        )
    return folder


@pytest.fixture
def read(bases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    A.save("set/a.png")
    B.save("set/b.png")
    B.save("set/\xe9.png")

    def read(rows, family="qwen2_5_vl", sections=None, **data):
        path = rows if isinstance(rows, str) else write_rows("set/rows.jsonl", rows)
        recipe = jobs.write_recipe(
            tmp_path / "r.yaml",
            bases / family / "base",
            tmp_path / path,
            data=data,
            **sections or {},
        )
        job = resolve(load_recipe(recipe), cpu_ranks(1))
        job.with_data(found := read_data(job, False))
        return found

    return read


def assert_is(example, bases, messages, pictures, family="qwen2_5_vl"):
    processor = seeing.load_processor(bases / family / "base")
    assert (
        example.input_ids.tolist()
        == seeing.inputs_of(processor, messages, pictures)["input_ids"][0].tolist()
    )
    answers = "".join(message["content"][0]["text"] + "</s>" for message in messages[1::2])
    assert processor.tokenizer.decode(example.labels[example.labels != -100]) == answers
    assert [image.tobytes() for image in example.media.images] == [
        image.tobytes() for image in pictures
    ]


SLOT = {"type": "image"}
PLAIN = said([SLOT, SLOT, text("Same?")], [text("No")])
BOTH = {"images": ["a.png", "b.png"]}
LAYOUTS = {
    "TRL": {"messages": PLAIN} | BOTH,
    "TRL with no places": {"messages": said("Same?", "No")} | BOTH,
    "TRL prompt and completion": {"prompt": PLAIN[:1], "completion": PLAIN[1:]} | BOTH,
    "by index": {
        "messages": said([SLOT | {"index": 1}, SLOT | {"index": 0}, text("Same?")], "No"),
        "images": ["b.png", "a.png"],
    },
    "LLaMA-Factory": {"messages": said("<image><image>Same?", "No")} | BOTH,
    "ShareGPT": {
        "conversations": said(
            "<image><image>Same?", "No", keys=("from", "value"), roles=("human", "gpt")
        ),
        "image": BOTH["images"],
    },
    "Alpaca": {"instruction": "<image><image>Same?", "input": "", "output": "No"} | BOTH,
    "OpenAI": {
        "messages": said(
            [
                {"type": "image_url", "image_url": {"url": data_url(A), "detail": "low"}},
                {"type": "input_image", "image_url": data_url(B)},
                text("Same?"),
            ],
            "No",
        )
    },
    "transformers": {
        "messages": said([SLOT | {"path": "a.png"}, SLOT | {"image": "b.png"}, text("Same?")], "No")
    },
    "as other systems spell a path": {
        "prompt": "Same?",
        "completion": "No",
        "images": [".\\a.png", "e\u0301.png"],
    },
    "bare base64": {
        "prompt": "Same?",
        "completion": "No",
        "images": [data_url(each).partition(",")[2] for each in (A, B)],
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_what_the_processor_does(read, bases, name):
    data = read([LAYOUTS[name]])
    assert_is(data.train[0], bases, PLAIN, [A, B])
    assert data.most_media and data.notes == []


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet", "saved"])
def test_tables_and_image_columns(read, bases, kind):
    rows = {"Question": ["Same?", "Why?"], "Answer": ["No", "So"], "Photos": [BOTH["images"], []]}
    if kind in ("csv", "xlsx"):
        getattr(pandas.DataFrame(rows), "to_csv" if kind == "csv" else "to_excel")(
            f"set/rows.{kind}", index=False
        )
    else:
        features = datasets.Features(
            dict.fromkeys(rows, datasets.Value("string"))
            | {"Photos": datasets.List(datasets.Image())}
        )
        table = datasets.Dataset.from_dict(rows | {"Photos": [[A, B], []]}, features)
        (table.to_parquet if kind == "parquet" else table.save_to_disk)(f"set/rows.{kind}")
    data = read(
        f"set/rows.{kind}",
        columns={"prompt": "Question", "completion": "Answer", "images": "Photos"},
    )
    assert_is(data.train[0], bases, PLAIN, [A, B])
    assert data.train[1].media is None


def test_an_image_may_be_the_whole_prompt(read, bases):
    data = read(
        [{"image": "a.png", "text": "A blur"}],
        "gemma3",
        columns={"image": "image", "completion": "text"},
    )
    assert_is(data.train[0], bases, said([SLOT], [text("A blur")]), [A], "gemma3")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_random_chats_at_random_limits_are_never_cut_through_an_image(read, bases, family):
    draw, processor = random.Random(0), seeing.load_processor(bases / family / "base")

    def turn():
        parts = [
            draw.choice([SLOT, text(draw.choice(["a", "\n", "so so", "Yes"]) + ".")])
            for _ in range(draw.randint(1, 3))
        ]
        return parts, [text(draw.choice(["Yes", "a", "Yes Yes"]))]

    chats = [
        said(*(content for _ in range(draw.randint(1, 3)) for content in turn())) for _ in range(12)
    ]
    pictures = [
        [draw.choice([A, B]) for m in chat for part in m["content"] if part == SLOT]
        for chat in chats
    ]
    rows = [
        {"messages": chat, "images": ["a.png" if p is A else "b.png" for p in own]}
        for chat, own in zip(chats, pictures, strict=True)
    ]
    whole = {row.origin: row for row in read(rows, family).train}
    for row, chat, own in zip(whole.values(), chats, pictures, strict=True):
        if own:
            assert_is(row, bases, chat, own, family)
    token = processor.tokenizer.image_token_id
    for limit in 45, 60, 75, 90:
        for row in read(rows, family, max_length=limit, too_long="truncate").train:
            full, kept = whole[row.origin], len(row.input_ids)
            assert kept <= limit and row.input_ids.tolist() == full.input_ids[:kept].tolist()
            assert (row.labels != -100).sum() == (full.labels[:limit] != -100).sum()
            shown = (
                processor(text=[row.media.text], images=[row.media.images])["input_ids"][0]
                if row.media
                else []
            )
            assert list(shown).count(token) == (row.input_ids == token).sum()


def test_a_turn_that_repeats_an_earlier_one_is_labelled_after_its_own_image(read):
    shot = said([SLOT, text("A cat?")], "Yes")
    row = {"prompt": shot + shot[:1], "completion": shot[1:]} | BOTH
    example = read([row]).train[0]
    # "Yes" and the end token, which only the template's line break follows.
    length = len(example.labels)
    assert np.flatnonzero(example.labels != -100).tolist() == list(range(length - 5, length - 1))


def test_an_image_after_the_last_answer_keeps_its_pixels(read, bases):
    chat = said([SLOT, text("What?")], [text("So")], [SLOT, text("And this?")])
    assert_is(read([{"messages": chat} | BOTH]).train[0], bases, chat, [A, B])


CLASSIFY = {"objective": {"kind": "classify"}}


@pytest.mark.parametrize(
    ("row", "columns", "parts"),
    [
        ({"image": "a.png"}, {}, [SLOT]),
        ({"image": "a.png", "text": "Soup"}, {}, [SLOT, text("Soup")]),
        (
            {"photo": "a.png", "review": "See <image>"},
            {"images": "photo", "text": "review"},
            [text("See "), SLOT],
        ),
    ],
)
def test_a_classifier_reads_an_image_alone_or_with_a_text(read, bases, row, columns, parts):
    rows = [row | {"label": label} for label in ("cold", "hot")]
    [example] = read(rows, "gemma3", CLASSIFY, columns=columns).train[0].sequences
    expected = seeing.inputs_of(seeing.load_processor(bases / "gemma3/base"), said(parts), [A])
    assert example.input_ids.tolist() == expected["input_ids"][0].tolist()
    assert [image.tobytes() for image in example.media.images] == [A.tobytes()]


def test_the_printed_options_load_a_vision_language_model_with_its_head(bases):
    folder = str(bases / "gemma3/base")
    values = {
        "model": {"path": folder},
        "data": {"train": "unused"},
        "objective": {"kind": "reward"},
    }
    job = resolve(load_recipe(values), cpu_ranks(1))
    options = job.modality.loading_options()
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder, **options)
    assert model.config.text_config.pad_token_id == job.tokenizer.pad_token_id
    assert model.score.out_features == 1


def test_a_scored_row_is_cut_only_after_its_last_image(read):
    words = "so " * 40
    rows = [
        {"prompt": prompt, "image": "a.png", "label": label}
        for prompt, label in [("<image>" + words, "first"), (words + "<image>", "last")]
    ]
    [whole] = read(rows, "gemma3", CLASSIFY).train[0].sequences
    [kept] = read(rows, "gemma3", CLASSIFY, max_length=50, too_long="truncate").train
    assert kept.sequences[0].input_ids.tolist() == whole.input_ids[:50].tolist()
    assert len(kept.sequences[0].media.images) == 1


ASKED = {"prompt": "What?", "completion": "So", "images": ["a.png"]}


@pytest.mark.parametrize(
    ("row", "data", "error"),
    [
        (ASKED | {"images": ["c.png"]}, {}, r"line 2: field images: there is no file .*c\.png"),
        (ASKED | {"images": ["cut.png"]}, {}, r"line 2: .*cut\.png is not a readable image"),
        (ASKED | {"images": ["huge.png"]}, {}, r"line 2: .*huge\.png has over 80,000,000 pixels"),
        (
            ASKED | {"images": ["thin.png"]},
            {},
            "line 2: the model's processor fails on its images of 3000×2",
        ),
        (ASKED | {"images": ["https://example.invalid/a.png"]}, {}, "is a URL.*data.fetch_urls"),
        (ASKED | {"prompt": "<image><image>"}, {}, r"has 1 image\(s\), and the text has 2 place"),
        (
            ASKED | {"prompt": "<image>", "images": []},
            {},
            r"has 0 image\(s\), and the text has 1 place",
        ),
        (ASKED | {"prompt": "<|image|>"}, {"special_tokens": "parse"}, "Remove that token"),
        (ASKED | {"completion": "<image>"}, {}, "an assistant's message has an image"),
        (ASKED | BOTH, {"max_images": 1}, "data.max_images is 1"),
        (ASKED | {"videos": ["a.mp4"]}, {}, "field videos: holds media"),
        (
            ASKED | {"prompt": said([{"type": "input_audio", "input_audio": {}}])},
            {},
            "part of type input_audio",
        ),
        (ASKED, {"packing": True}, "data.packing does not work"),
        (ASKED, {"max_length": 10}, "lower data.max_pixels"),
        (ASKED, {"columns": {"images": "pictures"}}, "has no column pictures"),
    ],
)
def test_a_bad_row_is_named_before_training(read, row, data, error):
    Path("set/cut.png").write_bytes(png(A)[:-400])
    Image.new("1", (9000, 9000)).save("set/huge.png") if "huge" in error else Image.new(
        "L", (3000, 2)
    ).save("set/thin.png")
    with pytest.raises(safetune.UserError, match=error):
        read([ASKED, row], **data)


@pytest.mark.parametrize(
    ("family", "sections", "row", "error"),
    [
        (
            "gemma3",
            {"objective": {"kind": "kto"}},
            {
                "prompt": said("What?"),
                "completion": said("So", "<image>", "More", roles=("assistant", "user")),
                "images": ["a.png"],
                "label": True,
            },
            "KTO takes images only in the prompt",
        ),
        (
            "qwen2_5_vl",
            {"objective": {"kind": "classify"}},
            ASKED | {"label": "cat"},
            "transformers has no qwen2_5_vl with one",
        ),
        (
            "gemma3",
            {"adapter": {"method": "prompt"}},
            ASKED,
            "prompt does not work on rows with images",
        ),
        (
            "gemma3",
            {"adapter": {"train_tower": True}},
            ASKED | {"images": []},
            "train_tower: no row has an image",
        ),
        (
            "gemma3",
            {"model": {"processor": {"do_pan_scan": True}}},
            ASKED,
            "Did you mean do_pan_and_scan",
        ),
        ("t5", {"adapter": {"train_tower": True}}, ASKED, "is for a vision-language model"),
        ("t5", {}, ASKED, "field images: holds media"),
        ("t5", {}, {"text": "a"}, "needs the roles prompt and completion"),
        ("t5", {"objective": {"kind": "dpo"}}, ASKED, "does not work on encoder-decoder"),
    ],
)
def test_what_cannot_work_is_refused(read, family, sections, row, error):
    with pytest.raises(safetune.UserError, match=error):
        read([row], family, sections)


def test_a_url_is_fetched_once_and_only_when_asked(read):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory="set")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [ASKED | {"images": [f"http://127.0.0.1:{server.server_port}/a.png"]}]
        with pytest.raises(safetune.UserError, match="is a URL"):
            read(rows)
        assert asked == []
        found = [read(rows, fetch_urls=True).train[0].media.images[0].tobytes() for _ in range(2)]
        server.shutdown()
    assert found == 2 * [A.tobytes()] and asked == ["/a.png"]


def test_images_are_capped_decoded_late_and_part_of_the_fingerprint(read):
    Image.new("RGB", (400, 100), "red").save("set/a.png")
    data = read([ASKED], max_pixels=10_000)
    [image] = data.train[0].media.images
    assert not image.decoded and image.size == (200, 50)
    Image.new("RGB", (400, 100), "blue").save("set/a.png")
    assert read([ASKED], max_pixels=10_000).fingerprint != data.fingerprint


def test_images_that_are_ignored_leave_rows_of_text(read):
    assert not read([{"messages": PLAIN} | BOTH], ignore=["images", "image"]).most_media


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    return png(Image.fromarray(np.array([[[9, 9, 9], [200, 0, 0]]], np.uint8)), exif=exif)


def palette():
    image = Image.new("P", (1, 2))
    image.putpalette([0, 0, 0, 200, 0, 0])
    image.putpixel((0, 1), 1)
    return png(image, transparency=0)


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (turned(), [[9, 9, 9], [200, 0, 0]]),
        (
            png(Image.new("CMYK", (1, 2), (0, 255, 255, 0)), format="JPEG", quality=100),
            [[255, 0, 0]] * 2,
        ),
        (
            png(Image.fromarray(np.array([[[0, 0, 0, 0]], [[0, 0, 255, 128]]], np.uint8))),
            [[255] * 3, [127, 127, 255]],
        ),
        (palette(), [[255] * 3, [200, 0, 0]]),
        (png(Image.fromarray(np.array([[257], [32896]], np.uint16))), [[1] * 3, [128] * 3]),
    ],
    ids=["rotated", "CMYK", "transparent", "palette", "16 bits"],
)
def test_an_image_looks_as_a_viewer_shows_it(content, column):
    assert np.asarray(images.StoredImage(BYTES + content))[:, 0].tolist() == column


def test_media_are_stored_whole():
    draw = random.Random(0)
    for _ in range(50):
        pool = [b"B" + draw.randbytes(draw.randint(0, 30)) + b"\n" for _ in range(3)]
        sides = [
            StoredMedia("a\n\u2028" * at, draw.choices(pool, k=draw.randint(1 - at, 4)), "f")
            for at in range(2)
        ]
        assert unpack_media(pack_media(sides)) == sides


def test_preview_shows_images_and_sources(read, capsys):
    read([ASKED])
    safetune.preview("r.yaml")
    assert (
        "a 70×50 image" in (shown := capsys.readouterr().out)
        and "<|image|>×" in shown
        and "⟦So</s>⟧" in shown
    )
    read([{"prompt": "abcdef", "completion": "xy"}], "t5", max_length=4, too_long="truncate")
    safetune.preview("r.yaml", as_json=True)
    tokenizer, row = families.byte_tokenizer(closes=True), json.loads(capsys.readouterr().out)
    assert row == {"input_ids": tokenizer("abc").input_ids, "labels": tokenizer("xy").input_ids}
