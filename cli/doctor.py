"""pipeline-ctl doctor: why machines do not find or reach each other.

It dials only the addresses that it is given, and workers that prove that they hold the key.
"""

import json
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

from pipeline import ContextParams, PipelineError
from pipeline.address import parse_address
from pipeline.cluster.discovery import Heard, listen, own_interfaces
from pipeline.cluster.plan.cluster_profile import ClusterProfile
from pipeline.cluster.protocol import ControlTag, EngineInfo, Identity, InfoRequest, Tag, rank_name
from pipeline.cluster.rank.admin import release
from pipeline.comm.calls import Call
from pipeline.comm.keys import ClusterKey, key_of
from pipeline.comm.probe import LinkSpeed
from pipeline.comm.schema import printable
from pipeline.comm.wire import PROTOCOL_VERSION
from pipeline.params.ring import EXCHANGE_PORT_OFFSET

OK, WARNING, PROBLEM = "ok", "warning", "problem"
_PATIENCE_S = 3.0
_SLOW_BITS_PER_S, _SLOW_DELAY_S = 2e8, 2e-3  # worse than a cable is, even an old one's delay


class Finding(NamedTuple):
    level: str
    topic: str  # version, key, port, multicast, link or worker
    text: str


def print_findings(params: ContextParams, addresses: Sequence[str], as_json: bool) -> int:
    findings = []
    for finding in _examine(params, addresses):
        findings.append(finding)
        if not as_json:
            print(f"{finding.level:8}{finding.topic:10}{printable(finding.text)}", flush=True)
    if as_json:
        print(json.dumps({"findings": [one._asdict() for one in findings]}))
    return int(any(one.level == PROBLEM for one in findings))


def _examine(params: ContextParams, addresses: Sequence[str]) -> Iterator[Finding]:
    key, named = key_of(params), list(dict.fromkeys([*params.peers[1:], *addresses]))
    version = f"release {release()}, with protocol {PROTOCOL_VERSION}"
    yield Finding(OK, "version", f"{params.machine_name} has {version}")
    if key:
        yield Finding(OK, "key", f"its cluster key has the fingerprint {key.fingerprint}")
    elif not named:
        advice = "Give the ring's by --cluster-key, or give the workers' addresses."
        yield Finding(PROBLEM, "key", f"it has no cluster key, which discovery needs. {advice}")
    heard = None
    if params.discover or not params.peers:
        try:
            heard = listen(key, params.discover_wait)
        except PipelineError as error:
            yield Finding(PROBLEM, "multicast", str(error))
        else:
            yield from _on_announcements(heard, bool(key), bool(named))
    workers = [[address] for address in named]
    workers += [places for places in (heard.own if heard else ()) if not {*places} & {*named}]
    with ThreadPoolExecutor(32) as pool:
        calls = list(pool.map(lambda places: _call_any(places, key), workers))
    reached: dict[str, str] = {}  # names, by address
    instances = set()
    for address, identity, findings in calls:
        if identity and identity.instance in instances:
            continue
        yield from findings
        if identity:
            instances.add(identity.instance)
            reached[address] = name = rank_name(identity.name, address)
            if heard and identity.announces and not heard.has_port(parse_address(address).port):
                text = f"{name} announces itself, but the network drops that. Use --peers."
                yield Finding(PROBLEM, "multicast", text)
    yield from _on_links(params, reached)


def _on_announcements(heard: Heard, has_key: bool, has_named: bool) -> Iterator[Finding]:
    if heard.own:
        yield Finding(OK, "multicast", f"{len(heard.own)} workers with this key are announced")
    if heard.others:
        whose = "another cluster key" if has_key else "a cluster key"
        yield Finding(
            PROBLEM if has_key and not heard.own else WARNING,
            "key",
            f"workers at {', '.join(heard.others)} hold {whose}. If they are yours, compare "
            "`pipeline-ctl keygen --check FILE` on both machines.",
        )
    if not (heard.own or heard.others or has_named):
        networks = ", ".join(str(one.network) for one in own_interfaces())
        yield Finding(
            PROBLEM,
            "multicast",
            f"no worker is announced on {networks}. Start one with --join. If one runs, it is on "
            "another network, or UDP port 5353 is dropped: give doctor the address in its log.",
        )


