"""The page at /, in Chromium."""

from pathlib import Path

import pytest

from tests.processes import eventually
from tests.server.browser import Browser, StubServer, sample_cluster
from tests.server.serving import served

MARKUP = '<img src="/x" onerror="document.title=1"><b>bold</b>&amp;</text></svg>'
FLAWS = Path(__file__).with_name("flaws.js").read_text()

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.driver.quit()


@pytest.fixture
def browser(chromium):
    chromium.screen(1280, 800)
    yield chromium
    chromium.driver.get("about:blank")
    assert chromium.complaints() == []


@pytest.fixture
def stub():
    with StubServer().running() as stub:
        yield stub


def delta(**fields):
    return {"model": "small", "choices": [{"delta": fields, "finish_reason": None}]}


def test_a_user_gives_the_key_chats_loses_a_worker_and_stops_the_reply(browser, tmp_path, tiny):
    flags = ("-m", tiny, "--local", 3, "--ignore-eos")
    with served(tmp_path, *flags, key="open-sesame") as server:
        browser.driver.get(server.url)
        browser.wait("#state", "locked")
        browser.find("#key").send_keys("wrong\n")
        browser.wait("#key-problem", "refused")
        browser.find("#key").send_keys("open-sesame\n")
        browser.wait(".node.in_ring", count=3)
        assert not browser.find("#key-form").is_displayed()
        assert not browser.find("#model").is_displayed()

        def written():
            return len(browser.texts(".assistant .content")[0])

        browser.say("Hello")
        eventually(written, lambda: "a reply")
        address = server.http.get("/v1/cluster").json()["ranks"][1]["address"]
        server.workers()[0].kill()
        browser.wait(".rank.lost", address)
        browser.wait(".node.lost", count=1)
        browser.wait("#recoveries", "1")
        before = written()
        eventually(lambda: written() > before, lambda: "more of the reply")
        browser.find("#stop").click()
        browser.wait(".about", "stopped")
        browser.wait("#running", "0")
        assert not browser.texts(".error")
        loaded = browser.run("return performance.getEntriesByType('resource').map((e) => e.name)")
        assert {url[: len(server.url)] for url in loaded} == {server.url}
        assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]
    browser.wait("#state", "unreachable")


def test_a_groups_members_are_joined_and_share_one_link(browser, stub):
    stub.cluster["ranks"][1]["group"] = 0
    del stub.cluster["links"][1]
    browser.driver.get(stub.url)
    browser.wait(".wire.bond", count=1)
    browser.wait(".in_ring .note", "In a group of ranks 0")


def test_markup_stays_text_wherever_it_comes_from(browser, stub):
    lost = {"rank": None, "group": None, "state": "lost", "address": MARKUP, "reason": MARKUP}
    stub.cluster["ranks"].append(stub.cluster["ranks"][2] | lost)
    stub.cluster["ranks"][1]["address"] = stub.cluster["links"][1]["decode_datatype"] = MARKUP
    stub.cluster |= {"reason": MARKUP, "model_alias": MARKUP, "preset_aliases": [MARKUP, "b"]}
    stub.reply = [delta(reasoning_content=MARKUP), delta(content=MARKUP + "🙂")]
    stub.reply.append({"error": {"message": MARKUP}})
    browser.driver.get(stub.url)
    browser.wait(".address", MARKUP, count=2)
    browser.say(MARKUP)
    for selector in ".error", ".thinking", ".user", "#reason", "#alias", "option", ".lost .note":
        browser.wait(selector, MARKUP)
    assert browser.texts(".content") == [MARKUP + "🙂"]
    assert (browser.texts("main img, b"), browser.driver.title) == ([], "pipeline-run")
    assert "rate\xa0unknown" in browser.texts(".in_ring .note")[0]


def test_the_chat_keeps_its_answers_and_not_its_thoughts_or_failures(browser, stub):
    browser.driver.get(stub.url)
    browser.wait("option", count=2)
    stub.reply = [delta(reasoning_content="Hm."), delta(content="Four."), "[DONE]"]
    browser.say("Two and two?")
    browser.wait(".about", "small")
    browser.find("option[value=large]").click()
    stub.reply = 503, "cannot load large"
    browser.say("Sure?")
    browser.wait(".error", "cannot load large")
    stub.reply = [delta(content="Ye")]
    browser.find("#send").click()  # the question is back in the box
    browser.wait(".error", "cut off")
    assert [asked.get("model") for asked in stub.asked] == [None, "large", "large"]
    said = [message["content"] for message in stub.asked[-1]["messages"]]
    assert said == ["Two and two?", "Four.", "Sure?"]


@pytest.mark.parametrize("screen", [(1280, 800, "light"), (960, 600, "dark"), (360, 740, "dark")])
def test_rings_of_every_size_can_be_read(browser, stub, screen):
    browser.screen(*screen)
    browser.driver.get(stub.url)
    browser.wait(".node", count=3)
    clusters = [sample_cluster(count) for count in [*range(1, 17)] * 2]
    for cluster in clusters[16:]:
        cluster["ranks"].append(
            cluster["ranks"][0] | {"rank": None, "group": None, "state": "lost"}
        )
    assert browser.driver.execute_async_script(FLAWS, clusters) == []
    red = browser.run("return getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
    assert (int(red) < 128) == (screen[2] == "dark")
