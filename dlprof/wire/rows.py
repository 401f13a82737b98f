"""The row of whole numbers that the timing loop writes for each batch.

Moments are `perf_counter_ns` readings, which all processes of a machine share. Durations are
nanoseconds. A value that is not known is NONE.
"""

NONE = -1

(
    LOADER,  # which of the trial's loaders
    ASKED,  # moment: the consumer asked for the batch
    ARRIVED,  # moment: it had it
    DONE,  # moment: it had finished with it
    TRANSFER,
    STEP,  # on the device's clock where IDLE is known
    SAMPLES,
    WORKER,
    MAKING,  # moment: the worker began the batch
    MADE,  # moment: the worker finished it
    RECEIVE,  # unpickling in the main process
    PIN,
    IMAGES,  # 0 unless the batch was described
    IDLE,  # of the device, during the fetch
    LAG,  # how far the device was behind the host when the batch arrived
) = COLUMNS = range(15)

FORMAT = b" ".join([b"%d"] * len(COLUMNS)) + b"\n"
