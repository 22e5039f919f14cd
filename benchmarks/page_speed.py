"""Measure the latency of the `serve` page in Chromium, from a key press to the new ranking and to playback.

python benchmarks/page_speed.py WORKSPACE

The workspace needs a recording of about an hour or more, and YAMNet for the rows by name. It is not changed: the
verdicts go to a temporary directory.
"""

import json
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright
from timing import MEDSPARK_COMMAND, build_parser

import medspark
from medspark.core.formatting import format_timestamp
from medspark.core.location import Location
from medspark.retrieval.sounds import list_sound_names

_ROUND_COUNT = 20
_PLAYBACK_MS = 1500
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Measures from the keydown event to each event, with the browser's clock.
_START_TIMERS_SCRIPT = """() => {
  const next = (target, name) => new Promise((done) => target.addEventListener(name, done, true));
  const key = next(window, "keydown");
  const since = async (event) => ((await event).timeStamp - (await key).timeStamp) / 1000;
  window.watch = { ranked: since(next(hits, "ranked")), playing: since(next(document, "playing")) };
}"""


@contextmanager
def open_served_page(workspace: Path) -> Iterator[Page]:
    """Serve `workspace` without its reviews, and yield its page in Chromium."""
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as driver:
        for entry in workspace.resolve().iterdir():
            if entry.name != "reviews":
                Path(directory, entry.name).symlink_to(entry)
        with subprocess.Popen(
            [*MEDSPARK_COMMAND, "serve", "-w", directory, "--json"], stdout=subprocess.PIPE
        ) as server:
            try:
                assert server.stdout is not None
                with driver.chromium.launch(executable_path=shutil.which("chromium"), args=_CHROMIUM_FLAGS) as browser:
                    page = browser.new_page()
                    page.goto(json.loads(server.stdout.readline())["address"])
                    page.wait_for_selector("#home-videos .chip")
                    page.wait_for_timeout(2 * _PLAYBACK_MS)
                    yield page
            finally:
                server.terminate()


def measure_key_latency(page: Page, key: str, *events: str) -> list[float]:
    """Press `key`, and return the seconds until each of `events`, which are `ranked` or `playing`."""
    page.evaluate(_START_TIMERS_SCRIPT)
    page.keyboard.press(key)
    latencies_s = [page.evaluate(f"watch.{event}") for event in events]
    page.wait_for_timeout(_PLAYBACK_MS)
    return latencies_s


def print_latency_row(description: str, target_s: float | None, latencies_s: list[float]) -> None:
    median_s, max_s = statistics.median(latencies_s), max(latencies_s)
    print(f"| {description} | {len(latencies_s)} | {median_s:.2f} | {max_s:.2f} | {target_s or ''} |")


def measure_review(page: Page, description: str, start_search: Callable[[], list[float]]) -> None:
    print_latency_row(f"Search {description}, to the first hit's playback", None, start_search())
    rounds = [measure_key_latency(page, key, "ranked", "playing") for key in islice(cycle("yyn"), _ROUND_COUNT)]
    print_latency_row(f"Verdict {description}, to the new ranking", 0.3, [ranked for ranked, _ in rounds])
    print_latency_row(f"Verdict {description}, to the next hit's playback", 0.5, [playing for _, playing in rounds])


def main(workspace: Path, sound: str) -> None:
    longest = max(medspark.videos(workspace).to_pylist(), key=lambda video: video["duration_s"] or 0)
    if longest["duration_s"] < 3300:
        raise SystemExit("The workspace has no recording of about an hour.")
    with open_served_page(workspace) as page:
        print("| From the key | Times | Median, s | Longest, s | Target, s |\n|---|---|---|---|---|")
        page.fill("#query", Location.parse(longest["uri"]).name)
        page.keyboard.press("Enter")
        seek_latencies, start_times_s = [], (longest["duration_s"] - np.linspace(120, 20, _ROUND_COUNT)).round()
        for start_s in start_times_s:
            page.locator("#stretch [name=start_s]").fill(f"{start_s:g}")
            seek_latencies += measure_key_latency(page, "Tab", "playing")
        print_latency_row(
            f"A jump to {format_timestamp(start_times_s[0])} or later in a file, to playback", 0.5, seek_latencies
        )

        page.locator("#recording .card").focus()
        measure_review(page, "by example", partial(measure_key_latency, page, "l", "playing"))
        if list_sound_names(str(workspace)):
            page.fill("#query", sound)
            measure_review(page, "by name", partial(measure_key_latency, page, "Enter", "playing"))


if __name__ == "__main__":
    parser = build_parser(__doc__, "workspace")
    parser.add_argument("--sound", default="Dog", help="the name to search for")
    main(**vars(parser.parse_args()))
