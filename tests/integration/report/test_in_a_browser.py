import json
import shutil

import numpy as np
import pytest
import soundfile
from playwright.sync_api import sync_playwright

from voxlens.report import write_report
from voxlens.report.run_metadata import write_run_metadata

NAME = "<script>window.ran=1;<!--<img src=x onerror=window.ran=2>"


def test_page_is_offline_responsive_and_escapes_user_text(log_measure):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium isn't on the PATH")
    run = log_measure("sim", {NAME: (0.8, 0.4, 0.05), "B": (0.6, 0.5, 0.05)}, method=NAME)
    write_run_metadata(run, NAME, [f"Speech of {NAME}"])
    (run / "analysis/notices.json").write_text(json.dumps([f"Left out {NAME}"]))
    (run / "samples/step-0000010").mkdir(parents=True)
    soundfile.write(run / "samples/step-0000010/a&b.wav", np.sin(np.arange(12000)) / 2, 8000)
    write_report([run], run / "report.html")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        page, requests = (
            browser.new_context(offline=True, viewport={"width": 360, "height": 700}).new_page(),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run / "report.html").as_uri())
        assert page.evaluate("window.ran") is None
        assert page.locator("script").count() == 0
        assert NAME in page.text_content("#findings")
        assert f"Left out {NAME}" in page.text_content("body")
        assert page.locator(page.get_attribute("#findings li a", "href")).is_visible()
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) == 3
        assert min(widths) > 0
        page.wait_for_function("() => document.querySelector('audio').duration > 1")
        page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert all(url.startswith(("file:", "data:")) for url in requests)
        browser.close()
