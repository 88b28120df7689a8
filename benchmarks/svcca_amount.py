"""Measure how much a run's SVCCA changes on four times the speech that its live analysis reads.

python benchmarks/svcca_amount.py RUN

Training sentences are added if there are too few held-out ones. If the corpus has less than four times as
much, all of it is compared with a quarter of it, which is the harder test.
"""

from functools import partial

from common import create_parser

import voxlens
from voxlens.callbacks import SVCCA, Probes
from voxlens.callbacks.activations import ActivationExtractor
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.analysis import AnalysisContext
from voxlens.callbacks.live.shared_pass import merge_data_requirements
from voxlens.callbacks.similarity.comparison import ComparisonAnalysis, Network
from voxlens.callbacks.similarity.sampling import DEFAULT_SAMPLES
from voxlens.core.contract import DataRequirement


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run")
    model = voxlens.open(parser.parse_args().run)
    supply = model.prepare_data().build_excerpt_supply(model.module.excerpt_seconds)

    def scale_speech(extractor: ActivationExtractor, factor: float) -> ActivationExtractor:
        amount = DataRequirement(
            factor * extractor.speech_counts["seconds"], round(factor * extractor.utterance_count)
        )
        return ActivationExtractor(model.module, model.make_contract(list(supply.take(amount))))

    def compute_svcca(extractor: ActivationExtractor, samples: int) -> dict[str, dict[str, float]]:
        initial = Network(extractor, "initial", model.initial)
        analysis = ComparisonAnalysis("trained", initial, crossed=False, samples=samples, measures=[])
        analysis.setup(AnalysisContext(extractor, ControlWeights(extractor.model)))
        analysis.compute()
        return analysis.record.group_by_layer()

    smaller = ActivationExtractor(
        model.module,
        model.make_contract(supply),
        get_requirement=partial(merge_data_requirements, [SVCCA(), Probes()]),
    )
    print(f"The default is {smaller.describe_speech()}.")
    if (larger := scale_speech(smaller, 4)).speech_counts["seconds"] < 3.9 * smaller.speech_counts["seconds"]:
        smaller = scale_speech(larger, 1 / 4)
    print(f"From {smaller.describe_speech()}, to {larger.describe_speech()}:")
    smaller_scores, larger_scores = (
        compute_svcca(smaller, DEFAULT_SAMPLES),
        compute_svcca(larger, 4 * DEFAULT_SAMPLES),
    )
    for layer, value in smaller_scores["svcca"].items():
        changes = (
            f"{key} changes by {larger_scores[key][layer] - smaller_scores[key][layer]:+.4f}"
            for key in ("svcca", "svcca_plain")
        )
        interval = f"{smaller_scores['svcca_low'][layer]:.3f} to {smaller_scores['svcca_high'][layer]:.3f}"
        print(f"{layer:4} {value:.3f} ({interval})  {', '.join(changes)}")


if __name__ == "__main__":
    main()
