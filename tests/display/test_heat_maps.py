"""A heat map's scale has the map's own colours, and the values that they stand for."""

import base64
import io
import re

import pytest
import torch

from nbdist.client.views.show import value
from nbdist.diagnostics.comparison import Comparison
from nbdist.rank.inspect import summarising


def shown(*tensors):
    summaries = {rank: summarising.summarise(each, {})[0] for rank, each in enumerate(tensors)}
    html = value.document(Comparison("x", summaries)).html()
    return html, [
        base64.b64decode(s).decode() for s in re.findall(r"svg\+xml;base64,([^\"]+)", html)
    ]


def pixels(drawing, mode="RGB"):
    from PIL import Image  # A GPU machine may have none, and collects this file.

    png = base64.b64decode(re.search(r"png;base64,([^\"]+)", drawing)[1])
    return Image.open(io.BytesIO(png)).convert(mode)


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [(-1, 3, ["-1", "3", "0"]), (2, 4, ["2", "4", "3"]), (-0.01, 9, ["-0.01", "9"])],
)
def test_one_scale_serves_all_ranks(low, high, labels):
    _, (least, most, scale) = shown(*(torch.full((8, 8), float(each)) for each in (low, high)))
    assert re.findall(r">([^<]+)</text>", scale) == labels
    assert pixels(scale).getpixel((0, 0)) == pixels(least).getpixel((0, 0))
    assert pixels(scale).getpixel((-1, 0)) == pixels(most).getpixel((0, 0))
    greys = list(pixels(scale, "L").tobytes())
    assert greys == sorted(set(greys))  # So it reads without colours.


@pytest.mark.parametrize(("fill", "words"), [(2.0, "is 2 throughout"), (torch.nan, "not finite")])
def test_a_map_of_one_value_has_words_for_a_scale(fill, words):
    html, drawings = shown(torch.full((8, 8), fill))
    assert words in html.rpartition("</table>")[2]
    assert len(drawings) == 1
