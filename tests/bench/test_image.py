import pytest

from pipeline import ContextParams, InputError
from pipeline.bench import image, transformers_peer
from pipeline.bench.params import ImageParams
from tests import vision_models


class InThisProcess(image.Subprocess):
    def call(self, function, *arguments):
        return function(*arguments)


@pytest.mark.slow
def test_all_sides_answer_the_same_prompt(tmp_path, monkeypatch):
    folder = vision_models.save("idefics3", vision_models.build("idefics3"), tmp_path)
    vision_models.processor("idefics3").save_pretrained(folder)
    rings = []
    monkeypatch.setattr(image, "Subprocess", InThisProcess)
    monkeypatch.setattr(transformers_peer.torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(
        image, "Ring", lambda *a, ring=image.Ring, **k: rings.append(ring(*a, **k)) or rings[-1]
    )
    ring, params = ContextParams.of(model=str(folder), threads=1), ImageParams.of(runs=2)
    try:
        report = image.measure_image(ring, params, lambda *_: None)
    finally:
        for one in rings:
            one.close()
    peer, plain, quantised = report.sides
    assert [one.params.quant for one in rings] == [None, "q8_0"]
    assert not report.failure()
    assert (peer.speed, plain.same_token, len(quantised.seconds)) == (None, 2, 2)
    assert "2 of 2" in str(list(list(report.parts())[1].columns[-1].cells))


def test_a_text_model_is_refused(tiny):
    with pytest.raises(InputError, match=r"is a text model|takes safetensors"):
        image.measure_image(ContextParams.of(model=str(tiny)), ImageParams.of(), lambda *_: None)
