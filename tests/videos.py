"""Videos whose frames show their own number, and a small TACO layout made of them."""

import json

import numpy as np

from dlprof.datasets.sample_videos import write_video

BITS = 8
FRAMES = 40
CAMERAS = {"00000017": (128, 96), "22070938": (256, 128), "22139905": (128, 96)}
POINT = np.array([0.3, 0.45, 0.0])  # in the world; every camera shows a red spot there
HEADER = "sequence_id,camera_ids,marker_removed_dir,segmentation_dir,"
HEADER += "alloc_camera_params_path,n_frames,fps"


def numbered(number, width=128, height=96):
    """The top third has a stripe for each bit."""
    frame = np.zeros((height, width, 3), np.uint8)
    bits = (number >> np.arange(BITS)) & 1
    frame[: height // 3] = np.repeat(bits * 255, width // BITS)[None, :, None]
    return frame


def numbers_in(clip):
    clip = np.asarray(clip)
    stripes = ((np.arange(BITS) + 0.5) * clip.shape[2] / BITS).astype(int)
    bits = clip[:, clip.shape[1] // 6, stripes, 1] > 128
    return (bits << np.arange(BITS)).sum(axis=1).tolist()


def write_numbered(path, frames=FRAMES, spacing=12, **options):
    write_video(path, map(numbered, range(frames)), spacing, **options)
    return str(path)


def camera(nth, width, height):
    """Calibrated at four times the size of its video, as in a TACO copy that was scaled down."""
    cos, sin = np.cos(nth / 4), np.sin(nth / 4)
    return {
        "K": [4 * width, 0, 2 * width, 0, 3 * height, 2 * height, 0, 0, 1],
        "R": [cos, 0, -sin, 0, 1, 0, sin, 0, cos],
        "T": [0, 0, 2],
        "imgSize": [4 * width, 4 * height],
    }


def write_taco(root):
    calibration = {name: camera(nth, *size) for nth, (name, size) in enumerate(CAMERAS.items())}
    sequence = "(pour in some, bowl, plate)/20230927_017"
    (root / "masks" / sequence).mkdir(parents=True)
    for name, (width, height) in CAMERAS.items():
        entry = calibration[name]
        seen = np.reshape(entry["K"], (3, 3)) @ (
            np.reshape(entry["R"], (3, 3)) @ POINT + entry["T"]
        )
        x, y = seen[:2] / seen[2] / 4
        down, across = np.mgrid[:height, :width] + 0.5
        frames = [numbered(number, width, height) for number in range(FRAMES)]
        for frame in frames:
            frame[np.hypot(across - x, down - y) < 6, 0] = 255
        write_video(root / "videos" / sequence / f"{name}.mp4", frames, 12)
        masks = np.arange(FRAMES // 5, dtype=np.uint8)[:, None, None] * np.ones(
            (1, 24, 32), np.uint8
        )
        np.save(root / "masks" / sequence / f"{name}_masks.npy", masks)
    (root / "calibration.json").write_text(json.dumps(calibration))
    row = f'"{sequence}",{";".join(CAMERAS)},"videos/{sequence}","masks/{sequence}"'
    row += f",calibration.json,{FRAMES},30.0"
    (root / "taco_info.csv").write_text(
        f"{HEADER}\n{row}\nno video,00000017,,,calibration.json,198,30.0\n"
    )
    return root
