"""`voxlens convert`: convert recordings to another voice, from a checkpoint alone."""

from voxlens.commands.parser import CommandParser
from voxlens.converting import convert_files
from voxlens.core.errors import VoxlensError
from voxlens.zoo.checkpoint import load


def convert(
    run: str,
    *inputs: str,
    target: str,
    out: str,
    source: str | None = None,
    keep: str | None = None,
    pitch: float = 0.0,
    overwrite: bool = False,
    model: str | None = None,
) -> None:
    """Convert recordings to another voice.

    Args:
        run: A checkpoint file, or a run directory for its best checkpoint.
        *inputs: Audio files, or directories of them.
        target: A training speaker, a new speaker's recordings, or a saved voice.
        out: The output directory.
        source: The training speaker whose statistics to use. By default each speaker's come from the inputs.
        keep: Also save the new voice as KEEP.voice, for a later --target KEEP.
        pitch: Semitones to add to the target's pitch.
        overwrite: Also replace files that this command didn't write.
        model: FILE.py:Class, for a model that isn't registered.
    """
    outputs, errors, voice_file = convert_files(
        load(run, model), inputs, out, target, source, pitch, overwrite, keep
    )
    print(f"Wrote {len(outputs)} file(s) to {out}")
    if voice_file:
        print(f"The voice is in {voice_file}")
    if errors:
        raise VoxlensError("\n  ".join([f"{len(errors)} input(s) couldn't be read:", *errors]))


def main(argv: list[str]) -> None:
    """Run the command."""
    keywords = CommandParser.from_function("convert", convert, positional=["run"]).parse_keywords(argv)
    convert(keywords.pop("run"), *keywords.pop("inputs"), **keywords)
