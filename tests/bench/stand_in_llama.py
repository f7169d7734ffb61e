"""Stand-ins for llama.cpp's programs, whose speeds depend on their flags in a known way."""

import sys
import time
from pathlib import Path

import psutil

PRELUDE = """\
import json, os, socket, sys, time
args = sys.argv[1:]
flag = lambda name, default="": args[args.index(name) + 1] if name in args else default
with open(os.path.join(os.path.dirname(sys.argv[0]), "calls"), "a") as calls:
    print(os.getpid(), os.path.basename(sys.argv[0]), *args, file=calls)
"""
SERVER = """
with socket.create_server((flag("-H"), int(flag("-p")))) as listener:
    while True:
        with listener.accept()[0] as connection:
            while data := connection.recv(1):
                connection.sendall(data)
"""
# Flash attention is best for prefill and worst for decode; a batch of 128 is slow at both.
CLIENT = """
if flag("-sm") == "tensor":
    sys.exit("this model cannot be split by tensor")
prefill, decode = (200, 20) if flag("-fa") == "on" else (100, 40)
if flag("-ub") == "128":
    prefill, decode = prefill / 2, decode / 2
links = []
for endpoint in filter(None, flag("--rpc").split(",")):
    links.append(socket.create_connection(("127.0.0.1", int(endpoint.split(":")[1]))))
    print(f"load_tensors: RPC0[{endpoint}] model buffer size = 1.00 MiB")
print("load_tensors: offloaded 4/4 layers to GPU")
if "-d" in args:
    for p, n, rate in (int(flag("-p")), 0, prefill), (0, int(flag("-n")), decode):
        print(json.dumps({"n_prompt": p, "n_gen": n, "avg_ns": (p + n) / rate * 1e9}))
    sys.exit()
print("|    PP |     TG |    B |   N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s | T s | S t/s |")
print("|-------|--------|------|--------|--------|----------|--------|----------|-----|-------|")
sys.stdout.flush()
# MEASURE
print(f"| 1 | 1 | 1 | 1 | 0.000 | {prefill} | 0.000 | {decode} | 0.000 | 0.00 |")
"""


def install(folder: Path, client: str = CLIENT, server: str = SERVER) -> Path:
    """Write the three programs into `folder`/build/bin, and return `folder`."""
    programs = folder / "build" / "bin"
    programs.mkdir(parents=True)
    for name, body in (
        ("llama-bench", client),
        ("llama-batched-bench", client),
        ("ggml-rpc-server", server),
    ):
        (programs / name).write_text(f"#!{sys.executable} -IS\n{PRELUDE}{body}")
        (programs / name).chmod(0o755)
    return folder


def calls(folder: Path) -> list[list[str]]:
    """Each start so far: the process id, the program's name and its arguments."""
    path = folder / "build" / "bin" / "calls"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def still_running(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those that have not ended within a few seconds."""
    deadline = time.monotonic() + 5
    while (left := list(filter(_runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def _runs(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
