"""The page at /, in Chromium."""

import signal
from pathlib import Path

import pytest

from tests.processes import eventually, free_peers
from tests.server.browser import HANG, Browser, StubServer, sample_cluster
from tests.server.serving import Served, served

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
    chromium.driver.execute_cdp_cmd(
        "Storage.clearDataForOrigin", {"origin": "*", "storageTypes": "all"}
    )
    assert chromium.complaints() == []


@pytest.fixture
def stub():
    with StubServer().running() as stub:
        yield stub


def delta(**fields):
    return {"model": "small", "choices": [{"delta": fields, "finish_reason": None}]}


def reply(text):
    ending = {"model": "small", "choices": [{"delta": {}, "finish_reason": "stop"}]}
    return [delta(content=text), ending, "[DONE]"]


def chat(browser, stub, question, answer):
    stub.reply = reply(answer)
    browser.say(question)
    browser.wait(".assistant[aria-busy=false]", answer.split("\n")[0].lstrip("# "))


def sent(stub):
    return [message["content"] for message in stub.asked[-1]["messages"]]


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
        server.workers()[1].suspend()
        browser.wait("#state", "stalled")
        browser.wait("#reason", "-2 does not answer")
        server.workers()[1].resume()
        browser.wait("#state", "serving")

        def written():
            return len(browser.texts(".assistant .content")[0])

        browser.say("Hello")
        eventually(written, lambda: "a reply")
        address = server.http.get("/v1/cluster").json()["ranks"][1]["address"]
        server.workers()[0].kill()
        browser.wait(".rank.lost", address)
        browser.wait(".node.lost", count=1)
        browser.wait("#recoveries", "1")
        assert len(set(names := browser.texts(".rank .name"))) == len(names) == 3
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
    browser.wait(".in_ring .note", "In a group with machine-0")


def test_markup_stays_text_wherever_it_comes_from(browser, stub):
    lost = {"rank": None, "group": None, "state": "lost", "address": MARKUP, "reason": MARKUP}
    lost["name"] = MARKUP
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
    assert browser.texts(".content") == [MARKUP.replace("&amp;", "&") + "🙂"]  # as in Markdown
    assert (browser.texts("main img, b"), browser.driver.title) == ([], "pipeline-run")
    assert "rate\xa0unknown" in browser.texts(".in_ring .note")[0]


def test_markdown_becomes_elements_that_fetch_and_run_nothing(browser, stub):
    code = "if a < b:\n    print('&amp;')\n"
    text = (
        f"# Title\n**bold** `x<y` &copy;\n\n3. three\n\n| a |\n|--:|\n| 1 |\n\n"
        f"```python\n{code}```\n"
        "[good](https://example.invalid/) [bad](javascript:alert(1)) [own](/v1/models) "
        "![cat](http://127.0.0.1:1/cat.png) <script>document.title=1</script>"
    )
    browser.driver.get(stub.url)
    chat(browser, stub, "Show me", text)
    for selector, words in (
        ("h1", "Title"),
        ("strong", "bold"),
        ("p > code", "x<y"),
        ("ol[start='3']", "three"),
        ("td.right", "1"),
    ):
        assert browser.texts(f".content {selector}") == [words]
    assert browser.texts(".content a") == ["good", "[image: cat]"]
    assert (browser.texts(".content :is(img, script)"), browser.driver.title) == (
        [],
        "pipeline-run",
    )
    assert "monospace" in browser.find(".content pre code").value_of_css_property("font-family")
    browser.click("[value=copy-code]")
    browser.find("#prompt").send_keys("\ue009v")  # Ctrl-V
    assert browser.find("#prompt").get_attribute("value") == code


def test_chats_survive_a_reload_with_their_settings_and_come_back_once_deleted(browser, stub):
    browser.driver.get(stub.url)
    browser.click("#open-settings")
    browser.fill("[name=system]", "Be brief.")
    browser.fill("[name=temperature]", "0\n")
    chat(browser, stub, "One?", "First.")
    assert (sent(stub), stub.asked[-1]["temperature"]) == (["Be brief.", "One?"], 0)
    assert "top_p" not in stub.asked[-1]
    browser.click("#clear")
    chat(browser, stub, "Two?", "Second.")
    browser.driver.refresh()
    browser.wait(".content", "Second.")
    assert browser.shown_turns() == ["Be brief.", "Two?", "Second."]
    browser.click("#open-chats")
    assert browser.texts("#kept .title") == ["Two?", "One?"]
    browser.click("#kept li:first-child [value=delete]", twice=True)
    browser.driver.refresh()
    browser.click("#open-chats")
    assert (browser.texts("#kept .title"), browser.texts("#deleted .title")) == (["One?"], ["Two?"])
    browser.click("#bin summary")
    browser.click("#deleted [value=restore]")
    chat(browser, stub, "Three?", "Third.")
    assert sent(stub) == ["Be brief.", "Two?", "Second.", "Three?"]


