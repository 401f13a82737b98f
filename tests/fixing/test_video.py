"""The video fixes, on real workers, decoders and files, against the plain loader."""

import ctypes
import functools
import io
import os
import random
import shutil
import subprocess
import threading
from collections import deque
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Resize, v2

from dlprof.datasets.multicam import Multicam
from dlprof.datasets.sample_videos import synthetic_frames, write_video
from dlprof.datasets.video_folder import VideoFolder
from dlprof.fixes import notices, parse_fixes
from dlprof.fixes.base import SpoiledBatch
from dlprof.fixes.fixed_loader import make_fixed_loader
from dlprof.fixes.state import files, native_opens
from dlprof.fixes.video import frames, videos
from dlprof.instrument.objects.generators import reseed
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.storage import store
from dlprof.trial.switching.survey import survey

from support import Tally, profile
from videos import write_taco

decord = pytest.importorskip("decord")
codecs = pytest.importorskip("torchcodec.decoders")

LENGTH, SPACING, SIZE = 60, 30, (96, 128)
made = Tally()  # frames that dlprof has decoded


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DLPROF_SAMPLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    monkeypatch.setattr(notices, "_said", set())
    monkeypatch.setattr("dlprof.fixes.cache.checks.CHECKS_APART_S", 1e9)
    own = frames._made

    def counted(recipe, numbers):
        for each in own(recipe, numbers):
            made.add()
            yield each

    monkeypatch.setattr(frames, "_made", counted)
    cv2.setNumThreads(0)


def write(path, seed=0, spacing=SPACING, **options):
    write_video(path, synthetic_frames(*SIZE[::-1], LENGTH, seed), spacing, **options)
    return str(path)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write(tmp_path_factory.mktemp("video") / "a.mp4")


class Clips(Dataset):
    def __init__(self, read, path, count=6):
        self.read, self.path, self.count = read, path, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(self.path, random.randrange(LENGTH - 8))


def loader_of(read, path, count=6, **options):
    return DataLoader(
        Clips(read, path, count), 2, **{"num_workers": 1, "collate_fn": list} | options
    )


def contents(batches, seed=0):
    reseed(seed)
    return [[piece for piece, _ in pieces_of(batch, 2)] for batch in batches]


def decoded(loader, *fixes, seed=0):
    """The frames that dlprof decodes in an epoch, which has the plain loader's batches."""
    expected = contents(loader, seed)
    made.take()
    assert contents(make_fixed_loader(loader, parse_fixes(list(fixes))), seed) == expected
    return made.take()


def found(loader, name="frame_cache"):
    survey_ = survey(loader, profile())
    assert not survey_["failures"]
    return [each for each in survey_["candidates"] if name in each["fix"]]


def cached(*calls, **options):
    return {"frame_cache": {"calls": list(calls), **options}}


def reader(path, **options):
    return decord.VideoReader(path, num_threads=1, **options)


def decord_clip(path, start):
    return reader(path).get_batch([start + 5, start, start, start + 2]).asnumpy()


def codec_clip(path, start):
    return codecs.VideoDecoder(path).get_frames_at([start + 5, start, start, start + 2]).data


def av_frames(path, start, count=3):
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        first = int(start / stream.average_rate / stream.time_base)
        container.seek(first, stream=stream)
        later = (each for each in container.decode(stream) if each.pts >= first)
        return [each for _, each in zip(range(count), later, strict=False)]


def av_clip(path, start):
    return np.stack([each.to_ndarray(format="rgb24") for each in av_frames(path, start)])


def av_from_the_start(path, start):
    container = av.open(path)
    container.seek(0)
    kept = [each for nth, each in enumerate(container.decode(video=0)) if start <= nth < start + 3]
    return np.array([each.reformat(64, 48, "rgb24").to_ndarray() for each in kept])


def resized(clip):
    return interpolate(clip.float(), (40, 48), mode="bilinear").round_().byte()


