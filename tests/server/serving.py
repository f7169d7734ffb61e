"""A real `pipeline-run --serve`, on a free port of loopback."""

import contextlib
import re

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import PATIENCE, Launcher, eventually

# For `setup`, so that a test which waits for a rank's figures waits less.
WATCHFUL = "from pipeline.cluster.rank import metrics; metrics.METRICS_EVERY_S = 0.08"


class Served:
    """`client` is OpenAI's own, and `http` a plain one. Both send the key, if there is one."""

    def __init__(self, process, key=None):
        self.process = process
        pattern = re.compile(r"listening on (http://\S+)")
        eventually(lambda: self._alive() and pattern.search(process.err), lambda: process.err)
        self.url = pattern.search(process.err)[1]
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def await_health(self):
        eventually(
            lambda: self._alive() and self.http.get("/health").is_success, lambda: self.process.err
        )
        return self

    def workers(self):
        """The processes that --local started, in the order of their ranks."""
        children = psutil.Process(self.process.pid).children()
        return sorted(children, key=lambda child: child.cmdline()[-1])

    def close(self):
        self.http.close()
        self.client.close()

    def _alive(self):
        assert self.process.poll() is None, self.process.err
        return True


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (one.name.removeprefix("pipeline_"), *one.labels.values()): one.value
        for family in families
        for one in family.samples
    }


@contextlib.contextmanager
def served(folder, *flags, key=None, ready=True, **settings):
    """The logs go in `folder`, and `settings` are a Launcher's."""
    with contextlib.ExitStack() as stack:
        launch = Launcher(folder)
        stack.callback(launch.end_all)
        keyed = ("--api-key", key) if key else ()
        server = Served(launch("--serve", 0, "-t", 1, *keyed, *flags, **settings), key)
        stack.callback(server.close)
        yield server.await_health() if ready else server
