"""What we need of openpyxl beyond its public interface."""

from typing import Any
from xml.etree.ElementTree import iterparse

from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHEET_MAIN_NS


def merged_ranges(sheet: Any) -> list[CellRange]:
    """Return a sheet's merged cells, which openpyxl does not give for a read-only workbook."""
    ranges = []
    with sheet._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag == f"{{{SHEET_MAIN_NS}}}mergeCell":
                ranges.append(CellRange(element.get("ref")))
            element.clear()  # Otherwise the whole sheet would stay in memory.
    return ranges
