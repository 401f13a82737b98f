"""Attaches dlprof to a process once it imports torch, or a loader's library."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))
FIXES = "dlprof.fixes.apply"

# The modules of the classes that the adapters name.
LIBRARIES = (
    "accelerate.data_loader",
    "datasets.arrow_dataset",
    "datasets.iterable_dataset",
    "grain._src.python.data_loader",
    "grain._src.python.dataset.dataset",
    "spdl.dataloader._dataloader",
    "spdl.pipeline._pipeline",
    "torchdata.nodes.base_node",
    "torchdata.nodes.loader",
    "webdataset.pipeline",
)


class DlprofFinder:
    """An import finder for dlprof, which spawned workers need and the environment may lack."""

    lends_dlprof = True
    started_with = None  # this process's folder and environment, before the script changes them

    def find_spec(self, name, path=None, target=None):
        if name != "dlprof":
            return None
        return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(PACKAGE)])


class DependencyFinder:
    """Lends dlprof's own dependencies to an environment that lacks them, and to dlprof alone."""

    def __init__(self, folders):
        self.folders = folders

    def find_spec(self, name, path=None, target=None):
        frame = sys._getframe(1)
        while frame.f_back and "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        is_ours = frame.f_code.co_filename.startswith((PACKAGE + os.sep, *self.folders))
        if path is not None or not is_ours:
            return None
        return importlib.machinery.PathFinder.find_spec(name, self.folders)


def attach(name, *args):
    try:
        importlib.import_module(name, "dlprof.instrument.script").attach(*args)
    except Exception as error:
        lack = "without its fixes" if name == FIXES else "unwatched"
        line = f"dlprof: cannot attach, so this process runs {lack}: {error!r}\n"
        if sys.__stderr__ is not None:
            with contextlib.suppress(OSError):
                os.write(2, line.encode(errors="replace"))


class AfterImport:
    """Attaches one of dlprof's modules once another has been imported."""

    def __init__(self, awaited):
        self.awaited, self.searching = awaited, set()

    def find_spec(self, name, path=None, target=None):
        if name not in self.awaited or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.discard(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_attach(module):
                execute(module)
                if ours := self.awaited.pop(module.__name__, None):
                    attach(*ours)

            spec.loader.exec_module = execute_then_attach
        return spec


if os.path.isdir(os.environ.get("DLPROF_WATCH", "")):  # on another machine it is not
    with contextlib.suppress(OSError):
        DlprofFinder.started_with = os.getcwd(), dict(os.environ)
    awaited = {name: (".libraries", name) for name in LIBRARIES}
    awaited.update({"torch": (".loaders",), "torch._dynamo": (".compiler",)})
    sys.meta_path[:0] = [AfterImport(awaited), DlprofFinder()]
    if os.environ.get("DLPROF_RECORD"):
        attach(".recording.seeds", "random")
        seeded = {name: (".recording.seeds", name) for name in ("numpy.random", "torch")}
        sys.meta_path.insert(0, AfterImport(seeded))
    if os.environ.get("DLPROF_FETCH"):
        attach(".function", os.environ["DLPROF_FETCH"])
    if os.environ.get("DLPROF_QUESTIONS"):
        sys.meta_path.insert(0, AfterImport({"torch": ("dlprof.trial.switching",)}))
if os.environ.get("DLPROF_FIXES"):  # last, so that watching sees the loaders with their fixes
    sys.meta_path[:0] = [AfterImport({"torch": (FIXES,)}), DlprofFinder()]
if os.environ.get("DLPROF_LENDS"):
    sys.meta_path.insert(0, DlprofFinder())
    lent = [each for each in os.environ["DLPROF_LENDS"].split(os.pathsep) if each not in sys.path]
    sys.meta_path += [DependencyFinder(lent)] if lent else []