def with_torch_bridge(path, start):
    with decord.bridge.use_torch():
        return resized(reader(path)[start : start + 4].permute(0, 3, 1, 2))


def random_crop(clip):
    top = random.randrange(8)
    return clip[..., top : top + 16, :]


def all_then_some(path, start):
    video = reader(path)
    every = video.get_batch(range(len(video))).asnumpy()
    return every[np.arange(start, start + 8, 2)][:, random.randrange(8) :]


def as_lerobot(path, start):
    with open(path, "rb") as file:
        decoder = codecs.VideoDecoder(file, seek_mode="approximate")
        batch = decoder.get_frames_at(indices=[start])
    return torch.stack(list(batch.data)) / 255.0, batch.pts_seconds, decoder.metadata.average_fps


# How a dataset reads, and the last step whose result is to be cached.
WAYS = {
    "decord": (decord_clip, "decord"),
    "decord, resized": (
        lambda *a: random_crop(resized(torch.from_numpy(decord_clip(*a)).permute(0, 3, 1, 2))),
        "byte",
    ),
    "decord's bridge": (with_torch_bridge, "byte"),
    "decord, by OpenCV": (
        lambda *a: np.stack([cv2.resize(each, (48, 40)) for each in decord_clip(*a)]),
        "stack",
    ),
    "decord, by Pillow": (
        lambda p, n: [Resize(32)(Image.fromarray(reader(p)[e].asnumpy())) for e in (n, n + 1)],
        "resize",
    ),
    "decord, cropped": (lambda *a: decord_clip(*a)[:, 8:40, 8:56] / 255, "crop"),
    "decord, from bytes": (lambda p, n: decord_clip(io.BytesIO(Path(p).read_bytes()), n), "decord"),
    "decord, unknown native code": (
        lambda *a: [cv2.GaussianBlur(each, (3, 3), 0) for each in decord_clip(*a)],
        "take",
    ),
    "decord, every frame": (all_then_some, "pick"),
    "torchcodec": (codec_clip, "torchcodec"),
    "floats, cropped": (
        lambda *a: interpolate(codec_clip(*a).float(), (30, 37))[..., 5:25, 9:29].mean((0, 2, 3)),
        "interpolate",
    ),
    "three frames as channels": (
        lambda *a: interpolate(
            codec_clip(*a)[:3].transpose(0, 1).float(), (23, 45), mode="bilinear"
        ),
        None,
    ),
    "torchcodec, v1": (lambda *a: Resize((40, 48))(codec_clip(*a)), "to"),
    "torchcodec, v2": (lambda *a: v2.RandomCrop(24)(v2.Resize(32)(codec_clip(*a))), "reshape"),
    "torchcodec, by time": (
        lambda p, n: (
            list(codecs.VideoDecoder(p).get_frames_played_in_range(n / 30, n / 30 + 0.1))
            + list(codecs.VideoDecoder(p).get_frame_played_at(n / 31))
            + [codecs.VideoDecoder(p).get_frame_played_at(1 - 1e-6).data]
            + [codecs.VideoDecoder(p).get_frames_played_at([n / 30, n / 47]).data]
        ),
        None,
    ),
    "torchcodec, as LeRobot": (as_lerobot, "stack"),
    "av": (av_clip, "stack"),
    "av, resized": (lambda *a: resized(torch.as_tensor(av_clip(*a)).permute(0, 3, 1, 2)), "byte"),
    "av, from the start": (av_from_the_start, "stack_by_array"),
    "av, images": (
        lambda *a: [(e.to_image().resize((48, 40)), e.time) for e in av_frames(*a)],
        "resize",
    ),
}


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize(("read", "last"), WAYS.values(), ids=WAYS)
def test_random_clips_share_their_frames_after_the_fixed_steps(read, last, video):
    (candidate,) = found(loader := loader_of(read, video, 8))
    calls = candidate["fix"]["frame_cache"]["calls"]
    assert last is None or [each.split(" > ")[-1] for each in calls] == [last]
    assert 0 < decoded(loader, candidate["fix"]) <= LENGTH * len(calls)
    assert decoded(loader, candidate["fix"], seed=1) == 0 or len(calls) > 1
    compile(candidate["by_hand"], "by hand", "exec")


