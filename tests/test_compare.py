import csv
import html
import io
import os
import re
import shlex
import shutil

import numpy as np
import pytest
from scipy import stats

from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.comparison import compare
from nnunet_ext.evaluation.report.layout import result_lines
from nnunet_ext.evaluation.statistics import LEVEL, NO_DIFFERENCE, Statistics, holm
from nnunet_ext.evaluation.tables import read_scores, write_csv

from helpers import cli, stock

HEADER = ["case", "region", "dice", "hd95", "reference_ml", "hd95_definition"]
CASES = [f"BraTS-GLI-{n:05d}-000" for n in range(30)]


def write_table(path, seed, gain=0.0, cases=CASES):
    difficulty = np.random.default_rng(0).uniform(0.6, 0.85, (len(cases), 3))
    dice = (difficulty + np.random.default_rng(seed).normal(gain, 0.01, difficulty.shape)).round(6).tolist()
    rows = [
        [case, region, d, round(30 * (1 - d), 4), 12.5, "brats"]
        for case, scores in zip(cases, dice, strict=True)
        for region, d in zip(("WT", "TC", "ET"), scores, strict=True)
    ]
    write_csv(path, [HEADER, *rows])
    return path


def test_finds_a_real_gain_and_no_other(tmp_path):
    tables = {
        name: write_table(tmp_path / f"{name}.csv", seed, gain)
        for name, seed, gain in (("a", 1, 0), ("b", 2, 0), ("c", 3, 0.03))
    }
    comparison = compare(tables)
    assert {(d.first, d.second, d.verdict) for d in comparison.differences} == {
        ("a", "b", NO_DIFFERENCE),
        ("a", "c", "c is better"),
        ("b", "c", "c is better"),
    }
    assert (comparison.ranks[0].model, comparison.ranks[0].first_in) == ("c", 1)
    assert sum(rank.mean_rank.value for rank in comparison.ranks) == pytest.approx(6)

    values = comparison.statistics.values["dice"][..., 0]
    gap, summary = comparison.differences[1], comparison.summaries[0]
    assert gap.p == pytest.approx(stats.wilcoxon(values[0], values[2]).pvalue)
    assert gap.mean[1:] == pytest.approx(
        stats.ttest_rel(values[0], values[2]).confidence_interval(), abs=1e-3
    )
    assert (summary.mean.value, summary.median.value) == pytest.approx(
        (values[0].mean(), np.median(values[0]))
    )
    assert compare(tables).summaries == comparison.summaries != compare(tables, seed=1).summaries


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_tables_from_one_distribution_are_rarely_called_different():
    rng, trials, called = np.random.default_rng(0), 300, 0
    for _ in range(trials):
        dice = rng.beta(6, 1.5, (2, 25, 3)) * (rng.random((2, 25, 3)) > 0.05)  # skewed, with some misses
        values = {"dice": np.concatenate([dice, dice.mean(2, keepdims=True)], axis=2)}
        called += any(d.verdict != NO_DIFFERENCE for d in Statistics(["a", "b"], values).differences())
    assert 0 < called <= LEVEL * trials


def test_repeat_scans_count_once(tmp_path):
    cases = [f"BraTS-GLI-{patient:05d}-{scan:03d}" for patient in range(3) for scan in range(10)]
    comparison = compare(
        {n: write_table(tmp_path / f"{n}.csv", 1, gain, cases) for n, gain in (("a", 0), ("b", 0.05))}
    )
    assert comparison.statistics.patients == 3
    assert comparison.too_few_patients
    assert {d.verdict for d in comparison.differences} == {NO_DIFFERENCE}


SAVED = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode("cp1252"),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "title and empty rows": lambda text: f"My scores,,\n\n{text},,,,,\n".encode(),
    "headers in capitals": lambda text: text.replace("case,region,dice", "Case, Region, DICE ").encode(),
    "sorted otherwise": lambda text: "\n".join(
        [text.split("\n")[0], *sorted(text.split("\n")[1:])[::-1]]
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_survives_a_spreadsheet(tmp_path, form):
    clean = write_table(tmp_path / "clean.csv", 1)
    (saved := tmp_path / "saved.csv").write_bytes(SAVED[form](clean.read_text()))
    assert read_scores(saved).numbers == read_scores(clean).numbers


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("00007-000", "00099-000", "lacks BraTS-GLI-00007-000"),
        (",brats", ",pooled", "hd95_definition is brats"),
        (",12.5,", ",14,", "same references"),
        (r".*00007-000,ET.*\n", "", "no row for BraTS-GLI-00007-000 ET"),
        (r"(.*00007-000,ET.*\n)", r"\1\1", "line 26: BraTS-GLI-00007-000 ET occurs a second time"),
        (r"(00000-000,WT),0.\d+", r"\1,85.1", "line 2: dice is '85.1'"),
        (r"(00000-000,WT),0.\d+", r"\1,", "line 2: dice is ''"),
        (r"\Z", "Average,,0.7\n", "no row of scores"),
        ("dice", "score", "no header"),
    ],
)
def test_tables_that_do_not_match_are_refused(tmp_path, pattern, replacement, message):
    first, second = (write_table(tmp_path / f"{n}.csv", n) for n in (1, 2))
    second.write_text(re.sub(pattern, replacement, second.read_text()))
    with pytest.raises(UserError, match=re.escape(message)):
        compare({"a": first, "b": second})


