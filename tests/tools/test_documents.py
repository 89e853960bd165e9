"""PDFs and notebooks."""

import base64
import io
import json

import pytest
from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from minikit.tools.files import disk


def pdf(*texts, password=None):
    writer = PdfWriter()
    font = DictionaryObject({NameObject("/BaseFont"): NameObject("/Helvetica")})
    fonts = DictionaryObject({NameObject("/F"): font})
    for text in texts:
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        stream = DecodedStreamObject()
        stream.set_data(f"BT /F 9 Tf ({text}) Tj ET".encode())
        page.replace_contents(stream)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def test_a_pdf_is_read_by_page(local):
    local.put("a.pdf", pdf("", *(f"text {number}" for number in range(2, 24)), password=""))
    whole = local.ok("Read", file_path="a.pdf")
    assert whole.startswith("[Page 1 of 23]\n[No text: a scan")
    assert whole.endswith('text 20\n\n[More pages follow. Continue with pages="21-23".]')
    assert local.ok("Read", file_path="a.pdf", pages="23-99") == "[Page 23 of 23]\ntext 23"
    for pages in ("0", "24", "3-2", "all"):
        assert "from 1 to 23" in local.error("Read", file_path="a.pdf", pages=pages)


def test_a_pdf_that_cannot_be_read_says_why(local, monkeypatch):
    local.put("locked.pdf", pdf("a", password="secret"))
    local.put("torn.pdf", pdf("a")[:100])
    assert "password" in local.error("Read", file_path="locked.pdf")
    assert "damaged" in local.error("Read", file_path="torn.pdf")
    monkeypatch.setattr(disk, "read_whole", lambda path: None)
    assert "over the limit" in local.error("Read", file_path="torn.pdf")


def notebook(source, **layout):
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    outputs = [
        {"output_type": "stream", "text": ['x = "é"\n']},
        {"output_type": "error", "traceback": ["\x1b[31mKeyError\x1b[0m"]},
        {"output_type": "display_data", "data": {"image/png": base64.b64encode(png.getvalue())}},
    ]
    cells = [
        {"cell_type": "markdown", "source": "# plot"},
        {"cell_type": "code", "outputs": outputs, "source": source},
    ]
    return json.dumps({"cells": cells, "nbformat": 4}, default=bytes.decode, **layout)


def test_a_notebook_is_read_as_cells(local):
    local.put("a.ipynb", notebook(["a\n", "b"]))
    result = local.call("Read", file_path="a.ipynb")
    assert "[Cell 1: markdown]\n# plot\n[Cell 2: code]\na\nb\n[Output of cell 2]" in result.text
    assert "\nKeyError\n" in result.text
    assert result.content[-1]["type"] == "image"
    assert '"nbformat"' in local.ok("Read", file_path="a.ipynb", encoding="utf-8")
    local.put("torn.ipynb", '{"cells": [')
    assert local.ok("Read", file_path="torn.ipynb") == '1\t{"cells": ['


@pytest.mark.parametrize("layout", [{}, {"indent": 1, "ensure_ascii": False}])
def test_an_edit_changes_only_the_source_of_a_cell(local, layout):
    path = local.known("a.ipynb", notebook(['x = "é"\n', "plot(x)"], **layout))
    change = {"file_path": "a.ipynb", "old_string": '"é"\nplot', "new_string": '"è"\n\nplot'}
    (preview,) = local.preview("Edit", **change)
    assert local.call("Edit", **change).diff == preview
    assert path.read_text() == notebook(['x = "è"\n', "\n", "plot(x)"], **layout)

    change |= {"old_string": "plot", "new_string": "draw"}
    assert "cells 1, 2" in local.error("Edit", **change)
    local.ok("Edit", **change, replace_all=True)
    local.ok("Edit", file_path="a.ipynb", old_string='"nbformat": 4', new_string='"nbformat": 5')
    assert "plot" not in path.read_text()
