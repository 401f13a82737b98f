import os
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from dlprof.datasets.sample_videos import synthetic_frames, write_video
from dlprof.datasets.video_folder import VideoFolder
from dlprof.errors import ConfigError, DataError
from dlprof.video.facts import video_facts
from dlprof.video.source import VideoSource, installed_decoders

from videos import FRAMES, numbers_in, write_numbered


@pytest.fixture(scope="module", params=installed_decoders())
def decoder(request):
    try:
        VideoSource(request.param, 1, "after", None, 0)
    except ConfigError:
        if request.param != "torchcodec" or os.environ.get("CI"):
            raise
        pytest.skip("needs torchcodec 0.9 and FFmpeg's shared libraries")
    return request.param


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos") / "clips: (é)"
    return {kind: write_numbered(folder / f"numbered.{kind}") for kind in ("mp4", "mkv", "avi")}


def read(decoder, path, frames, resize="after", size=None, threads=1):
    return VideoSource(decoder, threads, resize, size, cache=0).read(str(path), lambda _: frames)


def test_a_torchcodec_that_does_not_load_is_explained(monkeypatch):
    monkeypatch.delitem(sys.modules, "dlprof.video.torchcodec_reader", raising=False)
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    with pytest.raises(ConfigError, match=r"a version from 0\.9"):
        VideoSource("torchcodec", 1, "after", None, 0)


def test_the_test_videos_have_b_frames(files):
    with av.open(files["mp4"]) as container:
        times = [packet.pts for packet in container.demux(video=0) if packet.size]
    assert times != sorted(times)
    assert video_facts(files["mp4"]).keyframe_spacing == 12


@given(
    frames=st.lists(st.integers(0, FRAMES - 1), min_size=1, max_size=6),
    container=st.sampled_from(["mp4", "mkv"]),
    resize=st.sampled_from(["decoder", "after", "after_float"]),
    threads=st.sampled_from([1, 2]),
)
def test_every_decoder_returns_the_frames_asked_for(
    decoder, files, frames, container, resize, threads
):
    clip = read(decoder, files[container], frames, resize, (48, 80), threads)
    assert (clip.shape, clip.dtype) == ((len(frames), 48, 80, 3), torch.uint8)
    assert numbers_in(clip) == frames


def test_pyav_counts_frames_in_a_container_without_presentation_times(files):
    for frame in range(FRAMES):
        assert numbers_in(read("pyav", files["avi"], [frame])) == [frame]


def test_cached_readers_are_bounded_seek_back_and_stay_out_of_forked_workers(decoder, tmp_path):
    for number in range(5):
        write_numbered(tmp_path / f"{number}.mp4")
    dataset = VideoFolder(
        str(tmp_path), "native", 3, "random", clips_per_video=3, decoder=decoder, reader_cache=2
    )
    here = [numbers_in(dataset[index][0]) for index in range(15)]
    assert here == [dataset._choose(index, FRAMES).tolist() for index in range(15)]
    assert len(dataset.dlprof_videos._readers) == 2
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert [numbers_in(clip) for clip, _ in loader] == here


@pytest.mark.parametrize(
    ("sampling", "gaps"),
    [("consecutive", [1, 1, 1]), ("strided", [5, 5, 5]), ("uniform", [13, 13, 13])],
)
def test_clips_are_sampled_as_asked(files, sampling, gaps):
    dataset = VideoFolder(str(Path(files["mp4"]).parent), 64, 4, sampling, stride=5, decoder="pyav")
    assert np.diff(numbers_in(dataset[2][0])).tolist() == gaps


def test_a_clip_that_is_too_short_is_named(tmp_path):
    write_numbered(tmp_path / "short.mp4", frames=5)
    with pytest.raises(DataError, match=r"short\.mp4 has 5 frames, and a clip spans 8"):
        VideoFolder(str(tmp_path), 64)[0]


@pytest.mark.parametrize("name", ["cut.mp4", "streamable.mp4", "cut.mkv", "cut.avi"])
def test_a_truncated_video_is_named_even_for_frames_that_are_there(decoder, tmp_path, name):
    path = Path(
        write_numbered(tmp_path / name, **({"movflags": "faststart"} if "stream" in name else {}))
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(DataError, match=f"{name} is truncated"):
        read(decoder, path, [0])


def test_a_file_that_is_no_video_is_named(decoder, tmp_path):
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    with pytest.raises(DataError, match=r"page\.mp4 is damaged, or is not a video"):
        read(decoder, tmp_path / "page.mp4", [0])


def test_damaged_frames_are_not_passed_off_as_good(decoder, tmp_path):
    path = tmp_path / "damaged.mp4"
    write_video(path, synthetic_frames(128, 96, FRAMES, 0), 12)
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) * 2 // 3] = bytes(len(data) * 2 // 3 - len(data) // 3)
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"damaged\.mp4"):
        read(decoder, path, list(range(FRAMES)))


def test_a_clip_cut_without_re_encoding_is_healthy(decoder, files, tmp_path):
    with av.open(files["mp4"]) as whole, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in (packet for packet in whole.demux(video=0) if packet.size):
            shift = 5 * packet.duration
            packet.stream, packet.pts, packet.dts = stream, packet.pts - shift, packet.dts - shift
            cut.mux(packet)
    source = VideoSource(decoder, 1, "after", None, 0)
    assert numbers_in(source.read(str(tmp_path / "cut.mp4"), range)) == list(range(5, FRAMES))
    for frame in range(FRAMES - 5):
        assert numbers_in(read(decoder, tmp_path / "cut.mp4", [frame])) == [frame + 5]


@pytest.mark.skipif("decord" not in installed_decoders(), reason="needs decord")
def test_an_unsupported_codec_is_named_with_a_decoder_that_has_it(tmp_path):
    path = write_numbered(tmp_path / "new.mp4", frames=10, codec="libsvtav1")
    with pytest.raises(DataError, match=r"new\.mp4 .*av1.*dataset\.decoder=pyav"):
        read("decord", path, [3])
    assert numbers_in(read("pyav", path, [3])) == [3]


def test_pyav_closes_a_threaded_decoder_that_logs_through_python(files):
    program = (
        "import sys, av; from dlprof.video.pyav_reader import PyAvReader\n"
        "av.logging.set_level(av.logging.ERROR)  # as older torchvisions do\n"
        "for frame in range(200):\n"
        "    reader = PyAvReader(sys.argv[1], None, 4); reader.read([frame % 20]); reader.close()"
    )
    subprocess.run([sys.executable, "-c", program, files["mp4"]], check=True, timeout=120)
