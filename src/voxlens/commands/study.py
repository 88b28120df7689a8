"""`voxlens study`: run an experiment, from training to its report."""

from voxlens.commands.parser import CommandParser, partition_arguments
from voxlens.studies.plan import list_studies, parse_flags
from voxlens.studies.runner import study


def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = CommandParser.from_function("study", study, positional=["name"], flags={"plan_only": "--print"})
    parser.epilog = (
        f"Built-in studies: {', '.join(list_studies())}. Any other flag is passed to every run's `fit`, as "
        "in --data vcc --data.root DIR. Prefix it with a run's name for that run only: --base.data.root DIR."
    )
    study_arguments, fit_arguments = partition_arguments(argv, ["--preset", "--seeds", "--out", "--print"])
    options = parser.parse_keywords(study_arguments)
    results = study(options.pop("name"), **options, **parse_flags(fit_arguments))
    for line in results.commands if options["plan_only"] else [f"Wrote {results.report}"]:
        print(line)
