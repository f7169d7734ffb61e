"""Files of multiple-choice questions, as data sets and spreadsheets save them."""

import json

import pytest

from cli.text_files import read_text
from pipeline import InputError
from pipeline.bench.codecs.choices import read_questions

ASKED = [('Say "é", then;\nwhat?', ["no", "1,5", "yes"], 2), ("Two and two is", ["5", "4"], 1)]
PLAIN = [{"question": q, "choices": c, "answer": a} for q, c, a in ASKED]
QUOTED = '"Say ""é"", then;\nwhat?"'


def lines(records, **how):
    return "\n\n".join(json.dumps(record, **how) for record in records)


FILES = {
    "lines": lines(PLAIN),
    "indented": lines(PLAIN, indent=2, ensure_ascii=False),
    "list": json.dumps(PLAIN, indent=1),
    "hellaswag": lines({"ctx": q, "endings": c, "label": str(a)} for q, c, a in ASKED),
    "arc": lines(
        {
            "question": q,
            "choices": {"text": c, "label": [*"123"][: len(c)]},
            "answerKey": str(a + 1),
        }
        for q, c, a in ASKED
    ),
    "letters": lines({"Question": q, "options": c, "answer": "abc"[a]} for q, c, a in ASKED),
    "texts": lines({"query": q, "choices": c, "gold": c[a]} for q, c, a in ASKED),
    "csv": f'question,A,B,C,answer\n{QUOTED},no,"1,5",yes,C\nTwo and two is, 5, 4,, B \n,,,,\n',
    "pandas": f',question,A,B,C,answer\n0,{QUOTED},no,"1,5",yes,2.0\n1,Two and two is,5,4,,1.0',
    "excel": f"sep=;\nQuestion;A;B;C;Answer\n{QUOTED};no;1,5;yes;c\nTwo and two is;5;4;;b",
    "tsv": f"answer\tquestion\tA\tB\tC\nC\t{QUOTED}\tno\t1,5\tyes\nB\tTwo and two is\t5\t4",
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_gives_the_same_questions(tmp_path, name):
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"):
        (path := tmp_path / "file").write_text(FILES[name], encoding, newline=newline)
        assert [one[:3] for one in read_questions(read_text(str(path)), "file")] == ASKED


def one(**changes):
    return lines([PLAIN[0], PLAIN[1] | changes])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "has no question"),
        (one(answer=2), "line 3: its answer 2 is not .* from 0 to 1"),
        (one(answer=-1), "its answer -1"),
        (one(answer=True), "its answer True"),
        (one(answer=""), "its answer ''"),
        (one(choices=["1", "0"], answer="1"), "one choice's text, and another's place"),
        (one(choices=["a"]), "2 to 26 choices"),
        (one(choices=["a", None]), "must be text"),
        (one()[:-1], "is not JSON: .*line 3"),
        ("[1]", "question 1: it is not an object"),
        ('{"text": "a"}', "none of question"),
        ("What is it?,a,b,A", "first row must name columns"),
        ("question,A,B,answer\nOne, two?,a,b,A", "line 2 has more cells"),
        ('question,A,B,answer\n"Open,a,b,A', "unexpected end"),
        ("question,A,B,C,answer\nq,a,,c,A", "not empty"),
        ("question,A,B,C,answer\nq,a,b,c,C\nq,a,b,,C", "line 3: its answer 'C'"),
        ("n,question,A,B,answer\n1,q,a,b,A", "A, B, N have a gap"),
        ("question,choices,answer\nq,['a' 'b'],0", "must be a JSON list"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_place(text, cause):
    with pytest.raises(InputError, match=cause):
        read_questions(text, "file")
