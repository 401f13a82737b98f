"""What the probes see of video and sound, with the real decoders."""

import av
import cv2
import numpy as np
import pytest
import soundfile
from torch.utils.data import DataLoader

import dlprof
from dlprof.records import schema
from dlprof.records.run import read_run

from videos import write_numbered

decord = pytest.importorskip("decord")
codecs = pytest.importorskip("torchcodec.decoders")


class Reading:
    def __init__(self, read, path):
        self.read, self.path = read, path

    def __len__(self):
        return 6

    def __getitem__(self, _):
        return self.read(self.path)


def with_av(path, seeks=True):
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        first = int(50 / stream.average_rate / stream.time_base)
        if seeks:
            container.seek(first, stream=stream)
        return next(each for each in container.decode(stream) if each.pts >= first).to_ndarray()


def with_decord(path, numbers=(50,)):
    return decord.VideoReader(path, num_threads=1).get_batch(numbers).asnumpy()


def with_opencv(path):
    capture = cv2.VideoCapture(path)
    capture.set(cv2.CAP_PROP_POS_FRAMES, 50)
    return capture.grab(), capture.read()[1]


def profiled(read, path, out):
    result = dlprof.profile(DataLoader(Reading(read, path), 2, num_workers=1), epochs=1, out=out)
    return {stage.name for stage in result.stages}, read_run(out).select(schema.Effort)[0]


@pytest.mark.parametrize(
    ("read", "stages", "counts"),
    [
        (with_decord, {"open", "seek and decode", "convert"}, [21, 1, 14, 0]),
        (lambda path: with_decord(path, range(60))[::8].copy(), {"convert"}, [60, 60, 0, 0]),
        (lambda path: codecs.VideoDecoder(path)[50], {"open", "seek and decode"}, [21, 1, 14, 0]),
        (
            lambda path: codecs.VideoDecoder(path, seek_mode="approximate").get_frame_at(50).data,
            {"seek and decode"},
            [1, 1, 0, 1],
        ),
        (with_opencv, {"seek", "decode"}, [2, 1, 0, 1]),
        (with_av, {"open", "seek", "decode", "convert"}, [21, 1, 14, 0]),
        (lambda path: with_av(path, seeks=False), {"decode"}, [51, 1, 0, 0]),
    ],
)
def test_video_has_its_stages_and_its_frames_are_counted(read, stages, counts, tmp_path):
    path = write_numbered(tmp_path / "a.mp4", 60, 30)
    seen, effort = profiled(read, path, tmp_path / "out")
    assert stages <= seen
    assert list(effort["video"].values()) == pytest.approx(counts)


def test_sound_has_its_stages(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", np.zeros(8000), 8000)
    seen, effort = profiled(lambda each: soundfile.read(each, start=10)[0], path, tmp_path / "out")
    assert {"open", "seek", "read and decode"} <= seen and "video" not in effort
