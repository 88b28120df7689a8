"""The corpus registry, and the pipeline from a corpus's files to its split utterances."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.core.files import get_cache_directory
from voxlens.core.registry import Registry
from voxlens.datamodules.annotations.spreadsheet import read_spreadsheet
from voxlens.datamodules.corpora import exclusions, folder
from voxlens.datamodules.corpora.attributes import apply_spreadsheet
from voxlens.datamodules.corpora.corpus import Corpus, read_corpus, to_corpus
from voxlens.datamodules.corpora.download import Archive, fetch
from voxlens.datamodules.corpora.sentences import assign_sentences, cut_long_recordings
from voxlens.datamodules.corpora.sidecar_files import attach_sidecar_files
from voxlens.datamodules.splits.assignment import limit_validation, select_speakers
from voxlens.datamodules.splits.fingerprints import drop_duplicates
from voxlens.datamodules.splits.text_matching import match_texts
from voxlens.datamodules.summary import Summary
from voxlens.datamodules.utterance import Utterance

__all__ = ["CORPORA", "Archive", "Corpus", "Utterance", "list_utterances"]

log = logging.getLogger("voxlens")

_BUILT_IN = ("demo", "folder", "vcc", "vctk", "arctic", "timit", "librispeech")
CORPORA: Registry[Corpus] = Registry(
    "corpus", "voxlens.corpora", {name: f"{__name__}.{name}:CORPUS" for name in _BUILT_IN}, to_corpus
)


def list_utterances(
    corpus: str,
    root: Path | str | None = None,
    speakers: Sequence[str | int] | None = None,
    download: bool = False,
    labels: Path | str | None = None,
    held_out: bool = False,
    run: Summary | None = None,
) -> list[Utterance]:
    """List a corpus's utterances, sorted by id, with their splits, transcripts and labels.

    Args:
        corpus: A name in `CORPORA`.
        root: The corpus's root directory.
        speakers: The speakers to include. All by default.
        download: Download the corpus if it is missing.
        labels: A spreadsheet that describes the files or the speakers.
        held_out: Assign everything to the test split, for a model that wasn't trained on the corpus.
        run: List, as test, every recording that this run may have used, of any speaker, with duplicates.

    Raises:
        VoxlensError: If there are no recordings, a speaker is unknown, or the spreadsheet is malformed.
    """
    definition = CORPORA[corpus]
    speaker_names = [unicodedata.normalize("NFC", str(speaker)) for speaker in speakers or ()]
    root = root or definition.root
    if root is None and definition.archives is None:
        raise VoxlensError(
            f"The {corpus} corpus needs --data.root: a directory that holds {definition.layout}."
        )
    root_directory = Path(root or get_cache_directory() / "corpora" / corpus).expanduser().resolve()
    sheet = read_spreadsheet(Path(labels).expanduser()) if labels else None
    if download and definition.archives:
        for archive in definition.archives(root_directory, speaker_names):
            fetch(archive, root_directory)
    stored_ids = {name.partition("#")[0] for ids in run.splits.values() for name in ids} if run else set()
    if corpus == "folder":
        definition = folder.detect_corpus(
            root_directory, speaker_names, bool(run or (sheet and sheet.has_file_speakers)), stored_ids
        )
    utterances = read_corpus(corpus, definition, root_directory)
    exclusions.report_unlisted(utterances, root_directory, definition.layout)
    if not utterances:
        problem = f"Found no {corpus} recordings in" if root_directory.is_dir() else "There is no directory"
        download_hint = ", or add --data.download true" if definition.archives and not download else ""
        raise VoxlensError(
            f"{problem} {root_directory}. Give a --data.root that holds {definition.layout}{download_hint}."
        )

    utterances = exclusions.remove_duplicate_ids(utterances, root_directory)
    if sheet:
        utterances = apply_spreadsheet(utterances, sheet, root_directory)
    if not (definition.curated or held_out or run):
        utterances = exclusions.remove_generated(utterances, root_directory, speaker_names)
    if not run:
        utterances = exclusions.remove_speakerless(utterances, root_directory)
    utterances = attach_sidecar_files(utterances, root_directory, stored_ids)
    has_sentences = any(utterance.sentence for utterance in utterances)
    utterances = assign_sentences(utterances)
    if definition.may_be_long:
        utterances = cut_long_recordings(utterances)
    if run:
        utterances = _hold_out_all(utterances, ())
    elif held_out:
        utterances = _hold_out_all(select_speakers(utterances, speaker_names), definition.unanalysed)
    else:
        if not definition.curated:
            utterances = drop_duplicates(utterances, speakers=speaker_names)
            utterances = utterances if has_sentences else match_texts(utterances)
        utterances = limit_validation(definition.split(utterances, speaker_names))
    return sorted(utterances, key=lambda utterance: utterance.id)


def _hold_out_all(utterances: list[Utterance], excluded_sentences: Sequence[str]) -> list[Utterance]:
    included = [u for u in utterances if u.sentence not in excluded_sentences] or utterances
    excluded_count = len(utterances) - len(included)
    if excluded_count:
        names = " and ".join(excluded_sentences)
        log.info(f"Left out {excluded_count} readings of {names}, which are conventionally excluded.")
    return [replace(utterance, split="test") for utterance in included]