def _call_any(
    addresses: Sequence[str], key: ClusterKey | None
) -> tuple[str, Identity | None, list[Finding]]:
    """A worker at the first of its addresses that answers, or else what is wrong at each."""
    problems = []
    for address in addresses:
        identity, findings = _call(address, key)
        if identity:
            return address, identity, findings
        problems += findings
    return addresses[0], None, problems


def _call(address: str, key: ClusterKey | None) -> tuple[Identity | None, list[Finding]]:
    if problem := _port_problem(address):
        return None, [Finding(PROBLEM, "port", problem)]
    try:
        with Call(address, key, _PATIENCE_S) as call:
            identity = call.ask(Tag.HELLO).read(Identity)
            version = call.ask(ControlTag.ENGINE_INFO, InfoRequest(True)).read(EngineInfo).version
    except PipelineError as error:
        text = str(error)
        topics = {"cluster key": "key", "version": "version", "earlier release": "version"}
        topic = next((topics[words] for words in topics if words in text), "port")
        if "no rank answered" in text:
            text = f"{address} is open, but whatever has it is no rank, or is frozen"
        return None, [Finding(PROBLEM, topic, text)]
    name = rank_name(identity.name, address)
    findings = [Finding(OK, "worker", f"{name} answers, and admits this machine")]
    if version != release():
        text = f"{name} has release {version}. Its protocol is the same, but upgrade the older one."
        findings.append(Finding(WARNING, "version", text))
    if identity.busy:
        findings.append(Finding(WARNING, "worker", f"{name} is not free: {identity.busy}"))
    return identity, findings


def _port_problem(address: str) -> str:
    host, port = parse_address(address)
    try:
        socket.create_connection((host, port), _PATIENCE_S).close()
    except socket.gaierror as error:
        return f"the name {host} does not resolve ({error.strerror}). Give its IP address."
    except ConnectionRefusedError:
        return (
            f"{host} is there, but nothing listens on its port {port}. Start the worker, and check "
            "that it does not listen on loopback alone, and that no firewall rejects the port."
        )
    except OSError as error:
        return (
            f"{address} cannot be reached ({error.strerror or 'no answer'}). The machine is off or "
            f"on another network, or a firewall drops TCP port {port}."
        )
    return ""


def _on_links(params: ContextParams, names: dict[str, str]) -> Iterator[Finding]:
    """From here to each worker, and from each to the next, as a ring needs."""
    profile, own = ClusterProfile(params, fresh=True), {"": "this machine"}
    for ends in [*(("", address) for address in names), *pairwise(names)]:
        sender, receiver = map((own | names).__getitem__, ends)
        try:
            yield _on_speed(f"{sender} to {receiver}", profile.time_link(*ends))
        except PipelineError as error:
            yield Finding(PROBLEM, "link", f"{sender} cannot reach {receiver}: {error}")
            continue
        try:
            profile.time_exchange(*ends)
        except PipelineError as error:
            yield Finding(
                WARNING,
                "port",
                f"{sender} cannot share layers with {receiver}, which needs its port + "
                f"{EXCHANGE_PORT_OFFSET} as well: {error}",
            )


def _on_speed(link: str, speed: LinkSpeed) -> Finding:
    bits = 8 * speed.bytes_per_s
    text = f"{link}: {bits / 1e6:,.1f} Mbit/s, with a delay of {speed.delay_s * 1e3:.2f} ms"
    advice = []
    if bits < _SLOW_BITS_PER_S:
        advice.append("That slows prompts; try --comm-datatype auto.")
    if speed.delay_s > _SLOW_DELAY_S:
        advice.append("Every token waits for that delay; a cable would help, or --draft MODEL.")
    return Finding(
        WARNING if advice else OK, "link", ". ".join([text, " ".join(advice)]).strip(". ")
    )
