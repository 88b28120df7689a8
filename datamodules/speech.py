"""The one LightningDataModule, for any model on any corpus."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.datamodules.annotations.annotator import Annotator
from voxlens.datamodules.annotations.segments import UNLABELED, PhoneFolding
from voxlens.datamodules.audio.files import get_duration_seconds
from voxlens.datamodules.batch import Batch, Needs, Stream
from voxlens.datamodules.batcher import Batcher
from voxlens.datamodules.corpora import CORPORA, list_utterances
from voxlens.datamodules.excerpts import ExcerptSupply
from voxlens.datamodules.formatting import format_truncated_list
from voxlens.datamodules.selection import order_by_speaker, order_for_targets
from voxlens.datamodules.splits.fingerprints import (
    compute_fingerprints,
    drop_duplicates,
    report_unusable,
    take_usable,
)
from voxlens.datamodules.splits.split_provenance import (
    drop_held_out_duplicates,
    find_trained_ids,
    resplit_for_source,
    restore_utterances,
)
from voxlens.datamodules.splits.text_matching import MIN_ANALYSIS_FRAMES, match_texts
from voxlens.datamodules.summarizing import (
    build_phone_inventory,
    check_statistics,
    count_labels,
    list_characters,
    report_unseen_phones,
    summarize,
)
from voxlens.datamodules.summary import F0Tracker, Features, Recording, Summary
from voxlens.datamodules.utterance import SPLITS, Split, Utterance

log = logging.getLogger("voxlens")
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


class SpeechData(LightningDataModule):
    """Lists a corpus, splits it, and serves the streams that a model needs from the cache."""

    needs: Needs
    seed: int
    summary: Summary
    utterances: dict[Split, list[Utterance]]

    def __init__(
        self,
        corpus: str | None = None,
        root: str | Path | None = None,
        speakers: list[str | int] | str | None = None,
        download: bool = False,
        batch_size: int = 8,
        sample_rate: int = 16000,
        f0_tracker: F0Tracker = "filled",
        labels: str | Path | None = None,
        phone_folding: PhoneFolding | None = None,
    ) -> None:
        """The corpus and its features.

        Args:
            corpus: A name that `voxlens list` shows, or `demo` by default. `--data NAME` is short for it.
            root: The corpus's directory. Alone, it means a `folder` corpus: a subdirectory for each speaker.
            speakers: Which speakers to use, such as '[a,b]'. All by default.
            download: Fetch an open corpus if it is missing.
            batch_size: The whole batch. It is divided among devices and accumulated batches.
            sample_rate: Audio is resampled to this many Hz.
            f0_tracker: DIO with its gaps filled, Harvest, or DIO as it is. StoneMask refines DIO.
            labels: A CSV file with a `file` or `speaker` column. Its other columns become probe targets.
            phone_folding: Merge phones into TIMIT's 39 classes, or strip their stress and position marks.
        """
        super().__init__()
        if batch_size < 1:
            raise VoxlensError(f"batch_size must be positive, got {batch_size}.")
        if not 8000 <= sample_rate <= 96000:
            raise VoxlensError(f"sample_rate must be from 8000 to 96000 Hz, got {sample_rate}.")
        speakers = [speakers] if isinstance(speakers, str) else speakers
        corpus = corpus or ("demo" if root is None else "folder")
        self.corpus, self.speakers, self.download, self.batch_size = corpus, speakers, download, batch_size
        self.root = None if root is None else Path(root).expanduser()
        self.features = Features(sample_rate, f0_tracker=f0_tracker)
        self.labels = None if labels is None else Path(labels).expanduser()
        self.phone_folding = phone_folding
        self.settings: dict[str, Any] = {
            "corpus": corpus,
            "root": None if self.root is None else str(self.root),
            "speakers": speakers,
            "download": download,
            "batch_size": batch_size,
            "sample_rate": sample_rate,
            "f0_tracker": f0_tracker,
            "labels": None if self.labels is None else str(self.labels),
            "phone_folding": phone_folding,
        }
        """The arguments, as plain values."""
        self._all_held_out = self._prepared_by_setup = False

    def prepare(
        self, needs: Needs, seed: int = 0, stored: Summary | None = None, source: Summary | None = None
    ) -> Summary:
        """Fill the cache for a model's needs, and summarize the training split.

        Args:
            needs: The model's streams and crop.
            seed: Decides the training batches.
            stored: A checkpoint's summary. Its recordings, splits and statistics are used, whatever the
                files are now called and whatever else the corpus holds.
            source: The summary of the run whose weights the model starts from. Nothing that it has
                trained on is held out.
        """
        self.needs, self.seed = needs, seed
        self._all_held_out = self._prepared_by_setup = False
        listed = self._list_utterances(run=stored)
        if stored:
            self.features, listed = stored.features, restore_utterances(listed, stored, bool(self.labels))
        fingerprint_by_id, error_messages = compute_fingerprints(listed)
        if error_messages and (
            stored or not any(u.split == "train" and u.id in fingerprint_by_id for u in listed)
        ):
            raise VoxlensError(
                f"The recordings that are needed can't be used:{format_truncated_list(error_messages)}"
            )
        report_unusable(error_messages)
        usable = [u for u in listed if u.id in fingerprint_by_id]
        if not stored:
            usable = drop_duplicates(usable, fingerprint_by_id)
            usable = resplit_for_source(usable, fingerprint_by_id, source) if source else usable
        elif not stored.recordings:
            usable = drop_held_out_duplicates(usable, fingerprint_by_id)
        self._assign_splits(usable)
        if stored and not stored.recordings:
            check_statistics(self.utterances["train"], needs, stored)
        self.summary = stored or replace(
            summarize(usable, needs, self.features),
            characters=list_characters(self.utterances["train"]),
            label_counts={
                split: count_labels(self.utterances[split], self.phone_folding) for split in SPLITS[:2]
            },
            phones=self._build_phone_inventory(self.utterances["train"]),
            inherited=source.get_trained_fingerprints() if source else [],
        )
        if not self.summary.recordings:
            self.summary = replace(
                self.summary,
                splits={split: [u.id for u in self.utterances[split]] for split in SPLITS},
                recordings={u.id: Recording(fingerprint_by_id[u.id], u.speaker, u.sentence) for u in usable},
                text_overlap_unknown=not (CORPORA[self.corpus].curated or all(u.text for u in usable)),
            )
        if self.summary.text_overlap_unknown:
            log.warning(
                "It is unknown whether some held-out texts are also read in training. Without transcripts, "
                "a text that was read under two names can be missed. A .txt file beside each recording "
                "settles it."
            )
        for split in SPLITS:  # Now, so that no rank is still filling the cache while another waits for it.
            if self.utterances[split]:
                self.get_batcher(split)
        return self.summary

    def prepare_held_out(
        self, needs: Needs, stored: Summary | None = None, by_speaker: bool = False
    ) -> Summary:
        """Hold the whole corpus out, for a model that was trained elsewhere. Audio is read only when used.

        Args:
            needs: The model's streams.
            stored: The summary of the model's run, which gives the features, statistics and phones. What
                that run trained on is still not held out.
            by_speaker: Whether the model is told who speaks, and so knows only `stored`'s speakers.
        """
        self.needs, self.seed, self._all_held_out = needs, 0, stored is None
        listed = self._list_utterances(held_out=True)
        speakers = sorted({u.speaker for u in listed})
        if stored is None:
            self._assign_splits(listed)
            self.summary = Summary(self.features, speakers, [UNLABELED])
            if "phones" in needs.streams:
                self.summary = replace(self.summary, phones=self._build_phone_inventory(listed))
            return self.summary
        if by_speaker and (unknown_speakers := [name for name in speakers if name not in stored.speakers]):
            raise make_unknown_name_error("speaker for this model", unknown_speakers[0], stored.speakers)
        usable = take_usable(listed)
        trained = find_trained_ids(usable, stored)
        self._assign_splits([replace(u, split="train") if u.id in trained else u for u in usable])
        self.features = stored.features
        self.summary = stored if by_speaker else replace(stored, speakers=speakers)
        return self.summary

    def setup(self, stage: str) -> None:
        """In a plain Trainer, prepare for the model that it was given."""
        assert self.trainer is not None
        model, prepared = self.trainer.lightning_module, getattr(self, "needs", None)
        needs, stored = getattr(model, "needs", prepared or Needs()), getattr(model, "summary", None)
        stored = stored if isinstance(stored, Summary) else None
        # A second model may have trained on other splits of the corpus than the first.
        if needs != prepared or (self._prepared_by_setup and stored and stored != self.summary):
            self.prepare(needs, getattr(model, "seed", int(os.environ.get("PL_GLOBAL_SEED", 0))), stored)
            self._prepared_by_setup = True

    def state_dict(self) -> dict[str, Any]:
        return {"summary": self.summary.to_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the saved splits. A plain Trainer reads `ckpt_path` after `setup` has made its own."""
        if "summary" not in state_dict or self.trainer is None:  # Format 1 has none.
            return
        saved = Summary.from_dict(state_dict["summary"])
        if (saved.recordings, saved.splits) == (self.summary.recordings, self.summary.splits):
            return
        if self.trainer.state.fn == "fit":
            self.prepare(self.needs, self.seed, stored=saved)
        else:  # A checkpoint may be scored on any corpus, but not on what it trained on.
            self.prepare(self.needs, self.seed, source=saved)

    def _list_utterances(self, held_out: bool = False, run: Summary | None = None) -> list[Utterance]:
        return list_utterances(
            self.corpus, self.root, self.speakers, self.download, self.labels, held_out, run
        )

    def _assign_splits(self, utterances: Sequence[Utterance]) -> None:
        self.utterances = {split: [u for u in utterances if u.split == split] for split in SPLITS}
        self._batchers: dict[Split, Batcher] = {}

    def restrict(self, splits: Mapping[str, Split]) -> None:
        """Keep only the utterances whose ids are in `splits`, each in its split there."""
        self._all_held_out &= "train" not in splits.values()
        selected = [u for u in self.get_all_utterances() if u.id in splits]
        self._assign_splits([replace(u, split=splits[u.id]) for u in selected])

    def get_all_utterances(self) -> list[Utterance]:
        """Return the utterances of all splits."""
        return [utterance for split in SPLITS for utterance in self.utterances[split]]

    def _build_phone_inventory(self, train: Sequence[Utterance]) -> list[str]:
        fixed, reads_phones = CORPORA[self.corpus].phones, "phones" in self.needs.streams
        phones = build_phone_inventory(train, fixed, self.phone_folding, required=reads_phones)
        if reads_phones:
            report_unseen_phones(
                [*self.utterances["val"], *self.utterances["test"]], phones, self.phone_folding
            )
        return phones

    def describe(self, utterances: Sequence[Utterance] | None = None) -> list[str]:
        """Describe the corpus and its splits, in sentences for the report.

        Args:
            utterances: Those that an analysis read, which the counts then describe. All by default.
        """
        described = self.get_all_utterances() if utterances is None else utterances
        is_demo = self.corpus == "demo"
        corpus = "The built-in corpus of synthetic speech" if is_demo else f"The {self.corpus} corpus"
        location = f" in {self.root.name}" if self.root and self.root.name else ""
        speakers = len({u.speaker for u in described})
        speaker_count = f"{speakers} {'speaker' if speakers == 1 else 'speakers'}"
        amount = ", with" if utterances is None else f": {len(utterances):,} utterances were read, from"
        sentences = [f"{corpus}{location}{amount} {speaker_count}."]
        if self._all_held_out:
            return [*sentences, f"All {len(described):,} utterances are taken as held out."]
        sizes = [
            f"{SPLIT_NAMES[split]} {len(members):,} ({sum(map(get_duration_seconds, members)) / 60:.1f} min)"
            for split in SPLITS
            if (members := [u for u in described if u.split == split])
        ]
        sentences.append(f"Utterances: {', '.join(sizes)}.")
        train, held_out = self.utterances["train"], [u for u in described if u.split != "train"]
        if train and held_out:
            if not {u.speaker for u in train} & {u.speaker for u in held_out}:
                sentences.append("The held-out speakers are not in training.")
            elif self.summary.text_overlap_unknown:
                sentences.append("No held-out recording is in training. Whether its text is, is unknown.")
            elif not {u.sentence for u in train} & {u.sentence for u in held_out}:
                sentences.append("The held-out sentences are not in training.")
        return sentences

    def get_batcher(self, split: Split, streams: Sequence[Stream] | None = None) -> Batcher:
        """Return the split's utterances, one per batch, read on demand."""
        if not (utterances := self.utterances[split]):
            raise VoxlensError(
                f"The {SPLIT_NAMES[split]} split is empty. It takes 3 or more different sentences."
            )
        if streams is not None:
            return self._build_batcher(utterances, streams)
        if split not in self._batchers:
            build = self._build_batcher if self.needs.crop else self._build_annotated_batcher
            self._batchers[split] = build(utterances)
        return self._batchers[split]

    def get_speaker_batcher(
        self, speaker: str, split: Split, streams: Sequence[Stream], max_count: int
    ) -> Batcher:
        """Return the first few utterances of one speaker in a split, one per batch."""
        return self._build_batcher(
            [u for u in self.utterances[split] if u.speaker == speaker][:max_count], streams
        )

    def _build_batcher(
        self, utterances: Sequence[Utterance], streams: Sequence[Stream] | None = None
    ) -> Batcher:
        needs = replace(self.needs, streams=tuple(streams or self.needs.streams))
        return Batcher(utterances, needs, self.summary, self.phone_folding)

    def _build_annotated_batcher(self, utterances: Sequence[Utterance]) -> Batcher:
        annotator = Annotator(utterances, self.get_all_utterances(), self.summary.phones, self.phone_folding)
        return Batcher(utterances, self.needs, self.summary, self.phone_folding, annotator)

    def build_batcher(self, utterances: Sequence[Utterance]) -> Batcher:
        """Return any utterances, one per batch, with the model's streams and the analysis annotations."""
        trained = find_trained_ids(utterances, self.summary)
        return self._build_annotated_batcher(
            [replace(u, split="train" if u.id in trained else "test") for u in utterances]
        )

    def select_analysis_utterances(
        self,
        max_count: int | None = None,
        min_amount: DataRequirement = DataRequirement(),
        *,
        targets: Sequence[str] = (),
    ) -> Batcher:
        """Select whole utterances for an analysis, across the targets' classes and across speakers.

        Args:
            max_count: The maximum number of utterances. They come from the test split, then from validation.
            min_amount: Training utterances are added only as far as it takes to reach this amount, or to
                reach this many labelled utterances for a target.
            targets: The names of the requested probe targets. Empty stands for the default set.

        Returns:
            One batch for each utterance, as from `build_batcher`.
        """
        ordered = order_for_targets(
            self.get_all_utterances(), targets, max_count, min_amount.utterances, bool(self.speakers)
        )
        selected = take_usable(ordered, max_count) if self._all_held_out else ordered[:max_count]
        selected_ids = {u.id for u in selected}
        remaining = [u for u in self.utterances["train"] if u.id not in selected_ids]
        seconds = sum(map(get_duration_seconds, selected))
        # Speakers who are already there come first, so that each of them still gives several.
        for utterance in order_by_speaker(
            remaining, max_count, {u.speaker for u in selected}, bool(self.speakers)
        ):
            if len(selected) == max_count or (
                seconds >= min_amount.seconds and len(selected) >= min_amount.utterances
            ):
                break
            selected.append(utterance)
            seconds += get_duration_seconds(utterance)
        if not selected:
            raise VoxlensError("There is no usable recording to analyse that the model hasn't trained on.")
        return self._build_analysis_batcher(selected)

    def _build_analysis_batcher(self, utterances: Sequence[Utterance]) -> Batcher:
        """Annotate `utterances`, with untranscribed texts matched by audio among these alone."""
        if not CORPORA[self.corpus].curated:
            utterances = match_texts(list(utterances), MIN_ANALYSIS_FRAMES)
        return self._build_annotated_batcher(utterances)

    def build_excerpt_supply(self, excerpt_seconds: float) -> ExcerptSupply:
        """Return a supply of excerpts for the live analyses: from validation, then test, then training."""
        if self._all_held_out:
            self._assign_splits(take_usable(self.get_all_utterances()))
        splits = [self.get_batcher(split) for split in ("val", "test", "train") if self.utterances[split]]
        return ExcerptSupply(splits, excerpt_seconds, self._build_analysis_batcher)

    @property
    def steps_per_epoch(self) -> int:
        """Steps that cover the training split once: in strided windows, crops end to end, or utterances."""
        lengths, crop, stride = self.get_batcher("train").lengths, self.needs.crop, self.needs.stride
        examples = lengths.sum() / (stride if stride > 1 else crop) if crop else len(lengths)
        return math.ceil(examples / self.batch_size)

    def check_batch_divisible(self, devices: int, accumulated: int) -> None:
        """Raise `VoxlensError` unless the batch divides evenly among devices and accumulated batches."""
        if self.batch_size % (devices * accumulated):
            raise VoxlensError(
                f"A batch of {self.batch_size} can't be shared among {devices} device(s) and {accumulated} "
                f"accumulated batch(es). Make --data.batch_size a multiple of {devices * accumulated}."
            )

    def train_dataloader(self) -> "Loader":
        """Return a loader whose epoch is the next `steps_per_epoch` steps of one endless series."""
        trainer, batcher = self.trainer, self.get_batcher("train")
        ranks, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        accumulated = trainer.accumulate_grad_batches if trainer else 1
        pinned = trainer is not None and trainer.strategy.root_device.type == "cuda"
        self.check_batch_divisible(ranks, accumulated)
        length = self.steps_per_epoch * accumulated

        def iterate_epoch() -> Iterator[Batch]:
            first = trainer.fit_loop.total_batch_idx + 1 if trainer else 0
            for batch_index in range(first, first + length):
                step, accumulation_index = divmod(batch_index, accumulated)
                part, parts = accumulation_index * ranks + rank, accumulated * ranks
                batch = batcher.get_training_batch(self.seed, step, self.batch_size, part, parts)
                yield batch.apply(torch.Tensor.pin_memory) if pinned else batch

        return Loader(length, iterate_epoch)

    def val_dataloader(self) -> "Loader":
        """Return the whole split on every rank, so that a logged mean is right without syncing.

        A model that divides the work among ranks scores only the batches whose `is_mine` is true.
        """
        trainer, batcher = self.trainer, self.get_batcher("val")
        ranks, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)

        def iterate_batches() -> Iterator[Batch]:
            return (replace(batch, is_mine=row % ranks == rank) for row, batch in enumerate(batcher))

        return Loader(len(batcher), iterate_batches)

    def test_dataloader(self) -> "Loader":
        return Loader(len(batcher := self.get_batcher("test")), batcher.__iter__)


class Loader:
    """Batches that are cut on demand. Lightning would take a Sequence for several loaders."""

    def __init__(self, length: int, batches: Callable[[], Iterator[Batch]]) -> None:
        self._length, self._batches = length, batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()
