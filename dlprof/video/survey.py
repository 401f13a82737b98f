"""`python -m dlprof.video.survey FILE...`: prints what a frame of each video costs, as JSON."""

import json
import sys
import time
from contextlib import suppress
from itertools import islice

import av

from dlprof.records import schema
from dlprof.video.facts import ANY_TAGS, open_video

PACKETS_READ = 3000
FRAMES_TIMED = 30


def survey(path: str) -> schema.Video:
    with open_video(path) as container:
        stream = container.streams.video[0]
        packets = [p.is_keyframe for p in islice(container.demux(stream), PACKETS_READ) if p.size]
    with av.open(f"file:{path}", **ANY_TAGS) as container:
        container.streams.video[0].codec_context.thread_count = 1
        began, count = time.process_time(), 0
        for frame in islice(container.decode(video=0), FRAMES_TIMED):  # noqa: B007
            count += 1
        decoded = time.process_time()
        frame.to_ndarray(format="rgb24")
        converted = time.process_time()
    return {
        "kind": "video",
        "file": path,
        "width": frame.width,
        "height": frame.height,
        "keyframe_spacing": len(packets) / max(1, sum(packets)),
        "decode_s": (decoded - began) / count,
        "convert_s": converted - decoded,
    }


def main() -> None:
    found = []
    for path in sys.argv[1:]:
        with suppress(Exception):  # a video that cannot be read has nothing to tell
            found.append(survey(path))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
