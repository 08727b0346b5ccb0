"""`onward why`, for a run's folder and for anyone's log."""

from __future__ import annotations

import json
import math
import shutil
import sys
import textwrap
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from onward.errors import UsageError
from onward.explain import history
from onward.explain.diagnosis import Diagnosis, diagnose
from onward.explain.frames import Frame
from onward.explain.history import Incident
from onward.explain.known_causes import causes
from onward.explain.scanning import scan
from onward.explain.status import status
from onward.explain.timeline import Timeline
from onward.mirror.locating import STATUS, open_run
from onward.rundir import journal, naming
from onward.rundir.layout import Folder
from onward.utils import units, urls
from onward.utils.jsonl import Record

_OF_EACH_KIND = 5
_NOTHING = "Nothing."


def why(path: Path) -> dict[str, Any]:
    """Returns why a run died. The keys `cause`, `evidence` and `advice` are a public contract."""
    if str(path) == "-":
        return _of_log(sys.stdin.buffer, "The input")
    if path.is_dir() or (urls.as_url(path) and not path.exists()):
        return _of_run(open_run(path, STATUS))
    try:
        with open(path, "rb") as file:
            return _of_log(file, str(path))
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read: {error.strerror}. Give a log, a run's folder, or - for stdin."
        ) from None


def answer(path: Path, *, as_json: bool) -> str:
    result = why(path)
    return json.dumps(result, indent=1) if as_json else render(result)


def _of_log(file: IO[bytes], name: str) -> dict[str, Any]:
    found = scan(file)
    if not found.tail and not found.hits:
        raise UsageError(f"{name} is empty. Errors go to stderr, so look for the job's other log, or run it with 2>&1.")
    texts = found.head, "".join(line for _, line in found.tail[-2000:])
    if all(text.count("\ufffd") > len(text) / 5 for text in texts):
        raise UsageError(
            f"{name} is binary, or compressed with something other than gzip. Unpack it, or pipe it to `onward why -`."
        )
    diagnosis = diagnose(found)
    return {
        "cause": diagnosis.cause,
        "title": diagnosis.title,
        "confidence": diagnosis.confidence,
        "location": asdict(diagnosis.frame) if diagnosis.frame else None,
        "evidence": [line for _, line in diagnosis.evidence],
        "lines": [number for number, _ in diagnosis.evidence],
        "advice": "\n".join(diagnosis.advice),
    }


def _last_error(folder: Folder, events: list[Record], trained: bool) -> Diagnosis | None:
    """Diagnoses the error that ended the last attempt, if it left a traceback. A stack gives only its place."""
    for event in reversed(events):
        if event.get("event") in ("started", "resumed"):
            break
        if event.get("restarted"):  # the attempt after this one never wrote to the journal
            with suppress(OSError), open(folder.path / "output.log", "rb") as file:
                found = scan(file)
                since = max(Timeline(found, ()).restarts(), default=math.inf)
                if (last := diagnose(found, trained=trained)).cause != "none" and last.evidence[0][0] > since:
                    return last
        if "peer" not in (event.get("kind"), event.get("cause")) and event.get("traceback"):
            return history.diagnosis_of(str(event["traceback"]), trained=trained)
        if event.get("restarted") and not event.get("stacks"):
            break
        if event.get("event") == "crashed" and event.get("stacks"):
            return replace(history.diagnosis_of(str(event["stacks"])), cause="none")
    return None


