"""Which lines of a loop prepare its batch. Those are marked `# data` here."""

import inspect

import pytest

from dlprof.instrument.script.preparation import Preparation


def relabelling(loader, net, criterion, schedule, log):
    for nth, (images, labels) in enumerate(loader):
        schedule.lr = schedule(nth)
        log(images.shape)
        targets = []
        for each in labels:  # data
            targets.append(each.lookup())  # data
        images = images.flip(  # data
            -1  # data
        )  # data
        scores = net(images)
        scores = scores.softmax(-1)
        criterion(scores, targets).backward()
        log(scores)


def replacing(loader, case, pause):
    for batch in loader:
        batch = case.step(batch)  # data
        pause()


def stepping(batches, train_step, state, log):
    while True:
        batch = next(batches)
        state = train_step(state, batch)
        log(state)


def functional(loader, apply, weights, compare):
    for x, y in loader:
        out = apply(weights, x)
        compare(out, y).backward()


def wrapping(loader, pad):
    for batch in loader:
        yield pad(batch)  # data


def lines(function):
    source, first = inspect.getsourcelines(function)
    return dict(enumerate(source, first))


def line_with(function, *words):
    return next(n for n, text in lines(function).items() if any(each in text for each in words))


def found(preparation, function):
    return [n for n in lines(function) if preparation.holds([(function.__code__, n)])]


@pytest.mark.parametrize("loop", [replacing, stepping, functional, wrapping, relabelling])
def test_the_lines_between_the_fetch_and_the_model_are_data_work(loop):
    preparation = Preparation([(loop.__code__, line_with(loop, "loader:", "(loader)", "next("))])
    marked = [n for n, text in lines(loop).items() if "# data" in text]
    assert found(preparation, loop) == marked


def training_step(self, batch):
    x = batch["x"].relabel()
    return self.encoder(x)


def test_in_a_function_that_the_loop_calls_they_are_known_once_the_model_is_seen():
    preparation = Preparation([])
    assert found(preparation, training_step) == []
    preparation.saw_the_model([(training_step.__code__, line_with(training_step, "encoder"))])
    assert found(preparation, training_step) == [line_with(training_step, "relabel")]
