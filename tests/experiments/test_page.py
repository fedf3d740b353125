import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from freetf.experiments.report import PAGE, PLOT_NAMES, render
from freetf.experiments.report import plots as drawings
from freetf.experiments.report.comparison import group_rows, group_runs
from freetf.experiments.report.plots import BLUE, INK, ORANGE, RED
from freetf.experiments.report.runs import Findings
from freetf.experiments.reproduce import draw_picture
from freetf.inference.diagnostics import Bit, Reach, SampleScores

MARKUP = '</div><script src="x.js"></script>&amp; {{ 7 * 7 }} $\\nosuch{$'


class Page(HTMLParser):
    def __init__(self, files):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(files[PAGE].decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_its_plots_and_users_text_stays_text(make_run, likelihood):
    runs = [make_run(f"name{MARKUP}", changes={"data.path": MARKUP}, likelihood=likelihood([1.0] * 8))]
    runs.append(make_run("b", latent_bits=0, changes={"data.path": "数据"}, likelihood=likelihood([2.0] * 8)))
    passage = [("first", None, None), (f"held{MARKUP}", 2.0, 0.5), ("half", -1.0, 0.25)]
    texts = Findings(
        4, [passage], f"prompt{MARKUP}", [f"own{MARKUP}"], [f"shared{MARKUP}"], [f"note{MARKUP}"]
    )
    texts.reach = Reach([0.2] + [None] * 31, [None] * 32, 1.0)
    texts.bits = [Bit(0, 0.1, None, 0.2, 0.5, [("<script>", 0.9)], [], [("<script>", "a b")], [])]
    texts.sample_scores = [SampleScores(0, 0.5, 0.5, 0.1, f"opening{MARKUP}", [f"greedy{MARKUP}"])]
    files = render(group_runs(runs), [texts, Findings()])
    page = Page(files)

    for place in ("name", "data.path=", "held", "prompt", "own", "shared", "note", "opening", "greedy"):
        assert place + MARKUP in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or "href" in attributes]
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    embedded = {base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in sources}
    plots = {name: data for name, data in files.items() if name != PAGE}
    assert embedded == set(plots.values())
    assert all(re.fullmatch(PLOT_NAMES, name) for name in plots)
    names = {"nll_by_seed", "1_nll", "1_ce", "1_kl", "1_kl_per_bit", "2_nll"}  # no 2_ce
    names |= {"differences", "diversity", "1_reach", "1_bits", "1_lr", "2_lr", "1_grad_norm", "2_grad_norm"}
    assert set(plots) == {f"{name}.png" for name in names}
    shades = [(a["class"], a["title"]) for tag, a in page.tags if tag == "span" and "title" in a]
    assert shades == [("s8", "+2.00 nats, KL 0.50 bits"), ("s-4", "-1.00 nats, KL 0.25 bits")]
    assert "<script>a·b" in page.text


@pytest.mark.parametrize(
    "value",
    [
        "/home/secret/a b/kept",
        "~secret/kept",
        "../../secret/kept",
        ["sqlite:////home/secret/kept"],
        {"books": {"path": "/secret/**/kept"}},
        "from /home/my secret/kept, again",
    ],
)
def test_no_setting_shows_a_folder_of_this_machine(make_run, value):
    runs = [make_run("a", step=0, changes={"x": value}), make_run("b", step=0, changes={"x": "owner/name"})]
    groups = group_runs(runs)
    for text in (Page(render(groups, [Findings()] * 2)).text, str(group_rows(groups))):
        assert "secret" not in text and "…/kept" in text and "owner/name" in text


def test_runs_with_no_metrics_still_get_a_page(make_run):
    groups = group_runs([make_run("new", step=0), make_run("nan", nll=None, latent_bits=0)])
    files = render(groups, [Findings(), Findings()])
    assert set(files) == {PAGE, "2_nll.png", "2_lr.png", "2_grad_norm.png"}
    assert "new is unfinished, at step 0 of 4" in Page(files).text


def test_a_gap_within_its_error_is_drawn_small(make_run, likelihood, monkeypatch):
    monkeypatch.setattr(drawings, "png", lambda figure: figure.axes[0])
    free = make_run("f", likelihood=likelihood([2.1, 1.902] * 4))
    groups = group_runs([free, make_run("b", latent_bits=0, likelihood=likelihood([2.0] * 8))])
    axes = drawings.comparison_plots(group_rows(groups))["differences"]
    low, high = axes.get_xlim()
    ((bar,),) = (bars[0].get_segments() for _, _, bars in axes.containers)
    assert bar[:, 0] == pytest.approx([0.001 - 2 * 0.099 / 7**0.5, 0.001 + 2 * 0.099 / 7**0.5])
    assert low == -high and high > bar[1, 0]


def test_a_bits_kl_is_on_the_axis_even_far_above_its_gain(make_run, monkeypatch):
    monkeypatch.setattr(drawings, "png", lambda figure: figure.axes[0])
    found = Findings(bits=[Bit(0, 0.01, None, 1.0, 0.5, [], [], [], [])])
    (group,) = group_runs([make_run("a", step=0)])
    assert drawings.group_plots(group, found)["bit_plots"]["bits"].get_ylim()[1] > np.log(2)


def test_the_picture_colours_each_kind_of_character_in_its_own_panel():
    def group(body):
        return ["K>" + body] * 8

    row = {"title": "κ = 1 bit", "nll_per_sequence": 20.0, "kl_bits": 1.0, "well_formed": 0.5}
    row |= {"same_position": None, "different_position": 0.1, "same_noise": 0.5, "different_noise": 0.1}
    row["samples"] = {"same": [group("K" * 8 + "_" * 56), group("!" * 64)], "different": [group("Q" * 64)]}
    pixels = imread(io.BytesIO(draw_picture([row])))[:-60, :, :3]  # without the legend

    def found(colour):
        return (np.abs(pixels - to_rgb(colour)).max(-1) < 0.01).sum(0)

    thirds = [[part.sum() for part in np.array_split(found(c), 3)] for c in (BLUE, ORANGE, INK, RED)]
    assert [np.argmax(counts) for counts in thirds] == [0, 1, 2, 2]
    assert max(thirds[0]) > 40_000 / 8 and min(map(max, thirds[1:3])) > 40_000 and thirds[3][:2] == [0, 0]
