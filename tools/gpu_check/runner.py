"""Running checks against one deadline, each in a process of its own."""

import json
import math
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# A check prints each of its findings on a line that starts so.
MARK = "FINDING "

# A timed check prints this line once it is ready, and goes on when its input is closed.
READY = "READY FOR MY TURN"

FAILURES = "failed", "timed out"


@dataclass(frozen=True)
class Check:
    """A command, named ``stage/rest``, that fails if it outlasts ``timeout``.

    Attributes:
        alone: Nothing else runs beside it.
        timed: It gets ready beside other such checks, and then has a turn in which they all wait.
        vital: Nothing runs after it, unless it passes or is skipped.
        open_ended: It tells what it can in its time, and to be cut short is no failure.
    """

    name: str
    command: Sequence[str]
    timeout: float = 180
    variables: Mapping[str, str] = field(default_factory=dict)
    alone: bool = False
    timed: bool = False
    vital: bool = False
    open_ended: bool = False
    why_skipped: str | None = None


@dataclass
class Outcome:
    """A check is "unfinished" if the run ended before it did."""

    status: str = "unfinished"
    reason: str | None = None
    seconds: float = 0.0
    findings: list[dict[str, Any]] = field(default_factory=list)
    log: str = ""


class _Process:
    def __init__(self, check: Check, log: Path) -> None:
        self.check, self.log, self.began = check, log, time.monotonic()
        self.has_turn, self.ready_at = False, math.inf
        with log.open("w") as file:
            self.process = subprocess.Popen(
                check.command,
                stdin=subprocess.PIPE if check.timed else subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", "FASTRBM_CACHE": "", **check.variables},
                start_new_session=True,
            )

    def is_waiting(self) -> bool:
        unseen = self.check.timed and not self.has_turn and self.ready_at == math.inf
        if unseen and READY in self.log.read_text(errors="replace"):
            self.ready_at = time.monotonic()
        return self.ready_at < math.inf

    def give_turn(self) -> None:
        assert self.process.stdin is not None
        self.began += time.monotonic() - self.ready_at
        self.has_turn, self.ready_at = True, math.inf
        self.process.stdin.close()

    def _seconds(self) -> float:
        """The wait for a turn does not count."""
        return min(time.monotonic(), self.ready_at) - self.began

    def _is_late(self) -> bool:
        return self._seconds() > self.check.timeout

    def is_over(self) -> bool:
        return self.process.poll() is not None or self._is_late()

    def end(self) -> Outcome:
        """Stop it, and whatever it has started, which might else share the GPU with a timing."""
        code, late = self.process.poll(), self._is_late()
        if code is None and late:
            self.process.send_signal(signal.SIGUSR1)  # A check then logs where it hangs.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        # A process that hangs in the driver cannot even be killed.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        if self.process.stdin:
            self.process.stdin.close()
        log, findings = self.log.read_text(errors="replace"), []
        for line in log.splitlines():
            with suppress(json.JSONDecodeError):  # It may be cut short.
                findings += [json.loads(line[len(MARK) :])] if line.startswith(MARK) else []
        status, reason = self._verdict(code, late, findings, log)
        return Outcome(status, reason, round(self._seconds(), 1), findings, log)

    def _verdict(
        self, code: int | None, late: bool, findings: Sequence[Mapping[str, Any]], log: str
    ) -> tuple[str, str | None]:
        if failed := [x for x in findings if x["status"] == "failed"]:
            return "failed", "; ".join(f"{x['name']}: {x['reason']}" for x in failed[:3])
        if code is None and late:
            status = "cut short" if self.check.open_ended else "timed out"
            return status, f"after {self.check.timeout:g} s"
        if code is None:
            return "unfinished", "the run ended"
        if code:
            last = [line for line in log.splitlines() if line.strip()][-1:]
            return "failed", " ".join([f"exit status {code}.", *last])
        if findings and all(x["status"] == "skipped" for x in findings):
            return "skipped", findings[0]["reason"]
        return "passed", None


def run_all(
    checks: Sequence[Check],
    record: Callable[[str, Outcome], None],
    *,
    seconds: float,
    jobs: int,
    logs: Path,
) -> None:
    """Start the checks in order, at most ``jobs`` at a time, and record each as it ends."""
    waiting, running, deadline = deque(checks), list[_Process](), time.monotonic() + seconds
    in_turns = False

    def has_room(check: Check) -> bool:
        others = (x.check.alone or x.check.timed != check.timed for x in running)
        return not running or not (check.alone or any(others) or in_turns or len(running) >= jobs)

    try:
        while (waiting or running) and time.monotonic() < deadline:
            for process in [x for x in running if x.is_over()]:
                running.remove(process)
                record(process.check.name, outcome := process.end())
                if process.check.vital and outcome.status not in ("passed", "skipped"):
                    return
            in_turns = in_turns and bool(running)
            while waiting and has_room(waiting[0]):
                check = waiting.popleft()
                if check.why_skipped:
                    record(check.name, Outcome("skipped", check.why_skipped))
                else:
                    running.append(_Process(check, logs / f"{len(waiting)}.log"))
            if running and all([x.is_waiting() for x in running]):  # noqa: C419
                in_turns = True
                running[0].give_turn()
            time.sleep(0.05)
    finally:
        for name, outcome in [(x.check.name, x.end()) for x in running]:
            record(name, outcome)
