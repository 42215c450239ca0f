"""Give the log-likelihood of a data file under a model."""

import argparse
import json
import math
import warnings
from typing import Any

import numpy as np
import torch

import fastrbm
from fastrbm.cli import options as shared
from fastrbm.cli.options import positive
from fastrbm.cli.saved import MOST_STARTS, Saved, describe
from fastrbm.io import writing
from fastrbm.io.rows import Block, Rows, spans

_MOST_UNITS = 25
# A sum over states is preferred while it costs no more multiplications than this.
_QUICK = 2**31


def _log_z_option(text: str) -> float | str:
    return text if text in ("exact", "ais") else shared.finite(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=shared.MODEL)
    add("data", metavar="DATA", help=shared.DATA)
    add("-o", "--output", metavar="OUT", help=f"{shared.OUTPUT}, with each row's score")
    shared.add_keep(parser)
    add("--json", action="store_true", help="print JSON instead of text")
    meaning = "how to get log Z, or its value (default: exact if that is quick)"
    either = parser.add_mutually_exclusive_group().add_argument
    either("--log-z", type=_log_z_option, metavar="exact|ais|NUMBER", help=meaning)
    meaning = "estimate log Z along the ladder from train --save-trajectory"
    either("--trajectory", metavar="FILE", help=meaning)
    meaning = "of the estimate (default: 10000 for AIS, 200 on a trajectory)"
    add("--steps", type=positive, metavar="N", help=meaning)
    add("--chains", type=positive, default=100, metavar="N", help="of the estimate (default: 100)")
    add("--start", metavar="FILE", help="further rows at which AIS looks for modes")
    shared.add_shared(parser)


def _along_trajectory(options: argparse.Namespace, saved: Saved) -> dict[str, Any]:
    ladder = saved.trajectory(options.trajectory)
    shared.note(options, f"estimating log Z along {len(ladder)} rungs")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fastrbm.TemperingWarning)
        result = ladder.estimate_log_z(n_steps=options.steps or 200, n_chains=options.chains)
    doubts = [str(warning.message) for warning in caught]
    return {
        "method": "trajectory",
        "value": result.log_z,
        "stderr": result.stderr,
        "doubts": doubts,
    }


def _log_z(options: argparse.Namespace, saved: Saved) -> dict[str, Any]:
    model, method = saved.model, options.log_z
    units, cost = model.view().n_enumerated, model.view().enumeration_cost
    if method is None:
        method = "exact" if units <= _MOST_UNITS and 2**units * cost <= _QUICK else "ais"
    if isinstance(method, float):
        return {"method": "given", "value": method, "stderr": None, "doubts": []}
    if method == "exact":
        if units > _MOST_UNITS:
            raise ValueError(
                f"--log-z exact would sum over 2^{units} states, and the limit is "
                f"2^{_MOST_UNITS}. Pass --log-z ais."
            )
        value = fastrbm.exact_log_z(model, max_units=_MOST_UNITS)
        return {"method": "exact", "value": value, "stderr": 0.0, "doubts": []}
    data = None
    if options.start:
        data = saved.rows(options, shared.read(options, options.start)).spread(MOST_STARTS)
    n_steps = options.steps or 10_000
    shared.note(options, f"estimating log Z: {options.chains:,} chains, {n_steps:,} steps")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastrbm.AISWarning)  # The report has its doubts.
        result = fastrbm.ais(model, n_steps=n_steps, n_chains=options.chains, data=data)
    return {
        "method": "ais",
        "value": result.log_z,
        "stderr": result.stderr,
        "doubts": [*result.doubts],
        "ess": result.ess,
        "reverse": result.reverse_log_z,
        "reverse_stderr": result.reverse_stderr,
    }


