"""Use an installed pipeline-run as a newcomer would: answer on two ranks, then serve the dashboard.

Run it with the Python of that installation. It downloads the model, and needs nothing else.
"""

import argparse
import json
import re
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


def check_asks_for_torch(flags: list[str], folder: str) -> None:
    """A plain install has no torch, and a run that needs it must say how to get it."""
    run = subprocess.run(
        [*RING, "-p", "Hi", *flags], cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S
    )
    advised = run.stderr.count("pip install 'pipeline-run[torch]'") == 1
    require(run.returncode == 2 and advised, f"{flags} did not ask for torch:\n{run.stderr}")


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
    log = Path(folder, "server.log")

    def get(path: str) -> str:
        if not (listening := re.search(r"listening on (http://\S+)\s", log.read_text("utf-8"))):
            raise ConnectionError("the server has no port yet")
        url = f"{listening[1].rstrip('/')}/{path.lstrip('/')}"
        with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
            return str(reply.read().decode())

    def is_ready() -> bool:
        try:
            return bool(json.loads(get("health")) == {"status": "ok"})
        except OSError:
            return False

    with (
        log.open("wb") as errors,
        subprocess.Popen([*RING, "--serve", "0"], cwd=folder, stderr=errors) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not is_ready():
                is_starting = server.poll() is None and time.monotonic() < deadline
                require(is_starting, f"it did not serve:\n{log.read_text('utf-8')}")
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
    parser.add_argument(
        "--backend",
        choices=("native", "torch", "none"),
        default="native",
        help="the ops that this installation has",
    )
    backend = parser.parse_args().backend
    with tempfile.TemporaryDirectory() as folder:
        for name in "pipeline-run", "pipeline-bench", "pipeline-ctl":
            subprocess.run([SCRIPTS / name, "--version"], cwd=folder, check=True)
        if backend == "none":
            check_asks_for_torch([], folder)
            print("It has no ops, and says how to get some.")
            return
        check_answer(backend, folder)
        if backend == "native":
            check_asks_for_torch(["--backend", "torch"], folder)
        check_dashboard(folder)
    print(f"It answers on the {backend} ops, and serves the dashboard.")


if __name__ == "__main__":
    main()
