"""Use an installed pipeline-run as a newcomer would: answer on two ranks, then serve the dashboard.

Run it with the Python of that installation. It downloads the model, and needs nothing else.
"""

import argparse
import json
import re
import socket
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

SCRIPTS = Path(sysconfig.get_path("scripts"))
RING = [str(SCRIPTS / "pipeline-run"), "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--local", "2"]
PATIENCE_S = 600


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"check_install: {what}")


def check_answer(backend: str, folder: str) -> None:
    ask = ["-p", "What is the capital of France?", "--temp", "0", "-n", "12", "--json"]
    run = subprocess.run(
        [*RING, *ask], cwd=folder, capture_output=True, encoding="utf-8", timeout=PATIENCE_S
    )
    require(run.returncode == 0, f"the run failed:\n{run.stderr}")
    result = json.loads(run.stdout)
    backends = [rank["backend"] for rank in result["ranks"]]
    require("Paris" in result["text"], f"the answer was {result['text']!r}")
    require(backends == [backend] * 2, f"the ranks ran on {backends}")
    warned = "running on the slower torch ops" in run.stderr
    require(warned == (backend == "torch"), f"the log does not fit {backend}:\n{run.stderr}")


def check_dashboard(folder: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]

    def get(path: str) -> str:
        url = f"http://127.0.0.1:{port}/{path.lstrip('/')}"
        with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
            return str(reply.read().decode())

    def is_ready() -> bool:
        try:
            return bool(json.loads(get("health")) == {"status": "ok"})
        except OSError:
            return False

    with subprocess.Popen([*RING, "--serve", str(port)], cwd=folder) as server:
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not is_ready():
                require(server.poll() is None and time.monotonic() < deadline, "it did not serve")
                time.sleep(0.2)
            files = re.findall(r'(?:src|href)="([^"]+\.(?:js|css|svg))"', get(""))
            require(files, "the dashboard names no script")
            for file in files:  # which grows by the modules that each imports
                modules = re.findall(r'from "\./([^"]+)"', get(file))
                files += {f"{file.rpartition('/')[0]}/{name}" for name in modules} - set(files)
            require(len(json.loads(get("v1/cluster"))["ranks"]) == 2, "the ring has no two ranks")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("native", "torch"), default="native")
    backend = parser.parse_args().backend
    with tempfile.TemporaryDirectory() as folder:
        for name in "pipeline-run", "pipeline-bench", "pipeline-ctl":
            subprocess.run([SCRIPTS / name, "--version"], cwd=folder, check=True)
        check_answer(backend, folder)
        check_dashboard(folder)
    print(f"It answers on the {backend} ops, and serves the dashboard.")


if __name__ == "__main__":
    main()