def _of_run(folder: Folder) -> dict[str, Any]:
    events, facts = list(journal.events(folder)), status(folder)
    log = folder.path / "output.log"
    if log.is_file() and log.stat().st_size and not facts["protected"]:
        from_log = why(log)
        recovered = facts["state"] in ("running", "finished") and from_log["cause"] != "non-finite"
        if not (facts["restarts"] and (recovered or from_log["cause"] == "none")):
            return from_log | {"state": facts["state"]}
    story = history.incidents(events)
    if broken := [
        name for name, value in facts["metrics"].items() if value == "nan" or (value == "inf" and "loss" in name)
    ]:
        message = f"The latest value of {units.some(broken)} is not finite."
        story.append(Incident(facts["updated"] or 0, facts["step"], "metric", message, "non-finite"))
    faults = [incident for incident in story if incident.cause]
    last_start = max((e.get("time", 0) for e in events if e.get("event") in ("started", "resumed")), default=0)
    ending = next((one for one in reversed(faults) if one.kind == facts["state"] and one.time >= last_start), None)
    if ending is None and facts["state"] == "crashed":
        message = "The process ended without a word, as by kill -9, the out-of-memory killer or a power cut."
        story.append(ending := Incident(facts["updated"] or 0, facts["step"], "crashed", message, "unknown"))
    # For a run that is alive or finished, the cause is the fault that it met most often.
    common = Counter(one.cause for one in faults if one.cause != "unknown").most_common(1)
    cause = str(ending.cause if ending else common[0][0] if common else "unknown" if faults else "none")
    evidence = [one.message for one in ([ending] if ending else [one for one in faults if one.cause == cause][:3])]
    title, confidence, trained = causes()[cause].title, "low" if cause == "unknown" else "high", facts["step"] > 0
    mending = []
    if ending and ending.kind == "crashed" and cause != "unknown":
        mending = causes()[cause].advise(ending.message, log=f"onward: {ending.message}", trained=trained)
    failed = facts["state"] == "crashed" or (facts["state"] == "halted" and cause == "unknown")
    error = _last_error(folder, events, trained) if failed else None
    if error and error.cause != "none":
        cause, title, confidence, mending = error.cause, error.title, error.confidence, error.advice
        if ending is None or " Restarting" in ending.message:
            evidence = [line for _, line in error.evidence]
            story.append(Incident(facts["updated"] or 0, facts["step"], "crashed", "\n".join(evidence), cause))
    spent = history.time_spent(events, facts["updated"] or 0)
    return {
        "cause": cause,
        "title": title,
        "confidence": confidence,
        "location": asdict(error.frame) if error and error.frame else None,
        "evidence": evidence,
        "advice": "\n".join([*mending, *_still_to_do(folder, facts, story, ending)] or [_NOTHING]),
        "state": facts["state"],
        "step": facts["step"],
        "protected": facts["protected"],
        "spikes": facts["spikes"],
        "story": [asdict(incident) for incident in story],
        "cost": {"seconds": round(spent.lost, 1), "steps": spent.steps_repeated, "restarts": facts["restarts"]},
    }


def _still_to_do(folder: Folder, facts: dict[str, Any], story: list[Incident], ending: Incident | None) -> list[str]:
    steps = []
    if ending is not None:
        newest = facts["checkpoints"][-1]["step"] if facts["checkpoints"] else 0
        saved = f" It resumes from step {newest:,}." * bool(newest)
        first = {"halted": "Do what the last message says, then run", "stopped": "Run"}.get(
            ending.kind, "Once the cause is mended, run"
        )
        steps.append(f"{first} the same command again.{saved}{naming.advice_on_naming(folder)}")
        if "without a word" in ending.message:
            steps.append(
                "`dmesg -T | grep -i kill` shows if memory ran out. Under `onward run` the signal is recorded, and "
                "it restarts."
            )
    if facts["warning"]:
        steps.append(f"Checkpoints are not being written. {facts['warning']}")
    if facts["quarantined"]:
        count = units.count(len(facts["quarantined"]), "sample is", "samples are")
        steps.append(f"{count} set aside. List them with `onward quarantine {folder}`; once mended, add --clear.")
    steps += [one.message for one in story if one.kind == "summary"][-1:]
    kinds = Counter(one.kind for one in story)
    if kinds["damaged"]:
        steps.append("A checkpoint was damaged after it had been written and synced. Have that disk checked.")
    if kinds["rolled_back"] and facts["state"] != "halted":
        steps.append("The run rolled back. If that recurs, lower the learning rate or clip the gradients.")
    if kinds["metric"]:
        steps.append(f"`onward metrics {folder}` shows where the values stopped being finite.")
    if facts["spikes"]:
        step = facts["spikes"][-1]["step"]
        steps.append(
            f"The loss spiked at step {step:,}. `onward samples {folder} {step}` names its samples, and `onward rewind "
            f"{folder} {step} --skip {step}:{step + 1}` goes back to train without them."
        )
    if facts["inexact"]:
        steps.append(
            "The run does not have the bits of an unbroken one. If that matters, mend the cause and start afresh."
        )
    if kinds["split"]:
        steps.append(
            "Batches are trained in parts, for lack of memory. Accumulating smaller batches does the same faster."
        )
    return steps


