"""Annotations turn with a photograph that EXIF rotates, where their frame is known."""

import pytest
from PIL import ExifTags, Image

from framework.data.processors.image_io import read_image
from framework.data.processors.orientation import frame_of


def photograph(path, orientation):
    picture, exif = Image.new("L", (64, 48)), Image.Exif()
    picture.paste(255, (8, 16, 24, 40))
    exif[ExifTags.Base.Orientation] = orientation
    picture.convert("RGB").save(path, exif=exif)
    return picture


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
def test_boxes_and_masks_land_on_the_upright_object(tmp_path, suffix):
    for orientation in range(1, 9):
        mask = photograph(path := tmp_path / f"{orientation}{suffix}", orientation)
        upright = read_image(path).convert("L").point(lambda value: 255 * (value > 127))
        frame = frame_of(path, (64, 48), "stored")
        assert frame.upright_size == upright.size
        assert tuple(frame.turn_box([8, 16, 24, 40])) == frame.turn_mask(mask).getbbox() == upright.getbbox()


def test_the_stated_size_tells_the_frame_or_it_is_refused(tmp_path):
    photograph(quarter := tmp_path / "quarter.jpg", 6)
    photograph(half := tmp_path / "half.jpg", 3)
    assert frame_of(quarter, (64, 48)).turn == Image.Transpose.ROTATE_270
    assert frame_of(quarter, (48, 64)) == frame_of(quarter, None, "upright") == ((48, 64), None)
    for path, stated in ((quarter, None), (half, (64, 48))):
        with pytest.raises(ValueError, match=r"dataset\.annotated_on=upright"):
            frame_of(path, stated)
    with pytest.raises(ValueError, match="annotated as 640 x 480 pixels, but its image has 48 x 64"):
        frame_of(quarter, (640, 480))
