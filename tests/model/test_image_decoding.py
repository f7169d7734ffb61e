import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from pipeline.engine.image_sources import image_bytes
from pipeline.errors import InputError
from pipeline.model.vision.decode import MAX_IMAGE_BYTES, decode, measure

FORMATS = "JPEG", "PNG", "WEBP", "GIF"
RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def quarters(colours=(RED, GREEN, BLUE, (40, 40, 40)), mode="RGB"):
    image = Image.new(mode, (64, 32))
    for at, colour in enumerate(colours):
        x, y = 32 * (at % 2), 16 * (at // 2)
        image.paste(colour, (x, y, x + 32, y + 16))
    return image


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def shows(data, colours, size=(64, 32), within=0):
    picture = decode(data)
    assert picture.mode == "RGB"
    assert picture.size == measure(data) == size
    middles = [(size[0] * x // 4, size[1] * y // 4) for y in (1, 3) for x in (1, 3)]
    np.testing.assert_allclose([picture.getpixel(at) for at in middles], colours, atol=within)


@pytest.fixture
def no_decoding(monkeypatch):
    def load(image):
        pytest.fail("the picture was decoded")

    for kind in (ImageFile.ImageFile, *ImageFile.ImageFile.__subclasses__()):
        monkeypatch.setattr(kind, "load", load)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_its_picture(format):
    shows(saved(quarters(), format), [RED, GREEN, BLUE, (40, 40, 40)], within=8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert measure(data) == upright.size == ((48, 64) if orientation > 4 else (64, 48))
    assert decode(data).tobytes() == upright.tobytes()


def test_a_png_may_give_its_rotation_after_its_pixels():
    exif = Image.Exif()
    exif[0x0112] = 6
    early, plain = saved(noise(), "PNG", exif=exif), saved(noise(), "PNG")
    start = early.index(b"eXIf") - 4
    late = plain[:-12] + early[start : early.index(b"IDAT") - 4] + plain[-12:]
    assert measure(late) == (48, 64)
    assert decode(late).tobytes() == decode(early).tobytes()


def test_a_pil_image_keeps_its_rotation_beside_an_odd_tag_and_a_closed_one_is_named(tmp_path):
    tags = (0x0112, 3, 1, b"\6\0\0\0"), (0x011A, 2, 3, b"72\0\0")  # a resolution, as text
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(struct.pack("<HHI4s", *one) for one in tags)
    (path := tmp_path / "odd.jpg").write_bytes(saved(noise(), "JPEG", exif=exif + bytes(4)))
    with Image.open(path) as opened, Image.open(path) as unread:
        assert measure(image_bytes(opened)) == (48, 64)
    with pytest.raises(InputError, match="closed"):
        image_bytes(unread)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_unreadable_exif_turns_nothing(exif):
    shows(
        saved(quarters([RED, RED, BLUE, BLUE]), "JPEG", exif=exif), [RED, RED, BLUE, BLUE], within=8
    )


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_transparency_is_on_white(format):
    image = quarters([(0, 0, 0, 0), (*RED, 255), (*BLUE, 128), (*GREEN, 0)], "RGBA")
    shows(saved(image, format, lossless=True), [WHITE, RED, (127, 127, 255), WHITE])


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_may_have_a_transparent_colour(format):
    image = quarters([0, 1, 2, 1], "P")
    image.putpalette([*RED, *GREEN, *BLUE])
    shows(saved(image, format, transparency=2), [RED, GREEN, WHITE, GREEN])


def test_greys_of_every_depth():
    def greys(*values):
        return [(value,) * 3 for value in values]

    shows(saved(quarters([0, 80, 160, 255], "L"), "JPEG"), greys(0, 80, 160, 255), within=2)
    shows(saved(quarters([0, 255, 255, 0], "1"), "PNG"), greys(0, 255, 255, 0))
    shows(saved(quarters([(9, 0), (9, 255)] * 2, "LA"), "PNG"), greys(255, 9, 255, 9))
    deep = Image.fromarray(np.asarray(quarters([0, 80, 160, 255], "L"), np.uint16) * 257)
    shows(saved(deep, "PNG"), greys(0, 80, 160, 255))
    shows(saved(deep, "PNG", transparency=80 * 257), greys(0, 255, 160, 255))


def png(width, height, depth=8, rows=b""):
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_sixteen_bits_of_colour():
    values = (np.asarray(quarters([RED, GREEN, BLUE, (1, 2, 3)]), np.uint16) * 257).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in values)
    shows(png(64, 32, 16, rows), [RED, GREEN, BLUE, (1, 2, 3)])


def test_cmyk():
    inks = [(0, 255, 255, 0), (255, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 0)]
    shows(saved(quarters(inks, "CMYK"), "JPEG"), [RED, (0, 255, 255), (0, 0, 0), WHITE], within=4)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "MPO"])
def test_several_frames_give_the_first(format):
    data = saved(quarters([RED] * 4), format, save_all=True, append_images=[quarters([BLUE] * 4)])
    shows(data, [RED] * 4, within=8)


def test_a_jpeg_may_be_progressive_and_have_a_video_after_it():
    data = saved(quarters([RED] * 4), "JPEG", progressive=True) + b"\xff\xda" * 500
    shows(data, [RED] * 4, within=4)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_off_is_refused_undecoded(format, request):
    data = saved(noise(), format)
    request.getfixturevalue("no_decoding")
    assert measure(data) == (64, 48)
    for size in len(data) // 2, len(data) - 20:
        with pytest.raises(InputError, match="is cut off"):
            measure(data[:size])
    for size in range(200):
        with pytest.raises(InputError):
            measure(data[:size])


def test_a_wrong_checksum_is_refused_undecoded(request):
    data = bytearray(saved(noise(), "PNG"))
    data[len(data) // 2] ^= 1
    request.getfixturevalue("no_decoding")
    with pytest.raises(InputError, match="PNG image is damaged"):
        measure(bytes(data))


def test_a_header_that_claims_too_much_is_refused_undecoded(request):
    jpeg, gif = bytearray(saved(noise(), "JPEG")), bytearray(saved(noise(), "GIF"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 9000, 9000)
    struct.pack_into("<HH", gif, 6, 9000, 9000)
    lossy, lossless = (bytearray(saved(noise(), "WEBP", lossless=flag)) for flag in (False, True))
    struct.pack_into("<HH", lossy, 26, 9000, 9000)
    struct.pack_into("<I", lossless, 21, 8999 << 14 | 8999)
    extended = bytearray(saved(quarters([(*RED, 9)], "RGBA"), "WEBP"))
    extended[24:30] = (8999).to_bytes(3, "little") * 2
    scans = saved(noise(), "JPEG")[:-2] + b"\xff\xda" * 100 + b"\xff\xd9"
    request.getfixturevalue("no_decoding")
    for data in png(9000, 9000), jpeg, gif, lossy, lossless, extended:
        with pytest.raises(InputError, match="9000 x 9000 pixels, and the limit"):
            measure(bytes(data))
    with pytest.raises(InputError, match="200 times the other"):
        measure(png(402, 2))
    with pytest.raises(InputError, match="100 scans"):
        measure(scans)
    with pytest.raises(InputError, match="bytes, and the limit"):
        measure(png(1, 1) + bytes(MAX_IMAGE_BYTES))


def test_opening_a_file_takes_little_memory(monkeypatch):
    frames = {"save_all": True, "append_images": [quarters([BLUE] * 4)]}
    gif = bytearray(saved(quarters(), "GIF", disposal=2, **frames))
    struct.pack_into("<HH", gif, gif.index(b",\0\0\0\0") + 5, 9000, 9000)
    apng = png(9000, 9000)[:33] + saved(quarters(), "PNG", disposal=1, **frames)[33:]
    jpeg = saved(quarters(), "JPEG")
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("a canvas was filled"))
    for data in bytes(gif), apng:
        with pytest.raises(InputError, match="9000 x 9000 pixels"):
            measure(data)
    with pytest.raises(InputError, match="too many parts"):
        measure(jpeg[:2] + b"\xff\xe5\0\2" * 50_000 + jpeg[2:])


@pytest.mark.parametrize(
    ("format", "said"), [("TIFF", "TIFF"), ("BMP", "BMP"), ("EPS", "in no known format")]
)
def test_other_formats_are_refused_by_name(format, said):
    for step in measure, decode:
        with pytest.raises(InputError, match=f"is {said}. Give a JPEG"):
            step(saved(noise(), format))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_gives_the_measured_size_or_a_refusal(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    sound, random, refused = saved(quarters(), format, exif=exif), np.random.default_rng(0), 0
    for _ in range(150):
        data = bytearray(sound)
        data[random.integers(len(data))] ^= 1 << random.integers(8)
        try:
            assert measure(bytes(data)) == decode(bytes(data)).size
        except InputError:
            refused += 1
    assert refused
