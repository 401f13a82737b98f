"""`dlprof watch` puts this folder first on PYTHONPATH, so every Python that the command starts
runs this. It waits for torch to be imported, and then attaches. It may meet any Python."""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(HERE))


def attach(name, *args):
    try:
        if "dlprof" not in sys.modules:  # the script's environment need not have it installed
            spec = importlib.machinery.PathFinder.find_spec("dlprof", [os.path.dirname(PACKAGE)])
            sys.modules["dlprof"] = package = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
        importlib.import_module("dlprof.watching." + name).attach(*args)
    except Exception as error:
        sys.stderr.write(f"dlprof: cannot attach, so this process runs unwatched: {error!r}\n")


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or getattr(self, "is_searching", False):
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_attach(module):
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    attach("loaders")

            spec.loader.exec_module = execute_then_attach
        return spec


def run_the_users_own():
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
if os.environ.get("DLPROF_WATCH"):
    sys.meta_path.insert(0, AfterTorch())
    if os.environ.get("DLPROF_FETCH"):
        attach("function", os.environ["DLPROF_FETCH"])
run_the_users_own()
