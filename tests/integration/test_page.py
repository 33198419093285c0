"""The page at `/`, in headless Chromium."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.harness import Server
from tests.support.reference import encode_image
from tests.support.task_repository import COLOUR_LABELS, write_task_repository

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
expect = playwright.expect
expect.set_options(timeout=30_000)

TOKEN, FILE_NAME = "a-token", "<b>it's $(a).png"
PIXELS = np.zeros((60, 80, 3), np.uint8)
PIXELS[:, :60, 0] = PIXELS[:, 60:, 2] = 200
PNG = encode_image(PIXELS, "PNG")
READ_PIXEL = """(canvas, [x, y]) =>
    [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    (directory / "tokens").write_text(TOKEN)
    flags = "--http-port", 0, "--token-file", directory / "tokens"
    with Server(write_task_repository(directory / "models"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        path, is_root = shutil.which("chromium"), os.getuid() == 0
        yield driver.chromium.launch(executable_path=path, chromium_sandbox=not is_root)


@pytest.fixture
def page(server, browser):
    """A page at a phone's width, whose token was typed with the keyboard."""
    page, errors, urls = browser.new_page(viewport={"width": 360, "height": 740}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(base_url := f"http://{server.rest_address}/")
    expect(page.get_by_role("status")).to_have_text("This server needs a token.")
    page.keyboard.type(f"{TOKEN}\n")
    expect(page.get_by_role("status")).to_contain_text("broken failed to load")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert errors == []
    assert all(url.startswith(base_url) for url in urls)


def add_image(page, model, event="drop", data=PNG):
    page.get_by_role("combobox", name="Model").select_option(model)
    script = """([type, name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name));
        const Event = type === "drop" ? DragEvent : ClipboardEvent;
        document.dispatchEvent(new Event(type, {dataTransfer: transfer, clipboardData: transfer}));
    }"""
    page.evaluate(script, [event, FILE_NAME, list(data)])
    expect(card := page.locator("figure").first).to_have_attribute("aria-busy", "false")
    return card


def test_the_keyboard_classifies_a_file_and_all_text_stays_text(page):
    with page.expect_file_chooser() as chooser:
        for key in ("Tab", "Tab", *"colours", "Tab", "Tab"):
            page.keyboard.press(key)
        expect(page.get_by_role("button", name="Choose images")).to_be_focused()
        page.keyboard.press("Enter")
    chooser.value.set_files({"name": FILE_NAME, "mimeType": "image/png", "buffer": PNG})
    expect(page.locator("li > :first-child")).to_have_text([COLOUR_LABELS[n] for n in (0, 2, 1)])
    expect(page.locator(".name")).to_have_text(FILE_NAME)
    expect(page.locator(".latency")).to_contain_text(" ms")
    assert page.locator("img, b").count() == 0


def test_the_slider_filters_detections_and_the_snippets_make_the_same_call(page, tmp_path):
    card = add_image(page, "objects", "paste")
    default_count = card.locator("li").count()
    with page.expect_response("**min_score=0.85") as response:
        page.get_by_role("slider").fill("0.85")
    (expected,) = response.value.json()["results"]
    assert 0 < len(expected["detections"]) < default_count
    expect(card.locator("li")).to_have_count(len(expected["detections"]))

    (tmp_path / FILE_NAME).write_bytes(PNG)
    settings = {"cwd": tmp_path, "env": os.environ | {"TOKEN": TOKEN}, "text": True}
    curl, program = (page.locator(f"#{name}").text_content() for name in ("curl", "python"))
    assert json.loads(subprocess.check_output(curl, shell=True, **settings))["results"] == [
        expected
    ]
    assert subprocess.check_output([sys.executable, "-c", program], **settings) == f"{expected}\n"


def test_maps_are_drawn_over_the_image(page):
    card = add_image(page, "regions")
    expect(card.locator("li > :last-child")).to_have_text(["75.0%", "25.0%"])
    points = [0.3, 0.5], [0.9, 0.5]
    overlaid = [card.locator("canvas").evaluate(READ_PIXEL, point) for point in points]
    assert overlaid[0][1] > 0 < overlaid[1][1]  # The image has no green.
    page.get_by_role("combobox", name="Model").select_option("depth")
    expect(card).to_contain_text("60 × 80")
    assert card.locator("canvas").evaluate(READ_PIXEL, points[0]) != overlaid[0]


def test_masks_keypoints_and_oriented_boxes_are_drawn_at_their_coordinates(page):
    detection = {"index": 0, "label": "", "score": 1, "box": [10, 10, 90, 90]}
    detection["mask"] = {"left": 20, "top": 30, "size": [10, 40], "counts": [300, 100]}
    detection["keypoints"] = [[70, 70, 0.9], [70, 60, 0.1]]
    detection["oriented_box"] = [50, 50, 90, 10, np.pi / 2]
    canvas = page.evaluate_handle(
        """async (detection) => {
            const { createPainter } = await import("./static/drawing.js");
            const image = await createImageBitmap(new ImageData(100, 100));
            const canvas = document.createElement("canvas");
            createPainter(canvas, image, { detections: [detection] })(0);
            return canvas;
        }""",
        detection,
    )
    drawn, blank = [(52, 35), (70, 70), (45, 80)], [(30, 35), (70, 60), (80, 45), (90, 70)]
    alphas = [canvas.evaluate(READ_PIXEL, [x / 100, y / 100])[3] for x, y in drawn + blank]
    assert [alpha > 0 for alpha in alphas] == [True] * 3 + [False] * 4


def test_an_invalid_file_shows_the_server_s_error(page):
    card = add_image(page, "colours", data=b"not an image")
    expect(card.locator(".error")).to_contain_text("image")
    expect(card.locator("canvas")).to_be_hidden()
