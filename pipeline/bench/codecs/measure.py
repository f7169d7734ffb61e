"""Runs the sweep of codecs: each window goes round each ring once for each codec, f32 first."""

import contextlib
import hashlib
import json
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from pipeline.bench.journal import Journal
from pipeline.bench.output import Progress, csv_lines, write_file
from pipeline.bench.params import CodecsParams
from pipeline.bench.ring_runs import open_ring
from pipeline.engine.api.perplexity import as_scored, window_size
from pipeline.engine.api.provenance import Provenance, provenance, release
from pipeline.engine.core import EngineCore
from pipeline.errors import InputError, PipelineError
from pipeline.model.lora.fit import open_model
from pipeline.model.manifest import model_hash
from pipeline.model.tokenizer import load_tokenizer
from pipeline.options import flag, pick
from pipeline.params import ContextParams
from pipeline.params.study import LinkShape, StudyOptions

from . import figures, passes
from .candidates import Candidate, candidates, placements
from .choices import Question
from .figures import Records
from .passes import Answers, Reference, Reply, Scores
from .report import KEY_COLUMNS, PROVENANCE_COLUMNS, CodecsReport, Row, cuts_text, with_fronts
from .windows import Text, Windows

log = logging.getLogger(__name__)

_QUESTIONS_AT_ONCE = 16
# Options that change no result, or that a result's key or a digest covers.
_NOT_FACTS = {
    *("model", "lora", "comm_datatype", "comm_sparse_percentage", "comm_plugin"),
    *("comm_calibration", "cache_dir", "cluster_key", "name", "connect_timeout", "peer_timeout"),
    *StudyOptions.options(),
}


class _Machines(Struct, tag="provenance"):
    provenance: Provenance


Record = Scores | Reply | Answers | _Machines
Kind = TypeVar("Kind", Scores, Reply, Answers, _Machines)


class _Place(NamedTuple):
    """One ring of the sweep."""

    cuts: tuple[int, ...]  # empty without --cuts
    link: str | None


def measure_codecs(
    params: ContextParams,
    options: CodecsParams,
    text: Text,
    questions: Sequence[Question],
    progress: Progress,
) -> Iterator[CodecsReport]:
    """Yields one report, even if it is interrupted after its first pass."""
    sweep = _CodecSweep(params, options, text, questions, progress)
    try:
        sweep.run()
    except BaseException:
        # A resumed sweep that got nowhere must not replace the files of the one that finished.
        if sweep.has_measured and (rows := sweep.rows()):
            log.warning("the sweep did not finish; these rows cover the windows that it did")
            yield from sweep.reports(rows)
        raise
    yield from sweep.reports(sweep.rows())


