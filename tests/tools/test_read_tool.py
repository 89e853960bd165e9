"""Read: pages of lines, encodings, odd files and images."""

import base64
import io
import os

import pytest
from PIL import Image

from minikit.tools.files.disk import MAX_FILE_BYTES


def test_pages_through_numbered_lines(tools):
    tools.put("a", "".join(f"line {number}\n" for number in range(1, 2003)))
    first = tools.ok("Read", file_path="a").split("\n")
    assert first[0] == "1\tline 1"
    assert first[-2:] == ["2000\tline 2000", "[More lines follow. Continue with offset=2001.]"]
    assert tools.ok("Read", file_path="a", offset=2001) == "2001\tline 2001\n2002\tline 2002"
    assert tools.ok("Read", file_path="a", offset=0, limit=1).startswith("1\tline 1\n[More")
    assert "ends at line 2002" in tools.ok("Read", file_path="a", offset=3000)


def test_output_is_bounded(tools):
    tools.put("wide", "x" * 300_000 + "\nnext")
    cut = "1\t" + "x" * 2000 + "... [line cut: 298000 more characters]\n2\tnext"
    assert tools.ok("Read", file_path="wide") == cut
    tools.put("dense", ("y" * 999 + "\n") * 500)
    assert tools.ok("Read", file_path="dense").endswith("Continue with offset=80.]")


def test_a_file_past_the_limit_can_be_read_in_parts_but_not_edited(local):
    count = MAX_FILE_BYTES // 1000 + 1
    path = local.put("big.log", (b"x" * 999 + b"\n") * count + "the énd\n".encode())
    assert local.ok("Read", file_path="big.log", offset=count + 1) == f"{count + 1}\tthe énd"
    assert "limit of 50 MB" in local.error(
        "Edit", file_path="big.log", old_string="the", new_string="an"
    )
    path.unlink()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_any_encoding_and_line_ending_reads_the_same(tools, codec, ending):
    tools.put("a", f"café €5{ending}two{ending}".encode(codec))
    assert tools.ok("Read", file_path="a").split("\n[Read as")[0] == "1\tcafé €5\n2\ttwo"


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        ("cp932", "# これは日本語のコメントです。設定ファイルを読み込みます。"),
        ("gbk", "# 这是一个中文注释，我们在这里读取配置文件的内容。"),  # noqa: RUF001
        ("cp1251", "# Это комментарий на русском языке, он описывает функцию."),
        ("iso8859-2", "# coding: iso-8859-2, Łódź"),
    ],
)
def test_legacy_encodings_are_recognised_and_named(local, codec, text):
    local.put("a.py", f"{text}\nvalue = 1\n".encode(codec))
    assert local.ok("Read", file_path="a.py").startswith(f"1\t{text}\n2\tvalue = 1\n[Read as ")


def test_only_newlines_end_lines(tools):
    tools.put("a", "a\fb\u2028c\rd\ne")
    assert tools.ok("Read", file_path="a") == "1\ta\fb\u2028c\rd\n2\te"


def test_what_is_not_a_text_file_is_explained(tools):
    tools.put("empty")
    tools.put("program", b"\x7fELF\x02\x01\0\0\0\0")
    tools.put("src/main.py")
    os.mkfifo(tools.folder / "pipe")
    (tools.folder / "loop").symlink_to("loop")
    assert tools.ok("Read", file_path="empty") == "[The file is empty.]"
    assert "binary" in tools.error("Read", file_path="program")
    assert "List it with LS" in tools.error("Read", file_path="src")
    assert "Did you mean src/main.py?" in tools.error("Read", file_path="src/mian.py")
    assert "symbolic links" in tools.error("Read", file_path="loop")
    for name in ("pipe", os.devnull):
        assert "not a regular file" in tools.error("Read", file_path=name)
        assert "not a regular file" in tools.error("Write", file_path=name, content="x")


def test_a_tilde_is_the_home_folder(tools):
    (tools.home / "notes").write_text("hello")
    assert tools.ok("Read", file_path="~/notes") == "1\thello"


def picture(size, kind):
    output = io.BytesIO()
    Image.new("RGB", size, "red").save(output, kind)
    return output.getvalue()


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
def test_an_image_is_known_by_its_content(tools, kind):
    data = picture((4, 3), kind)
    tools.put("shot.png", data)
    source = {"type": "base64", "media_type": f"image/{kind}"}
    source["data"] = base64.b64encode(data).decode()
    assert tools.call("Read", file_path="shot.png").content == [{"type": "image", "source": source}]


def test_an_image_that_a_provider_would_reject_is_shrunk_or_refused(tools):
    tools.put("wide.png", picture((10_000, 50), "png"))
    image, note = tools.call("Read", file_path="wide.png").content
    assert Image.open(io.BytesIO(base64.b64decode(image["source"]["data"]))).size == (2000, 10)
    assert "10000x50" in note["text"]
    tools.put("torn.png", picture((300, 300), "png")[:100])
    assert "cannot be read" in tools.error("Read", file_path="torn.png")
