"""The report and the notebook views in headless Chromium, with no network."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import mmrl
from helpers import make_config, run_cli
from mmrl import Sample
from mmrl.reporting.notebook import Metrics, run_html
from stored_runs import shown, step, write_run

pytestmark = pytest.mark.slow
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '</script></pre>"\'><img src=x onerror="window.ran=1"><a href=x>{{ 7 * 7 }}</a><script>window.ran=1</script>'


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def opened(browser):
    context, faults = browser.new_context(offline=True), []

    def open_page(file):
        page, address = context.new_page(), Path(file).absolute().as_uri()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda each: each.url.startswith(("data:", address)) or faults.append(each.url))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert faults == []


def plots(page):
    """Each panel's lines by name."""
    return page.evaluate("""() => Object.fromEntries([...document.querySelectorAll(".panel")].map((panel) => [
        panel.firstChild.textContent, Object.fromEntries(panel.lastChild.data.map((line) => [line.name, line]))]))""")


def visible(page, section):
    return page.locator(f"#{section} .card:visible").count()


def test_a_trained_mixture_shows_its_own_figures_and_pictures(opened):
    recipes = {
        "boxes": {"name": "shapes", "task": "detection"},
        "lines": {"name": "text_lines"},
        "spans": {"name": "moving_shapes", "task": "temporal_grounding"},
    }
    sources = [{"name": name, "recipe": recipe | {"count": 2}} for name, recipe in recipes.items()]
    both = f"data={ {'train': sources, 'eval': sources} }"
    metrics = mmrl.train(make_config(both, "train.prompts_per_step=3", "algorithm.kl_coef=0.1")).metrics
    page = opened("run/report.html")
    assert (visible(page, "held-out"), visible(page, "groups")) == (6, 6)
    assert page.locator("#held-out .card").first.locator(".answer p b:first-child").all_inner_texts() == [
        "Before",
        "Step 2",
    ]
    heading = page.locator("#held-out .answer p").first.inner_text().split()
    assert heading[:3] in (["Before", "right", "reward"], ["Before", "wrong", "reward"])
    assert page.locator("#groups [data-source=lines] ins").count() > 0
    assert page.locator("#groups [data-source=spans] .strip").first.locator("img").count() == 8
    assert page.evaluate("""async () => {
        const images = [...document.images];
        await Promise.all(images.map((each) => { each.loading = "eager"; return each.decode(); }));
        return images.length > 40;
    }""")
    page.select_option("[name=source]", "boxes")
    found = plots(page)
    assert {"Reward parts", "Flat groups and faults", "KL, all sources", "Entropy, all sources"} <= found.keys()
    assert found["Length in tokens"]["length"]["y"] == [each["source/boxes/length"] for each in metrics[1:]]
    assert "rollout" in found["Seconds for each phase, all sources"]
    accuracy = found["Evaluation, with 95% intervals"]["accuracy"]
    assert accuracy["x"] == [0, 2]
    top = accuracy["y"][-1] + accuracy["error_y"]["array"][-1]
    assert top == pytest.approx(metrics[-1]["eval/boxes/accuracy/high"], abs=1e-3)


def test_filters_combine(opened):
    gallery = [shown(name, reward=number / 10, step=number) for name in "ab" for number in range(1, 11)]
    run_cli("report", write_run("run", [step(number, "ab") for number in range(1, 11)], gallery))
    page = opened("run/report.html")
    page.select_option("[name=source]", "b")
    assert visible(page, "groups") == 10
    page.fill("[name=firstStep]", "5")
    assert (visible(page, "groups"), plots(page)["Reward"]["reward"]["x"]) == (6, [5, 6, 7, 8, 9, 10])
    page.fill("[name=mostReward]", "0.6")
    assert page.locator("#groups .count").inner_text() == "2 of 20 shown."


def test_runs_of_one_name_are_overlaid(opened):
    runs = [write_run(f"{name}/run", [step(1, reward=reward)]) for name, reward in [("a", 0.25), ("b", 0.75)]]
    run_cli("report", *runs)
    lines = plots(opened("a/run/comparison.html"))["Reward"]
    assert (lines["a/run: reward"]["y"], lines["b/run: reward"]["y"]) == ([0.25], [0.75])


def test_markup_from_models_and_rows_stays_text(opened):
    gallery = [shown(MARKUP, MARKUP, step=1), shown(MARKUP, MARKUP, row=0)]
    run_cli("report", write_run("run", [step(1, [MARKUP], parts=[MARKUP])], gallery))
    page = opened("run/report.html")
    page.select_option("[name=source]", MARKUP)
    assert page.locator("#groups .answer pre").inner_text() == MARKUP
    assert MARKUP in page.locator(".legendtext").all_text_contents()
    assert (page.locator("main a, main img").count(), page.evaluate("window.ran")) == (0, None)


def test_a_notebooks_views_keep_markup_as_text_and_frame_the_report(opened):
    views = Sample(question=MARKUP, answer=MARKUP, id=MARKUP), Metrics({MARKUP: 1.0})
    report = run_html(write_run("run", [step(1)], [shown(text=MARKUP, step=1)]))
    Path("cell.html").write_text("".join(["<meta charset=utf-8>", *(each._repr_html_() for each in views), report]))
    page = opened("cell.html")
    assert (page.locator(".prompt").inner_text(), page.locator("td").first.inner_text()) == (MARKUP, MARKUP)
    assert (page.locator("a, img").count(), page.evaluate("window.ran")) == (0, None)
    assert "Reward" in plots(page.frames[1])
