"""The report's problems, in Chromium."""

import pytest
from report.browser import chromium, listed, opened
from report.made_up_run import HOSTILE, write_run, write_set

from snaketune.evaluate.comparison import compare
from snaketune.evaluate.records import GRADES, REPLIES, Grade, Reply, write_records
from snaketune.report import problems
from snaketune.report.page import Run, render_page

pytestmark = pytest.mark.xdist_group("browser")

MARKUP = [
    f"</script>{HOSTILE}<!-- <img src=x onerror=alert(1)> &amp; \u202e",
    r"$\text{</math><img src=x onerror=alert(1)>}$",
    r"\(\href{javascript:alert(1)}{x}\) \(\style{position:fixed}{y}\) \(\text{&#x3C;b>}\)",
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def write_page(folder, sets):
    """`sets` has each set's arguments of `write_set`, by name."""
    inputs = {}
    for number, (name, arguments) in enumerate(sets.items()):
        inputs |= write_set(folder / str(number), name, *arguments)
    grades = {key: path for key, path in inputs.items() if key.startswith(("base/", "tuned/"))}
    metrics = write_run(folder) | {"sets": compare(grades)["sets"]}
    run = Run(HOSTILE, metrics, problems=problems.pack_problems(inputs, metrics["sets"]))
    (folder / "report.html").write_text(render_page(run), encoding="utf-8")
    return folder / "report.html"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    def reply(model, problem, sample):
        return rf"The {model} model on number {problem + 1}, try {sample + 1}: $\frac{{1}}{{2}}$"

    questions = [f"What is $x^{{{n}}}$? " + "long" * 99 for n in range(30)]
    sets = {
        "sums": (questions, "w" * 12 + "xx" + "ccc" + "w" * 13, "c" * 14 + "wwc" + "w" * 13, reply),
        "tries": (["Q"], ["wwwwxc"], ["cccccc"], reply),
        HOSTILE: (MARKUP, "ccc", "ccc", lambda _, problem, __: MARKUP[problem], MARKUP[0]),
    }
    return write_page(tmp_path_factory.mktemp("report"), sets)


def test_filters_search_and_paging_find_the_right_problems(browser, report):
    with opened(browser, report) as page:
        page.select_option("#set", "sums")
        assert listed(page) == list(range(1, 11))
        counts = ["gained 14", "lost 2", "never right 13", "right as before 1", "all 30"]
        assert page.locator("#changes button").all_text_contents() == counts
        page.click("#next")
        assert listed(page) == [11, 12, 13, 14]
        assert page.is_disabled("#next")
        page.select_option("#base-outcome", "cut_off")
        assert listed(page) == [13, 14]
        page.select_option("#base-outcome", "")
        page.click("button[name=lost]")
        assert listed(page) == [15, 16]
        page.click("button[name=all]")
        page.fill("#search", "TUNED model on number 27")
        assert listed(page) == [27]
        page.fill("#search", "no such words")
        assert (listed(page), page.text_content("#count")) == ([], "No problem matches.")


def test_replies_stand_side_by_side_with_their_maths_typeset(browser, report):
    with opened(browser, report) as page:
        listed(page)
        base, tuned = (page.locator(f"section.{model}").first for model in ("base", "tuned"))
        assert "wrong" in base.text_content() and "base model on number 1," in base.text_content()
        assert base.bounding_box()["y"] == tuned.bounding_box()["y"]
        over, under = (each.bounding_box() for each in tuned.locator("mfrac mn").all())
        assert over["y"] < under["y"] and over["x"] == pytest.approx(under["x"], abs=2)
        page.uncheck("#typeset")
        listed(page)
        assert r"$\frac{1}{2}$" in tuned.text_content() and not page.locator("math").count()


def test_each_outcome_of_many_samples_can_be_read(browser, report):
    with opened(browser, report) as page:
        page.select_option("#set", "tries")
        listed(page)
        base = page.locator("section.base")
        assert "1 of 6 right" in base.text_content()
        base.locator("select").select_option(label="sample 6: correct")
        assert "try 6" in base.locator(".text").text_content()
        assert "shows 4 samples" in page.text_content("#problems")


def test_markup_stays_text_also_inside_maths(browser, report):
    with opened(browser, report) as page:
        page.select_option("#set", HOSTILE)
        page.click("button[name=all]")
        assert listed(page) == [1, 2, 3]
        texts = page.locator("section.tuned .text").all_text_contents()
        assert texts == [MARKUP[0], "</math><img\xa0src=x\xa0onerror=alert(1)>", MARKUP[2]]
        assert not page.locator("#list :is(img, script, a, [href], [style])").count()
        assert page.text_content("h1") == HOSTILE


def test_a_phone_needs_no_sideways_scrolling(browser, report):
    with opened(browser, report, viewport={"width": 375, "height": 700}) as page:
        listed(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_thousands_of_long_replies_keep_their_ends_and_the_page_stays_light(
    browser, tmp_path, monkeypatch
):
    def reply(model, problem, sample):
        return f"Start {problem}. " + "Wait, let me think again. " * 200 + f"End of {problem}."

    monkeypatch.setattr(problems, "MOST_CHARACTERS", 3_000_000)
    arguments = (["Q"] * 3000, "w" * 3000, "w" * 2999 + "c", reply)
    with opened(browser, write_page(tmp_path, {"many": arguments})) as page:
        assert listed(page) == [3000]
        gained = page.text_content("section.tuned .text")
        page.click("button[name=all]")
        page.fill("#search", "End of 1500.")
        assert listed(page) == [1501]
        unchanged = page.text_content("section.tuned .text")
        assert unchanged.startswith("Start 1500.") and "characters left out" in unchanged
        assert len(unchanged) < 600 and len(gained) > 3 * len(unchanged)
        page.fill("#search", "")
        assert len(listed(page)) == 10
        assert page.locator("*").count() < 1000
        assert "6,000 long replies have their middle left out" in page.text_content("#problems")


def test_code_output_errors_and_time_outs_are_shown_as_text_and_can_be_listed(browser, tmp_path):
    inputs = write_set(tmp_path, "sums", ["Q1", "Q2", "Q3"], "www", "ccc", lambda *_: "Said")
    replies, outputs = [], {"ok": HOSTILE, "error": "NameError: $x$", "timeout": "Too slow"}
    for number, (outcome, output) in enumerate(outputs.items()):
        run = {"code": "f(<b>)", "output": output, "outcome": outcome, "span": [4, 10]}
        replies.append(Reply(number, 0, "CallRESULTThen", 9, False, [run]))
    write_records(inputs["replies/tuned/sums"] / REPLIES, replies)
    grades = [Grade(n, 0, "correct", "1", 0, 9, [each]) for n, each in enumerate(outputs)]
    write_records(inputs["tuned/sums"] / GRADES, grades)
    sets = compare({key: inputs[key] for key in ("base/sums", "tuned/sums")})["sets"]
    assert sets["sums"]["tuned"]["code"] == {"replies": 3, "ok": 1, "error": 1, "timeout": 1}
    config = {"model": {"source": "m"}, "data": {}, "cluster": {}, "eval": {"run_code": True}}
    metrics, packed = (
        write_run(tmp_path / "run") | {"sets": sets},
        problems.pack_problems(inputs, sets),
    )
    file = tmp_path / "report.html"
    file.write_text(render_page(Run("run", metrics, config, problems=packed)), encoding="utf-8")
    with opened(browser, file) as page:
        assert listed(page) == [1, 2, 3]
        titles = ("output", "error", "timed out")
        assert page.locator("section.tuned > .text").all_text_contents() == [
            f"Callf(<b>){title}{output}Then"
            for title, output in zip(titles, outputs.values(), strict=True)
        ]
        page.select_option("#tuned-outcome", "code timeout")
        assert listed(page) == [3]
        assert (
            "In 1 of its runs, the tuned model's code timed out"
            in page.locator("body").inner_text()
        )
