from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import ptq
from ptq.measure.diagnosis import inputs_measured
from tests import models

ODD_NAME = '<script>alert("x")</script>&[1]'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_the_page_needs_no_network_and_its_recipe_mends(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(
            OrderedDict([(ODD_NAME, nn.Linear(12, 12)), ("last", nn.Linear(12, 4))])
        )

    batches = [torch.randn(64, 12) * torch.logspace(0, 2.5, 64)[:, None] ** 2 / 1e3]
    model = ptq.quantize(build(), batches, {"extends": "int8", "quality": None})
    ptq.save(model, tmp_path / "q")
    assert ptq.write_report(model, tmp_path / "r.html").ok
    page = Page(tmp_path / "r.html")
    assert "script" not in page.tags
    assert any(text.strip() == ODD_NAME for text in page.texts)
    assert all(link.startswith("#") for link in page.links)
    (tmp_path / "q" / "mend.yaml").write_text(
        next(t for t in page.texts if t.startswith("extends"))
    )
    mended = ptq.quantize(build(), batches, tmp_path / "q" / "mend.yaml")
    assert (
        ptq.evaluate(mended, build(), batches).cosine > ptq.evaluate(model, build(), batches).cosine
    )


def test_each_figure_matches_a_direct_computation():
    layer, x = nn.Linear(32, 64, bias=False), torch.randn(60, 32).sign() * torch.rand(60, 32)
    weight, wider = layer.weight.detach().clone(), 1.25 * x
    model = ptq.quantize(nn.Sequential(layer), [x], models.recipe("int8", "none"))
    with inputs_measured(model):
        model(wider)
    seen, step = model[0].record.statistics, x.abs().max() / 127
    rounded = (wider / step).round().clamp(-128, 127) * step
    assert seen.clipped == pytest.approx(
        (wider.abs() > x.abs().max()).float().mean().item(), abs=2e-3
    )
    assert seen.flushed == pytest.approx((rounded == 0).float().mean().item())
    assert seen.input_error == pytest.approx(
        models.distance(rounded @ weight.T, wider @ weight.T), rel=0.15
    )
    assert seen.weight_error == pytest.approx(
        models.distance(x @ model[0].weight.T, x @ weight.T), rel=0.15
    )


def test_the_command_shows_calibrations_distance_and_warnings(cli, folders, tmp_path):
    data = ("--data", folders.text, "--seq-len", 64)
    summary = cli(
        "calibrate", "--model", folders.llama, *data, "--out", tmp_path / "q", "--json"
    ).json
    assert cli("report", tmp_path / "q").code == 0
    text = " ".join(Page(tmp_path / "q" / "report.html").texts)
    for fact in (
        f"KL {summary['distance']['kl']:.3g}",
        "warned of its files or data",
        "lm_head",
        "Passed",
    ):
        assert fact in text


def test_with_data_the_distance_is_that_datas_or_not_shown(cli, folders, tmp_path, monkeypatch):
    (tmp_path / "other.txt").write_text("kab " * 200)
    other = ("--data", tmp_path / "other.txt", "--seq-len", 16, "--samples", 8)
    first = cli(
        "calibrate",
        "--model",
        folders.llama,
        "--data",
        folders.text,
        "--out",
        tmp_path / "q",
        "--json",
    )
    figures = (first.json["distance"], cli("eval", tmp_path / "q", *other, "--json").json)
    calibrations, true = (f"KL {each['kl']:.3g}" for each in figures)
    for expected in (true, "Not measured"):
        assert cli("report", tmp_path / "q", *other).code == 0
        text = " ".join(Page(tmp_path / "q" / "report.html").texts)
        assert expected in text and calibrations not in text
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # now the float model is not known
