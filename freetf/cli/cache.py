"""`freetf cache`: lists the data cache, and removes entries."""

import logging
from pathlib import Path

from rich.filesize import decimal

from freetf.cli.flags import Parser
from freetf.console import echo
from freetf.data.cache import cache_root
from freetf.data.inventory import Entry, Inventory, excluding_jobs, size_of
from freetf.errors import UserError
from freetf.io import writing

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> int:
    parser = Parser(
        "cache", "Lists the entries of the data cache, with their sizes and users, or removes some."
    )
    parser.add_argument("folder", nargs="?", help="the cache, as in data.cache_dir; default: the user's")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--remove-unused", action="store_true", help="remove what no running job and no run needs")
    add("--remove-text", action="store_true", help="remove the text that is tokenized; training needs none")
    add("--remove", nargs="+", metavar="ENTRY", help="remove these entries")
    parser.add_argument("--force", action="store_true", help="remove them even if a run may need them")
    options = parser.parse_args(arguments)
    if options.force and not (options.remove or options.remove_text):
        parser.error("--force goes with --remove or --remove-text")
    root = cache_root(options.folder and options.folder.removeprefix("data.cache_dir="))
    if not any(root.parent.glob("v[0-9]/sources")) and not any(root.glob("text/*")):
        if options.remove or (options.folder and not root.exists()):
            raise UserError(f"there is no prepared data in {root.parent}. Give the folder of data.cache_dir.")
        echo(f"There is no prepared data in {root.parent}.")
        return 0
    if not (options.remove or options.remove_text or options.remove_unused):
        _list(root.parent, Inventory(root).entries)
        return 0
    with writing(root), excluding_jobs(root):
        inventory = Inventory(root)
        if options.remove:
            chosen = _named(inventory, options.remove, options.force)
        elif options.remove_text:
            chosen = _spare_text(inventory, options.force)
        else:
            chosen = [entry for entry in inventory.entries if entry.unused]
        freed = inventory.remove(chosen, only_text=options.remove_text)
    for entry in chosen:
        echo(f"Removed the text of {entry.name}" if options.remove_text else f"Removed {entry.name}")
    if options.remove_unused and any(entry.is_v1 for entry in inventory.entries):
        echo("The entries of v1 stay, since that version kept no record of its runs. Name them to --remove.")
    echo(f"Freed {decimal(freed)}.")
    return 0


def _list(folder: Path, entries: list[Entry]) -> None:
    """Prints the entries in columns. A table of rich's would shorten the names that are to be pasted."""
    rows = [["entry", "holds", "size", "used by", "data"]]
    for entry in sorted(entries, key=lambda entry: (entry.is_v1, entry.title)):
        size = decimal(size_of(entry.paths + entry.text))
        rows.append([entry.name, entry.content, size, _users(entry), entry.title])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        echo("  ".join(map(str.ljust, row, widths)).rstrip())
    echo(f"\n{decimal(size_of(path for entry in entries for path in entry.paths + entry.text))} in {folder}")


def _users(entry: Entry) -> str:
    users = ["a running job"] if entry.running else []
    users += [f"the run in {run}" for run in entry.runs[:2]]
    if len(entry.runs) > 2:
        users.append(f"{len(entry.runs) - 2} more")
    return ", ".join(users) or ("unknown" if entry.is_v1 else "nothing")


def _named(inventory: Inventory, names: list[str], force: bool) -> list[Entry]:
    """The entries with these names, or an error before any is removed."""
    known = {entry.name: entry for entry in inventory.entries}
    losses = []
    for name in names:
        if (entry := known.get(name)) is None:
            raise UserError(f"the cache has no entry {name}. `freetf cache` lists their names.")
        if entry.running:
            raise UserError(f"a running job uses {name}. Try again when it has ended.")
        if entry.is_v1:
            losses.append(f"{name} is from an earlier version, and may be the only copy of a run's data.")
        elif entry.runs and inventory.is_only_copy(entry):
            losses.append(f"{name} has lost its source, and may be the only copy for {_users(entry)}.")
        elif entry.runs:
            losses.append(f"{name} is used by {_users(entry)}, which would have to prepare it again.")
    if losses and not force:
        raise UserError(f"{losses[0]} Nothing was removed. To remove it anyway, add --force.")
    for loss in losses:
        log.warning(loss)
    return [known[name] for name in dict.fromkeys(names)]


def _spare_text(inventory: Inventory, force: bool) -> list[Entry]:
    """The sources whose text can go. Prints why the others stay."""
    chosen = []
    for entry in (entry for entry in inventory.entries if entry.text):
        if entry.running:
            echo(f"Kept {entry.name}: a running job uses it.")
        elif not inventory.is_tokenized(entry):
            echo(f"Kept {entry.name}: it is not known to be tokenized.")
        elif not inventory.is_only_copy(entry):
            chosen.append(entry)
        elif force:
            log.warning(f"{entry.name} may be the only copy of its text.")
            chosen.append(entry)
        else:
            echo(f"Kept {entry.name}: it may be the only copy of its text. To remove it anyway, add --force.")
    return chosen
