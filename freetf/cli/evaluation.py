"""`freetf eval`: its settings, and what it prints and writes."""

import json
import re
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from freetf.cli.help import print_eval_help, wants_help
from freetf.cli.output import print_metrics, print_table, quiet_lightning
from freetf.cli.paths import check_data, check_name
from freetf.config.compose import chooses, compose_eval, key_of, without_dashes
from freetf.config.schema import EvalConfig, build, drop_alternatives
from freetf.console import echo
from freetf.distributed import is_first_rank
from freetf.errors import SharedError, UserError
from freetf.io import check_output, write_json
from freetf.process import heavy_imports
from freetf.runs.folder import finite
from freetf.weights.locating import holding

USAGE = """usage: freetf eval RUN [KEY=VALUE ...]

Scores a run folder, checkpoint, model folder or hub model: on its run's validation data, on
other data (data=...), or on lm-evaluation-harness tasks (tasks=[a,b]). With
answers=K, the model answers each of the data's prompts K times, and the replies judge the answers.
RUN is short for checkpoint=RUN."""
# The first entry of an output file. A file without it is the user's, and is not replaced.
_STAMP = {"written_by": "freetf eval"}
_MARK = json.dumps(_STAMP).strip("{}").encode()
_INCOMPLETE = {
    "truncated": "prompts that lost their start to fit the context",
    "unfinished": "answers cut off by max_new_tokens or by the context",
}


def run(arguments: list[str]) -> int:
    arguments = _name_checkpoint([without_dashes(argument) for argument in arguments])
    if wants_help(arguments):
        print_eval_help(USAGE, arguments)
        return 0
    # The run supplies the data's defaults, so its keys are read only once the run is known.
    data_keys = [word for word in arguments if key_of(word).partition(".")[0] == "data"]
    settings = _read(EvalConfig(), [word for word in arguments if word not in data_keys])
    if settings.checkpoint is None:
        raise SharedError(
            "say what to score: give a run folder, a checkpoint or a model folder, as RUN or checkpoint=RUN."
        )
    output = settings.output and Path(settings.output).expanduser()
    if output:
        check_output(output, _MARK)
    check_name(settings.checkpoint)
    _check_data_paths(data_keys)
    with holding(settings.checkpoint) as source:
        results = _evaluate(settings, source, data_keys)
    if not results:
        raise UserError(f"no checkpoint of {settings.checkpoint} is whole: leave out all_checkpoints.")
    if output and is_first_rank():
        check_output(output, _MARK)  # scoring took a while
        every = {"checkpoints": results} if settings.all_checkpoints else {}
        write_json(output, _STAMP | finite(results[-1] | every))
        echo(f"Wrote {output}")
    return 0


def _evaluate(settings: EvalConfig, source: Path, data_keys: list[str]) -> list[dict[str, Any]]:
    """The result for each model, which is printed as it comes."""
    with heavy_imports():
        from freetf.runs.evaluate import Evaluation

    quiet_lightning()
    evaluation = Evaluation(str(source), settings.all_checkpoints)
    other_data = chooses(data_keys, "data")
    score_text = not settings.tasks or bool(data_keys or settings.answers)
    if score_text and not other_data and not evaluation.has_data:
        raise UserError(
            f"{settings.checkpoint} is not part of a run that names its validation data: give data=..."
        )
    data = evaluation.default_data(other_data)
    if data_keys:
        data = _read(EvalConfig(data=data), data_keys).data
    settings = replace(settings, data=data)
    results = []
    for result in evaluation.results(settings, score_text):
        results.append(result)
        if is_first_rank():
            _print(result)
    return results


def _name_checkpoint(arguments: list[str]) -> list[str]:
    """Puts checkpoint= before the one argument that is no key. A sweep's folders have = in their names."""
    keys = "|".join(f.name for f in fields(EvalConfig))
    bare = [
        word
        for word in arguments
        if not re.match(rf"-|~\w[\w.]*$|[+~]*({keys})[\w.]*=", word)
        and ("=" not in word or "/" in word.partition("=")[0] or Path(word).is_dir())
    ]
    if not bare or chooses(arguments, "checkpoint"):
        return arguments
    if len(bare) > 1:
        raise SharedError(f"{bare[0]!r} and {bare[1]!r} are both not of the form key=value: name one model.")
    return [f"checkpoint={word}" if word == bare[0] else word for word in arguments]


def _check_data_paths(data_keys: list[str]) -> None:
    """Refuses a wrong path before torch loads, or a hub model is downloaded."""
    data: dict[str, Any] = {"sources": {}}
    with suppress(UserError):  # the keys may change a source that only the run has
        data = compose_eval(EvalConfig(), data_keys)["data"]
    check_data(data)


def _read(defaults: EvalConfig, overrides: list[str]) -> EvalConfig:
    try:
        values = compose_eval(defaults, overrides)
        drop_alternatives(values, list(map(key_of, overrides)))
        settings = build(EvalConfig, values)
    except UserError as error:  # every rank has the same arguments
        raise SharedError(str(error)) from None
    if problems := settings.problems():
        raise SharedError("; ".join(problems) + ".")
    return settings


def _print(result: dict[str, Any]) -> None:
    part = "all of the data" if result.get("split") == "all" else "the data's validation part"
    title = f"{result['checkpoint']} on {'held-out data' if result.get('held_out') else part}"
    if "nll" in result:
        print_metrics(title, result)
    if "answers" in result:
        _print_answers(title, result["answers"])
    if "tasks" in result:
        rows = [
            [task, metric, f"{value:.4f}" if isinstance(value, float) else str(value)]
            for task, metrics in result["tasks"].items()
            for metric, value in metrics.items()
        ]
        print_table(f"{result['checkpoint']} on tasks", ["task", "metric", "value"], rows)


def _print_answers(title: str, found: dict[str, Any]) -> None:
    from freetf.inference.references import MEANINGS

    rows = []
    for name, error in found["stderr"].items():
        rows.append(
            [name, f"{found[name]:.2f}" + ("" if error is None else f" ± {error:.2f}"), MEANINGS[name]]
        )
    rows += [[name, f"{found[name]:,}", meaning] for name, meaning in _INCOMPLETE.items() if found[name]]
    keys = ("answers_per_prompt", "codes", "strength", "temperature", "top_k", "top_p")
    method = ", ".join(f"{key.replace('_', ' ')}: {found[key]}" for key in keys if found[key] is not None)
    print_table(f"{title}, {found['prompts']:,} prompts\n{method}", ["metric", "value", "meaning"], rows)
