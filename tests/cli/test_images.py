"""--image, and images in the terminal's chat."""

import subprocess

import pytest

from pipeline import Ring
from pipeline.engine.sessions import read_header
from tests.image_chats import OTHER, WIDE, said, seeing

pytestmark = pytest.mark.slow

GREEDY = "--temp", 0, "-n", 6, "--ignore-eos", "-t", 1


@pytest.fixture
def model(tmp_path_factory, tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "other one.png").write_bytes(OTHER)
    return seeing("gemma3", tmp_path_factory)[0]


def answer(model, chat):
    with Ring(model, threads=1) as ring:
        return ring.generate(chat, temp=0, max_tokens=6, ignore_eos=True)


def test_a_prompt_with_an_image_and_a_session(launch, model, tiny, tmp_path):
    flags = *GREEDY, "-p", "What?", "--image", tmp_path / "wide.png", "--json"
    expected = answer(model, [said(WIDE, "What?")])
    for cached in 0, len(expected.prompt_tokens) - 1:
        done = launch("-m", model, *flags, "--session", tmp_path / "saved").json()
        assert (done["logprobs"], done["cached_tokens"]) == (expected.logprobs, cached)
    launch("-m", tiny, *flags).ends(2, "takes no images")
    launch("-m", model, *flags, "--raw").ends(2, "--raw conflicts with --image")


def test_a_saved_chat_keeps_its_images(launch, model, tmp_path):
    def chat(lines, *flags):
        process = launch(model, *GREEDY, "--session", path, *flags, stdin=subprocess.PIPE)
        process.stdin.write(lines.encode())
        process.stdin.close()
        return process.ends(0).out

    path = tmp_path / "saved"
    chat("What?\n", "--image", tmp_path / "wide.png")
    last = chat(f"/image '{tmp_path}/other one.png'\nAnd this?\n")
    *messages, _ = read_header(path).messages
    assert [one.get("images") for one in messages] == [[WIDE], None, [OTHER]]
    assert last == answer(model, messages).text + "\n"