NAMES = ["<script>document.title='x'</script>", r"=1+1 $\bad$ 5%_a|b&c"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    cases = ["=cmd()", "<b>bold</b>", *CASES[:6]]
    tables = [
        f"{name}={write_table(folder / f'{i}.csv', i + 1, cases=cases)}" for i, name in enumerate(NAMES)
    ]
    assert cli("compare", *tables, "-o", folder) == 0
    return folder


def test_names_stay_text_in_every_format(report):
    assert "'=cmd()" in (report / "0.csv").read_text()
    assert "=cmd()" in read_scores(report / "0.csv").cases
    summary = list(csv.DictReader(io.StringIO((report / "summary.csv").read_text())))
    assert {row["model"] for row in summary} == {NAMES[0], "'" + NAMES[1]}
    assert r"=1+1 \$\\bad\$ 5%\_a\|b\&c" in (report / "tables.md").read_text()
    assert r"=1+1 \$\textbackslash{}bad\$ 5\%\_a\textbar{}b\&c" in (report / "tables.tex").read_text()
    assert not re.search("<script|<b>", (report / "report.html").read_text())
    assert {path.name for path in (report / "figures").glob("dice_*")} == {
        f"dice_{plot}.{kind}" for plot in ("boxes", "differences") for kind in ("pdf", "svg")
    }


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_opens_on_its_own_in_a_browser(report, tmp_path):
    page = shutil.copy(report / "report.html", tmp_path)
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    quiet += " --disable-component-update --disable-sync"
    as_root = "--no-sandbox" if os.geteuid() == 0 else ""
    profile = shlex.quote(f"--user-data-dir={tmp_path}/profile")
    dom = stock(
        f"chromium --headless {quiet} {as_root} {profile} --dump-dom file://{page}",
        timeout=120,
    ).stdout
    assert html.unescape(re.search("<h1>(.*)</h1>", dom)[1]) == ", ".join(NAMES)
    assert "<script" not in dom
    assert NO_DIFFERENCE in dom
    assert [source[:18] for source in re.findall(r'src="([^"]*)', dom)] == ["data:image/svg+xml"] * 4


@pytest.mark.parametrize(("peers", "unclear"), [(3, ["minus"] * 3), (4, ["6 of the 10 pairs"])])
def test_the_result_leads_with_the_best_and_folds_many_unclear_pairs(tmp_path, peers, unclear):
    tables = {f"peer{n}": write_table(tmp_path / f"{n}.csv", 1) for n in range(peers)}
    lines = result_lines(compare(tables | {"best": write_table(tmp_path / "best.csv", 2, 0.03)}))
    assert lines[1].startswith("  best: 0.7")
    assert sum(line.endswith("best is better") for line in lines) == peers
    assert re.findall(rf"(minus|\d+ of the \d+ pairs).*{NO_DIFFERENCE}", "\n".join(lines)) == unclear


def test_one_lucky_run_earns_no_verdict(tmp_path, capsys):
    gains = {"steady": (0, 0.002), "lucky": (0.08, -0.01), "strong": (0.1, 0.12)}
    runs = {
        name: [write_table(tmp_path / f"{name}{run}.csv", run, gain) for run, gain in enumerate(each)]
        for name, each in gains.items()
    }
    lucky, strong, _ = compare(runs).headline
    assert lucky.mean.value == pytest.approx(0.001 - 0.035, abs=1e-5)
    assert lucky.p_holm < LEVEL
    assert (lucky.verdict, strong.verdict) == (NO_DIFFERENCE, "strong is better")

    tables = [f"{name}={path}" for name, paths in runs.items() for path in paths]
    assert cli("compare", *tables, "-o", tmp_path / "report") == 1
    assert "--runs" in capsys.readouterr().err
    assert cli("compare", *tables, "--runs", "-o", tmp_path / "report") == 0
    assert re.search(
        r"\| lucky \| 0\.8\d+, 0\.7\d+ \| 0\.06\d \|", (tmp_path / "report/tables.md").read_text()
    )


@pytest.mark.parametrize("patients", [2, 7, 10, 13, 14])
@pytest.mark.parametrize("digits", [1, 6])
def test_p_is_scipys_with_and_without_ties(patients, digits):
    gaps = np.random.default_rng(patients).normal(0.1, 0.2, patients).round(digits)
    gaps[gaps == 0] = 0.1
    values = np.stack([gaps, 0 * gaps])[..., None].repeat(4, axis=2)
    assert Statistics(["a", "b"], {"dice": values}).differences()[0].p == pytest.approx(
        stats.wilcoxon(gaps).pvalue
    )
