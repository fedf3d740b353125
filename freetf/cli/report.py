"""`freetf report`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from freetf.cli.flags import Parser
from freetf.cli.output import print_table
from freetf.report.comparison import COLUMNS, Group, caveats, cells, group_runs, summarise
from freetf.report.runs import Run

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> int:
    parser = Parser("report", "Writes one self-contained HTML page about runs, and its plots as PNG files.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder that holds some")
    parser.add_argument("--out", default="report", metavar="FOLDER", help="default: %(default)s")
    options = parser.parse_intermixed_args(arguments)
    from freetf.cli.run_reader import find_runs, read_run

    out = Path(options.out).expanduser()
    check_report_folder(out)
    write_report({path: read_run(path) for path in find_runs(options.runs)}, out)
    return 0


def check_report_folder(out: Path) -> list[Path]:
    """Fails if a report there might replace a file of the user's. Returns an earlier report's plots."""
    from freetf.cli.drawings import check_drawing
    from freetf.report.page import PAGE, PLOT_NAMES

    check_drawing(out / PAGE)
    plots = [path for path in out.glob("*.png") if re.fullmatch(PLOT_NAMES, path.name)]
    for path in plots:
        check_drawing(path)
    return plots


def write_report(runs: dict[Path, Run], out: Path) -> Sequence[Group]:
    """Prints the table and its caveats, and writes the page."""
    from freetf.cli.drawings import write_drawing
    from freetf.cli.run_reader import read_texts
    from freetf.report.page import PAGE, render

    groups = group_runs(list(runs.values()))
    rows = [cells(row) for row in summarise(groups)]
    cut = COLUMNS.index("kl_bits")  # two tables, as one would not fit a terminal
    for title, part in (
        ("Held-out figures: mean ± standard deviation over seeds", slice(1, cut)),
        ("The latent, size and speed", slice(cut, None)),
    ):
        print_table(title, [COLUMNS[0], *COLUMNS[part]], [[row[0], *row[part]] for row in rows])
    paths = {id(run): path for path, run in runs.items()}
    texts = [read_texts(paths[id(group.lead)]) for group in groups]
    for warning in caveats(groups) + [note for text in texts for note in text.notes]:
        log.warning(warning)
    files = render(groups, texts)
    earlier = check_report_folder(out)
    for name, data in files.items():
        write_drawing(out / name, data)
    for path in earlier:
        if path.name not in files:  # it would pass for a plot of these runs
            path.unlink()
    print(f"Wrote {out / PAGE}")
    return groups
