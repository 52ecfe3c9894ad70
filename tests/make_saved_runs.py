"""Writes runs in the current format to a folder. Those in `saved_runs/` must never be rewritten.

A new format version adds its own files beside them: `python tests/make_saved_runs.py FOLDER`.
"""

import sys
import sysconfig
from pathlib import Path

import msgspec
from support import ROOT, explore, explore_case

from explorer import samples
from explorer.record import etrun
from explorer.record.run import Record


def main(folder):
    runs = {
        "xnnpack": explore(*samples.slow_vocoder(), None),
        "vulkan": explore(*samples.cnn(), None, backend="vulkan"),
        "aoti": explore(*samples.transformer_block(8), None, backend="aoti"),
        "wrong": explore_case("conv_softmax_wrong_axis", "benchmark"),
        "crash": explore_case("unbatched_maxpool_pass_crash"),
    }
    for name, run in runs.items():
        record = run._index.record
        record.log = ()
        text = etrun.encode_json(record)
        for local in (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), ROOT):
            text = text.replace(f"{local}/".encode(), b"")
        etrun.write(
            msgspec.json.decode(text, type=Record), Path(folder) / f"v{etrun.VERSION}_{name}.etrun"
        )


if __name__ == "__main__":
    main(sys.argv[1])
