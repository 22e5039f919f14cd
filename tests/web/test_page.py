"""The page in headless Chromium, against the real server."""

import csv
import re
import shlex
import shutil

import pytest
from playwright.sync_api import expect
from served import MARKUP, run_server
from support import FAST_TRAINING_SETTINGS, ROOT, as_flags, make_sine_wave, write_wav

import medspark

expect.set_options(timeout=30_000)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a tab. The test fails on any script error, or any request to another server."""
    contexts, errors = [], []

    def create_page(server, review=None, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith((server.base_url, "blob:")) or errors.append(request.url)
        )
        page.goto(server.base_url + (f"#search={review.partition('/')[2]}" if review else ""))
        expect(page.locator(".card.current" if review else "#home")).to_be_visible()
        return page

    yield create_page
    for context in contexts:
        context.close()
    assert errors == []


def get_hit_names(page):
    return page.locator("#hits .name").all_inner_texts()


def get_saved_verdicts(server, review):
    return [(video.rpartition("/")[2], verdict) for video, verdict in server.get_verdicts(review)]


def run_and_wait_for_ranking(page, action):
    page.evaluate("() => { window.ranked = new Promise(done => hits.addEventListener('ranked', () => done())) }")
    action()
    page.evaluate("ranked")


def drop_file(page, name, content):
    files = page.evaluate_handle(
        "([name, bytes]) => { const transfer = new DataTransfer();"
        "transfer.items.add(new File([new Uint8Array(bytes)], name)); return transfer }",
        [name, content if isinstance(content, int) else list(content)],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": files})


def test_keyboard_searches_plays_saves_and_undoes(server, open_page, sirens):
    page = open_page(server)
    press = page.keyboard.press
    page.keyboard.type(sirens[4].stem)
    press("Enter")
    expect(page.locator("#recording-name")).to_have_text(sirens[4].name)
    press("l")
    expect(page.locator("#title")).to_have_text(f"Like {sirens[4].name} at 0:00")
    review = "reviews/" + page.url.partition("search=")[2]
    expect(page.locator("#hits .current img")).to_have_js_property("naturalWidth", 960)
    expect(page.locator("#hits .current .curve path")).to_have_attribute("d", re.compile("L"))

    initial_names = get_hit_names(page)
    run_and_wait_for_ranking(page, lambda: press("y"))
    assert get_hit_names(page)[:2] == initial_names[:2]  # The marked card and the current card are pinned.
    assert get_hit_names(page) != initial_names
    expect(page.locator("#hits .current.playing .name")).to_have_text(initial_names[1])
    run_and_wait_for_ranking(page, lambda: press("n"))
    press("s")
    expect(page.locator("[data-mark=skip]")).to_have_count(1)
    assert get_saved_verdicts(server, review) == [(initial_names[0], "yes"), (initial_names[1], "no")]

    run_and_wait_for_ranking(page, lambda: press("u"))
    expect(page.locator("[data-mark=skip]")).to_have_count(0)
    run_and_wait_for_ranking(page, lambda: press("u"))
    expect(page.locator("#hits .current .name")).to_have_text(initial_names[1])
    assert get_saved_verdicts(server, review) == [(initial_names[0], "yes")]
    press("?")
    expect(page.locator("#help")).to_be_visible()
    press("Escape")
    press("/")
    expect(page.locator("#query")).to_be_focused()


def test_search_box_suggests_sounds_and_ranking_matches_search(spark, data, open_page, tmp_path):
    for event in ("rooster", "rain"):
        for index, file in enumerate(sorted((data / "esc10" / "audio" / event).iterdir())[:20:5]):
            shutil.copy(file, tmp_path / f"{event}-{index}.ogg")
    workspace = tmp_path / "ws"
    medspark.index(f"{tmp_path}/*.ogg", workspace, encoder=data / "yamnet" / "yamnet.tflite")
    with run_server(workspace) as server:
        page = open_page(server)
        expect(page.locator("#home-sounds")).to_contain_text("rooster")
        page.fill("#query", "chiken")
        page.keyboard.press("Enter")
        expect(page.locator("#message")).to_contain_text("Chicken, rooster")
        page.fill("#query", "roost")
        page.get_by_role("option", name="Chicken, rooster").click()
        expect(page.locator(".current.playing .name")).to_contain_text("rooster-")
        run_and_wait_for_ranking(page, lambda: page.keyboard.press("y"))

        labels = list(map(str, workspace.glob("reviews/*.csv")))
        hits = medspark.search(workspace, sound="Chicken, rooster", labels=labels, unlabelled=True).to_pylist()
        page.reload()
        expect(page.locator("#hits .name")).to_have_text([hit["id"].rpartition("/")[2] for hit in hits])


def test_home_shows_status_command_when_no_video_has_audio(spark, open_page, tmp_path):
    medspark.index(write_wav(tmp_path / "silence.wav", make_sine_wave(amplitude=0)), tmp_path / "ws")
    with run_server(tmp_path / "ws") as server:
        expect(open_page(server).locator("#next-step pre")).to_have_text(f"medspark status -w {tmp_path}/ws --videos")


def test_verdicts_survive_reload_and_second_tab(server, open_page, sirens):
    review = server.open_moment_search(sirens[5])
    page, other_page = open_page(server, review), open_page(server, review)
    first, second, third = get_hit_names(page)[:3]
    page.keyboard.press("y")
    page.reload()  # Without waiting for the response.
    expect(page.locator("#yes-count")).to_have_text("1 yes")

    other_page.locator(".card .no").nth(2).click()
    expect(other_page.locator(".counts")).to_have_text("1 yes1 no")
    assert get_saved_verdicts(server, review) == [(first, "yes"), (third, "no")]
    page.reload()
    expect(page.locator("#hits .name")).to_contain_text([second])
    assert get_hit_names(page) == [hit["path"].rpartition("/")[2] for hit in server.get_hits(review, unlabelled=True)]
    page.get_by_role("link", name="Judged").click()
    expect(page.locator("#hits .name")).to_have_text([third, first])


def test_verdict_is_rolled_back_when_server_is_killed(server, shared_workspace, open_page, sirens):
    review = server.open_moment_search(sirens[6])
    with run_server(shared_workspace) as killed_server:
        page = open_page(killed_server, review)
        first = get_hit_names(page)[0]
        run_and_wait_for_ranking(page, lambda: page.keyboard.press("y"))
        killed_server.process.kill()
    page.keyboard.press("n")
    expect(page.locator("#message")).to_contain_text("That verdict was not saved. The server does not answer.")
    expect(page.locator(".counts")).to_have_text("1 yes0 no")
    assert get_saved_verdicts(server, review) == [(first, "yes")]


def test_dropped_clip_starts_search_and_names_are_escaped(server, open_page, extras):
    page = open_page(server)
    expect(page.locator("#home-encoder")).to_contain_text("--encoder yamnet")
    drop_file(page, "notes.txt", b"Dear diary")
    expect(page.locator("#message")).to_contain_text("notes.txt has no sound to search by")
    drop_file(page, "film.mp4", 101 * 10**6)
    expect(page.locator("#message")).to_contain_text("at most 100 MB")

    drop_file(page, f"{MARKUP}.wav", (extras / f"{MARKUP}.wav").read_bytes()[:40_000])
    expect(page.locator("#title")).to_have_text(f"Like {MARKUP}.wav")
    expect(page.locator(".current .name")).to_have_text(f"{MARKUP}.wav")
    expect(page.locator("#name")).to_have_value(MARKUP)
    deleted_file_card = page.locator(".card", has_text="gone.wav")
    deleted_file_card.scroll_into_view_if_needed()
    expect(deleted_file_card.locator(".error")).to_contain_text("gone.wav has gone")
    assert page.locator("img[onerror]").count() == 0


def test_recording_dialog_lists_plays_and_downloads_occurrences(server, open_page, extras):
    page = open_page(server, server.open_moment_search(extras / "long.wav", 50, 54))
    expect(page.locator(".current .name")).to_have_text("long.wav")
    page.keyboard.press("r")
    expect(page.locator("#recording .chip").nth(2)).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download as CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert {round(float(row["start_s"]) / 40) for row in rows[:3]} == {0, 1, 2}  # The beeps at 10, 50 and 90 s.
    assert page.locator("#recording .chip").count() == len(rows)

    page.locator("#recording .chip").nth(2).click()
    page.wait_for_function(
        "() => { const audio = document.querySelector('audio'); return !audio.paused && audio.played.length }"
    )
    with page.expect_request(re.compile("sound.wav")) as wider_request:
        page.keyboard.press("m")
    start_s, end_s = map(float, re.findall(r"_s=([\d.]+)", wider_request.value.url))
    assert end_s - start_s == pytest.approx(60)
    assert start_s < float(rows[2]["start_s"]) < end_s


def test_touch_saves_verdicts_on_phone_in_dark_mode(server, open_page, sirens):
    review = server.open_moment_search(sirens[7])
    phone_options = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"}
    page = open_page(server, review, **phone_options)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert max(map(int, re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor")))) < 40
    button = page.locator(".card .no").first
    button.scroll_into_view_if_needed()
    initial_bounds = button.bounding_box()
    assert initial_bounds["height"] >= 44
    run_and_wait_for_ranking(page, button.tap)
    assert button.bounding_box() == initial_bounds
    assert get_saved_verdicts(server, review) == [(get_hit_names(page)[0], "no")]
    run_and_wait_for_ranking(page, page.locator("#undo").tap)
    assert get_saved_verdicts(server, review) == []


def test_training_from_page_adds_event(workspace, corpus, open_page, sirens, tmp_path):
    earlier_labels = tmp_path / "earlier.csv"
    earlier_labels.write_text("".join(line for line in corpus[1].read_text().splitlines(True) if "siren" not in line))
    medspark.train(workspace, labels=earlier_labels, settings=FAST_TRAINING_SETTINGS, detectors=["mil"])

    with run_server(workspace, "--detector", "mil", *as_flags(FAST_TRAINING_SETTINGS)) as server:
        assert server.call_api("GET", "workspace")["needs_scoring"]
        review = server.open_moment_search(sirens[0])
        page = open_page(server, review)
        expect(page.locator("#train")).to_be_disabled()
        for siren in sirens[:5]:
            server.save_verdict(review, {"id": siren.as_uri(), "start_s": 0, "end_s": 5}, "yes")
        page.evaluate("dispatchEvent(new Event('focus'))")  # Simulates returning from another tab.
        expect(page.locator("#train")).to_be_enabled()
        page.fill("#name", "fire engine")
        run_and_wait_for_ranking(page, lambda: page.keyboard.press("Enter"))
        assert server.call_api("GET", "training")["status"] == "idle"
        page.keyboard.press("Enter")
        expect(page.locator("#training h2")).to_have_text("Step 1 of 2: training “fire engine”")
        assert "is being trained" in server.get_error("POST", f"{review}/training")
        page.reload()
        expect(page.locator("#training progress")).to_be_visible()
        page.locator("#training progress").evaluate("bar => bar.style.display = 'none'")  # Rendering slows Spark.
        page.wait_for_function("() => training.dataset.status !== 'running'", polling=200, timeout=300_000)
        expect(page.locator("#training h2")).to_have_text("“fire engine” is trained")

        page.click("#show-trained")
        expect(page.locator("#title")).to_have_text("fire engine")
        expect(page.locator(".current .name")).to_have_text(re.compile("|".join(siren.name for siren in sirens[5:])))
        expect(page.locator(".current .curve path")).to_have_attribute("d", re.compile("L"))
        assert sorted(server.call_api("GET", "workspace")["events"]) == ["applause", "engine", "fire engine"]

        train, score = map(shlex.split, page.locator("#cluster-command").text_content().splitlines())
        assert all((ROOT / arguments[3].removeprefix("$(medspark --home)/")).is_file() for arguments in (train, score))
        assert {"--add", str(workspace / f"{review}.csv")} <= set(train)
