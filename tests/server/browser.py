"""Chromium, and a server that shows the dashboard whatever a test tells it to."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import threading

import pytest
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from pipeline.server import dashboard
from tests.processes import eventually

_FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking
disable-component-update disable-sync disable-dev-shm-usage no-proxy-server"""
HANG = "hang"


class Browser:
    def __init__(self, folder):
        webdriver = pytest.importorskip("selenium.webdriver")
        program, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (program and driver):
            pytest.skip("needs chromium and chromedriver on PATH")
        options = webdriver.ChromeOptions()
        options.binary_location = program  # with both paths given, selenium downloads nothing
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        for flag in [*_FLAGS.split(), f"user-data-dir={folder}", *["no-sandbox"] * as_root]:
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))
        self._mouse = webdriver.ActionChains
        self.run = self.driver.execute_script

    def screen(self, width, height, scheme="light", scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((one) => one.textContent)"
        return self.run(script, selector)

    def wait(self, selector, text="", count=None):
        def holds():
            found = [one for one in self.texts(selector) if text in one]
            return found if count is None else len(found) == count

        eventually(holds, lambda: f"{text!r} in {selector}, of {self.texts('body')}")

    def say(self, text):
        self.find("#prompt").send_keys(text + "\n")

    def click(self, selector, twice=False):
        """The last one that fits, as a mouse does."""
        target = self.driver.find_elements("css selector", selector)[-1]
        target.location_once_scrolled_into_view  # noqa: B018
        mouse = self._mouse(self.driver, duration=0).move_to_element(target)
        (mouse.double_click() if twice else mouse.click()).perform()

    def fill(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def shown_turns(self):
        return self.texts(".message.system:not([hidden]), .user .text, .content:not(:empty)")

    def is_on_screen(self, selector):
        box = self.run(f"return document.querySelector({selector!r}).getBoundingClientRect()")
        return box["height"] > 0 <= box["top"] and box["bottom"] <= self.run("return innerHeight")

    def complaints(self):
        """Errors of scripts and breaches of the policy, but not the statuses of requests."""
        return [one for one in self.driver.get_log("browser") if one["source"] != "network"]


def sample_cluster(count):
    ranks = [
        {"rank": rank, "address": f"192.0.2.{rank + 1}:7000", "state": "in_ring", "reason": ""}
        | {"layers": [[7 * rank, 7 * rank + 7]], "rss_bytes": (rank + 3) << 29, "silent_s": 0.1}
        | {"busy_share": (rank * 0.37 + 0.6) % 1, "group": rank, "name": f"machine-{rank}"}
        | {"device": "CPU (avx2)"}
        for rank in range(count)
    ]
    links = [
        {"source": rank, "target": (rank + 1) % count, "datatype": "auto", "delay_s": 0.00042}
        | {"prefill_datatype": "rot4", "decode_datatype": "f16", "sent_bytes_per_s": 9e4}
        | {"bytes_per_s": 117e6 if rank else None}
        for rank in range(count * (count > 1))
    ]
    return {
        "state": "serving",
        "reason": "",
        "recoveries": 0,
        "layers": 7 * count,
        "model_alias": "small",
        "preset_aliases": ["small", "large"],
        "requests": {"running": 1, "waiting": 0},
        "progress": [],
        "standbys": [],
        "adds_system": False,
        "ranks": ranks,
        "links": links,
    }


class StubServer:
    """`reply` is the events of the next chat, or an error's status, code and message.

    The stream of a reply that ends in HANG stays open.
    """

    def __init__(self):
        self.cluster, self.reply, self.asked = sample_cluster(3), [], []
        app = FastAPI()
        app.include_router(dashboard.router())
        app.get("/v1/cluster")(lambda: self.cluster)
        app.post("/v1/chat/completions")(self._chat)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/"
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None))

    async def _chat(self, request: Request):
        self.asked.append(await request.json())
        if isinstance(self.reply, tuple):
            return JSONResponse(
                {"error": {"code": self.reply[1], "message": self.reply[2]}}, self.reply[0]
            )
        hangs, said = HANG in self.reply, [one for one in self.reply if one != HANG]
        events = [one if one == "[DONE]" else json.dumps(one, ensure_ascii=False) for one in said]
        data = (": keep-alive\n\n" + "".join(f"data: {one}\n\n" for one in events)).encode()
        cut = max(data.find("🙂".encode()) + 2, 9)

        async def pieces():
            yield data[:cut]
            await asyncio.sleep(0.02)
            yield data[cut:]
            while hangs and not self._server.should_exit:
                await asyncio.sleep(0.02)

        return StreamingResponse(pieces(), media_type="text/event-stream")

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=self._server.run, args=([self._socket],))
        thread.start()
        try:
            yield self
        finally:
            self._server.should_exit = True
            thread.join()
