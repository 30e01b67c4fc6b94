"""Sums up Meson's logs by test case: count_tests.py LOG_FOLDER... MESON_EXIT_STATUS"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

TAP_CASE = re.compile(r"^(not )?ok \d+( # SKIP)?", re.MULTILINE)
OUTCOMES = {"OK": "passed", "EXPECTEDFAIL": "passed", "SKIP": "skipped"}


def count_program(result: str, output: str) -> Counter[str]:
    """A program without cases counts as one, and so does a crash or a timeout between cases."""
    cases = Counter(
        "skipped" if skip else "failed" if negated else "passed"
        for negated, skip in TAP_CASE.findall(output)
    )
    outcome = OUTCOMES.get(result, "failed")
    if not cases or (outcome == "failed" and not cases["failed"]):
        cases[outcome] += 1
    return cases


def main(folders: list[Path], meson_status: int) -> int:
    total: Counter[str] = Counter()
    for log in (log for folder in folders for log in folder.glob("testlog*.json")):
        for program in map(json.loads, log.read_text().splitlines()):
            total += count_program(program["result"], program["stdout"] or "")
    if meson_status and not total["failed"]:
        total["failed"] = 1
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return int(total["failed"] > 0 or not total)


if __name__ == "__main__":
    sys.exit(main([*map(Path, sys.argv[1:-1])], int(sys.argv[-1])))