def _scores(
    options: argparse.Namespace, saved: Saved, rows: Rows, log_z: float
) -> tuple[Block, int]:
    """Return each row's score, and the number of values that had to be made binary."""
    model, parts, n_drawn = saved.model, [], 0
    generator = torch.Generator().manual_seed(options.seed)
    for x in saved.tensors(rows):
        scored: Any = model
        if model.base.binary:
            scored, x = model.base, model.encode(x)
            n_drawn += int(((x > 0) & (x < 1)).sum())
            x = torch.rand(x.shape, generator=generator, dtype=x.dtype).to(x.device) < x
        score = scored.elbo if model.base.is_deep else scored.log_prob
        parts.append(score(x, log_z=0.0).cpu().double().numpy() - log_z)
    return np.concatenate(parts), n_drawn


def _text(report: dict[str, Any]) -> str:
    log_z, name = report["log_z"], report["quantity"].replace("_", " ")
    error = f" +- {report['stderr']:.4f}" if report["stderr"] is not None else ""
    lines = [("model", report["model"]), ("rows", f"{report['rows']:,}")]
    lines.append((name, f"{report['nats_per_row']:.4f}{error} nats per row"))
    if (bits := report["bits_per_dimension"]) is None:
        lines.append(("", "of a density in the data's own units, which has no bits per dimension"))
    else:
        lines.append(("", f"{'at most ' * ('bound' in name)}{bits:.4f} bits per dimension"))
    if report["binarised_values"]:
        drawn = f"{report['binarised_values']:,} values between off and on"
        lines.append(("", f"of a binarised copy: {drawn} were each drawn once, as probabilities"))
    detail = f"nats, {log_z['method']}"
    if log_z["method"] == "trajectory":
        detail = f"+- {log_z['stderr']:.4f} nats along the trajectory"
    elif log_z["method"] == "ais":
        detail = (
            f"+- {log_z['stderr']:.4f} nats by AIS; {log_z['reverse']:.4f} in reverse; "
            f"effective sample size {log_z['ess']:.0f}"
        )
    lines.append(("log Z", f"{log_z['value']:.4f} {detail}"))
    lines += [("doubt", doubt) for doubt in log_z["doubts"]]
    return "\n".join(f"{key:<16}{text}" for key, text in lines)


def run(options: argparse.Namespace) -> None:
    shared.check_result_file(options)
    saved = Saved.load(options)
    source = shared.read(options, options.data, aligned=bool(options.output))
    kept, rows = source.find("--keep", options.keep), saved.rows(options, source)
    log_z = _along_trajectory(options, saved) if options.trajectory else _log_z(options, saved)
    if not shared.is_first():
        return
    scores, n_drawn = _scores(options, saved, rows, log_z["value"])
    if len(lost := np.flatnonzero(~np.isfinite(scores))):
        raise ValueError(
            f"The score of row {rows.place(lost[0]) + 1} of {source.label} is {scores[lost[0]]}. "
            "It lies too far from the training data: check its units, or delete it."
        )
    base, mean = saved.model.base, float(scores.mean())
    quantity = "lower_bound" if base.is_deep else "log_likelihood"
    stderr = None
    if len(scores) > 1:
        stderr = math.hypot(scores.std(ddof=1) / math.sqrt(len(scores)), log_z["stderr"] or 0)
    report = {
        "model": describe(base),
        "rows": len(scores),
        "quantity": quantity,
        "nats_per_row": mean,
        "stderr": stderr,
        "bits_per_dimension": -mean / (base.n_visible * math.log(2))
        if base.domain.discrete
        else None,
        "binarised_values": n_drawn,
        "log_z": log_z,
    }
    if options.output:
        blocks = rows.lined_up(scores[span, None] for span in spans(len(scores), 1))
        names = [f"{quantity}_nats"]
        writing.write(options.output, blocks, (len(source),), names, source.dialect, (source, kept))
    print(json.dumps(report, indent=2) if options.json else _text(report))
    if log_z["doubts"] and options.trajectory:
        warnings.warn(log_z["doubts"][0], fastrbm.TemperingWarning, stacklevel=1)
    elif log_z["doubts"]:
        advice = "Raise --steps and --chains."
        warnings.warn(f"AIS doubts this score. {advice}", fastrbm.AISWarning, stacklevel=1)
