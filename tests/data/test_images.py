import numpy as np
import pytest
from PIL import ExifTags, Image

from gatework.data.images import read_line

INK = np.zeros((32, 50), np.uint8)
INK[4:20, 10:14] = INK[16:20, 10:30] = 1


def on_nothing(shade):
    return Image.fromarray(np.dstack([np.full((32, 50, 3), shade, np.uint8), 255 * INK]))


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(255 - 255 * INK),
        Image.fromarray(255 * INK),
        Image.fromarray(180 - 40 * INK).convert("RGB"),
        Image.fromarray(INK == 0),
        Image.fromarray(60_000 - 30_000 * INK.astype(np.uint16)),
        on_nothing(0),
        on_nothing(255),
    ],
    ids=["on white", "on black", "faint", "one bit", "sixteen bits", "black on nothing", "white on nothing"],
)
def test_any_colours_give_the_same_ink(tmp_path, image):
    image.save(tmp_path / "a.png")
    np.testing.assert_allclose(read_line(tmp_path / "a.png"), INK.T, atol=1e-6)


def test_a_large_photograph_is_turned_upright_and_scaled(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large = np.kron(255 - 255 * INK, np.ones((4, 4), np.uint8))
    Image.fromarray(np.rot90(large)).save(tmp_path / "a.jpg", exif=exif, quality=95)
    np.testing.assert_array_equal(read_line(tmp_path / "a.jpg") > 0.5, INK.T)


def test_bad_images_are_refused_by_name(tmp_path):
    Image.new("L", (600, 2)).save(tmp_path / "wide.png")
    Image.new("1", (8000, 7000)).save(tmp_path / "huge.png")
    Image.fromarray(INK).save(tmp_path / "cut.bmp")
    (tmp_path / "cut.bmp").write_bytes((tmp_path / "cut.bmp").read_bytes()[:-500])
    (tmp_path / "text.png").write_text("not a picture")
    for name, cause in (("wide.png", "256 times"), ("huge.png", "pixels"), ("cut.bmp", ""), ("text.png", "an image")):
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            read_line(tmp_path / name)
