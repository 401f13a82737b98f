"""ultralytics' detection dataset and loader, with its mosaics, on JPEGs of 1920x1080."""

import shared_loop

# isort: split
import cv2
from ultralytics.cfg import get_cfg
from ultralytics.data import base, build_dataloader, build_yolo_dataset

SAMPLES, BATCH = 320, 8


def generate(root):
    for part in ("images", "labels"):
        (root / part).mkdir()
    for number, pixels in enumerate(shared_loop.scenes(SAMPLES, 1920, 1080)):
        cv2.imwrite(f"{root}/images/{number}.jpg", pixels)
        boxes = (f"{nth} {0.2 + nth / 10} {0.3 + number % 40 / 100} 0.1 0.2" for nth in range(6))
        (root / "labels" / f"{number}.txt").write_text("\n".join(boxes))
    dataset_at(root.absolute())  # which writes its list of labels


def dataset_at(root):
    data = {"names": dict(enumerate("abcdef")), "nc": 6, "channels": 3}
    return build_yolo_dataset(get_cfg(overrides={"imgsz": 640}), f"{root}/images", BATCH, data)


def build(root, workers):
    return build_dataloader(dataset_at(root), BATCH, workers, device="cpu")


def reference(root, workers):
    """Keeps each image at the size that training uses. Only the stated original size differs."""
    read = base.imread

    def resized_once(path, flags):
        name = path.rpartition("/")[2]
        return shared_loop.kept_array(name, lambda: cv2.resize(read(path, flags), (640, 360)))

    base.imread = resized_once
    return build(root, workers)


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.02)
