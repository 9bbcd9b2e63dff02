"""Reads a row of any layout into a `RowRecord`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from safetune.data.images.media_names import MEDIA
from safetune.data.images.rows import take_any_images, take_the_image
from safetune.data.rows import as_text, filled_text, plain_name
from safetune.data.schemas.conversation import ConversationReader
from safetune.data.schemas.labels import read_label, read_verdict
from safetune.data.schemas.layouts import Layout, with_messages_decoded
from safetune.data.schemas.messages import LOSS_FLAGS
from safetune.data.schemas.record import RowRecord, text_message
from safetune.data.schemas.token_rows import read_tokens
from safetune.recipe.data import DataSection
from safetune.recipe.objective import RowKind, rows_of
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules


@dataclass(frozen=True)
class RecordReader:
    """Reads rows in the same way for `train`, `preview`, `eval` and `generate`."""

    data: DataSection
    objective: str
    ignore: Collection[str]  # from `ignored_keys`
    sees_media: bool = False
    for_inference: bool = False  # the row then needs no answer and no label
    labels: Sequence[str] = ()  # those that the recipe lists

    def read(self, values: Json, layout: Layout, path: str) -> RowRecord:
        """Return the record of a row of the table at `path`, or raise BadRow."""
        if layout.kind == "tokens":
            return RowRecord(tokens=read_tokens(values, layout))
        if layout.is_document:
            return self._read_document(values, layout)
        if not layout.has_a_prompt:
            return self._read_caption(values, layout, path)

        values = with_messages_decoded(values, layout)
        media = None
        if self.sees_media:
            values, media = take_any_images(
                values, layout, self.ignore, self.data, path, self.for_inference
            )
        conversation = ConversationReader(
            values=values,
            layout=layout,
            row_kind=rows_of(self.objective),
            prompt_template=self.data.prompt_template,
            ignore=self.ignore,
            for_inference=self.for_inference,
            has_media=media is not None,
        )
        record = conversation.read()
        record.media = media
        record.plain = layout.kind == "text"
        if "label" in layout.columns and not self.for_inference:
            record.label = self._read_label(values, layout)
        return record

    def _read_document(self, values: Json, layout: Layout) -> RowRecord:
        text = as_text(layout.value(values, "text"), layout.columns["text"])
        if self.for_inference:
            return RowRecord(prompt=[text_message("user", text)], plain=True)
        return RowRecord(answers=[[text_message("assistant", text)]], plain=True)

    def _read_caption(self, values: Json, layout: Layout, path: str) -> RowRecord:
        caption = filled_text(layout.value(values, "completion"), layout.columns["completion"])
        return RowRecord(
            prompt=[text_message("user", "")] if self.for_inference else [],
            answers=[[text_message("assistant", caption)]],
            media=take_the_image(values, layout, self.data, path),
            plain=True,
        )

    def _read_label(self, values: Json, layout: Layout) -> str:
        value = layout.value(values, "label")
        column = layout.columns["label"]
        if rows_of(self.objective) is RowKind.UNPAIRED:
            return read_verdict(value, column)
        return read_label(value, column, self.labels, layout.rules)


def ignored_keys(data: DataSection, rules: Rules, default_template: bool) -> set[str]:
    """Return the plain names of the keys and parts of messages that are dropped.

    They are those of `data.ignore`, and for a stored run those that its version did not know.
    """
    from_recipe = {plain_name(name) for name in data.ignore}
    if rules >= Rules.VERSION_1:
        return from_recipe
    unknown = {*MEDIA, "train detail"}
    if rules is Rules.SAME_ROWS:
        return from_recipe | unknown
    # Format 1 knew only one loss flag, and its default template wrote no reasoning.
    unknown |= {plain_name(flag) for flag in LOSS_FLAGS if flag != "weight"}
    if default_template:
        unknown.add("reasoning content")
    return unknown
