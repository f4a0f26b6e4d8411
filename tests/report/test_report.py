import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from helpers import QUICK, load_test_data, make_linear_model

import fedtemper
from fedtemper.csv_text import format_csv
from fedtemper.report.summary import format_summary

NAMES = ["<script>x</script>", "$\\frac$ & 癌", "_under"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.figure_text = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, text):
        if self.tags and self.tags[-1] == "text":
            self.figure_text.append(text)


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    images = load_test_data("digits").test
    data = (images.get_stored(), [NAMES[label % 3] for label in images.labels])
    return fedtemper.train(**QUICK, data=data, recipe="fedavg", out=tmp_path_factory.mktemp("runs") / "run")


def test_names_stay_text_and_private_images_stay_out(private_run):
    page = Page(fedtemper.write_report(private_run).read_text())
    assert not {"script", "img"} & set(page.tags)
    assert set(NAMES) <= set(page.figure_text)
    assert page.tags.count("svg") == 12


def test_public_sets_report_has_examples_and_needs_no_other_file(digits_run):
    html = fedtemper.write_report(digits_run).read_text()
    page = Page(html)
    assert page.tags.count("img") == 24
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert html.index(format_summary(digits_run.result)) < html.index("<table")
    assert str(digits_run.path) not in html


def test_several_runs_share_one_page(digits_run, private_run):
    html = fedtemper.write_report([digits_run, private_run]).read_text()
    assert all(title in html for title in ("Comparison", "on digits", "on data from Python"))


def test_collapsed_model_is_never_called_robust():
    model = make_linear_model(10)
    model[1].bias.data[0] = 100
    run = fedtemper.train(**QUICK | {"model": model}, recipe="fedavg", learning_rate=1e-9)
    assert run.result["collapsed"]
    assert "The model collapsed" in fedtemper.write_report(run).read_text()
    assert "Worst case (collapsed, not robust)" in fedtemper.write_report(run).read_text()


def test_csv_cells_are_not_formulas():
    assert format_csv([["=1+1", "@a", "-1", -0.5, "a,b"]]) == "'=1+1,'@a,-1,-0.5,\"a,b\"\n"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_shows_report(private_run, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", fedtemper.write_report(private_run).as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert page.tags.count("svg") == 12
    assert "script" not in page.tags
    assert set(NAMES) <= set(page.figure_text)


@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_only_run_with_adversary_speaks_of_accuracy_under_attack(epsilon, capsys):
    run = fedtemper.train(
        **QUICK | {"model": make_linear_model, "rounds": 5, "progress": True}, epsilon=epsilon
    )
    shown = capsys.readouterr().err
    assert "test: natural" in shown or "validation: natural" in shown
    assert ("PGD-7" in shown) == ("PGD-7" in fedtemper.write_report(run).read_text()) == (epsilon > 0)


def test_tsne_separates_distant_clusters(real_tsne):
    labels = torch.arange(40) % 2
    features = torch.randn(40, 8, generator=torch.Generator().manual_seed(0)) + 20 * labels[:, None]
    points = real_tsne(features, 0)
    assert labels[torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)].equal(labels)
