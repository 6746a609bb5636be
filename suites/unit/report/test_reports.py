import html
import json
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt  # comes with rich
from synthetic_runs import H100, STACK, measurement, run, save, typical

from mambatile_suites.gate.model import Acceptance, Checked, Failure, Skip, Stage
from mambatile_suites.gate.verdict import judge
from mambatile_suites.report import charts, speed, write_reports
from mambatile_suites.report.history import read_history
from mambatile_suites.report.terminal import print_verdict

CASE = "b4-l262144-h8-g1-p64-n512-c128-bf16-D-init"
MARKUP = "<img src=x> [red]a[/red] [b](c) *d* _e_ | ``` @f \x1b[2J\n# g"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


def reports(folder, new, base=None, history=None):
    paths = write_reports(new, judge(new, base), folder, history)
    assert [path.name for path in paths] == ["report.html", "report.md", "junit.xml"]
    return [path.read_text(encoding="utf-8") for path in paths]


def three_ways(case, slowdown=1.0):
    return run(
        measurement("mambatile", case, 100e-6 * slowdown),
        measurement("mamba_ssm", case, 200e-6),
        measurement("tilegym", case, 150e-6, configuration_source="nearest tuning record"),
    )


def test_the_speed_up_is_a_geometric_mean():
    (speedup,) = speed.speedups(typical())
    assert speedup.mean == pytest.approx((2 * 1.5) ** 0.5, rel=0.01)


@pytest.mark.parametrize("change", [{"fault": "off"}, {"timer": "events"}])
def test_a_wrong_result_or_another_timer_has_no_speed_up(change):
    assert speed.speedups(run(measurement(**change), measurement("mamba_ssm"))) == []


def test_the_terminal_fits_80_columns_and_marks_a_borrowed_configuration(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    new = three_ways(CASE, 1.25)
    print_verdict(new, judge(new, three_ways(CASE)), verbose=True)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines()[:-1])) <= 80  # the last is a command, which stays whole
    assert re.search(rf"{CASE} +125.\d µs +1.60x +\*1.20x", text)
    assert "nearest configuration" in text


def test_the_terminal_never_cuts_a_name(capsys):
    new = three_ways(CASE * 3, 1.25)
    print_verdict(new, judge(new, three_ways(CASE * 3)), verbose=True)
    assert capsys.readouterr().out.count(CASE * 3) == 4  # both tables, the headline and the command


def test_the_page_has_its_sections_in_order_and_needs_nothing_else(tmp_path):
    new = typical(1.1, seed=1, skipped=[Skip("tilegym", "short", "unavailable", "not installed")])
    page, _, _ = reports(tmp_path, new, typical(), read_history(tmp_path, new))
    titles = ["Worst changes", "Speed", "Distance from the memory floor", "Numerical error", "History", "Provenance"]
    assert re.findall("<h2>(.*?)</h2>", page) == [*titles, "Not measured"]
    assert page.index("<h1><strong>Failed:") < page.index("<h2>")
    assert "not installed" in page
    assert ">1.5x<" in page  # our short case: 30 µs, where 60 MB take 20 µs at the copy's 2983 GB/s
    assert not re.search(r"<script|<link|src=|href=|url\(", page)


def test_a_chart_puts_a_greater_speed_up_higher():
    (chart,) = charts.curves(typical(), {"mambatile": 0, "mamba_ssm": 1}, []).charts
    (short_x, short_y), (long_x, long_y) = chart.series[0].points
    assert [text for _, text in chart.x_ticks] == ["1k", "16k"]
    assert short_x < long_x
    assert (chart.level - short_y) / (chart.level - long_y) == pytest.approx((2 - 1) / (1.5 - 1), rel=0.03)


@pytest.mark.parametrize("peers", [["mamba_ssm"], []])
def test_a_slower_case_is_charted_beside_its_baseline_even_alone_in_its_family(peers):
    new, base = (run(measurement(seconds=time), *map(measurement, peers)) for time in (200e-6, 100e-6))
    (chart,) = charts.curves(new, {"mambatile": 0, "mamba_ssm": 1}, judge(new, base).rows).charts
    heights = {series.name: chart.down(0) - series.points[0][1] for series in chart.series}
    assert heights["mambatile in the baseline"] / heights["mambatile"] == pytest.approx(2, rel=0.02)


def test_the_reports_explain_themselves_and_leave_out_what_did_not_change(tmp_path):
    page, markdown, junit = reports(tmp_path, typical(1.1, seed=1), typical())
    for text in (page, markdown):
        assert "b is the batch" in text
        assert "+ is slower than the baseline" in text
        assert "no equivalence results" in text
        assert not re.search('(&#34;|")tile', text)
    assert all("--impl mambatile --case long" in text for text in (page, markdown, junit))


@pytest.mark.parametrize("slowdown", [1.0, 2.0])
def test_a_verdict_on_a_large_grid_and_another_stack_is_short(capsys, monkeypatch, slowdown):
    monkeypatch.setenv("COLUMNS", "80")

    def made(factor, version):
        stack = replace(STACK, name=version, packages={f"package{n}": version for n in range(100)})
        each = (m for n in range(100) for m in three_ways(f"{CASE}{n}", factor).measurements)
        return run(*each, stack=stack)

    print_verdict(made(slowdown, "2"), judge(made(slowdown, "2"), made(1.0, "1")), verbose=False)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= (20 if slowdown == 1 else 40)
    assert lines[-1].startswith("  Replay: mambatile run") == (slowdown > 1)