def test_a_decoder_that_the_dataset_keeps_is_served(video):
    kept = functools.cache(codecs.VideoDecoder)
    (candidate,) = found(loader := loader_of(lambda path, start: kept(path)[start], video))
    assert [decoded(loader, candidate["fix"]) for _ in range(2)] == [LENGTH, 0]


@pytest.mark.slow
def test_the_size_is_that_of_all_frames_after_the_resize(video):
    (candidate,) = found(loader_of(lambda *a: resized(codec_clip(*a)), video))
    assert candidate["size_bytes"] == pytest.approx(LENGTH * (3 * 40 * 48 + 2048), rel=0.01)


def test_two_workers_decode_a_stretch_once(video):
    assert decoded(loader_of(decord_clip, video, 16, num_workers=2), cached("decord")) == LENGTH


def test_only_the_frames_that_are_kept_are_converted(video):
    (candidate,) = found(loader := loader_of(all_then_some, video), "video_readers")
    assert decoded(loader, candidate["fix"]) == 6 * 4
    assert sum(each.size_bytes for each in store.cache_dirs(store.samples_folder())) < 64 << 10


@pytest.mark.slow
def test_the_same_frames_each_epoch_are_kept_without_their_neighbours(video):
    loader = loader_of(lambda path, _: decord_clip(path, 40), video, 2)
    (candidate,) = found(loader)
    assert [decoded(loader, candidate["fix"]) for _ in range(2)] == [3, 0]


@pytest.mark.parametrize("decoder", ["decord", "torchcodec", "pyav"])
@pytest.mark.parametrize("resize", ["decoder", "after", "after_float"])
@pytest.mark.slow
@pytest.mark.table
def test_the_built_in_dataset_is_served(decoder, resize, video):
    options = {"decoder": decoder, "resize": resize, "sampling": "random", "clips_per_video": 6}
    dataset = VideoFolder(str(Path(video).parent), "40x64", 4, **options)
    (candidate,) = found(loader := DataLoader(dataset, 2, num_workers=1))
    assert candidate["size_bytes"] < LENGTH * 12_000
    assert decoded(loader, candidate["fix"]) == LENGTH
    dataset.set_epoch(1)
    assert decoded(loader, candidate["fix"]) == 0


@pytest.mark.exhaustive
def test_the_cameras_of_a_multicam_sample_are_served(tmp_path):
    dataset = Multicam(str(write_taco(tmp_path)), "48x64", context_views=2, target_views=1)
    (candidate,) = found(loader := DataLoader(dataset, 2, num_workers=1))
    assert decoded(loader, candidate["fix"])
    assert decoded(loader, candidate["fix"]) == 0


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


def overwritten(source, path, share):
    data = bytearray(Path(source).read_bytes())
    at = int(share * len(data))
    data[at : at + 300] = random.Random(0).randbytes(300)
    path.write_bytes(data)


