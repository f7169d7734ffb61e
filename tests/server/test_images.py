"""Images in every chat API, through the official clients, and on the page."""

import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import ollama
import openai
import pytest

from pipeline import Ring
from tests.image_chats import OTHER, WIDE, data_url, in_base64, said, seeing
from tests.processes import eventually, free_peers
from tests.server.browser import Browser
from tests.server.serving import Served, served
from tests.vision_models import encoded, picture

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

GREEDY = {"temperature": 0, "max_tokens": 8}
IMPATIENT = (
    "from pipeline.server import image_links as links\n"
    "links.PATIENCE_S, links.MAX_IMAGE_BYTES = 2, 1 << 16"
)


class Host(BaseHTTPRequestHandler):
    """`/to/URL` redirects, and the other paths are named for what they give."""

    def do_GET(self):
        self.server.asked.append(self.path)
        goal = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
        self.send_response(302 if goal else 404 if self.path == "/missing" else 200)
        self.send_header("Location", goal)
        self.end_headers()
        try:
            self.wfile.write({"/wide": WIDE, "/huge": bytes(1 << 17)}.get(self.path, b"words"))
            while self.path == "/slow":
                time.sleep(0.05)
                self.wfile.write(b".")
        except OSError:
            self.server.asked.append("left")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that the server may fetch from, and one that it may not."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for one in servers:
        one.asked, one.url = [], f"http://127.0.0.1:{one.server_port}"
        threading.Thread(target=one.serve_forever, args=(0.02,), daemon=True).start()
    yield servers
    for one in servers:
        one.shutdown()
        one.server_close()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing("qwen3-vl", tmp_path_factory)[0]


@pytest.fixture(scope="module")
def server(model, hosts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    flags = "--allow-image-host", hosts[0].url.removeprefix("http://"), "--session-dir", folder
    with served(folder, "-m", model, "--local", 2, *flags, setup=IMPATIENT) as server:
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        server.claude = anthropic.Anthropic(
            base_url=server.url, api_key="any", max_retries=0, http_client=direct
        )
        server.ollama = ollama.Client(server.url, trust_env=False)
        yield server
        server.claude.close()
        server.ollama._client.close()
        assert "Traceback" not in server.process.err


@pytest.fixture(scope="module")
def expected(model):
    with Ring(model, threads=1) as ring:
        return ring.generate([said(WIDE, "What?")], temp=0, max_tokens=8)


def chat_with(url, text="What?", role="user"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": role, "content": parts}]


def complete(server, url, **fields):
    fields = {"model": "any", "messages": chat_with(url), **GREEDY} | fields
    return server.client.chat.completions.create(**fields)


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(data)}
    return {"type": "image", "source": source}


def test_every_api_gives_the_reply_and_the_count_of_a_ring(server, expected):
    wanted = expected.text, len(expected.prompt_tokens)
    done = complete(server, data_url(WIDE))
    assert (done.choices[0].message.content, done.usage.prompt_tokens) == wanted

    parts = [{"type": "input_image", "image_url": data_url(WIDE)}]
    asked = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}]
    options = {"model": "any", "temperature": 0, "max_output_tokens": 8}
    done = server.client.responses.create(input=asked, **options)
    assert (done.output_text, done.usage.input_tokens) == wanted
    again = server.client.responses.create(input="Why?", previous_response_id=done.id, **options)
    assert again.usage.input_tokens_details.cached_tokens >= wanted[1]

    asked = [{"role": "user", "content": [block(WIDE), {"type": "text", "text": "What?"}]}]
    greedy = {"extra_body": {"temperature": 0}, "max_tokens": 8}
    done = server.claude.messages.create(model="any", messages=asked, **greedy)
    counted = server.claude.messages.count_tokens(model="any", messages=asked)
    assert (done.content[0].text, counted.input_tokens) == wanted

    options = {"temperature": 0, "num_predict": 8}
    asked = [{"role": "user", "content": "What?", "images": [WIDE]}]
    done = server.ollama.chat("any", asked, options=options)
    assert (done.message.content, done.prompt_eval_count) == wanted
    pieces = list(
        server.ollama.generate("any", "What?", images=[WIDE], options=options, stream=True)
    )
    assert ("".join(one.response for one in pieces), pieces[-1].prompt_eval_count) == wanted

    assert "vision" in server.ollama.show("any").capabilities
    assert server.http.get("/props").json()["modalities"]["vision"]
    assert "image" in server.client.models.list().data[0].architecture["input_modalities"]