def test_a_run_without_benchmarks_is_reported_as_such(tmp_path):
    page, markdown, _ = reports(tmp_path, run(checked=[Checked("mambatile", "interpreted", 7, 0, 7, 0.5, 0.5, [])]))
    assert "This run has no benchmarks" in page
    assert "7 checked cases; speed not gated" in markdown


def test_names_and_reasons_stay_text(tmp_path, capsys):
    def made(slowdown):
        return run(
            *(
                measurement(MARKUP, MARKUP + str(n), 1e-4 * slowdown, family=MARKUP, how=MARKUP, length=n)
                for n in (1, 2)
            ),
            gated=[MARKUP],
            skipped=[Skip(MARKUP, MARKUP, "error", MARKUP)],
            checked=[Checked(MARKUP, MARKUP, 1, 0, 0, 0, 0, [Failure(MARKUP, MARKUP, MARKUP)])],
            steps=[Stage(MARKUP, 1, MARKUP, [MARKUP])],
            accepted=Acceptance(MARKUP, "2026-01-01"),
        )

    page, markdown, junit = reports(tmp_path, made(2), made(1))
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    for text in (page, rendered):
        assert "&lt;img src=x&gt; [red]a[/red] [b](c) *d* _e_ | ```" in text
        assert not re.search("<img|<a |<em>|\x1b", text)
    assert "<h1>" not in rendered
    assert "@f" not in re.sub("<pre>.*?</pre>", "", rendered, flags=re.DOTALL)
    assert ElementTree.fromstring(junit).findall(".//failure")
    print_verdict(made(2), judge(made(2), made(1)), verbose=True)
    printed = capsys.readouterr().out
    assert "[red]a[/red]" in printed
    assert "\x1b" not in printed


def test_markdown_stays_short_however_much_fails(tmp_path):
    new, base = (run(*(measurement(case=f"{CASE}{n}", seconds=time) for n in range(100))) for time in (2e-4, 1e-4))
    _, markdown, _ = reports(tmp_path, new, base)
    assert len(markdown) < 5000
    assert "95 more findings" in markdown


def test_junit_shows_nothing_as_passed_that_was_not_judged(tmp_path):
    def outcomes(new, base):
        suite = ElementTree.fromstring(reports(tmp_path, new, base)[2]).find("testsuite")
        assert int(suite.get("failures")) == len(suite.findall(".//failure"))
        return {test.get("name"): [each.tag for each in test if each.tag != "system-out"] for test in suite}

    assert outcomes(typical(1.1), typical()) == {"verdict": ["failure"], "short": [], "long": ["failure"]}
    assert outcomes(typical(), None) == {"verdict": [], "short": ["skipped"], "long": ["skipped"]}
    assert outcomes(run(typical().measurements[0]), typical())["long"] == ["error"]


def test_history_is_in_order_of_date_and_says_what_it_left_out(tmp_path):
    save(tmp_path / "a.json", typical(1.21, date="2025-12-02T00:00:00+00:00"))
    save(tmp_path / "deeper/b.json", typical(1.44, date="2025-12-01T00:00:00"))
    save(tmp_path / "c.json", typical(device=replace(H100, name="NVIDIA H200")))
    (tmp_path / "d.json").write_text("{")
    history = read_history(tmp_path, typical())
    assert [entry.times["mambatile"][0] for entry in history.entries] == pytest.approx([1.2, 1.1, 1], rel=0.001)
    assert history.left_out[0] == "c.json: it is from NVIDIA H200."
    assert history.left_out[1].startswith("d.json: it is cut short")


PROBE = """<iframe width="360" height="700" srcdoc="{page}" onload="
  const page = this.contentDocument, style = this.contentWindow.getComputedStyle(page.body);
  document.body.textContent = JSON.stringify({{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    paper: style.backgroundColor, ink: style.color,
    chart: page.querySelector('.chart polyline').getBoundingClientRect().width}})"></iframe>"""


@pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")
@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_the_page_fits_a_phone_and_follows_its_colour_scheme(tmp_path, scheme):
    new = replace(typical(), measurements=typical().measurements + three_ways(CASE * 2, 1.25).measurements)
    page, _, _ = reports(tmp_path, new, three_ways(CASE * 2))
    (tmp_path / "probe.html").write_text(PROBE.format(page=html.escape(page)), encoding="utf-8")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    options += [
        f"--user-data-dir={tmp_path}/profile",
        f"--blink-settings=preferredColorScheme={int(scheme == 'light')}",
    ]
    command = [CHROMIUM, *options, (tmp_path / "probe.html").as_uri()]
    dump = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(re.search(r"<body>(\{.*\})", dump)[1])
    paper, ink = (sum(map(int, re.findall(r"\d+", seen[name]))) / 3 for name in ("paper", "ink"))
    assert seen["overflow"] == 0
    assert seen["chart"] > 150
    assert (paper - ink if scheme == "light" else ink - paper) > 180
