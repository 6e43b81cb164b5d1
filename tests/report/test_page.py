import html
import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from fxsplit.errors import FxsplitError
from fxsplit.report import Report
from fxsplit.solve import Cost
from tests.report.samples import chain, with_sites

MARKUP = '<img src=x onerror="alert(1)">'

PROBE = """<script>
const boxes = [...document.querySelectorAll("[aria-label^='The timeline'] rect")];
const style = getComputedStyle(document.querySelector(".fxsplit"));
document.title = JSON.stringify({
  drawn: boxes.filter(box => box.getBoundingClientRect().width > 1).length,
  colours: new Set(boxes.map(box => getComputedStyle(box).fill)).size,
  paper: style.backgroundColor, ink: style.color, images: document.images.length,
  overflows: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


def test_every_name_is_escaped():
    plan = chain(model=MARKUP, mixing=MARKUP, eager=MARKUP)
    plan = with_sites(replace(plan, inputs=(MARKUP,)), {8: {"name": MARKUP, "source": MARKUP}})
    page = Report(plan)._repr_html_()
    assert "<img" not in page
    assert html.unescape(page).count(MARKUP) >= 6


def test_the_page_needs_no_other_file(tmp_path):
    Report(chain()).save_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert page.count('role="img"') == 4
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", page)


def test_work_on_the_whole_batch_is_drawn_one_stage_after_the_other():
    cost = Cost(0.0, serial_s=0.1)
    page = Report(with_sites(chain(), {at: {"costs": (cost, cost)} for at in range(16)}))._repr_html_()
    boxes = re.findall(r'x="([\d.]+)%" y="(\d+)" width="([\d.]+)%" height="22"\s+class="whole', page)
    assert boxes == [("0.0", "0", "50.0"), ("50.0", "24", "50.0")]


def test_a_page_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(FxsplitError, match="none"):
        Report(chain()).save_html(tmp_path / "none" / "plan.html")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium, as from Debian's package of that name")
@pytest.mark.parametrize(("devices", "dark"), [(2, False), (8, True)])
def test_a_browser_draws_every_task_in_its_devices_colour(tmp_path, devices, dark):
    plan = chain(cuts=range(4, 4 * devices, 4), layers=devices, slowdowns=(1,) * devices, model=MARKUP)
    page = tmp_path / "plan.html"
    Report(plan).save_html(page)
    page.write_text(page.read_text() + PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=900,900"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", f"--blink-settings=preferredColorScheme={int(not dark)}"]
    loaded = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=60
    )
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", loaded.stdout)[1]))
    assert (seen["drawn"], seen["colours"]) == (devices * 4 * 2, devices * 2)
    assert (seen["images"], seen["overflows"]) == (0, False)
    paper, ink = (int(re.search(r"\d+", seen[name])[0]) for name in ("paper", "ink"))
    assert (ink - paper if dark else paper - ink) > 180
