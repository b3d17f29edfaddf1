"""Stop PyTorch at its next module, and ONNX Runtime at its next operator, in a cancelled call."""

import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from traceback import walk_stack
from types import FrameType
from typing import Any

from tercet.model_repo.host.calls import Runner, current_runner, is_cleaning_up, local
from tercet.model_repo.host.imports import when_imported
from tercet.model_repo.host.interrupts import Stopped
from tercet.model_repo.host.session import Session

_RUN_METHODS = ("run", "run_with_ort_values", "run_with_iobinding")
# Code that is left half way through an import or a compilation may never work again.
_MUST_FINISH = ("importlib._bootstrap", "torch._dynamo.convert_frame", "torch._inductor.compile_fx")


def stop_frameworks(session: Session) -> None:
    """Prepare to stop each framework, for the whole process. This imports neither."""
    pytorch, onnx = _PyTorch(), _OnnxRuntime()

    def on_stopping(stopping: bool) -> None:
        pytorch.set_hook(stopping)
        onnx.terminate_cancelled()

    def on_torch(module: Any) -> None:
        pytorch.register = module.register_module_forward_pre_hook
        session.check_stops()

    session.on_stopping = on_stopping
    when_imported("torch.nn.modules.module", on_torch)
    when_imported("onnxruntime", onnx.wrap)


def _own_runner() -> Runner | None:
    """Return the current runner, unless a background thread has only borrowed its context."""
    runner = current_runner()
    if runner is None or runner is local.runner or runner.thread == threading.get_ident():
        return runner
    return None


def _must_stop(runner: Runner, frame: FrameType) -> bool:
    return (
        runner.may_stop()
        and not is_cleaning_up(runner, frame)
        and not any(
            caller.f_globals.get("__name__", "").startswith(_MUST_FINISH)
            for caller, _ in walk_stack(frame)
        )
    )


class _PyTorch:
    """A global hook slows every module, so there is one only while a cancelled call still runs."""

    register: Callable[..., Any] | None = None
    _handle: Any = None

    def set_hook(self, wanted: bool) -> None:
        if wanted and self._handle is None and self.register is not None:
            warnings.filterwarnings(
                "ignore", r"Using `torch.compile\(module\)` when there are global"
            )
            self._handle = self.register(_before_module)
        elif not wanted and self._handle is not None:
            self._handle.remove()
            self._handle = None


def _before_module(module: Any, args: object) -> None:
    # `torch.compile` traces hooks too, and must find this one empty.
    compiler = getattr(sys.modules["torch"], "compiler", None)
    if hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling():  # type: ignore[union-attr]
        return
    if (runner := _own_runner()) is not None and _must_stop(runner, sys._getframe(1)):
        raise Stopped


@dataclass(eq=False, slots=True)
class _Run:
    options: Any
    runner: Runner | None  # It is None if the run must not be stopped.
    frame: FrameType
    terminated: bool = False


class _OnnxRuntime:
    """A run stops when `terminate` is set on its `RunOptions`.

    A model's own options cannot be copied, and other requests may share them. So they are set only
    if every run that uses them must stop, and a new run waits until they are clear again.
    """

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._changed = threading.Condition()

    def wrap(self, onnxruntime: Any) -> None:
        for name in _RUN_METHODS:
            method = getattr(onnxruntime.InferenceSession, name)
            setattr(onnxruntime.InferenceSession, name, self._wrap(method, onnxruntime.RunOptions))

    def terminate_cancelled(self) -> None:
        with self._changed:
            for run in self._runs:
                sharers = self._using(run.options)
                if not run.options.terminate and all(
                    each.runner is not None and _must_stop(each.runner, each.frame)
                    for each in sharers
                ):
                    for each in sharers:
                        each.terminated = True
                    run.options.terminate = True

    def _using(self, options: object) -> list[_Run]:
        return [run for run in self._runs if run.options is options]

    def _wrap(self, method: Callable[..., Any], new_options: Callable[[], Any]) -> Any:
        position = list(signature(method).parameters).index("run_options")

        @wraps(method)
        def run_until_cancelled(*args: Any, run_options: Any = None, **kwargs: Any) -> Any:
            if len(args) > position:
                args, run_options = args[:position], args[position]
            if (runner := _own_runner()) is not None and runner.is_shielded():
                runner = None
            if runner is None and run_options is None:
                return method(*args, **kwargs)
            if run_options is None:
                run_options = new_options()
                run_options.log_severity_level = 4  # A terminated run is no error; others raise.
            run = _Run(run_options, runner, sys._getframe(1))
            self._begin(run)
            try:
                if runner is not None and _must_stop(runner, run.frame):
                    raise Stopped
                return method(*args, run_options=run_options, **kwargs)
            except Exception:
                if run.terminated:
                    raise Stopped from None
                raise
            finally:
                self._end(run)

        return run_until_cancelled

    def _begin(self, run: _Run) -> None:
        with self._changed:
            while any(other.terminated for other in self._using(run.options)):
                self._changed.wait()
            self._runs.append(run)

    def _end(self, run: _Run) -> None:
        with self._changed:
            self._runs.remove(run)
            if self._using(run.options):
                self.terminate_cancelled()
            elif run.terminated:
                run.options.terminate = False
                self._changed.notify_all()