def test_the_model_gets_what_the_screen_shows_after_edits_stops_and_double_clicks(browser, stub):
    def is_sent_as_shown():
        browser.wait(".assistant[aria-busy=true]", count=0)
        return sent(stub) == browser.shown_turns()[:-1]

    browser.driver.get(stub.url)
    stub.reply = [HANG]
    browser.find("#prompt").send_keys("Slow?")
    browser.click("#send", twice=True)
    eventually(lambda: stub.asked, str)
    browser.find("#prompt").send_keys("A draft")
    assert browser.texts(".assistant[aria-busy=true]")
    browser.click("#stop", twice=True)
    browser.wait(".about", "stopped")
    assert (len(stub.asked), browser.find("#prompt").get_attribute("value")) == (1, "A draft")
    stub.reply = [delta(reasoning_content="Hm."), *reply("Four.")]
    browser.say("!")
    browser.wait(".content", "Four.")
    assert (is_sent_as_shown(), sent(stub)) == (True, ["Slow?", "A draft!"])

    stub.reply = reply("Five.")
    browser.click("[value=regenerate]", twice=True)
    browser.wait(".content", "Five.")
    assert (is_sent_as_shown(), len(stub.asked)) == (True, 3)
    browser.click(".assistant [value=edit]")
    browser.fill(".editor textarea", "Six.")
    browser.click("[value=save]")
    chat(browser, stub, "Sure?", "Yes.")
    assert (is_sent_as_shown(), sent(stub)[2]) == (True, "Six.")
    browser.click(".user[data-index='0'] [value=edit]")
    browser.fill(".editor textarea", "Quick?")
    browser.click("[value=save]")
    browser.wait(".message.user", count=1)
    assert (is_sent_as_shown(), sent(stub)) == (True, ["Quick?"])
    browser.click("#open-chats")
    assert len(browser.texts("#deleted li")) == 2  # the chat before each was cut


def test_speeds_are_the_servers_and_errors_say_what_to_do(browser, stub):
    browser.driver.get(stub.url)
    timings = {"first_token_s": 0.25, "decode_tokens_per_s": 41.52}
    totals = {
        "model": "small",
        "choices": [],
        "usage": {"completion_tokens": 3},
        "timings": timings,
    }
    stub.reply = [delta(content="a"), delta(content="b"), *reply("c")[:-1], totals, "[DONE]"]
    browser.say("Go")
    browser.wait(".about", "small · 3 tokens · 41.5 tokens/s · first in 0.25 s")
    browser.find("option[value=large]").click()
    stub.reply = 400, "context_length_exceeded", "raise -c"
    browser.say("More")
    browser.wait(".error", "Start a new chat")
    stub.reply = reply("Fine.")
    browser.click("[value=regenerate]")
    browser.wait(".error", count=0)
    browser.wait(".content", "Fine.")
    assert [asked.get("model") for asked in stub.asked] == [None, "large", "large"]
    stub.cluster["progress"] = [{"label": "reading", "done": 5, "total": 9, "unit": "tokens"}]
    browser.wait("#reason", "reading: 5 of 9 tokens")


def test_a_page_that_waits_for_a_key_notices_that_the_server_has_gone(browser, tmp_path, tiny):
    with served(tmp_path, "-m", tiny, key="open-sesame") as server:
        browser.driver.get(server.url)
        browser.wait("#state", "locked")
    browser.wait("#state", "unreachable")


@pytest.mark.parametrize("fault", ["kill", "stop", "restart"])
def test_a_reply_goes_on_by_itself_when_the_head_is_lost(browser, launch, tiny, fault):
    *peers, address = free_peers(3)
    slow = (  # so that the fault lands in the middle of the reply
        "import time; from pipeline.engine.output.sampling import Sampler; pick = Sampler.pick\n"
        "Sampler.pick = lambda *given: time.sleep(0.1) or pick(*given)"
    )
    flags = "--api-key", "k", "--peer-timeout", 2, "-n", 150, "--ignore-eos", "--layer-split", "3/4"
    standby = () if fault == "restart" else ("--standby", "--serve", 0, "--api-key", "k")
    worker = launch.rank(tiny, 1, peers, *standby)
    head = Served(launch.rank(tiny, 0, peers, "--serve", address, *flags, setup=slow), "k")
    browser.driver.get(head.await_health().url)
    browser.wait("#state", "locked")
    browser.find("#key").send_keys("k\n")
    browser.wait(".address", "standby" if standby else "head")
    browser.say("Hello")
    stored = "return JSON.parse(Object.values(localStorage)[0]).turns[1]"
    eventually(lambda: browser.run(stored)["content"], str)
    seed = browser.run(stored)["resume"]["seed"]
    head.process.send_signal(signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
    if fault == "restart":
        browser.wait(".about", "waiting for the server")
        head.process.wait()
        worker = launch.rank(tiny, 0, peers, "--serve", address, *flags)
    browser.wait(".about", "150 tokens")
    body = {"messages": [{"role": "user", "content": "Hello"}], "seed": seed}
    whole = Served(worker, "k").http.post("/v1/chat/completions", json=body).json()
    assert browser.run(stored)["content"] == whole["choices"][0]["message"]["content"]
    assert (browser.texts(".error"), "has taken over" in browser.texts("#reason")[0]) == (
        [],
        bool(standby),
    )


@pytest.mark.parametrize("screen", [(1280, 800, "light"), (960, 600, "dark"), (360, 740, "dark")])
def test_rings_of_every_size_can_be_read(browser, stub, screen):
    browser.screen(*screen)
    browser.driver.get(stub.url)
    if screen[0] < 900:  # a phone's first screen has the chat, the state, and a tab for the ring
        chat(browser, stub, "Well?", "word " * 900 + "end")
        assert all(
            map(browser.is_on_screen, ("#state", "#tabs", "#prompt", "#send", "#open-chats"))
        )
        browser.click("#tabs [value=cluster]")
        assert browser.is_on_screen("#figures")
    browser.wait(".node", count=3)
    clusters = [sample_cluster(count) for count in [*range(1, 17)] * 2]
    for cluster in clusters[16:]:
        cluster["ranks"].append(
            cluster["ranks"][0] | {"rank": None, "group": None, "state": "lost"}
        )
    assert browser.driver.execute_async_script(FLAWS, clusters) == []
    red = browser.run("return getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
    assert (int(red) < 128) == (screen[2] == "dark")
