"""What a training loop is taken to be doing, from real stacks."""

import queue
import sys
import threading

import pytest
import torch
from torchvision.transforms import v2

from dlprof.instrument.core.source import stack_of
from dlprof.instrument.script.loop_sampler import ActivityClassifier, native_activity

from support import wait_for


def sight():
    frames = stack_of(sys._getframe(1))
    loop = [frame.f_code for frame in frames].index(train_with_augmentation.__code__)
    return ActivityClassifier([frame.f_code for frame in frames[loop:]]).see(frames)


def train_with_augmentation(work):
    return work() if work else sight()


def tokenize():
    return sight()


def mixup_step():
    return sight()


def batch_to_device():
    return sight()


def save_checkpoint():
    return tokenize()


class Transformer(torch.nn.Module):
    def forward(self):
        return sight()


class Augment(torch.nn.Module):
    def forward(self):
        return sight()


def fourier_transform():
    return sight()


class TransformNet(torch.nn.Module):
    def forward(self, inner=sight):
        return inner()


def transform_and_predict():
    return Transformer()()


@pytest.mark.parametrize(
    ("work", "doing"),
    [
        (None, None),
        (tokenize, "data_work"),
        (lambda: v2.Compose([lambda _: sight()])(0), "data_work"),
        (Augment(), "data_work" if sys.version_info >= (3, 11) else "model"),
        (mixup_step, None),
        (Transformer(), "model"),
        (transform_and_predict, "model"),
        (TransformNet(), "model"),
        (lambda: TransformNet()(fourier_transform), "model"),
        (batch_to_device, "copy"),
        (save_checkpoint, "saving"),
    ],
)
def test_a_stack_is_known_by_its_names(work, doing):
    assert train_with_augmentation(work).doing == doing


class Native:
    """Each method says what its caller's line would be taken for, had it no frame of its own."""

    def __getattr__(self, _name):
        def call(*_args):
            frame = sys._getframe(1)
            return native_activity(frame.f_code, frame.f_lasti)

        return call


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the columns of a call")
def test_a_native_call_is_known_by_its_text():
    batch = cv2 = ready = Native()
    seen = [batch.to("cuda"), batch.to("cpu"), cv2.resize(), ready.get(), batch.item()]
    assert seen == ["copy", None, "data_work", "waiting", None]


def test_a_wait_for_a_queue_is_charged_to_the_users_line():
    ready = queue.Queue()
    (thread := threading.Thread(target=lambda: ready.get())).start()

    def seen():
        return ActivityClassifier([]).see(stack_of(sys._current_frames()[thread.ident]))

    wait_for(lambda: seen().doing == "waiting")
    assert seen().place[0].co_filename == __file__
    ready.put(None)


def test_freeing_the_batch_before_is_told_from_other_freeing():
    doings = []

    class Freed:
        def __del__(self):
            frame = sys._getframe(1)
            doings.append(native_activity(frame.f_code, frame.f_lasti))

    for _batch in (Freed() for _ in range(2)):
        _loss = Freed()
    assert doings == ["freeing", None]