class _CodecSweep:
    """Every codec on every ring. Making it checks all that can be before a rank starts.

    Each result goes in the journal, and only what is missing there is measured.
    """

    def __init__(
        self,
        params: ContextParams,
        options: CodecsParams,
        text: Text,
        questions: Sequence[Question],
        progress: Progress,
    ) -> None:
        self._params, self._options, self._progress = params, options, progress
        self._candidates, self._baseline = candidates(params, options)
        self._by_cut = {one: one.by_cut(params) * options.by_cut for one in self._candidates}
        self._checkpoint = checkpoint = open_model(params)
        self._config = config = checkpoint.config
        cuts = placements(options.cuts or (), config.layers, params.ranks, config.illegal_cuts)
        self._places = [_Place(*one) for one in product(cuts or [()], options.links)]
        size = window_size(params.context, config.context)
        self._tokenizer = tokenizer = load_tokenizer(checkpoint)
        self._windows = Windows(text, tokenizer, size, options.windows)
        self._first = first = options.score_from or as_scored([0] * size, None)[1]
        if first > size - 2:
            raise InputError(f"--score-from {first} leaves nothing of a window of {size} tokens")
        self._decode_tokens = min(options.decode_tokens, size - first - 1)
        self._questions, context = questions, params.context or config.context
        asked = [question.tokens(tokenizer, context) for question in questions]
        starts = range(0, len(asked), _QUESTIONS_AT_ONCE)
        self._blocks = [asked[start : start + _QUESTIONS_AT_ONCE] for start in starts]
        self._text_hash = _digest(text)
        self._choices_hash = _digest(json.dumps(one[:3]) for one in questions) if asked else None
        self._tokens: list[Sequence[int]] = []  # of each window so far
        self._journal = Journal[Record](None, "codecs", Record)
        self._errors: dict[tuple[_Place, str], str] = {}  # by a candidate's key
        self._ring = contextlib.ExitStack()
        self._core: EngineCore | None = None
        self._warm: set[Candidate] = set()
        self._rings = self._finished_places = 0
        self.has_measured = False

    def run(self) -> None:
        rows = self._windows.size - self._first - 1
        self._journal = Journal(self._options.resume, "codecs", Record)
        with self._journal, Reference(rows, self._config.vocabulary) as reference:
            if self._options.resume:
                self._journal.agree(self._facts())
            # The fastest link goes first, since the first does the scoring for all.
            for place in sorted(self._places, key=lambda place: -_rate(place.link)):
                try:
                    for index, window in enumerate(self._windows):
                        self._window(
                            place, index, as_scored(window, self._windows.bos)[0], reference
                        )
                    for index in range(len(self._blocks)):
                        self._ask(place, index)
                finally:
                    self._close_ring()
                self._finished_places += 1

    def _facts(self) -> dict[str, Any]:
        options = self._params.as_options()
        facts = {flag(name): value for name, value in options.items() if name not in _NOT_FACTS}
        facts |= {"release": release(), "model_hash": model_hash(self._checkpoint)}
        facts |= {"text": self._text_hash, "--score-from": self._first}
        facts |= {"--decode-tokens": self._decode_tokens}
        return facts | ({"--choices": _digest(map(str, self._blocks))} if self._blocks else {})

    def _window(self, place: _Place, index: int, tokens: list[int], reference: Reference) -> None:
        if index == len(self._tokens):
            self._journal.agree({f"window {index + 1}": _digest([str(tokens)])})
            self._tokens.append(array("I", tokens))
        exact, listed = self._candidates[0], self._candidates
        unlisted = [one for parts in self._by_cut.values() for one in parts]
        unscored = {
            one.key
            for one in (*listed, *unlisted)
            if not (self._get(Scores, place, one, index) or (place, one.key) in self._errors)
        }

        def one_pass(one: Candidate, scores: bool, replies: bool, core: EngineCore) -> list[Record]:
            if one not in self._warm:
                passes.warm_up(core, tokens[: self._first])
                self._warm.add(one)
            records: list[Record] = []
            if scores:
                records.append(passes.score(core, tokens, self._first, reference, one is exact))
            if replies:
                records.append(passes.reply(core, tokens[: self._first + 1], self._decode_tokens))
            return records

        for position, one in enumerate((*listed, *unlisted)):
            scores = one.key in unscored or (one is exact and bool(unscored))
            replies = position < len(listed) and not self._get(Reply, place, one, index)
            if scores or replies:
                unscored.discard(one.key)
                self._step(place, index, position / (len(listed) + len(unlisted)), one)
                for record in self._under(place, one, partial(one_pass, one, scores, replies)):
                    self._keep(place, one, index, record)

    def _ask(self, place: _Place, index: int) -> None:
        block = self._blocks[index]
        for position, one in enumerate(self._candidates):
            if not self._get(Answers, place, one, index):
                self._step(place, len(self._tokens) + index, position / len(self._candidates), one)
                for record in self._under(place, one, lambda core: [passes.answer(core, block)]):
                    self._keep(place, one, index, record)

    def _under(
        self, place: _Place, one: Candidate, work: Callable[[EngineCore], list[Record]]
    ) -> list[Record]:
        """A codec that fails is left out, and if it ended the ring, the next gets a new one."""
        if (place, one.key) in self._errors:
            return []
        core = self._core or self._open_ring(place)
        try:
            core.set_comm(one.comm)
            return work(core)
        except PipelineError as error:
            if one is self._candidates[0]:
                raise
            self._errors[place, one.key] = str(error)
            log.warning("%s failed, and the sweep goes on without it: %s", one, error)
            if core.ended.done():
                self._close_ring()
            return []

    def _key(self, kind: type[Record], place: _Place, one: Candidate | None, index: int) -> str:
        """Only timings depend on the link, unless the codec is chosen by it."""
        link = place.link if kind is Reply or (one and one.depends_on_the_link) else None
        tag = kind.__struct_config__.tag
        return f"{tag} {cuts_text(place.cuts)} {link} {one and one.key} {index}"

    def _get(
        self, kind: type[Kind], place: _Place, one: Candidate | None, index: int
    ) -> Kind | None:
        found = self._journal.results.get(self._key(kind, place, one, index))
        return found if isinstance(found, kind) else None

    def _keep(self, place: _Place, one: Candidate | None, index: int, record: Record) -> None:
        """f32 is scored again whenever it is needed as the reference, and must not have changed."""
        if isinstance(record, Scores) and one is self._candidates[0]:
            where = f"window {index + 1}" + f" at {cuts_text(place.cuts)}" * bool(place.cuts)
            self._journal.agree({f"result of f32 on {where}": _digest([record.packed.hex()])})
        if (key := self._key(type(record), place, one, index)) not in self._journal.results:
            self._journal.add(key, record)
            self.has_measured |= one is not None

    def _open_ring(self, place: _Place) -> EngineCore:
        self._rings += 1
        params, ring = replace(self._params, draft="none", link=place.link), self._rings
        # A later ring must not replace the first one's trace, or meet its dump.
        if params.trace and ring > 1:
            path = Path(params.trace)
            params = replace(params, trace=str(path.with_stem(f"{path.stem}-{ring}")))
        if params.dump_folder and ring > 1:
            params = replace(params, dump_folder=str(Path(params.dump_folder, f"ring_{ring}")))
        if params.tensor_parallel == "auto":  # a group would take away the links to be measured
            params = replace(params, tensor_parallel=1)
        earlier, cuts = self._get(_Machines, place, None, 0), place.cuts
        if earlier and params.peers:  # whose split goes by timings, which differ from run to run
            cuts = cuts or tuple(earlier.provenance.cuts)
        if len(cuts) == params.ranks - 1:
            edges = 0, *cuts, self._config.layers
            params = replace(params, layer_split=tuple(b - a for a, b in pairwise(edges)))
        engine = self._ring.enter_context(open_ring(params))
        made = provenance(engine, None)
        if len(made.processors) < 2:
            raise InputError("the plan has one rank, and so no link for a codec. Add --use-all.")
        if place.cuts and tuple(made.cuts) != place.cuts:
            raise InputError(
                f"--cuts {cuts_text(place.cuts)} cannot be kept: with its laps or groups, this "
                f"ring is cut at {cuts_text(made.cuts) or 'no layer'}"
            )
        for name, then in asdict(earlier.provenance).items() if earlier else ():
            if (now := getattr(made, name)) != then:
                raise InputError(
                    f"this ring's results would not compare with the earlier ones: it has {name} "
                    f"{now}, and those had {then}"
                )
        self._journal.agree(pick(vars(made), ["processors", "devices", "threads"]))
        self._keep(place, None, 0, _Machines(made))
        self._core = engine.start()
        return self._core

    def _close_ring(self) -> None:
        self._core = None
        self._warm.clear()
        self._ring.close()

    def _step(self, place: _Place, index: int, part: float, one: Candidate) -> None:
        """`index` counts the windows and then the blocks of questions; `part` of it is done."""
        windows, certain = self._windows.expected()
        windows = max(windows, len(self._tokens))
        where = f"window {index + 1} of {'' if certain else 'about '}{windows}"
        if index >= windows:
            where = (
                f"question {(index - windows) * _QUESTIONS_AT_ONCE + 1} of {len(self._questions)}"
            )
        if len(self._options.links) > 1:
            where = f"link {place.link or 'none'}, {where}"
        if len(self._places) > len(self._options.links):
            where = f"cuts {cuts_text(place.cuts)}, {where}"
        steps = windows + len(self._blocks)
        done = self._finished_places * steps + index + part
        self._progress(f"{where}: {one}", round(1000 * done), 1000 * steps * len(self._places))

    # What has been measured, even if `run` did not finish.

    def rows(self) -> list[Row]:
        return with_fronts([row for row, _, _ in self._measured()])

    def reports(self, rows: list[Row]) -> Iterator[CodecsReport]:
        """The files of finer rows are written after it, so that their failure loses no report."""
        is_timed = any(self._options.links) or bool(self._params.peers)
        yield CodecsReport(rows, self._options.plot_by or ("speed" if is_timed else "bits"))
        by_window = partial(figures.window_rows, spell=self._spell)
        by_token = partial(
            figures.token_rows, windows=self._tokens, first=self._first, spell=self._spell
        )
        for path, columns, finer in (
            (self._options.window_rows, figures.WINDOW_COLUMNS, by_window),
            (self._options.token_rows, figures.TOKEN_COLUMNS, by_token),
        ):
            if path:
                lines = csv_lines([*KEY_COLUMNS, *columns, *PROVENANCE_COLUMNS], self._finer(finer))
                write_file(path, (line.encode(errors="replace") for line in lines))

    def _finer(self, rows: Callable[..., Iterator[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
        for row, own, exact in self._measured():
            shared = {name: getattr(row, name) for name in (*KEY_COLUMNS, *PROVENANCE_COLUMNS)}
            yield from (shared | one for one in rows(own, exact)) if own else ()

    def _spell(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._tokenizer.spelling, tokens)).decode(errors="replace")

    def _measured(self) -> Iterator[tuple[Row, Records | None, Records]]:
        """Each row with its records, unless it failed, and f32's."""
        for place in self._places:
            records = self._records(place)
            machines, exact = self._get(_Machines, place, None, 0), records.get(self._candidates[0])
            if not (machines and exact):
                continue
            shared: dict[str, Any] = asdict(machines.provenance) | {"seed": self._options.seed}
            for one in self._candidates:
                own, error = records.get(one), self._errors.get((place, one.key))
                measured = {}
                if own:
                    baseline = records.get(self._baseline)
                    measured = figures.figures(own, exact, self._first, self._config.width)
                    measured |= figures.comparison(own, baseline, self._questions, shared["seed"])
                row = Row(
                    datatype=one.comm.datatype,
                    sparse_percentage=one.sparse_percentage,
                    window=self._windows.size,
                    compress=one.comm.compress,
                    link=place.link,
                    model=self._params.model,
                    text=self._options.file,
                    text_hash=self._text_hash,
                    choices=self._options.choices,
                    choices_hash=self._choices_hash,
                    plugin_hashes=list(one.plugin_hashes),
                    baseline=str(self._baseline),
                    error=error,
                    **shared,
                    **measured,
                )
                if own or error:
                    yield row, own, exact

    def _records(self, place: _Place) -> dict[Candidate, Records]:
        """A later window counts once all codecs have had it, so that the rows always compare."""

        def series(kind: type[Kind], one: Candidate, most: int) -> list[Kind]:
            found: list[Kind] = []
            while len(found) < most and (record := self._get(kind, place, one, len(found))):
                found.append(record)
            return found

        sound = [one for one in self._candidates if (place, one.key) not in self._errors]
        done = {one: len(series(Reply, one, len(self._tokens))) for one in sound}
        count, records = max(min(done.values()), 1), {}
        for one in filter(done.get, sound):
            parts = [series(Scores, part, count) for part in self._by_cut[one]]
            blocks = series(Answers, one, len(self._blocks))
            logprobs = [question for block in blocks for question in block.logprobs]
            records[one] = Records(
                one,
                series(Scores, one, count),
                series(Reply, one, count),
                [part if len(part) == count else None for part in parts],
                logprobs if len(logprobs) == len(self._questions) else [],
            )
        return records


def _rate(link: str | None) -> float:
    return LinkShape.parse(link).bits_per_s if link else float("inf")


def _digest(pieces: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]
