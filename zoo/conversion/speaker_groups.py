"""Grouping input files by speaker, since the statistics of one sentence are a poor estimate of a voice."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import batched
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from voxlens.datamodules.summary import Voice

MAX_DISTANCE = 0.38
"""The largest mean distance between two groups that are merged, in standard deviations per coefficient."""
LOG_F0_SCALE = 0.6
"""The difference in mean log F0 that counts as a distance of 1."""
MIN_GROUP_SIZE = 3
"""Two readings of one text can match across speakers, so a single match is not enough."""
MAX_CLUSTER_FILES = 4000
"""Clustering takes quadratic memory, so a larger directory is clustered in batches."""


def group_by_speaker(voices: Mapping[Path, Voice], mcep_std: np.ndarray) -> list[list[Path]]:
    """Partition files into groups that share a directory and have matching statistics.

    Groups come from average-linkage clustering of each file's mean log F0 and mean mel-cepstrum without c0.
    The distance between two files depends on no other file, so another speaker's files don't change a group.

    Args:
        voices: The statistics of each file.
        mcep_std: The typical standard deviation of each coefficient within one speaker.
    """
    scale = np.r_[LOG_F0_SCALE, mcep_std[1:] * np.sqrt(len(mcep_std) - 1)]
    directories, groups = defaultdict(list), []
    for path in sorted(voices):
        directories[path.parent].append(path)
    for paths in (batch for files in directories.values() for batch in batched(files, MAX_CLUSTER_FILES)):
        means = np.array([[voices[path].log_f0_mean, *voices[path].mcep_mean[1:]] for path in paths]) / scale
        labels = fcluster(linkage(means, "average"), MAX_DISTANCE, "distance") if len(paths) > 1 else [0]
        clusters = defaultdict(list)
        for path, label in zip(paths, labels, strict=True):
            clusters[label].append(path)
        for cluster in clusters.values():
            groups += [cluster] if len(cluster) >= MIN_GROUP_SIZE else [[path] for path in cluster]
    return groups