def _wrapped(text: str, lead: str) -> str:
    first, *rest = text.split("\n")
    width = min(120, max(60, shutil.get_terminal_size((120, 0)).columns))
    return "\n".join(
        [
            textwrap.fill(
                first,
                width,
                break_long_words=False,
                break_on_hyphens=False,
                initial_indent=lead,
                subsequent_indent=" " * len(lead),
            ),
            *(" " * len(lead) + line for line in rest),
        ]
    )


def render(result: dict[str, Any]) -> str:
    if "story" in result:
        parts = _story(result)
    else:
        plain = result["cause"] == "unknown" or (result["cause"], result["confidence"]) == ("none", "medium")
        doubt = "" if plain else f", {result['confidence']} confidence"
        guess = "Onward is not sure, and this is its best guess. " if doubt and result["confidence"] == "low" else ""
        name = f" ({result['cause']}{doubt})" * (result["cause"] != "unknown")
        parts = [f"{guess}{result['title']}{name}.", ""]
        parts += [f"  line {number}: {line}" for number, line in zip(result["lines"], result["evidence"], strict=True)]
    if result["location"] and (frame := str(Frame(**result["location"]))) not in result["advice"]:
        parts += ["", f"Your code was at {frame}."]
    if result["advice"] != _NOTHING:
        parts += ["", "What to do:", *(_wrapped(line, "  - ") for line in result["advice"].splitlines())]
    return units.printable("\n".join(parts))


def _story(result: dict[str, Any]) -> list[str]:
    state, cause, cost = result["state"], result["cause"], result["cost"]
    place = f" at step {result['step']:,}" * result["protected"]
    opening = f"The run {'is running' if state == 'running' else state}{place}."
    if cause == "none":
        notable = any(one["kind"] in ("spike", "warning", "inexact", "changed") for one in result["story"])
        parts = [
            f"{opening} " + ("No fault stopped it, but read what follows." if notable else "No fault is on record.")
        ]
    elif state in ("running", "finished"):
        broken = any(one["kind"] == "metric" for one in result["story"])
        parts = [
            f"{opening} " + ("Its results are not finite." if broken else f"It survived these faults, chiefly {cause}.")
        ]
    else:
        parts = [f"{opening} {result['title']}{f' ({cause})' * (cause != 'unknown')}."]
    totals, seen = Counter(one["kind"] for one in result["story"]), Counter[str]()
    parts += [""] * bool(totals)
    for incident in result["story"]:
        kind = incident["kind"]
        seen[kind] += 1
        if seen[kind] < _OF_EACH_KIND or seen[kind] == totals[kind]:
            parts.append(
                _wrapped(incident["message"], time.strftime("  %b %d %H:%M:%S  ", time.localtime(incident["time"])))
            )
        elif seen[kind] == _OF_EACH_KIND:
            parts.append(f"{'':19}({totals[kind] - _OF_EACH_KIND:,} more of the kind {kind!r} are left out)")
    if cost["steps"] or cost["restarts"]:
        figures = f"{units.count(cost['restarts'], 'restart')}, {units.count(cost['steps'], 'step')} done again"
        parts += ["", f"The cost: {figures}, and {units.duration(cost['seconds'])} lost."]
    return parts
