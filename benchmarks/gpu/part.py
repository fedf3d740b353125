"""`python -m benchmarks.gpu.part SECONDS MODULE:FUNCTION [ARGUMENT ...]`: the process of one part.

It calls the function, and prints what that returned, or why it did not, as one marked line of JSON.
"""

import faulthandler
import json
import os
import sys
import traceback
from pkgutil import resolve_name

from benchmarks.processes import Skipped
from freetf.devices import is_out_of_memory

MARK = "outcome: "
PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"
NO_MEMORY, NO_TIME = "out of memory", "out of time"


def explain(error: BaseException) -> dict[str, str]:
    """The `status` and `note` of a part or a test that ended with this error."""
    cause: BaseException | None = error
    while cause:
        # Only a whole package may be absent. A missing submodule means that freetf does not suit the version.
        if isinstance(cause, ModuleNotFoundError) and cause.name and "." not in cause.name:
            return {"status": SKIPPED, "note": f"needs the package {cause.name}"}
        cause = cause.__cause__
    if isinstance(error, Skipped):
        return {"status": SKIPPED, "note": str(error)}
    first_line = str(error).strip().partition("\n")[0]
    return {
        "status": NO_MEMORY if is_out_of_memory(error) else FAILED,
        "note": f"{type(error).__name__}: {first_line}",
    }


def main() -> None:
    seconds, function, *arguments = sys.argv[1:]
    log = os.dup(2)  # pytest takes the original away
    faulthandler.enable(log)
    faulthandler.dump_traceback_later(float(seconds), file=log)  # shows where a part was when it is killed
    try:
        outcome = {"status": PASSED, "note": ""} | resolve_name(function)(*arguments)
    except Exception as error:
        outcome = explain(error)
        if outcome["status"] != SKIPPED:
            traceback.print_exc()
    print(f"\n{MARK}{json.dumps(outcome)}", flush=True)


if __name__ == "__main__":
    main()
