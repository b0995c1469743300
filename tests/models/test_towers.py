"""Each family with a tower gives transformers' answers about images and videos."""

import pytest

from tests.support.engine import DEVICES, Engine
from tests.support.multimodal import noise
from tests.support.streams import Frontend
from tests.support.towers import TOWERS, Asker, Clip, TowerReference, needs_torchvision, write_tower

pytestmark = pytest.mark.model


# A family with experts has the tower of its dense one.
ROWS = [pytest.param(name, marks=pytest.mark.hybrids if "moe" in name else ()) for name in TOWERS]


@pytest.fixture(scope="module", params=ROWS)
def folder(request, tmp_path_factory):
    return write_tower(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def ask(folder):
    return Asker(Frontend(folder), TowerReference(folder))


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, folder):
    return Engine(folder, device=request.param)


def test_images_of_several_shapes_in_chunks_beside_text(engine, ask):
    tiny, thin, large, same = noise(1, 3, 2), noise(2, 9, 130), noise(3, 420, 300), noise(4, 3, 2)
    ask(engine, ["Look: ", large, " and ", thin, "?"], ["no picture"], [tiny, same, noise(5)])


@needs_torchvision
def test_videos_beside_an_image(engine, ask):
    """The frames keep their size, since torchvision's scaling rounds unlike Pillow's."""
    if not engine.model.processor.video_token:
        pytest.skip("it takes no video")
    ask(engine, ["See ", Clip(), " and ", noise(1), "?"], [Clip(5, 1, 16, 24), Clip(4, 30)])