def test_a_tools_result_may_be_an_image(server):
    def usage(*content):
        use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": list(content)}
        turns = zip(("user", "assistant", "user"), ("Look.", [use], [result]), strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        used = server.claude.messages.create(model="any", messages=messages, max_tokens=1).usage
        return used.input_tokens, used.cache_read_input_tokens

    text = {"type": "text", "text": "Here."}
    first, same, other = (usage(text, block(one)) for one in (WIDE, WIDE, OTHER))
    assert sum(first) == sum(other) > sum(usage(text)) + 30
    assert same[0] == 1 < 30 < other[0]


def test_a_session_and_a_resumed_reply_know_their_image(server):
    body = {"messages": chat_with(data_url(OTHER), "Save this.")}
    saved = server.http.post("/v1/sessions/seen/save", json=body).json()
    assert server.http.post("/v1/sessions/seen/restore").json()["tokens"] == saved["tokens"]
    done = complete(server, data_url(OTHER), messages=body["messages"])
    assert done.usage.prompt_tokens_details.cached_tokens == done.usage.prompt_tokens - 1
    more = {"seed": 1, "extra_body": {"return_token_ids": True}}
    prints = [complete(server, data_url(one), **more).fingerprint for one in (WIDE, WIDE, OTHER)]
    assert prints[0] == prints[1] != prints[2]


def test_only_the_allowed_host_is_fetched_from(server, hosts, expected, tmp_path):
    allowed, other = hosts
    for path in "/wide", "/to//wide", f"/to/{allowed.url}/wide":
        assert complete(server, allowed.url + path).choices[0].message.content == expected.text
    (path := tmp_path / "wide.png").write_bytes(WIDE)
    for url, problem in {
        f"{other.url}/wide": f"--allow-image-host 127.0.0.1:{other.server_port}",
        f"{allowed.url}/to/{other.url}/wide": "does not fetch from",
        f"{allowed.url}@{other.url.removeprefix('http://')}/wide": "user's name",
        f"{allowed.url}/to/{path.as_uri()}": "no valid http",
        f"{allowed.url}/loop": "more than 3 redirects",
        f"{allowed.url}/missing": "answers 404",
        f"{allowed.url}/huge": "is larger than 64",
        f"{allowed.url}/slow": "did not come within 2 s",
        f"{allowed.url}/words": "image 1: ",
        path.as_uri(): "reads no files",
        str(path): "reads no files",
        "data:image/png;base64,???": "not valid base64",
        data_url(WIDE[:-40]): "image 1: ",
    }.items():
        with pytest.raises(openai.BadRequestError, match=problem) as refusal:
            complete(server, url)
        assert refusal.value.code == "invalid_image"
    assert other.asked == []
    eventually(lambda: "left" in allowed.asked, lambda: "the end of the slow download")
    refusal = server.http.post("/api/generate", json={"prompt": "What?", "images": [str(path)]})
    assert refusal.json()["error"].startswith("images[0] ")
    for messages, problem in (
        (chat_with(data_url(WIDE), role="system"), "only a user's message"),
        (chat_with(data_url(WIDE)) * 101, "at most 100 images"),
    ):
        with pytest.raises(openai.BadRequestError, match=problem):
            complete(server, "", messages=messages)


def test_a_standby_answers_about_an_image_as_the_head_did(launch, model, expected):
    peers = free_peers(2)
    head = launch.rank(model, 0, peers, "--serve", 0, "--peer-timeout", 2)
    quick = "from pipeline.cluster.worker import standby; standby._TURN_S = 0.5"
    standby = launch.rank(model, 1, peers, "--standby", "--serve", 0, setup=quick)
    first = Served(head).await_health()
    standby.await_log("standing by for the head")
    more = {"seed": 1, "extra_body": {"return_token_ids": True}}
    begun = complete(first, data_url(WIDE), **more)
    head.send_signal(signal.SIGKILL)
    second = Served(standby).await_health()
    resume = {
        "token_ids": begun.choices[0].token_ids[:3],
        "fingerprint": begun.fingerprint,
        "chunks": 0,
    }
    more["extra_body"]["resume"] = resume
    chunks = complete(second, data_url(WIDE), stream=True, **more)
    assert "".join(one.choices[0].delta.content or "" for one in chunks) == expected.text
    first.close()
    second.close()


PASTE = """
const data = new DataTransfer();
data.items.add(new File([Uint8Array.from(atob(arguments[0]), (c) => c.charCodeAt(0))], "x.png", {type: "image/png"}));
document.getElementById("prompt").dispatchEvent(new ClipboardEvent("paste", {clipboardData: data}));
"""  # noqa: E501


def test_the_page_sends_shows_and_keeps_pictures(server, expected, tmp_path):
    def shown():
        every = "[...document.querySelectorAll('.user img')]"
        return browser.run(f"return {every}.map((one) => [one.src, one.naturalWidth])")

    (path := tmp_path / "wide.png").write_bytes(WIDE)
    browser = Browser(tmp_path / "chromium")
    try:
        browser.driver.get(server.url)
        browser.wait("#state", "serving")
        browser.click("#open-settings")
        browser.fill("[name=temperature]", "0")
        browser.fill("[name=max_tokens]", "8\n")
        browser.run(PASTE, in_base64(b"no picture"))
        browser.wait("#attached .error", "not a picture")
        browser.run(PASTE, in_base64(OTHER))
        browser.wait(".attachment", count=1)
        browser.click(".attachment button")
        browser.find("#files").send_keys(str(path))
        browser.say("What?")
        browser.wait(".assistant[aria-busy=false] .about", "8 tokens")
        kept = browser.run("return JSON.parse(localStorage.getItem(localStorage.key(0))).turns")
        assert kept[1]["content"] == expected.text
        browser.driver.refresh()
        browser.run(PASTE, in_base64(encoded(picture(2400, 300))))  # which has 2 MB
        browser.click("#send")
        browser.wait(".assistant[aria-busy=false] .about", "8 tokens", count=2)
        eventually(lambda: [size for _, size in shown()] == [60, 2048], shown)
        assert shown()[0][0] == data_url(WIDE)
        assert browser.complaints() == []
    finally:
        browser.driver.quit()
