"""`voxlens test`: score a run on the test split."""

from voxlens.commands.parser import CommandParser
from voxlens.report.terminal import print_scores
from voxlens.runs import Run
from voxlens.training.runs import open_run
from voxlens.training.scoring import score_run
from voxlens.unseen import score_unseen


def main(argv: list[str]) -> None:
    """Score the run, and print the scores."""
    parser = CommandParser.from_function("test", Run.test, skip=["self"])
    parser.add_argument("run", metavar="RUN", help="A checkpoint file, or a run directory for its best one.")
    parser.add_argument("--model", metavar="FILE.py:Class", help="The model's code, if it isn't registered.")
    arguments = parser.parse_keywords(argv)
    run = open_run(arguments["run"], arguments.get("model"), "best")
    if "unseen" in arguments:
        scores = score_unseen(run, arguments["unseen"])
    else:
        scores = score_run(run, arguments["split"], arguments.get("data", {}))
    print(f"{run.checkpoint}, step {run.step}")
    print_scores(run.directory, list(scores), run.step)
