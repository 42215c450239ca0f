"""Print the table of docs/gpu-speed.md from archives, of which the later ones prevail."""

import json
import sys
import zipfile

_RIVALS = "plain torch", "compiled float32", "compiled TF32", "compiled bfloat16"


def _shown(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.{int(microseconds < 100)}f}"


def main() -> None:
    jobs: dict[str, dict[str, float]] = {}
    for path in sys.argv[1:]:
        with zipfile.ZipFile(path) as archive:
            checks = json.loads(archive.read("report.json"))["checks"]
        for name, check in checks.items():
            for finding in (x for x in check["findings"] if "timings" in x):
                each = {
                    x["name"]: 1e6 * x["seconds"] / finding["steps"] for x in finding["timings"]
                }
                jobs[name.partition("/")[2]] = each
    print("| Job | fastrbm | in a graph | plain torch | float32 | TF32 | bfloat16 | Speed-up |")
    print("|---" + "|--:" * 7 + "|")
    for name, times in sorted(jobs.items()):
        own = times.get("fastrbm graph", times["fastrbm"])
        cells = [_shown(times.get(x)) for x in ("fastrbm", "fastrbm graph", *_RIVALS)]
        gains = ", ".join(f"{times[x] / own:.1f}" for x in _RIVALS[1:3])
        print(f"| `{name}` | {' | '.join(cells)} | {gains} |")


if __name__ == "__main__":
    main()