def uneven(_, path):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 30, {"g": "20"}, width=SIZE[1], height=SIZE[0])
        for number, pixels in enumerate(synthetic_frames(*SIZE[::-1], LENGTH, 0)):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number + number // 7 * 3, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def truncated(source, path):
    ffmpeg("-i", source, "-c", "copy", "-movflags", "faststart", path)
    os.truncate(path, path.stat().st_size * 3 // 4)


ODD_FILES = {
    "damaged keyframe.mp4": lambda source, path: overwritten(source, path, 0.1),
    "damaged early.mp4": lambda source, path: overwritten(source, path, 0.4),
    "damaged late.mp4": lambda source, path: overwritten(source, path, 0.85),
    "truncated.mp4": truncated,
    "truncated.mkv": truncated,
    "empty.mp4": lambda _, path: path.touch(),
    "uneven.mp4": uneven,
    "uneven.mkv": uneven,
    "rotated.mp4": lambda s, path: ffmpeg(
        "-i", s, "-c", "copy", "-metadata:s:v", "rotate=90", path
    ),
    "cut.mp4": lambda source, path: ffmpeg("-ss", 0.2, "-i", source, "-c", "copy", path),
    "late start.mp4": lambda s, path: ffmpeg("-i", s, "-c", "copy", "-output_ts_offset", 1, path),
    "open groups.mp4": lambda s, path: ffmpeg(
        "-i", s, "-x264-params", "keyint=20:open-gop=1", path
    ),
    "with sound.mp4": lambda s, path: ffmpeg(
        "-f", "lavfi", "-i", "sine=d=2", "-i", s, "-g", 7, path
    ),
    "vp9.webm": lambda source, path: ffmpeg("-i", source, "-g", 25, "-deadline", "realtime", path),
    "mpeg4.avi": lambda source, path: ffmpeg("-i", source, "-c:v", "mpeg4", path),
    "stream.ts": lambda source, path: ffmpeg("-i", source, "-c", "copy", path),
}


def or_its_error(read):
    def attempt(path, start):
        try:
            return read(path, start)
        except Exception as error:
            return type(error).__name__

    return attempt


def with_times(path, start):
    return list(codecs.VideoDecoder(path).get_frames_at([start, 59]))


def with_every_decoder(path, start):
    reads = decord_clip, codec_clip, av_clip, av_from_the_start, with_times, as_lerobot
    # decord reports damage from a thread, and so not at the same call each time.
    is_damaged = Path(path).name.startswith(("damaged", "truncated"))
    return [or_its_error(each)(path, start) for each in reads[is_damaged:]]


def test_damaged_frames_are_left_to_the_scripts_own_reader(video, tmp_path):
    overwritten(video, path := tmp_path / "a.mp4", 0.4)
    loader = loader_of(or_its_error(lambda path, _: decord_clip(path, 20)), str(path), 2)
    made.take()
    assert list(make_fixed_loader(loader, parse_fixes([cached("decord")])))
    assert not made.take()


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize(("name", "make"), ODD_FILES.items(), ids=ODD_FILES)
def test_an_odd_file_behaves_as_without_the_fix(name, make, video, tmp_path):
    make(video, path := tmp_path / name)
    fix = cached("decord", "torchcodec", "av > to_ndarray > stack", "av > reformat > to_ndarray")
    for seed in range(2):
        decoded(loader_of(with_every_decoder, str(path), 4), fix, seed=seed)


@pytest.mark.parametrize("read", [decord_clip, codec_clip, av_clip])
def test_a_file_that_is_replaced_is_decoded_anew(read, tmp_path):
    loader = loader_of(read, write(tmp_path / "a.mp4"))
    fix = cached("decord", "torchcodec", "av > to_ndarray")
    assert decoded(loader, fix)
    os.replace(write(tmp_path / "b.mp4", seed=1), tmp_path / "a.mp4")
    assert decoded(loader, fix)


def test_a_reader_goes_on_with_the_file_that_it_opened_and_from_where_it_is(video, tmp_path):
    other = write(tmp_path / "other.mp4", seed=1)

    def read(_, start):
        path = shutil.copy(video, tmp_path / "a.mp4")
        own = reader(str(path))
        os.replace(shutil.copy(other, tmp_path / "b.mp4"), path)
        return (
            own.get_key_indices(),
            own.next().asnumpy(),
            own[start].asnumpy(),
            own.next().asnumpy(),
        )

    decoded(loader_of(read, video), cached("decord"))
    assert decoded(
        loader_of(lambda p, n: ((r := reader(p))[n].asnumpy(), r.next().asnumpy()), video),
        cached("decord"),
    )


def test_a_container_catches_up_when_it_is_asked_for_more(video):
    def read(path, start):
        with av.open(path) as container:
            played = container.decode(video=0)
            first = [next(played) for _ in range(start)]
            facts = container.format.name, [int(each.pict_type) for each in first[-2:]]
            assert isinstance(container, av.container.InputContainer)
            return facts, next(played).to_ndarray(), next(container.decode(video=0)).pts

    assert decoded(loader_of(read, video), cached("av > to_ndarray"))


def written_through_a_view(path, start):
    clip = decord_clip(path, start)
    clip[:, :8][...] = 0
    return clip.sum()


def swallowing_a_refusal(path, start):
    frame = av_frames(path, start)[0]
    try:
        return av.video.reformatter.VideoReformatter().reformat(frame, 8, 8).pts
    except Exception:
        return None


@pytest.mark.parametrize(
    ("read", "calls", "reason"),
    [
        (
            lambda *a: cv2.blur(decord_clip(*a)[0], (3, 3)),
            "decord > take > resize",
            "native code read",
        ),
        (written_through_a_view, "decord > crop", "two views"),
        (lambda *a: av_frames(*a)[0].dts, "av > to_ndarray", "dts"),
        (lambda path, _: len(list(av.open(path).demux())), "av > to_ndarray", "packets"),
        (swallowing_a_refusal, "av > to_ndarray", "to native code"),
    ],
)
@pytest.mark.slow
def test_a_use_that_no_stand_in_can_follow_spoils_its_batch(read, calls, reason, video):
    with pytest.raises(SpoiledBatch, match=reason):
        list(make_fixed_loader(loader_of(read, video), parse_fixes([cached(calls)])))


def plus_one(clip: torch.Tensor):
    return clip + torch.tensor(1)


@pytest.mark.parametrize(
    "use",
    [
        lambda clip: (clip.__setitem__(0, 7), resized(torch.from_numpy(clip).permute(0, 3, 1, 2))),
        lambda clip: (np.asarray(clip), clip.mean(), clip + 1, np.concatenate([clip, clip])),
        lambda clip: torch.from_numpy(clip).permute(0, 3, 1, 2).float().flip(0),
        lambda clip: torch.from_numpy(clip).permute(3, 0, 1, 2).reshape(3, -1),
        lambda clip: np.stack(deque(clip)),
        lambda clip: (setattr(clip, "shape", (4, 128, 96, 3)), clip[:, :8]),
        lambda clip: torch.jit.script(plus_one)(torch.tensor(clip)),
        lambda clip: clip,
    ],
)
def test_other_steps_than_the_plans_get_the_real_frames(use, video):
    fix = cached(
        "decord > from_numpy > permute > float > interpolate > round_ > byte",
        "decord > take",
        "decord > tensor",
    )
    assert decoded(loader_of(lambda *a: use(decord_clip(*a)), video), fix)


def test_a_changed_entry_is_found_by_a_spot_check(video, monkeypatch, capfd):
    loader = loader_of(decord_clip, video)
    monkeypatch.setattr(
        frames._Entries, "put", lambda s, n, d, put=frames._Entries.put: put(s, n, bytes(len(d)))
    )
    list(make_fixed_loader(loader_of(decord_clip, video, 1), parse_fixes([cached("decord")])))
    monkeypatch.setattr("dlprof.fixes.cache.checks.CHECKS_APART_S", 0)
    monkeypatch.setattr("dlprof.fixes.cache.checks.CHECKING_SHARE", 1e9)
    decoded(loader, cached("decord"))
    assert "the cache is now off" in capfd.readouterr().err


@pytest.mark.exhaustive
def test_frames_that_do_not_fit_are_offered_by_their_cost_or_as_jpegs(video, monkeypatch):
    monkeypatch.setenv("DLPROF_CACHE_LIMIT", "700kB")
    loader = loader_of(lambda path, start: reader(path).get_batch([start]).asnumpy(), video, 12)
    whole, far = found(loader)
    assert whole["share"] < 0.5 and far["share"] == 1
    assert 15 < far["fix"]["frame_cache"]["skips"] < SPACING
    for each in (far, whole):
        decoded(loader, each["fix"])
        assert sum(e.size_bytes for e in store.cache_dirs(store.samples_folder())) <= 700_000
    (small,) = found(loader, "compressed_frames")
    assert small["share"] == 1
    reseed(0)
    expected = np.array(list(loader), float)
    for _ in range(2):
        reseed(0)
        ours = np.array(list(make_fixed_loader(loader, parse_fixes([small["fix"]]))))
        assert 0 < np.abs(ours - expected).mean() < 8


@pytest.mark.parametrize("name", ["depth.mp4", "flat.mp4", "grey.mp4", "exact.mkv"])
@pytest.mark.slow
def test_masks_and_depth_are_never_compressed(name, video, tmp_path):
    options = {
        "depth.mp4": ("-c", "copy"),
        "flat.mp4": ("-vf", "scale=3:2,scale=128:96:flags=neighbor"),
        "grey.mp4": ("-vf", "hue=s=0"),
        "exact.mkv": ("-c:v", "ffv1"),
    }
    ffmpeg("-i", video, *options[name], path := tmp_path / ".." / f"{id(tmp_path)} {name}")
    fix = {"compressed_frames": {"calls": ["torchcodec"]}}
    assert decoded(loader_of(codec_clip, str(path.resolve())), fix)


def test_frames_that_the_dataset_keeps_hold_no_file_open(video, tmp_path):
    paths, kept = [str(shutil.copy(video, tmp_path / f"{nth}.mp4")) for nth in range(8)], []

    def read(_, start):
        kept.append(decord_clip(paths.pop(), start))
        return len(videos._held)

    loader = make_fixed_loader(loader_of(read, None, 8), parse_fixes([cached("decord > crop")]))
    assert max(map(max, loader)) == 2


def test_open_readers_are_bounded(video, tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "MOST_READERS", 4)
    paths = [str(shutil.copy(video, tmp_path / f"{nth}.mp4")) for nth in range(12)]

    def read(_, start):
        decord_clip(paths.pop(), start)
        return sum(each.path.endswith(".mp4") for each in psutil.Process().open_files())

    fix = parse_fixes([{"video_readers": {"calls": ["decord"]}}])
    counts = [n for batch in make_fixed_loader(loader_of(read, None, 12), fix) for n in batch]
    assert counts[0] > 0 and max(counts) <= 4


CHAINS = [
    "decord > from_numpy > permute > float > interpolate > round_ > byte",
    "decord > take > resize > stack",
    "torchcodec > take > stack",
    "av > to_ndarray > stack",
]


@pytest.mark.slow
@settings(max_examples=16, suppress_health_check=list(HealthCheck))
@given(
    ways=st.lists(st.sampled_from([e for e in WAYS if "native" not in e]), min_size=1, max_size=3),
    name=st.sampled_from(["frame_cache", "video_readers"]),
    keeps_workers=st.booleans(),
)
def test_no_script_can_tell_a_plan_from_its_own_loader(ways, name, keeps_workers, video, applied):
    def epochs(prepare):
        loader = prepare(loader_of(lambda *a: WAYS[random.choice(ways)][0](*a), video))
        return [contents(loader, seed) for seed in range(2)]

    fixes = [{name: {"calls": CHAINS}}, *["keep_workers"] * keeps_workers]
    ours, plain = epochs(lambda loader: applied(loader, *fixes)), epochs(lambda loader: loader)
    assert ours == plain


def test_a_dataset_that_leaves_native_threads_is_never_tried_in_the_scripts_process():
    def read(*_):
        libc = ctypes.CDLL(None)
        return libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)

    assert survey(loader_of(read, None), profile())["spoils_forks"]


def test_a_fork_that_waits_for_a_thread_it_lacks_is_given_up(monkeypatch):
    import fsspec.asyn  # noqa: F401  (its idle thread would look like work)

    monkeypatch.setattr(native_opens, "PATIENCE_S", 3600)
    assert not native_opens.try_in_fork(threading.Event().wait).repeats
